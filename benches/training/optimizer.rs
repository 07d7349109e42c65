//! AdamW on the tensors of a Llama.

use std::cell::RefCell;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Var};
use candle_fused::optim::AdamWOptions;
use candle_fused::{AdamW, Optimizer, ParamsAdamW};
use serde_json::json;

use crate::Bench;
use testkit::timer::Contender;

/// The tensors' lengths: SmolLM2-135M's with 30 layers and a vocabulary of 49152.
fn lengths(layers: usize, vocab_size: usize) -> Vec<usize> {
    let layer = [576, 576, 192, 192, 1536, 1536, 1536, 1, 1].repeat(layers);
    layer
        .into_iter()
        .chain([vocab_size, 1])
        .map(|rows| rows * 576)
        .collect()
}

pub fn adamw(bench: &mut Bench) -> Result<()> {
    let lengths = bench.pick(lengths(30, 49152), lengths(4, 4096));
    let total: usize = lengths.iter().sum();
    // Each element's moments are read and written, and so are the variable and any master weight.
    for (dtype, bytes) in [(DType::F32, 28), (DType::BF16, 30)] {
        let Some(name) = bench.name(
            &format!("adamw, {}", dtype.as_str()),
            &[lengths.len(), total],
        ) else {
            continue;
        };
        let (mut variables, mut gradients) = (
            [Vec::new(), Vec::new(), Vec::new(), Vec::new()],
            GradStore::default(),
        );
        for &length in &lengths {
            let draw = || bench.random(&[length], 0.02)?.to_dtype(dtype);
            let (value, gradient) = (draw()?, draw()?);
            for own in &mut variables {
                let variable = Var::from_tensor(&value)?;
                gradients.insert(&variable, gradient.clone());
                own.push(variable);
            }
        }
        let ([plain, guarded, summing, stock], params) = (variables, ParamsAdamW::default);
        let guards = AdamWOptions::new()
            .with_max_grad_norm(1.0)
            .with_skip_non_finite(true);
        let plain = RefCell::new(AdamW::new(plain, params())?);
        let guarded = RefCell::new(AdamW::new_with(guarded, params(), guards)?);
        let summing = RefCell::new(AdamW::new(summing, params())?);
        let stock = RefCell::new(candle_nn::AdamW::new(stock, params())?);
        let contenders = [
            Contender::new("fused", "step", || plain.borrow_mut().step(&gradients))
                .also_sustained("sustained step"),
            Contender::new("fused", "clipped step", || {
                guarded.borrow_mut().step(&gradients)
            })
            .also_sustained("sustained clipped step"),
            Contender::new("fused", "accumulate", || {
                summing.borrow_mut().accumulate(&gradients, 0.5)
            }),
            Contender::new("stock", "step", || stock.borrow_mut().step(&gradients)),
        ];
        bench.timer.measure(
            &name,
            json!({"bytes": bytes * total, "lengths": lengths}),
            &contenders,
        )?;
    }
    Ok(())
}
