//! What the public API cannot bring about on demand.

use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};

use super::{Gpu, PtxModule};
use crate::{BatchNormOptions, GroupNormOptions, backward, forward, ops};

thread_local! {
    static IS_CROWDED: Cell<bool> = const { Cell::new(false) };
}

/// The shared memory to launch a planned kernel with. When crowded, an SM has room for one block.
pub(crate) fn crowd(gpu: &Gpu, module: &PtxModule, name: &str, planned: usize) -> Result<usize> {
    if !IS_CROWDED.get() {
        return Ok(planned);
    }
    let bytes = planned.max(gpu.shared_memory_limit()? * 5 / 8);
    // This raises the kernel's allowance.
    gpu.function(module, name, bytes)?;
    Ok(bytes)
}

/// Every result of four operators, each with one block group: of one row, of columns, of planes,
/// and of a bundle of small planes.
fn results_of_teams(x: &Tensor, dy: &Tensor) -> Result<Vec<Tensor>> {
    let y = ops::softmax(x, 0)?;
    let mut results = vec![backward::softmax(dy, &y, 0, DType::F32)?, y];

    let weight = x.narrow(0, 0, 32)?;
    let (weight, options) = (Some(&weight), BatchNormOptions::new(1e-5, true));
    let columns = |t: &Tensor| t.reshape(((), 32));
    let (input, upstream) = (columns(x)?, columns(dy)?);
    let (y, stats) = forward::batch_norm(&input, None, weight, weight, options)?;
    let gradients = backward::batch_norm(
        &upstream, &input, weight, weight, &stats, options, [true; 3],
    )?;
    results.extend(gradients.into_iter().flatten().chain([y, stats]));

    let samples = (x.elem_count() / (4 * 49)).min(9000);
    let small = |t: &Tensor| {
        t.narrow(0, 0, samples * 4 * 49)?
            .reshape((samples, 4, 7, 7))
    };
    let (input, upstream, few) = (small(x)?, small(dy)?, x.narrow(0, 1, 4)?);
    let (y, stats) = forward::batch_norm(&input, None, Some(&few), Some(&few), options)?;
    let gradients = backward::batch_norm(
        &upstream,
        &input,
        Some(&few),
        Some(&few),
        &stats,
        options,
        [true; 3],
    )?;
    results.extend(gradients.into_iter().flatten().chain([y, stats]));

    let options = GroupNormOptions::new(1, 1e-5);
    let planes = |t: &Tensor| t.narrow(0, 0, t.elem_count() - 32)?.reshape((1, 32, ()));
    let (input, upstream) = (planes(x)?, planes(dy)?);
    let (y, stats) = forward::group_norm(&input, weight, weight, options)?;
    let gradients = backward::group_norm(
        &upstream, &input, weight, weight, &stats, options, [true; 3],
    )?;
    results.extend(gradients.into_iter().flatten().chain([y, stats]));
    Ok(results)
}

/// As when other streams' kernels hold part of the GPU, and wait for room themselves.
#[test]
fn a_team_finishes_although_its_blocks_cannot_all_run_at_once() -> Result<()> {
    let is_small = std::env::var_os("CANDLE_FUSED_TEST_SMALL").is_some();
    let gpu = Device::new_cuda(0)?;
    IS_CROWDED.set(true);
    // With one chunk for each block, and with several.
    for count in [5u32 << 19, 1 << 24]
        .into_iter()
        .take(2 - usize::from(is_small))
    {
        // The slope gives every block's share another accumulator.
        let wave = |frequency: f64| {
            let steps = Tensor::arange(0, count, &Device::Cpu)?.to_dtype(DType::F64)?;
            ((&steps * frequency)?.sin()? + (steps / f64::from(count))?)?.to_dtype(DType::F32)
        };
        let (x, dy) = (wave(0.7)?, wave(1.3)?);
        let expected = results_of_teams(&x, &dy)?;
        let (x, dy) = (x.to_device(&gpu)?, dy.to_device(&gpu)?);
        let run = || -> Result<Vec<Tensor>> {
            let results = results_of_teams(&x, &dy)?;
            results.iter().map(|t| t.to_device(&Device::Cpu)).collect()
        };
        let (first, largest) = (run()?, |t: &Tensor| t.abs()?.max_all()?.to_scalar::<f32>());
        for (i, (first, expected)) in first.iter().zip(&expected).enumerate() {
            let error = largest(&(first - expected)?)? / largest(expected)?;
            assert!(error < 1e-5, "result {i} of {count} is off by {error}");
        }
        if !is_small {
            for (i, (first, again)) in first.iter().zip(run()?).enumerate() {
                let differing = first.ne(&again)?.max_all()?.to_scalar::<u8>()?;
                assert_eq!(differing, 0, "result {i} of {count} does not repeat");
            }
        }
    }
    Ok(())
}
