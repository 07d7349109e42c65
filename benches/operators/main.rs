//! Times each operator beside stock candle and a plain copy: on the GPU with the `cuda` feature,
//! on the CPU without. An argument picks the workloads whose names have it.

mod stock;

mod workload;

use anyhow::Result;
use candle_core::{DType, Tensor, Var};
use serde_json::json;
use testkit::records::elementwise::{LOSSES, PRELUS};
use testkit::records::{self, Forwarded, Operator, Saved, norms};
use testkit::timer::{Contender, Pace, Timer};

use workload::{Pool, Workload};

const WIDTH: usize = 4096;
/// Swept at the size of the main shape.
const WIDTHS: [usize; 10] = [512, 576, 1024, 2048, 3072, 4097, 5120, 8192, 12288, 16384];
/// Also at about that size.
const GPU_SHAPES: &[(&str, &[usize])] = &[
    ("softmax", &[1 << 20, 128]),
    ("softmax", &[2670, 50_257]),
    ("softmax", &[1046, 128_256]),
    ("softmax", &[512, 262_144]),
    ("softmax to f32", &[32_768, 4096]),
    ("softmax along axis 1", &[128, 256, 4096]),
    ("softmax along axis 1", &[1, 32_768, 4096]),
    ("group_norm", &[2, 256, 512, 512]),
    ("group_norm", &[1336, 2048, 7, 7]),
    ("batch_norm", &[167, 64, 112, 112]),
    ("batch_norm", &[32_768, 4096]),
    ("weight_norm along the last axis", &[32_768, 4096]),
    ("index_select along axis 1", &[8, 4096, 4096]),
    ("gelu", &[32_767, 4095]),
    ("swiglu", &[32_768, 4095]),
];
const CPU_SHAPES: &[(&str, &[usize])] = &[
    ("softmax", &[838_860, 10]),
    ("softmax", &[65_536, 128]),
    ("softmax", &[166, 50_257]),
    ("softmax along axis 1", &[8, 256, 4096]),
    ("group_norm", &[83, 2048, 7, 7]),
    ("group_norm", &[2048, 4096]),
    ("batch_norm", &[41, 1024, 14, 14]),
    ("batch_norm", &[83, 2048, 7, 7]),
    ("batch_norm", &[1024, 2048, 2, 2]),
    ("batch_norm", &[2048, 4096]),
];

/// Where in the tables a workload belongs, and its input.
struct Setting {
    section: &'static str,
    dtype: DType,
    dims: Vec<usize>,
}

impl Setting {
    /// `bytes` is the least that the pass must read and write.
    fn time(
        &self,
        timer: &mut Timer,
        operator: &str,
        bytes: usize,
        contender: Contender,
    ) -> Result<()> {
        let shape = Vec::from_iter(self.dims.iter().map(usize::to_string)).join("x");
        let workload = [self.section, self.dtype.as_str(), &shape, operator].join("/");
        Ok(timer.measure(&workload, json!({"bytes": bytes}), &[contender])?)
    }
}

