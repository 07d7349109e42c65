//! What the public API cannot bring about on demand.

use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};

use crate::{BatchNormOptions, GroupNormOptions, backward, forward, ops};

thread_local! {
    /// Plans count on this many times the blocks that really run at once.
    pub(super) static OVERBOOKING: Cell<usize> = const { Cell::new(1) };
}

/// Every result of three operators, each with one team: of one row, of columns, and of planes.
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
    const COUNT: u32 = 1 << 24;
    let largest = |t: Tensor| t.abs()?.max_all()?.to_scalar::<f32>();
    // The slope gives every block's share another summary.
    let wave = |frequency: f64| {
        let steps = Tensor::arange(0, COUNT, &Device::Cpu)?.to_dtype(DType::F64)?;
        ((&steps * frequency)?.sin()? + (steps / f64::from(COUNT))?)?.to_dtype(DType::F32)
    };
    let (x, dy) = (wave(0.7)?, wave(1.3)?);
    let expected = results_of_teams(&x, &dy)?;
    let gpu = Device::new_cuda(0)?;
    let (x, dy) = (x.to_device(&gpu)?, dy.to_device(&gpu)?);
    // With several chunks for each block, and with one.
    for overbooking in [2, 16] {
        OVERBOOKING.set(overbooking);
        let [first, again] = [(); 2].map(|()| results_of_teams(&x, &dy).unwrap());
        for (i, expected) in expected.iter().enumerate() {
            let [first, again] = [&first[i], &again[i]].map(|t| t.to_device(&Device::Cpu).unwrap());
            let differing = first.ne(&again)?.max_all()?.to_scalar::<u8>()?;
            assert_eq!(differing, 0, "result {i} does not repeat");
            let error = largest((first - expected)?)? / largest(expected.clone())?;
            assert!(error < 1e-5, "result {i} is off by {error}");
        }
    }
    Ok(())
}
