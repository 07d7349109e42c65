//! The training loop.

use anyhow::{Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{Device, Module, Var};
use candle_fused::loss::linear_cross_entropy;
use candle_fused::optim::{AdamWOptions, LossScale, ParamGroup};
use candle_fused::{AdamW, Optimizer, ParamsAdamW, VarMap, no_grad, without_gradient};

use crate::model::Model;
use crate::options::{Options, Precision};
use crate::progress::Progress;
use crate::sample::sample;
use crate::saved_run::SavedRun;
use crate::text::Text;
use crate::weights;

pub const BETA2: f64 = 0.99;
pub const MAX_GRAD_NORM: f64 = 1.0;
/// Keeps f16 gradients from underflowing.
pub const LOSS_SCALE: f64 = 1024.0;
pub const BALANCE_WEIGHT: f64 = 0.01;

pub struct Outcome {
    pub sample: Vec<u8>,
    pub tokens_per_second: f64,
    pub validation_loss: f32,
}

pub fn train(options: &Options, text: &Text, device: &Device) -> Result<Outcome> {
    let variables = VarMap::new();
    let model = Model::new(options, &weights::builder(options, &variables, device)?)?;
    let mut optimizer = optimizer(options, &variables)?;
    let run = SavedRun::resume(options, text, &variables, &mut optimizer)?;
    let mut progress = Progress::new(options, *run.steps.start())?;

    for step in run.steps.clone() {
        let (mut mean_loss, mut gradients) = (0.0, GradStore::default());
        for batch in text.training_batches(options, step, device)? {
            let (hidden, balance_losses) = model.forward(&batch.inputs, true)?;
            // The head and its loss are one operator, which never holds all the logits.
            let loss = linear_cross_entropy(&hidden, model.head.weight(), &batch.targets)?;
            let mut total = loss.clone();
            for term in balance_losses {
                total = (total + (term * BALANCE_WEIGHT)?)?;
            }
            gradients = optimizer.scale_loss(&total)?.backward()?;
            if step == 1 {
                let missing = without_gradient(&variables, &gradients).join(", ");
                ensure!(missing.is_empty(), "no gradient reached {missing}");
            }
            if options.accumulate > 1 {
                let weight = f64::from(options.accumulate).recip();
                optimizer.accumulate(&std::mem::take(&mut gradients), weight)?;
            }
            mean_loss += loss.to_scalar::<f32>()? / f32::from(options.accumulate);
        }
        ensure!(
            mean_loss.is_finite(),
            "the loss became {mean_loss} at step {step}"
        );
        optimizer.set_learning_rate(learning_rate(step, options.steps));
        optimizer.step(&gradients)?;
        run.save_if_due(step, &optimizer)?;
        progress.step(step, mean_loss);
    }
    let tokens_per_second = progress.finish();
    run.save(&optimizer)?;

    no_grad(|| {
        let held_out = text.validation_batch(options.validation.into(), device)?;
        let (hidden, _) = model.forward(&held_out.inputs, false)?;
        let loss = linear_cross_entropy(&hidden, model.head.weight(), &held_out.targets)?;
        let logits = |bytes: &_| model.head.forward(&model.forward(bytes, false)?.0);
        Ok(Outcome {
            sample: sample(logits, text.prompt(), options, device)?,
            tokens_per_second,
            validation_loss: loss.to_scalar()?,
        })
    })
}

/// AdamW with gradient clipping, and with weight decay on the matrices alone.
fn optimizer(options: &Options, variables: &VarMap) -> Result<AdamW> {
    let params = ParamsAdamW {
        beta2: BETA2,
        ..Default::default()
    };
    let mut guards = AdamWOptions::new()
        .with_max_grad_norm(MAX_GRAD_NORM)
        .with_skip_non_finite(true);
    if options.dtype == Precision::F16 {
        guards = guards.with_loss_scale(LossScale::fixed(LOSS_SCALE).with_growth_interval(200));
    }
    let all = variables.all_vars().into_iter();
    let (matrices, rest): (Vec<Var>, _) = all.partition(|v| v.rank() == 2);
    let mut optimizer = AdamW::new_with(matrices, params, guards)?;
    optimizer.add_group(rest, ParamGroup::new().with_weight_decay(0.0))?;
    Ok(optimizer)
}

/// A linear warm-up over the first twentieth of the steps, then a linear decay to nearly zero.
pub fn learning_rate(step: u32, steps: u32) -> f64 {
    let progress = f64::from(step) / (f64::from(steps) + 1.0);
    6e-3 * (20.0 * progress).min(1.0 - progress)
}
