//! Each optimizer and schedule against what tests/fixtures/optim.py has recorded.

use std::collections::HashMap;
use std::sync::LazyLock;

use candle_core::{DType, Result, Var};
use candle_fused::optim::{
    AdamWOptions, Algorithm, FusedOptimizer, LrAdjustment, LrSchedule, ParamsMuon, ParamsSGD,
};
use candle_fused::{Optimizer, ParamsAdamW};

use super::{store, var};
use crate::sublayer::case::distance;
use crate::support::{devices, tensor, values};

static RECORDED: LazyLock<HashMap<String, Vec<Vec<f64>>>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../fixtures/optim.json")).unwrap());
const SHAPES: [&[usize]; 4] = [&[6, 20], &[20, 6], &[8, 8], &[5]];

/// How far the matrices have moved agrees to `tolerance`, and the vector to rounding.
fn assert_follows<P: Algorithm>(name: &str, params: P, tolerance: f64) -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| [(d, DType::F32), (d, DType::F64)])
    {
        let draw = |dims: &[usize], seed: usize, size: f64| {
            let value = |i: usize| ((((seed + i) * i) as f64).sin() * size) as f32;
            tensor(
                &Vec::from_iter((0..dims.iter().product()).map(value)),
                dims,
                dtype,
                device,
            )
        };
        let variables: Vec<Var> = (0..4).map(|i| var(&draw(SHAPES[i], i, 1.0))).collect();
        let starts: Vec<_> = variables.iter().map(|v| values(v)).collect();
        let clipping = AdamWOptions::new().with_max_grad_norm(6.0);
        let mut optimizer = FusedOptimizer::new_with(variables.clone(), params.clone(), clipping)?;
        for step in 1..=4 {
            let gradient = |i: usize| draw(SHAPES[i], 10 * step + i, step as f64 / 4.0);
            optimizer.step(&store(variables.iter().zip((0..4).map(gradient))))?;
        }
        for (i, start) in starts.iter().enumerate() {
            let moved =
                |end: &[f64]| Vec::from_iter(end.iter().zip(start).map(|(end, start)| end - start));
            let error = distance(&moved(&values(&variables[i])), &moved(&RECORDED[name][i]));
            let most = if i < 3 { tolerance } else { 2e-5 };
            assert!(
                error < most,
                "{name}, variable {i} in {dtype:?} on {device:?}: {error}"
            );
        }
    }
    Ok(())
}

#[test]
fn adamw_and_sgd() -> Result<()> {
    let adamw = ParamsAdamW {
        lr: 0.01,
        weight_decay: 0.1,
        ..Default::default()
    };
    assert_follows("adamw", adamw, 2e-5)?;
    assert_follows("sgd", ParamsSGD::new(0.1), 2e-5)?;
    let decaying = ParamsSGD::new(0.1).with_weight_decay(0.2);
    assert_follows("momentum", decaying.with_momentum(0.9), 2e-5)?;
    assert_follows(
        "nesterov",
        decaying.with_momentum(0.8).with_nesterov(true),
        2e-5,
    )
}

#[test]
fn muon() -> Result<()> {
    // PyTorch iterates in bf16, which alone moves its result by up to this much.
    const ITS_ROUNDING: f64 = 0.03;
    let usual = ParamsMuon::new(0.05);
    assert_follows("muon", usual, ITS_ROUNDING)?;
    let as_adamw = usual
        .with_adjust_lr(LrAdjustment::MatchRmsAdamW)
        .with_momentum(0.5);
    assert_follows("muon, as adamw", as_adamw, ITS_ROUNDING)?;
    let mut cubic = usual;
    (cubic.nesterov, cubic.ns_coefficients, cubic.ns_steps) = (false, [1.5, -0.5, 0.0], 3);
    assert_follows("muon, cubic", cubic, ITS_ROUNDING)
}

#[test]
fn schedules_are_those_of_transformers_but_for_a_first_step_that_moves() {
    let schedules = [
        LrSchedule::constant(0.5),
        LrSchedule::linear(0.5, 12),
        LrSchedule::cosine(0.5, 12),
        LrSchedule::cosine(0.5, 12).with_min_lr(0.1),
        LrSchedule::linear(0.5, 12).with_stable(4),
    ];
    for (schedule, theirs) in schedules.iter().zip(&RECORDED["schedules"]) {
        let ours = Vec::from_iter((0..12).map(|step| schedule.with_warmup(3).after(step)));
        assert!(
            distance(&ours, &[&theirs[1..4], &theirs[3..]].concat()) < 1e-14,
            "{ours:?}"
        );
    }
    assert_eq!(
        schedules.map(|schedule| schedule.after(u64::MAX)),
        [0.5, 0.0, 0.0, 0.1, 0.0]
    );
    // A run that is shorter than its warm-up never decays.
    assert_eq!(LrSchedule::cosine(0.5, 2).with_warmup(4).after(1), 0.25);
    assert_eq!(
        LrSchedule::linear(0.5, 2).with_stable(u64::MAX).after(1),
        0.5
    );
}
