//! Time and memory of both passes at the other benchmarks' rows, and at ten times as many.

#[path = "../tests/suite/bounded.rs"]
#[allow(dead_code)]
mod bounded;
#[path = "common/bursts.rs"]
mod bursts;
#[path = "common/memory.rs"]
mod memory;
#[path = "../tests/suite/records/mod.rs"]
#[allow(dead_code)]
mod records;
#[path = "../tests/suite/reference/mod.rs"]
#[allow(dead_code)]
mod reference;

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{AttentionOptions, GroupedLinearOptions, backward, forward, ops};
use serde_json::json;

use bursts::Contender;
use records::{Operator, Saved, training};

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
    let wanted = vec![true; arguments.len()];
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
        (operator.backward)(saved, &wanted).map(drop)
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
    let device = &Device::cuda_if_available(0)?;
    if !device.is_cuda() {
        println!("this benchmark needs a GPU, and the cuda feature");
        return Ok(());
    }
    candle_fused::retain_freed_memory(device)?;
    let mut results = Vec::new();
    for name in NAMES
        .split_whitespace()
        .filter(|name| name.contains(&bursts::filter()))
    {
        let mut contenders = Vec::new();
        for (times, by) in [(1, "once"), (10, "tenfold")] {
            let passes = match records::kernels()
                .chain(training::all())
                .find(|op| op.name == name)
            {
                Some(operator) => of_record(operator, times, device)?,
                None if name == "attention" => attention(times, device)?,
                None => grouped_linear(times, device)?,
            };
            let bytes = memory::peak_bytes(device, &passes)?;
            results.push(json!({"workload": name, "by": by, "pass": "memory", "bytes": bytes}));
            contenders.push(Contender::new(by, "time", passes));
        }
        results.extend(bursts::measure(name, &contenders, device)?);
    }
    Ok(bursts::save(&results)?)
}
