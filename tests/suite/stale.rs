//! A graph that is older than an update of what it read is an error.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_fused::kv_cache::RotatingCache;
use candle_fused::{
    AdamW, Linear, Optimizer, SGD, SaveOptions, VarMap, checkpoint, gradients, ops,
};
use testkit::records;

use crate::harness::{Case, for_each};
use crate::optim::{store, var};
use crate::sublayer::case::{self, LLAMA};
use crate::support::{assert_close, assert_error, devices, everywhere, gradient, tensor, variable};

const STALE: &[&str] = &[
    "a step of AdamW has changed a tensor",
    "since the forward pass",
];

fn step(weight: &Tensor) -> Result<()> {
    let weight = Var::from_tensor(weight)?;
    AdamW::new_lr(vec![weight.clone()], 1.0)?.step(&store([(&weight, weight.ones_like()?)]))
}

#[test]
fn every_operator_notices_a_step_of_each_argument() {
    for_each(records::all(), &[DType::F32], |operator, dtype, device| {
        let case = Case::new(operator, &[2, 3, 8], dtype, device);
        let variables: Vec<_> = case.arguments.iter().map(variable).collect();
        for changed in &variables {
            let y = &case.apply(&variables).unwrap()[0];
            y.backward().unwrap();
            step(changed).unwrap();
            assert_error(y.backward(), STALE);
        }
    });
}

#[test]
fn views_frozen_copies_sublayers_and_checkpoints_notice_too() -> Result<()> {
    for (device, dtype) in everywhere() {
        let [x, weight] =
            [1.0, 2.0].map(|value| variable(&tensor(&[value], (1, 1), dtype, device)));
        let captured = weight.clone();
        let outputs = [
            ops::linear(&x, &weight, None)?,
            ops::linear(&x, &weight.t()?, None)?,
            ops::linear(&x, &weight.detach(), None)?,
            checkpoint(&x, move |x| x * &captured)?,
        ];
        outputs
            .iter()
            .for_each(|y| assert_close(&gradient(y, &x), &[2.0], 0.0));
        step(&weight)?;
        outputs
            .iter()
            .for_each(|y| assert_error(y.backward(), STALE));

        let model = case::Case::new(LLAMA, dtype, dtype, device);
        let y = model.stacked()?;
        step(&model.tensors["1.up.weight"])?;
        assert_error(gradients(&y), STALE);
    }
    Ok(())
}

#[test]
fn gradients_notices_candles_own_ops_and_copies_made_before_a_step() -> Result<()> {
    for device in devices() {
        let [x, weight] =
            [1.0, 2.0].map(|value| variable(&tensor(&[value], (1, 1), DType::F32, device)));
        let (product, view) = ((&x * &weight)?, weight.t()?);
        let joined = Linear::new(Tensor::cat(&[&weight, &weight], 0)?, None);
        joined.forward(&x)?.backward()?;
        step(&weight)?;
        assert_error(gradients(&product), STALE);
        assert_error(gradients(&(&product + &x)?), STALE);
        assert_error(joined.forward(&x)?.backward(), STALE);
        // A view changes with its variable.
        for y in [ops::linear(&x, &view, None)?, (&x * &view)?] {
            assert_close(gradients(&y)?.get(&x).unwrap(), &[0.98], 1e-6);
        }
    }
    Ok(())
}

/// As when a discriminator takes its step before the generator's backward pass.
#[test]
fn a_step_of_other_weights_leaves_a_graph_valid() -> Result<()> {
    for (device, dtype) in everywhere() {
        let [first, second] =
            [3.0, 2.0].map(|value| variable(&tensor(&[value], (1, 1), dtype, device)));
        let made = ops::linear(&first, &first, None)?.sqr()?;
        let mut optimizer = SGD::new(vec![Var::from_tensor(&second)?], 1.0 / 81.0)?;
        optimizer.backward_step(&ops::linear(&made.detach(), &second, None)?)?;
        let y = ops::linear(&made, &second, None)?;
        assert_close(gradients(&y)?.get(&first).unwrap(), &[108.0], 1e-4);
        assert_close(&gradient(&y, &first), &[108.0], 1e-4);
        optimizer.backward_step(&y)?;
        assert_error(y.backward(), &["a step of SGD has changed"]);
    }
    Ok(())
}

#[test]
fn loading_a_run_and_overwriting_a_cache_count_as_updates() -> Result<()> {
    let (folder, variables) = (tempfile::tempdir()?, VarMap::new());
    let (path, weight) = (
        folder.path().join("run"),
        var(&tensor(&[2.0], (1, 1), DType::F32, &Device::Cpu)),
    );
    variables
        .data()
        .lock()
        .unwrap()
        .insert("weight".into(), weight.clone());
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 1.0)?;
    optimizer.save_with(&variables, &path, &SaveOptions::new().with_variables(true))?;
    let y = ops::linear(&weight, &weight, None)?;
    optimizer.load(&variables, &path)?;
    assert_error(y.backward(), &["loading a saved run has changed"]);

    let (mut cache, key) = (RotatingCache::new(0, 2), weight.ones_like()?);
    let y = ops::linear(&weight, &cache.append(&key)?, None)?;
    cache.append(&key)?;
    assert_close(&gradient(&y, &weight), &[1.0], 0.0);
    cache.append(&key)?;
    assert_error(y.backward(), &["an append to a KV cache has changed"]);
    Ok(())
}
