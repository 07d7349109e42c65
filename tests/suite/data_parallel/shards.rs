//! Gradients of small whole numbers add up exactly in any order, so sharding must change no bit.

use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fused::optim::{
    Algorithm, FusedOptimizer, LossScale, ParamsMuon, ParamsSGD, StatePrecision,
};
use candle_fused::{AdamW, AdamWOptions, Optimizer, ParamsAdamW, SaveOptions, World};

use super::{assert_shared, variables};
use crate::sublayer::case::distance;
use crate::support::{random, values};

/// Some are cut evenly, some leave a rest, and some are too small to cut.
const SHAPES: [&[usize]; 8] = [
    &[192, 128],
    &[25_001],
    &[300],
    &[],
    &[0, 4],
    &[129, 257],
    &[7, 9],
    &[49_152],
];

fn gradients_of(
    variables: &[Var],
    batch: usize,
    is_used: impl Fn(usize) -> bool,
) -> Result<GradStore> {
    let mut store = GradStore::default();
    for (i, variable) in variables.iter().enumerate().filter(|(i, _)| is_used(*i)) {
        let whole = random(
            (batch * 100 + i) as u64,
            variable.shape(),
            DType::F32,
            &Device::Cpu,
        )
        .round()?;
        store.insert(
            variable,
            whole
                .to_dtype(variable.dtype())?
                .to_device(variable.device())?,
        );
    }
    Ok(store)
}

#[track_caller]
fn assert_alike(got: &Tensor, expected: &Tensor, most: f64, what: &str) {
    assert_eq!(
        (got.dims(), got.dtype()),
        (expected.dims(), expected.dtype()),
        "{what}"
    );
    let (got, expected) = (values(got), values(expected));
    assert!(
        got == expected || distance(&got, &expected) < most,
        "{what}: off by {}",
        distance(&got, &expected)
    );
}

/// After two steps each optimizer goes on from the other's file.
fn follows<P: Algorithm>(
    world: &World,
    folder: &Path,
    params: P,
    (dtype, state): (DType, StatePrecision),
    most: f64,
) -> Result<()> {
    let (rank, size, what) = (
        world.rank(),
        world.size(),
        format!("{params:?} {dtype:?} {state:?}"),
    );
    let options = AdamWOptions::new()
        .with_state(state)
        .with_max_grad_norm(1.0);
    let (own, alone) = (
        variables(&SHAPES, rank as u64, dtype, world)?,
        variables(&SHAPES, 0, dtype, world)?,
    );
    // Each rank's `VarMap` has an order of its own.
    let mut sharded = FusedOptimizer::new_with(own.0.all_vars(), params.clone(), options)?;
    let mut whole = FusedOptimizer::new_with(alone.0.all_vars(), params, options)?;
    sharded.distribute(world, &own.0)?;
    for step in 0..4 {
        for batch in 0..2 * size {
            whole.accumulate(&gradients_of(&alone.1, 10 * step + batch, |_| true)?, 1.0)?;
            if batch % size == rank {
                sharded.accumulate(
                    &gradients_of(&own.1, 10 * step + batch, |_| true)?,
                    size as f64,
                )?;
            }
        }
        whole.step_accumulated()?;
        sharded.step_accumulated()?;
        assert_eq!(sharded.last_step()?, whole.last_step()?, "{what}");
        if step == 1 {
            let [of_all, of_one] =
                ["all".into(), format!("rank-{rank}")].map(|name: String| folder.join(name));
            let saving = SaveOptions::new().with_variables(true);
            sharded.save_with(&own.0, &of_all, &saving)?;
            whole.save_with(&alone.0, &of_one, &saving)?;
            let [got, expected] = [&of_all, &of_one]
                .map(|path| candle_core::safetensors::load(path, &Device::Cpu).unwrap());
            assert_eq!(got.len(), expected.len());
            expected.iter().for_each(|(key, expected)| {
                assert_alike(&got[key], expected, most, &format!("{key} {what}"))
            });
            sharded.load(&own.0, &of_one)?;
            whole.load(&alone.0, &of_all)?;
        }
    }
    own.1
        .iter()
        .zip(&alone.1)
        .for_each(|(got, expected)| assert_alike(got, expected, most, &what));
    assert_shared(world, own.1.iter().map(Var::as_tensor));
    let [bytes, all] =
        [sharded.state_bytes(false), whole.state_bytes(true)].map(|bytes| bytes as f64);
    assert_eq!(world.sum(&[bytes])?, [all], "{what}");
    // Muon's two large matrices stay whole.
    assert!(
        bytes < all / size as f64 * if what.contains("Muon") { 1.3 } else { 1.05 },
        "{bytes} of {all}; {what}"
    );
    Ok(())
}

