//! `--stock`: the same training run on stock candle's differentiable ops and optimizer, for comparison.

mod experts;
mod layers;
mod model;

use anyhow::{Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_nn::loss::cross_entropy;
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarMap};

use crate::options::Options;
use crate::progress::Progress;
use crate::sample::sample;
use crate::text::Text;
use crate::training::{BALANCE_WEIGHT, BETA2, LOSS_SCALE, MAX_GRAD_NORM, Outcome, learning_rate};
use crate::weights;
use model::Model;

pub fn train(options: &Options, text: &Text, device: &Device) -> Result<Outcome> {
    let variables = VarMap::new();
    let model = Model::new(options, &weights::builder(options, &variables, device)?)?;
    let variables = variables.all_vars();
    let (matrices, rest) = variables.iter().cloned().partition(|v| v.rank() == 2);
    let params = ParamsAdamW {
        beta2: BETA2,
        ..Default::default()
    };
    let undecayed = ParamsAdamW {
        weight_decay: 0.0,
        ..params
    };
    let mut optimizers = [AdamW::new(matrices, params)?, AdamW::new(rest, undecayed)?];

    let mut progress = Progress::new(options, 1)?;
    for step in 1..=options.steps {
        let batch = text.training_batches(options, step, device)?.remove(0);
        let (logits, balance_losses) = model.forward(&batch.inputs)?;
        let loss = cross_entropy(&logits, &batch.targets)?;
        let add = |total: Tensor, term: Tensor| total + (term * BALANCE_WEIGHT)?;
        let total = balance_losses.into_iter().try_fold(loss.clone(), add)?;
        let mut gradients = (total * LOSS_SCALE)?.backward()?;
        let loss = loss.to_scalar::<f32>()?;
        ensure!(loss.is_finite(), "the loss became {loss} at step {step}");
        unscale_and_clip(&variables, &mut gradients)?;
        for optimizer in &mut optimizers {
            optimizer.set_learning_rate(learning_rate(step, options.steps));
            optimizer.step(&gradients)?;
        }
        progress.step(step, loss);
    }
    let tokens_per_second = progress.finish();

    let logits = |bytes: &Tensor| Ok(model.forward(bytes)?.0);
    let held_out = text.validation_batch(options.validation.into(), device)?;
    let loss = cross_entropy(&logits(&held_out.inputs)?, &held_out.targets)?;
    Ok(Outcome {
        sample: sample(logits, text.prompt(), options, device)?,
        tokens_per_second,
        validation_loss: loss.to_scalar()?,
    })
}

/// candle-fused's optimizer does this by itself.
fn unscale_and_clip(variables: &[Var], gradients: &mut GradStore) -> candle_core::Result<()> {
    let found: Vec<_> = variables
        .iter()
        .filter_map(|v| Some((v, gradients.get(v)?.detach())))
        .collect();
    let squares = found.iter().map(|(_, gradient)| gradient.sqr()?.sum_all());
    let squares = Tensor::stack(&squares.collect::<candle_core::Result<Vec<_>>>()?, 0)?;
    let norm = squares
        .to_vec1::<f32>()?
        .into_iter()
        .map(f64::from)
        .sum::<f64>()
        .sqrt()
        / LOSS_SCALE;
    let factor = (MAX_GRAD_NORM / (norm + 1e-6)).min(1.0) / LOSS_SCALE;
    for (variable, gradient) in found {
        gradients.insert(variable, (gradient * factor)?);
    }
    Ok(())
}