fn main() -> Result<()> {
    let mut timer = testkit::timer!(Pace::Steady);
    let device = timer.device.clone();
    let (rows, dtypes, shapes) = if device.is_cuda() {
        (32768, &[DType::BF16][..], GPU_SHAPES)
    } else {
        (2048, &[DType::F32, DType::BF16][..], CPU_SHAPES)
    };

    for &dtype in dtypes {
        let pool = Pool::new(rows * WIDTH, dtype, &device)?;
        let setting = |section, dims: &[usize]| Setting {
            section,
            dtype,
            dims: dims.to_vec(),
        };
        time_copy(&mut timer, &setting("main", &[rows, WIDTH]), &pool)?;
        for operator in workload::main_operators() {
            let main = match operator.family() {
                "group_norm" | "batch_norm" => setting("main", &[rows / 256, 256, 64, 64]),
                _ => setting("main", &[rows, WIDTH]),
            };
            let workload = pool.workload(operator, &main.dims)?;
            time_passes(&mut timer, &main, operator, &workload)?;
            time_graphs(&mut timer, &main, operator, &workload)?;
        }

        let images = setting("rare", &[rows / 256, 256, 64, 64]);
        time_copy(&mut timer, &images, &pool)?;
        for operator in workload::rare_operators() {
            time_passes(
                &mut timer,
                &images,
                operator,
                &pool.workload(operator, &images.dims)?,
            )?;
        }

        for (operator, dims) in [
            (&PRELUS[0], &[rows, WIDTH][..]),
            (&PRELUS[0], &[rows / 49, 1024, 14, 14]),
            (&PRELUS[0], &[rows * 4 / 49, 1024, 7, 7]),
            (&LOSSES[0], &[rows - 1, WIDTH - 1]),
        ] {
            time_passes(
                &mut timer,
                &setting("rare", dims),
                operator,
                &pool.workload(operator, dims)?,
            )?;
        }

        let one_row = setting("one_row", &[1, WIDTH]);
        time_copy(&mut timer, &one_row, &pool)?;
        for operator in workload::main_operators().filter(|op| op.name != "batch_norm") {
            let Workload { inputs, bytes, .. } = pool.workload(operator, &one_row.dims)?;
            let forward = Contender::new("fused", "forward", || (operator.apply)(&inputs));
            one_row.time(&mut timer, operator.name, bytes[0], forward)?;
        }

        let mut time_other = |setting: Setting, operator: &Operator| {
            time_passes(
                &mut timer,
                &setting,
                operator,
                &pool.workload(operator, &setting.dims)?,
            )
        };
        for operator in &workload::SKEWED {
            time_other(setting("skew", &[rows, WIDTH]), operator)?;
        }
        for &(name, dims) in shapes {
            let operator = records::all().find(|operator| operator.name == name);
            time_other(setting("shapes", dims), operator.expect("a record's name"))?;
        }
        if device.is_cuda() {
            for width in WIDTHS {
                for operator in [&norms::RMS_NORM, &norms::LAYER_NORM, &norms::POLY_NORM] {
                    time_other(setting("widths", &[rows * WIDTH / width, width]), operator)?;
                }
            }
        }
    }

    Ok(timer.finish()?)
}

fn time_copy(timer: &mut Timer, setting: &Setting, pool: &Pool) -> Result<()> {
    let x = pool.cut(0, &setting.dims)?.force_contiguous()?;
    let bytes = 2 * x.elem_count() * x.dtype().size_in_bytes();
    setting.time(
        timer,
        "copy",
        bytes,
        Contender::new("stock", "forward", || x.copy()),
    )
}

/// `forward::*` and `backward::*`, apart and in turn.
fn time_passes(
    timer: &mut Timer,
    setting: &Setting,
    operator: &Operator,
    workload: &Workload,
) -> Result<()> {
    let Workload { inputs, dys, bytes } = workload;
    let needs_grad = vec![true; operator.arguments.len()];
    let forward = || operator.run_forward(inputs);
    let backward = |(outputs, stats): &Forwarded| {
        let saved = Saved {
            arguments: inputs,
            outputs,
            stats: stats.as_ref(),
            dys,
        };
        (operator.backward)(saved, &needs_grad)
    };

    let forwarded = forward()?;
    let mut time = |bytes, contender| setting.time(timer, operator.name, bytes, contender);
    time(bytes[0], Contender::new("fused", "forward", forward))?;
    time(
        bytes[1],
        Contender::new("fused", "backward", || backward(&forwarded)),
    )?;
    if matches!(setting.section, "main" | "rare" | "skew") {
        time(
            bytes[0] + bytes[1],
            Contender::new("fused", "both", || backward(&forward()?)),
        )?;
    }
    Ok(())
}

/// The forward and a whole `backward()`: here and in stock candle, or on this crate's engine.
fn time_graphs(
    timer: &mut Timer,
    setting: &Setting,
    operator: &Operator,
    workload: &Workload,
) -> Result<()> {
    let Workload { inputs, dys, bytes } = workload;
    let mut leaves: Vec<Tensor> = inputs.clone();
    for leaf in &mut leaves[..operator.arguments.len()] {
        *leaf = Var::from_tensor(leaf)?.into_inner();
    }
    let (name, both) = (operator.name, bytes[0] + bytes[1]);
    let mut time = |bytes, contender| setting.time(timer, name, bytes, contender);
    if cfg!(patched) {
        let seeded = || testkit::seed::seeded(&(operator.apply)(&leaves)?[0], &dys[0])?.backward();
        return time(both, Contender::new("fused", "engine", seeded));
    }
    time(
        both,
        Contender::new("fused", "graph", || {
            (operator.apply)(&leaves)?[0].backward()
        }),
    )?;
    time(
        bytes[0],
        Contender::new("stock", "forward", || stock::apply(name, inputs)),
    )?;
    time(
        both,
        Contender::new("stock", "graph", || stock::apply(name, &leaves)?.backward()),
    )
}
