//! State in bf16 and in 8 bits, and its stochastic rounding.

use std::collections::HashMap;

use candle_core::{DType, Device, Result, Tensor, Var, safetensors};
use candle_fused::optim::{
    AdamWOptions, Algorithm, FusedOptimizer, ParamsMuon, ParamsSGD, StatePrecision,
};
use candle_fused::{AdamW, Optimizer, ParamsAdamW, VarMap};

use super::{store, var};
use crate::sampling::by_size;
use crate::sublayer::case::distance;
use crate::support::{KERNEL_DTYPES, assert_error, devices, gpus, random, values};

const SMALL: [StatePrecision; 2] = [StatePrecision::BF16, StatePrecision::Int8];

fn with(state: StatePrecision) -> AdamWOptions {
    AdamWOptions::new().with_state(state)
}

fn adamw(lr: f64) -> ParamsAdamW {
    ParamsAdamW {
        lr,
        weight_decay: 0.0,
        ..Default::default()
    }
}

fn mean(tensor: &Tensor) -> f64 {
    values(tensor).iter().sum::<f64>() / tensor.elem_count() as f64
}

fn everywhere_small() -> impl Iterator<Item = (&'static Device, StatePrecision)> {
    devices()
        .iter()
        .flat_map(|device| SMALL.map(|state| (device, state)))
}

/// What the optimizer would save of its one variable, by the names of the parts.
fn parts(
    optimizer: &FusedOptimizer<impl Algorithm>,
    variable: &Var,
) -> Result<HashMap<String, Tensor>> {
    let (variables, file) = (VarMap::new(), tempfile::NamedTempFile::new()?);
    variables
        .data()
        .lock()
        .unwrap()
        .insert("v".into(), variable.clone());
    optimizer.save(&variables, &file)?;
    let all = safetensors::load(&file, &Device::Cpu)?.into_iter();
    Ok(all
        .map(|(name, part)| (name.rsplit('/').next().unwrap().into(), part))
        .collect())
}

/// Rounding to the nearest would leave each weight where it starts. The last starts among f16's subnormals.
#[test]
fn updates_far_below_a_weights_last_bit_add_up() -> Result<()> {
    let steps = by_size([1000, 20, 3]);
    for (device, state) in everywhere_small() {
        for (dtype, start, lr) in [
            (DType::BF16, 1.0, 1e-4),
            (DType::F16, -2.0, 1e-4),
            (DType::F16, 2f64.powi(-16), 1e-8),
        ] {
            let weight = var(&(Tensor::ones(4099, dtype, device)? * start)?);
            let mut optimizer = AdamW::new_with(vec![weight.clone()], adamw(lr), with(state))?;
            let gradient = store([(&weight, weight.ones_like()?)]);
            (0..steps).try_for_each(|_| optimizer.step(&gradient))?;
            let moved = (start - mean(&weight)) / (lr * f64::from(steps));
            let most = 0.02 * (1000.0 / f64::from(steps)).sqrt();
            assert!(
                (moved - 1.0).abs() < most,
                "{moved}: {dtype:?}, {state:?} on {device:?}"
            );
        }
    }
    Ok(())
}

/// Each step takes a thousandth off it, which is less than half of either format's last bit.
#[test]
fn the_second_moment_decays() -> Result<()> {
    for (device, state) in everywhere_small() {
        let travel = |state| {
            let weight = Var::zeros(2000, DType::F32, device)?;
            let mut optimizer = AdamW::new_with(vec![weight.clone()], adamw(1.0), with(state))?;
            optimizer.step(&store([(&weight, (weight.ones_like()? * 100.0)?)]))?;
            let gradient = store([(&weight, weight.ones_like()?)]);
            (0..by_size([1500, 20, 3])).try_for_each(|_| optimizer.step(&gradient))?;
            Result::Ok(mean(&weight))
        };
        let ratio = travel(state)? / travel(StatePrecision::F32)?;
        assert!(
            (ratio - 1.0).abs() < 0.03,
            "{ratio}: {state:?} on {device:?}"
        );
    }
    Ok(())
}

/// How far a matrix and a vector have moved after some steps on noisy gradients, whose sizes differ a
/// thousandfold within a block, and of which one starts on no boundary.
fn moves<P: Algorithm>(
    params: P,
    state: StatePrecision,
    dtype: DType,
    device: &Device,
) -> Result<Vec<f64>> {
    let variables = [
        Var::zeros((90, 101), dtype, device)?,
        Var::zeros(131, dtype, device)?,
    ];
    let mut optimizer = FusedOptimizer::new_with(
        variables.to_vec(),
        params,
        with(state).with_max_grad_norm(1e3),
    )?;
    for step in 1..by_size([12, 3, 3]) {
        let gradient = |(i, variable): (usize, &Var)| {
            let count = variable.elem_count() + i;
            let draw = |seed| random(seed, count, DType::F32, &Device::Cpu) - 0.25;
            let sizes =
                Tensor::from_iter((0..count).map(|i| 0.1f32.powi(i as i32 % 4)), &Device::Cpu)?;
            let all = ((draw(0)? + draw(step)?)? * sizes)?
                .to_dtype(dtype)?
                .to_device(device)?;
            all.narrow(0, i, count - i)?.reshape(variable.shape())
        };
        let gradients = variables
            .iter()
            .enumerate()
            .map(gradient)
            .collect::<Result<Vec<_>>>()?;
        optimizer.step(&store(variables.iter().zip(gradients)))?;
    }
    Ok(variables
        .iter()
        .flat_map(|variable| values(variable))
        .collect())
}

