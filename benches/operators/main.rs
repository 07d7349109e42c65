//! Times each operator beside stock candle and a plain copy: on the GPU with the `cuda` feature,
//! on the CPU without. `cargo bench -- --quick` is the short mode.

#[path = "../../tests/suite/bounded.rs"]
#[allow(dead_code)]
mod bounded;
#[path = "../../tests/suite/records.rs"]
#[allow(dead_code)]
mod records;
#[path = "../../tests/suite/reference.rs"]
#[allow(dead_code)]
mod reference;
mod stock;
mod table;
mod timer;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};

use records::{Argument, KERNELS, LAYER_NORM, Operator, POLY_NORM, RMS_NORM, Saved};
use timer::{Setting, Timer};

/// Swept at the size of the main shape.
const WIDTHS: [usize; 10] = [512, 576, 1024, 2048, 3072, 4097, 5120, 8192, 12288, 16384];

fn main() -> Result<()> {
    let (device, rows, dtypes) = if cfg!(feature = "cuda") {
        (Device::new_cuda(0)?, 32768, &[DType::BF16][..])
    } else {
        (Device::Cpu, 2048, &[DType::F32, DType::BF16][..])
    };
    candle_fused::retain_freed_memory(&device)?;
    let mut timer = Timer::new(&device);

    for &dtype in dtypes {
        let pool = Pool::new(rows * 4096, dtype, &device)?;
        let setting = |section, rows, width| Setting {
            section,
            dtype,
            rows,
            width,
        };
        let main = setting("main", rows, 4096);
        time_copy(&mut timer, main, &pool)?;
        for operator in KERNELS {
            time_passes(&mut timer, main, operator, &pool)?;
            time_graphs(&mut timer, main, operator, &pool)?;
        }
        let one_row = setting("one_row", 1, 4096);
        time_copy(&mut timer, one_row, &pool)?;
        for operator in KERNELS {
            let arguments = pool.arguments(operator, one_row)?;
            let [moves, _] = tensors_moved(operator);
            timer.time(one_row, operator.name, "forward", moves, || {
                (operator.apply)(&arguments)
            });
        }
        for width in WIDTHS.into_iter().filter(|_| device.is_cuda()) {
            let swept = setting("widths", rows * 4096 / width, width);
            time_copy(&mut timer, swept, &pool)?;
            for operator in [&RMS_NORM, &LAYER_NORM, &POLY_NORM] {
                time_passes(&mut timer, swept, operator, &pool)?;
            }
        }
    }

    let measurements = timer.finish();
    table::print(&measurements);
    if let Some(path) = std::env::var_os("BENCH_JSON") {
        std::fs::write(path, table::to_json(&measurements))?;
    }
    Ok(())
}

/// Random data to cut operands from: two activations, then two incoming gradients.
struct Pool([Tensor; 4]);

impl Pool {
    fn new(len: usize, dtype: DType, device: &Device) -> Result<Self> {
        let draw = || Tensor::randn(0f32, 1.0, len, device)?.to_dtype(dtype);
        Ok(Self([draw()?, draw()?, draw()?, draw()?]))
    }

    fn cut(&self, source: usize, dims: &[usize]) -> candle_core::Result<Tensor> {
        self.0[source]
            .narrow(0, 0, dims.iter().product())?
            .reshape(dims)
    }

    fn arguments(&self, operator: &Operator, setting: Setting) -> candle_core::Result<Vec<Tensor>> {
        let dims = [setting.rows, setting.width];
        let kinds = operator.arguments.iter().enumerate();
        kinds
            .map(|(i, (_, kind))| self.cut(i, &operator.dims_of(*kind, &dims)))
            .collect()
    }
}

fn time_copy(timer: &mut Timer, setting: Setting, pool: &Pool) -> Result<()> {
    let x = pool
        .cut(0, &[setting.rows, setting.width])?
        .force_contiguous()?;
    timer.time(setting, "copy", "forward", 2, || x.copy());
    Ok(())
}

/// `forward::*` and `backward::*`, apart and in turn.
fn time_passes(
    timer: &mut Timer,
    setting: Setting,
    operator: &Operator,
    pool: &Pool,
) -> Result<()> {
    let arguments = pool.arguments(operator, setting)?;
    let dy = |i| pool.cut(2 + i, &[setting.rows, setting.width]);
    let dys = (0..operator.outputs)
        .map(dy)
        .collect::<candle_core::Result<Vec<_>>>()?;
    let wanted = vec![true; arguments.len()];
    let forward = || (operator.forward)(&arguments);
    let backward = |(outputs, stats): &(Vec<Tensor>, Tensor)| {
        let saved = Saved {
            arguments: &arguments,
            outputs,
            stats,
            dys: &dys,
        };
        (operator.backward)(saved, &wanted)
    };

    let [forward_moves, backward_moves] = tensors_moved(operator);
    timer.time(setting, operator.name, "forward", forward_moves, forward);
    let forwarded = forward()?;
    timer.time(setting, operator.name, "backward", backward_moves, || {
        backward(&forwarded)
    });
    if setting.section == "main" {
        let moves = forward_moves + backward_moves;
        timer.time(setting, operator.name, "both", moves, || {
            backward(&forward()?)
        });
    }
    Ok(())
}

/// The forward and a whole `backward()`, here and in stock candle.
fn time_graphs(
    timer: &mut Timer,
    setting: Setting,
    operator: &Operator,
    pool: &Pool,
) -> Result<()> {
    let arguments = pool.arguments(operator, setting)?;
    let leaf = |t| Var::from_tensor(t).map(Var::into_inner);
    let leaves = arguments
        .iter()
        .map(leaf)
        .collect::<candle_core::Result<Vec<_>>>()?;
    let (name, moves) = (operator.name, tensors_moved(operator));
    let both = moves[0] + moves[1];
    timer.time(setting, name, "graph", both, || {
        (operator.apply)(&leaves)?[0].backward()
    });
    timer.time(setting, name, "stock_forward", moves[0], || {
        stock::apply(name, &arguments)
    });
    timer.time(setting, name, "stock_graph", both, || {
        stock::apply(name, &leaves)?.backward()
    });
    Ok(())
}

/// How many activation-sized tensors the forward and the backward must read or write.
fn tensors_moved(operator: &Operator) -> [usize; 2] {
    let kinds = operator.arguments.iter().map(|(_, kind)| kind);
    let inputs = kinds.filter(|kind| **kind == Argument::Activation).count();
    // With two outputs the backward reads their sum alone, and the inputs share one gradient.
    let distinct = inputs + 1 - operator.outputs;
    [inputs + operator.outputs, 2 * distinct + operator.outputs]
}
