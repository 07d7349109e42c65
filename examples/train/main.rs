//! Trains a small byte-level transformer: `cargo run --release --example train -- --help`.

mod experts;
mod layers;
mod model;
mod options;
#[cfg(test)]
mod tests;
mod text;
mod trainer;
mod weights;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fused::VarMap;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::rngs::StdRng;

use model::{CONTEXT, Model};
use options::Options;
use text::{Batch, Text};
use trainer::Trainer;

const LEARNING_RATE: f64 = 6e-3;
const BALANCE_WEIGHT: f64 = 0.01;
const STEPS_PER_SAVE: u32 = 500;

struct Outcome {
    sample: Vec<u8>,
    tokens_per_second: f64,
    validation_loss: f32,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(outcome) => {
            println!("{}\n", printable(&outcome.sample));
            println!("{:.0} tokens/s", outcome.tokens_per_second);
            println!("validation loss {:.3}", outcome.validation_loss);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<Outcome> {
    options.check()?;
    let (text, device) = (Text::load(options.text.as_deref())?, options.device()?);
    candle_fused::retain_freed_memory(&device)?;
    if options.dropout > 0.0 || options.lora.is_some() {
        candle_fused::set_seed(options.seed);
    }
    let variables = VarMap::new();
    let model = Model::new(options, &weights::builder(options, &variables, &device)?)?;
    let mut trainer = Trainer::new(options, variables, &text)?;
    let steps = trainer.steps() + 1
        ..=options
            .until
            .map_or(options.steps, |until| until.min(options.steps));

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
    let progress = ProgressBar::new(options.steps.into())
        .with_style(style)
        .with_position(trainer.steps().into());
    let (mut start, mut tokens, mut tokens_per_second) = (Instant::now(), 0, 0.0);
    for step in steps.clone() {
        // From the step alone, so that a resumed run gets the same batches.
        let mut rng = StdRng::seed_from_u64(options.seed ^ (u64::from(step) << 32));
        let mut loss = 0.0;
        for _ in 0..options.accumulate {
            let batch = text.training_batch(options.batch.into(), &mut rng, &device)?;
            let (cross_entropy, total) = losses(&model, &batch, true)?;
            trainer.add(&total)?;
            loss += cross_entropy.to_scalar::<f32>()? / f32::from(options.accumulate);
        }
        ensure!(loss.is_finite(), "the loss became {loss} at step {step}");
        trainer.step(learning_rate(step, options.steps))?;
        // The first save shows early whether the file can be written.
        if step % STEPS_PER_SAVE == 0 || [steps.start(), steps.end()].contains(&&step) {
            trainer.save()?;
        }

        tokens += usize::from(options.batch) * usize::from(options.accumulate) * CONTEXT;
        tokens_per_second = tokens as f64 / start.elapsed().as_secs_f64();
        if step == *steps.start() {
            // The first step also loads the kernels.
            (start, tokens) = (Instant::now(), 0);
        }
        let status = format!("loss {loss:.3}  {tokens_per_second:.0} tokens/s");
        if progress.is_hidden() && step % 100 == 0 {
            eprintln!("{step}/{}  {status}", options.steps);
        }
        progress.set_message(status);
        progress.inc(1);
    }
    progress.finish_and_clear();
    if steps.is_empty() {
        trainer.save()?;
    }

    let held_out = text.validation_batch(options.validation.into(), &device)?;
    Ok(Outcome {
        sample: sample(&model, text.prompt(), options, &device)?,
        tokens_per_second,
        validation_loss: losses(&model, &held_out, false)?.0.to_scalar()?,
    })
}

/// The cross entropy, and that with the mixtures' load-balancing losses.
fn losses(model: &Model, batch: &Batch, train: bool) -> candle_core::Result<(Tensor, Tensor)> {
    let (hidden, balance_losses) = model.forward(&batch.inputs, train)?;
    let loss = model.head.loss(&hidden, &batch.targets)?;
    let total = balance_losses
        .iter()
        .try_fold(loss.clone(), |total, term| total + (term * BALANCE_WEIGHT)?)?;
    Ok((loss, total))
}

/// Rises over the first twentieth of the steps, then falls to nearly zero.
fn learning_rate(step: u32, steps: u32) -> f64 {
    let progress = f64::from(step) / (f64::from(steps) + 1.0);
    LEARNING_RATE * (20.0 * progress).min(1.0 - progress)
}

fn sample(model: &Model, prompt: &[u8], options: &Options, device: &Device) -> Result<Vec<u8>> {
    const TEMPERATURE: f64 = 0.7;
    let (mut bytes, rng) = (prompt.to_vec(), &mut StdRng::seed_from_u64(options.seed));
    for _ in 0..options.sample {
        let recent = &bytes[bytes.len().saturating_sub(CONTEXT)..];
        let inputs = Tensor::from_iter(recent.iter().map(|&byte| u32::from(byte)), device)?;
        let last = model
            .forward(&inputs.unsqueeze(0)?, false)?
            .0
            .narrow(0, recent.len() - 1, 1)?;
        let logits = model
            .head
            .forward(&last)?
            .detach()
            .squeeze(0)?
            .to_dtype(DType::F32)?;
        let odds = candle_fused::ops::softmax_last_dim(&(logits / TEMPERATURE)?)?;
        bytes.push(WeightedIndex::new(odds.to_vec1::<f32>()?)?.sample(rng) as u8);
    }
    Ok(bytes)
}

/// Control characters from the model must not reach the terminal.
fn printable(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    text.chars()
        .filter(|c| !c.is_control() || matches!(c, '\n' | '\t'))
        .collect()
}