pub fn every_optimizer_has_the_bits_of_one_process(world: &World, folder: &Path) -> Result<()> {
    for kinds in [
        (DType::F32, StatePrecision::F32),
        (DType::F16, StatePrecision::F32),
        (DType::BF16, StatePrecision::BF16),
        (DType::BF16, StatePrecision::Int8),
    ] {
        follows(
            world,
            folder,
            ParamsAdamW {
                lr: 0.1,
                ..Default::default()
            },
            kinds,
            0.0,
        )?;
        follows(
            world,
            folder,
            ParamsSGD::new(10.0).with_momentum(0.9),
            kinds,
            0.0,
        )?;
        // No two matrices share a shape, and so a batch of products.
        follows(world, folder, ParamsMuon::new(0.1), kinds, 0.0)?;
    }
    Ok(())
}

pub fn missing_gradients_count_as_zero_or_leave_a_variable_alone(
    world: &World,
    _: &Path,
) -> Result<()> {
    let (own, alone) = (
        variables(&SHAPES, 0, DType::F32, world)?,
        variables(&SHAPES, 0, DType::F32, world)?,
    );
    let (before, size) = (values(&own.1[0]), world.size());
    let (mut sharded, mut whole) = (
        AdamW::new_lr(own.0.all_vars(), 0.1)?,
        AdamW::new_lr(alone.0.all_vars(), 0.1)?,
    );
    sharded.distribute(world, &own.0)?;
    for step in 0..5 {
        // In step 2 rank 0 has no batch, and in step 3 no rank has.
        let is_used = |rank: usize, i: usize| {
            i > 0 && (i + step) % (size + 1) == rank && step != 3 && (step, rank) != (2, 0)
        };
        for rank in 0..size {
            whole.accumulate(
                &gradients_of(&alone.1, step, |i| is_used(rank, i))?,
                1.0 / size as f64,
            )?;
        }
        whole.step_accumulated()?;
        sharded.step(&gradients_of(&own.1, step, |i| is_used(world.rank(), i))?)?;
        assert_eq!(sharded.last_step()?.is_some(), step != 3);
    }
    own.1
        .iter()
        .zip(&alone.1)
        .for_each(|(got, expected)| assert_alike(got, expected, 0.0, "a variable"));
    assert_eq!(values(&own.1[0]), before);
    Ok(())
}

/// There is one small variable, so all ranks but one have no shard.
pub fn one_ranks_overflow_skips_the_step_on_all(world: &World, _: &Path) -> Result<()> {
    let (map, all) = variables(&[&[4]], 0, DType::F16, world)?;
    let options =
        AdamWOptions::new().with_loss_scale(LossScale::fixed(8.0).with_growth_interval(2));
    let mut optimizer = AdamW::new_with(
        map.all_vars(),
        ParamsAdamW {
            lr: 0.1,
            ..Default::default()
        },
        options,
    )?;
    optimizer.distribute(world, &map)?;
    for (overflows, scale) in [(false, 8.0), (true, 4.0), (false, 4.0), (false, 8.0)] {
        let (before, is_last) = (values(&all[0]), world.rank() + 1 == world.size());
        let slope = if overflows && is_last { 60_000.0 } else { 3.0 };
        optimizer.backward_step(&(all[0].sum_all()?.to_dtype(DType::F32)? * slope)?)?;
        let report = optimizer.last_step()?.unwrap();
        assert_eq!((report.skipped, report.loss_scale), (overflows, scale));
        assert!(
            overflows || (report.grad_norm.unwrap() - 6.0).abs() < 1e-5,
            "{report:?}"
        );
        assert_eq!(values(&all[0]) == before, overflows);
        assert_shared(world, [all[0].as_tensor()]);
    }
    Ok(())
}