#[test]
fn every_optimizer_stays_near_its_f32_state() -> Result<()> {
    fn check(params: impl Algorithm) -> Result<()> {
        for ((device, state), dtype) in
            everywhere_small().flat_map(|place| KERNEL_DTYPES.map(|dtype| (place, dtype)))
        {
            let run = |state| moves(params.clone(), state, dtype, device);
            let (got, what) = (
                run(state)?,
                format!("{params:?}, {dtype:?}, {state:?} on {device:?}"),
            );
            let error = distance(&got, &run(StatePrecision::F32)?);
            // Three bits of mantissa, or seven, over a few steps.
            assert!(
                error > 0.0 && error < if state == SMALL[1] { 0.1 } else { 0.012 },
                "{error}: {what}"
            );
            assert!(got == run(state)?, "{what}");
        }
        Ok(())
    }
    check(adamw(0.01))?;
    check(ParamsSGD::new(0.1).with_momentum(0.9).with_nesterov(true))?;
    check(ParamsMuon::new(0.02))
}

/// Only a last bit of the f32 arithmetic can make a rounding fall the other way.
#[test]
fn a_gpu_draws_the_cpus_noise() -> Result<()> {
    for (device, state) in gpus().flat_map(|device| SMALL.map(|state| (device, state))) {
        for dtype in [DType::F16, DType::BF16] {
            let [got, expected] =
                [device, &Device::Cpu].map(|device| moves(adamw(0.01), state, dtype, device));
            let (got, expected) = (got?, expected?);
            let others = got
                .iter()
                .zip(&expected)
                .filter(|(got, expected)| got != expected)
                .count();
            assert!(others < got.len() / 100, "{others}: {dtype:?}, {state:?}");
        }
    }
    Ok(())
}

#[test]
fn a_tiny_gradient_beside_a_huge_one_takes_no_huge_step() -> Result<()> {
    for device in devices() {
        let weight = Var::zeros(4, DType::F32, device)?;
        let mut optimizer = AdamW::new_with(vec![weight.clone()], adamw(1.0), with(SMALL[1]))?;
        optimizer.step(&store([(
            &weight,
            Tensor::new(&[1e6f32, 30.0, 1e-3, 0.0], device)?,
        )]))?;
        optimizer.step(&store([(&weight, weight.zeros_like()?)]))?;
        let moved = values(&weight);
        assert!(
            moved[..3].iter().all(|moved| (-2.0..-0.99).contains(moved)) && moved[3] == 0.0,
            "{moved:?}"
        );
    }
    Ok(())
}

/// In bf16 the sum would stop at 256 terms.
#[test]
fn a_sum_in_half_precision_loses_no_term() -> Result<()> {
    let terms = by_size([1000, 20, 3]);
    for device in devices() {
        let weight = Var::zeros(4099, DType::BF16, device)?;
        let mut optimizer =
            FusedOptimizer::new_with(vec![weight.clone()], ParamsSGD::new(1.0), with(SMALL[0]))?;
        assert_eq!(
            optimizer.state_bytes(true) - optimizer.state_bytes(false),
            2 * 4099
        );
        for (term, dtype) in (0..terms).zip([DType::BF16, DType::F32].into_iter().cycle()) {
            let gradient = Tensor::ones(4100, dtype, device)?.narrow(0, term % 3 / 2, 4099)?;
            optimizer.accumulate(&store([(&weight, gradient)]), 1.0 / terms as f64)?;
        }
        optimizer.step_accumulated()?;
        assert!(
            (mean(&weight) + 1.0).abs() < 0.005,
            "{} on {device:?}",
            mean(&weight)
        );
    }
    Ok(())
}

#[test]
fn the_state_has_the_size_that_it_says_and_a_skipped_step_leaves_it() -> Result<()> {
    for device in devices() {
        for (state, bytes) in [
            (StatePrecision::F32, 3600),
            (SMALL[0], 1200),
            (SMALL[1], 612),
        ] {
            let weight = Var::ones(300, DType::BF16, device)?;
            let mut optimizer = AdamW::new_with(
                vec![weight.clone()],
                adamw(0.1),
                with(state).with_skip_non_finite(true),
            )?;
            let mut after = |gradient: f64| {
                optimizer.step(&store([(&weight, (weight.ones_like()? * gradient)?)]))?;
                parts(&optimizer, &weight)
            };
            let (first, second) = (after(1.0)?, after(f64::INFINITY)?);
            assert!(
                first
                    .iter()
                    .all(|(name, part)| values(part) == values(&second[name]))
            );
            let saved = first
                .values()
                .map(|part| part.elem_count() * part.dtype().size_in_bytes());
            // The count of steps is saved too.
            assert_eq!(
                (optimizer.state_bytes(false), saved.sum()),
                (bytes, bytes + 4)
            );
        }
    }
    let wide = Var::ones(3, DType::F64, &Device::Cpu)?;
    assert_error(
        AdamW::new_with(vec![wide], adamw(0.1), with(SMALL[0])),
        &["state below f32", "f64"],
    );
    Ok(())
}
