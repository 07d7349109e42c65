//! Time and memory of both passes at the other benchmarks' rows, and at ten times as many.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{AttentionOptions, GroupedLinearOptions, backward, forward, ops};
use serde_json::json;
use testkit::memory;
use testkit::records::{self, Operator, Saved, training};
use testkit::timer::{Contender, Pace};

type Passes = Box<dyn Fn() -> Result<()>>;

/// Repeats a few slices, since candle's own CUDA kernels index with 32 bits.
fn random(dims: &[usize], device: &Device) -> Result<Tensor> {
    let Some((&first, rest)) = dims.split_first() else {
        return Tensor::ones((), DType::BF16, device);
    };
    let few = first.min(7);
    let slices = Tensor::randn(0f32, 1.0, [&[few], rest].concat(), device)?;
    let ids = Tensor::from_iter((0..first).map(|i| (i % few) as u32), device)?;
    ops::index_select(&slices.to_dtype(DType::BF16)?, &ids, 0)
}

fn of_record(operator: &'static Operator, times: usize, device: &Device) -> Result<Passes> {
    let mut dims = match operator.family() {
        "group_norm" | "batch_norm" => vec![128, 256, 64, 64],
        "rope" => vec![8, 32, 4096, 128],
        "cross_entropy" => vec![8192, 49_152],
        _ => vec![32_768, 4096],
    };
    dims[0] *= times;
    let draw = |(_, kind): &(_, _)| random(&operator.dims_of(*kind, &dims), device);
    let mut arguments = operator
        .arguments
        .iter()
        .map(draw)
        .collect::<Result<Vec<_>>>()?;
    let needs_grad = vec![true; arguments.len()];
    arguments.extend((operator.constants)(&dims, device)?);
    let dys = vec![random(&(operator.output_dims)(&dims), device)?; operator.outputs];
    Ok(Box::new(move || {
        let (outputs, stats) = operator.run_forward(&arguments)?;
        let saved = Saved {
            arguments: &arguments,
            outputs: &outputs,
            stats: stats.as_ref(),
            dys: &dys,
        };
        (operator.backward)(saved, &needs_grad).map(drop)
    }))
}

fn attention(times: usize, device: &Device) -> Result<Passes> {
    let heads = |heads| random(&[16 * times, 1024, heads, 64], device);
    let (q, k, options) = (
        heads(9)?,
        heads(3)?,
        AttentionOptions::new(0.125).with_causal(true),
    );
    Ok(Box::new(move || {
        let (y, lse) = forward::attention(&q, &k, &k, &options)?;
        backward::attention(&q, &q, &k, &k, &y, &lse, &options, [true; 3]).map(drop)
    }))
}

fn grouped_linear(times: usize, device: &Device) -> Result<Passes> {
    let (x, weight) = (
        random(&[32_768 * times, 2048], device)?,
        random(&[64, 1024, 2048], device)?,
    );
    let ends = Tensor::from_iter((1..=64).map(|group| 512 * group * times as u32), device)?;
    Ok(Box::new(move || {
        let (y, options) = (
            ops::grouped_linear(&x, &weight, None, &ends)?,
            GroupedLinearOptions::new(),
        );
        backward::grouped_linear(&y, &x, &weight, None, &ends, None, options, [true; 3]).map(drop)
    }))
}

fn main() -> anyhow::Result<()> {
    const NAMES: &str = "rms_norm layer_norm poly_norm softmax gelu_erf silu_mul dropout group_norm \
                         batch_norm embedding cross_entropy rope attention grouped_linear";
    let mut timer = testkit::timer!(Pace::Bursts);
    let device = &timer.device.clone();
    if !device.is_cuda() {
        println!("this benchmark needs a GPU, and the cuda feature");
        return Ok(());
    }
    for name in NAMES.split_whitespace() {
        if !timer.wants(name) {
            continue;
        }
        for (times, by) in [(1, "once"), (10, "tenfold")] {
            let passes = match records::kernels()
                .chain(training::all())
                .find(|op| op.name == name)
            {
                Some(operator) => of_record(operator, times, device)?,
                None if name == "attention" => attention(times, device)?,
                None => grouped_linear(times, device)?,
            };
            let facts = json!({"peak_bytes": memory::peak_bytes(device, &passes)?});
            timer.measure(name, facts, &[Contender::new(by, "both", passes)])?;
        }
    }
    Ok(timer.finish()?)
}
