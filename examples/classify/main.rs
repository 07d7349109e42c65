//! Trains a small convolutional classifier on shapes that it draws, then evaluates it on new ones.

mod images;
mod model;

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_fused::{AdamW, ModuleT, Optimizer, VarBuilder, VarMap, loss, ops};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use images::SHAPES;
use model::Classifier;

const LEARNING_RATE: f64 = 1e-2;
const TEST_IMAGES: usize = 2000;

/// Trains a small convolutional classifier on generated shapes, then evaluates it.
#[derive(Parser)]
struct Arguments {
    /// Optimizer steps.
    #[arg(long, default_value = "300")]
    steps: NonZeroUsize,
    /// Images in each step.
    #[arg(long, default_value = "64")]
    batch: NonZeroUsize,
    /// The share of features dropped before the last layer.
    #[arg(long, default_value_t = 0.1)]
    dropout: f32,
    /// Decides the images, the initial weights and the dropout masks.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Stay on the CPU even in a build with CUDA.
    #[arg(long)]
    cpu: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let device = if arguments.cpu {
        Device::Cpu
    } else {
        Device::cuda_if_available(0)?
    };
    candle_fused::retain_freed_memory(&device)?;
    candle_fused::set_seed(arguments.seed);
    let mut rng = SmallRng::seed_from_u64(arguments.seed);

    let model = train(&arguments, &mut rng, &device)?;
    let (images, labels) = images::batch(TEST_IMAGES, &mut rng, &device)?;
    let counts = evaluate(&model.folded()?, &images, &labels)?;
    for ((name, _), [right, seen]) in SHAPES.iter().zip(counts) {
        println!("{name:<9} {right:>4} of {seen}");
    }
    println!(
        "accuracy on {TEST_IMAGES} new images: {:.1}%",
        100.0 * accuracy(counts)
    );
    Ok(())
}

fn train(arguments: &Arguments, rng: &mut SmallRng, device: &Device) -> Result<Classifier> {
    let variables = VarMap::new();
    let model = Classifier::new(
        arguments.dropout,
        VarBuilder::from_varmap(&variables, DType::F32, device),
    )?;
    draw_weights(&variables, rng)?;
    // The running statistics are among these, but get no gradient, so the optimizer leaves them.
    let mut optimizer = AdamW::new_lr(variables.all_vars(), LEARNING_RATE)?;

    let steps = arguments.steps.get();
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(steps as u64).with_style(style);
    for step in 0..steps {
        optimizer.set_learning_rate(LEARNING_RATE * (1.0 - step as f64 / steps as f64));
        let (images, labels) = images::batch(arguments.batch.get(), rng, device)?;
        let loss = loss::nll(
            &ops::log_softmax(&model.forward_t(&images, true)?, D::Minus1)?,
            &labels,
        )?;
        optimizer.backward_step(&loss)?;
        let loss = loss.to_scalar::<f32>()?;
        ensure!(loss.is_finite(), "the loss is {loss} at step {step}");
        progress.set_message(format!("loss {loss:.3}"));
        progress.inc(1);
    }
    progress.finish();
    Ok(model)
}

/// candle cannot seed its CPU generator, so what it drew is drawn again here.
fn draw_weights(variables: &VarMap, rng: &mut SmallRng) -> Result<()> {
    let variables = variables.data().lock().expect("no other thread has it");
    for name in [
        "first.weight",
        "depthwise.weight",
        "pointwise.weight",
        "third.weight",
        "head.weight",
        "head.bias",
    ] {
        let variable = &variables[name];
        let fan_in = variable.elem_count() / variable.dim(0)?;
        let scale = if variable.rank() == 1 {
            0.0
        } else {
            (fan_in as f32).sqrt().recip()
        };
        let values =
            (0..variable.elem_count()).map(|_| scale * rng.sample::<f32, _>(StandardNormal));
        variable.set(&Tensor::from_iter(values, variable.device())?.reshape(variable.shape())?)?;
    }
    Ok(())
}

/// For each shape, the images classified rightly, and all that show it.
type Counts = [[usize; 2]; SHAPES.len()];

fn evaluate(model: &Classifier, images: &Tensor, labels: &Tensor) -> Result<Counts> {
    let guesses = model
        .forward_t(images, false)?
        .argmax(D::Minus1)?
        .to_vec1::<u32>()?;
    let mut counts = Counts::default();
    for (guess, label) in guesses.into_iter().zip(labels.to_vec1::<u32>()?) {
        let [right, seen] = &mut counts[label as usize];
        (*right, *seen) = (*right + usize::from(guess == label), *seen + 1);
    }
    Ok(counts)
}

fn accuracy(counts: Counts) -> f64 {
    let total = |k: usize| counts.iter().map(|counts| counts[k]).sum::<usize>() as f64;
    total(0) / total(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_and_folding_changes_nothing() -> Result<()> {
        let (device, mut rng) = (Device::cuda_if_available(0)?, SmallRng::seed_from_u64(0));
        candle_fused::set_seed(0);
        let arguments = Arguments::parse_from(["classify", "--steps", "120", "--batch", "32"]);
        let model = train(&arguments, &mut rng, &device)?;
        let (images, labels) = images::batch(500, &mut rng, &device)?;
        let accuracy = accuracy(evaluate(&model, &images, &labels)?);
        assert!(accuracy > 0.85, "{accuracy}");

        let difference =
            model.forward_t(&images, false)? - model.folded()?.forward_t(&images, false)?;
        assert!(difference?.abs()?.max_all()?.to_scalar::<f32>()? < 1e-3);
        Ok(())
    }
}
