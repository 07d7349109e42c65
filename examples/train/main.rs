//! Trains a small byte-level transformer: `cargo run --release --example train -- --help`.

mod experts;
mod layers;
mod model;
#[cfg(test)]
mod tests;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fused::{AdamW, Optimizer, ParamsAdamW};
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::rngs::StdRng;

use layers::Parameters;
use model::{CONTEXT, Model, NormKind};
use text::{Batch, Text};

const LEARNING_RATE: f64 = 6e-3;
/// Keeps f16 gradients from underflowing. AdamW's steps do not depend on it.
const LOSS_SCALE: f64 = 1024.0;
const BALANCE_WEIGHT: f64 = 0.01;
const SAMPLE_BYTES: usize = 240;

/// Trains a small byte-level transformer on candle-fused's operators.
#[derive(Parser)]
struct Options {
    /// A file to train on, in any encoding [default: this crate's own manual and source]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Optimizer steps
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// Sequences in each step
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// Where to train; cuda needs `--features cuda`
    #[arg(long, default_value = if cfg!(feature = "cuda") { "cuda" } else { "cpu" })]
    device: DeviceKind,
    /// The dtype of activations; weights stay f32
    #[arg(long, default_value = "f32")]
    dtype: Precision,
    /// The normalisation
    #[arg(long, default_value = "rms")]
    norm: NormKind,
    /// Make each feed-forward network a mixture of this many experts, two for each byte
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    experts: Option<u16>,
    /// Train the same model, from the same weights, on stock candle's ops
    #[arg(long)]
    stock: bool,
    /// Seeds the weights, the batches and the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceKind {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    F16,
    Bf16,
}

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
    ensure!(
        options.experts.is_none() || options.norm != NormKind::Poly,
        "--experts have SiLU gates, so they do not go with --norm poly"
    );
    let text = Text::load(options.text.as_deref())?;
    let device = match options.device {
        DeviceKind::Cpu => Device::Cpu,
        DeviceKind::Cuda => {
            ensure!(
                cfg!(feature = "cuda"),
                "--device cuda needs a build with `--features cuda`"
            );
            Device::new_cuda(0).context("cannot open the GPU")?
        }
    };
    candle_fused::retain_freed_memory(&device)?;
    let dtype = match options.dtype {
        Precision::F32 => DType::F32,
        Precision::F16 => DType::F16,
        Precision::Bf16 => DType::BF16,
    };
    let mut parameters = Parameters::new(options.seed, &device);
    let model = Model::new(
        options.norm,
        options.experts.map(usize::from),
        options.stock,
        dtype,
        &device,
        &mut parameters,
    )?;
    let mut optimizer = AdamW::new(
        parameters.variables,
        ParamsAdamW {
            beta2: 0.99,
            ..Default::default()
        },
    )?;
    let mut rng = StdRng::seed_from_u64(options.seed);

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
    let progress = ProgressBar::new(options.steps.into()).with_style(style);
    let (mut start, mut tokens, mut tokens_per_second) = (Instant::now(), 0, 0.0);
    for step in 1..=options.steps {
        let (loss, balance_losses) = losses(
            &model,
            &text.training_batch(options.batch.into(), &mut rng, &device)?,
        )?;
        optimizer.set_learning_rate(learning_rate(step, options.steps));
        let total = balance_losses
            .iter()
            .try_fold(loss.clone(), |total, term| total + (term * BALANCE_WEIGHT)?)?;
        optimizer.backward_step(&(total * LOSS_SCALE)?)?;
        let loss = loss.to_scalar::<f32>()?;
        ensure!(loss.is_finite(), "the loss became {loss} at step {step}");

        tokens += usize::from(options.batch) * CONTEXT;
        tokens_per_second = tokens as f64 / start.elapsed().as_secs_f64();
        if step == 1 {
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

    Ok(Outcome {
        sample: sample(&model, text.prompt(), &mut rng, &device)?,
        tokens_per_second,
        validation_loss: losses(&model, &text.validation_batch(&device)?)?
            .0
            .to_scalar()?,
    })
}

/// The cross entropy, and each mixture's load-balancing loss.
fn losses(model: &Model, batch: &Batch) -> candle_core::Result<(Tensor, Vec<Tensor>)> {
    let (logits, balance_losses) = model.forward(&batch.inputs)?;
    Ok((
        candle_fused::loss::cross_entropy(&logits, &batch.targets)?,
        balance_losses,
    ))
}

/// Rises over the first twentieth of the steps, then falls to nearly zero.
fn learning_rate(step: u32, steps: u32) -> f64 {
    let progress = f64::from(step) / (f64::from(steps) + 1.0);
    LEARNING_RATE * (20.0 * progress).min(1.0 - progress)
}

fn sample(model: &Model, prompt: &[u8], rng: &mut StdRng, device: &Device) -> Result<Vec<u8>> {
    const TEMPERATURE: f64 = 0.7;
    let mut bytes = prompt.to_vec();
    while bytes.len() < SAMPLE_BYTES {
        let recent = &bytes[bytes.len().saturating_sub(CONTEXT)..];
        let inputs = Tensor::from_iter(recent.iter().map(|&byte| u32::from(byte)), device)?;
        let logits = model
            .forward(&inputs.unsqueeze(0)?)?
            .0
            .detach()
            .get(recent.len() - 1)?;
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
