//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use clap::{Parser, ValueEnum, value_parser};

/// Trains a small byte-level transformer on candle-fused's operators.
#[derive(Parser)]
pub struct Options {
    /// A file to train on, in any encoding [default: this crate's own manual and source]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Optimizer steps in the whole run
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u32).range(1..))]
    pub steps: u32,
    /// Sequences in each batch
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    pub batch: u16,
    /// Batches in each step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub accumulate: u16,
    /// Where to train; cuda needs `--features cuda`
    #[arg(long, default_value = if cfg!(feature = "cuda") { "cuda" } else { "cpu" })]
    device: DeviceKind,
    /// The dtype of activations and matrices; the optimizer keeps f32 copies
    #[arg(long, default_value = "f32")]
    pub dtype: Precision,
    /// The normalisation
    #[arg(long, default_value = "rms")]
    pub norm: NormKind,
    /// Make each feed-forward network a mixture of this many experts, two for each byte
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub experts: Option<u16>,
    /// The share of each sublayer's output to drop
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    pub dropout: f32,
    /// Compute each block again in the backward pass, instead of keeping its activations
    #[arg(long)]
    pub checkpoint: bool,
    /// Write the run to this file: after its first step, every 500 steps, and at its end
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,
    /// Go on with a saved run; give its other flags again
    #[arg(long, value_name = "FILE")]
    pub resume: Option<PathBuf>,
    /// Stop after this step, to resume later
    #[arg(long, value_name = "STEP", requires = "save")]
    pub until: Option<u32>,
    /// Start a new run from the weights of a saved one
    #[arg(long, value_name = "FILE")]
    pub init: Option<PathBuf>,
    /// Freeze those weights, and train adapters of this rank on the attention layers
    #[arg(long, value_name = "RANK", requires = "init", value_parser = value_parser!(u16).range(1..))]
    pub lora: Option<u16>,
    /// Train the same model, from the same weights kept in f32, on stock candle's ops
    #[arg(long, conflicts_with_all = ["accumulate", "dropout", "checkpoint", "save", "resume", "lora"])]
    pub stock: bool,
    /// How many bytes to write after the prompt, once training is done
    #[arg(long, value_name = "BYTES", default_value_t = 224)]
    pub sample: u16,
    /// The most held-out sequences to score
    #[arg(long, value_name = "SEQUENCES", default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    pub validation: u16,
    /// Seeds the weights, the batches, dropout and the sample
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceKind {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::F16 => Self::F16,
            Precision::Bf16 => Self::BF16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum NormKind {
    /// RMSNorm, fused with the residual add
    Rms,
    /// LayerNorm
    Layer,
    /// RMSNorm, and PolyNorm in place of SiLU
    Poly,
}

impl Options {
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.experts.is_none() || self.norm != NormKind::Poly,
            "--experts have SiLU gates, so they do not go with --norm poly"
        );
        ensure!(
            (0.0..1.0).contains(&self.dropout),
            "--dropout must be at least 0 and below 1"
        );
        let place = |path: &Option<PathBuf>| path.as_ref()?.canonicalize().ok();
        if let Some(save) = place(&self.save) {
            ensure!(
                place(&self.text).as_ref() != Some(&save),
                "--save would replace the --text file"
            );
            let needs_init = self.lora.is_some() && place(&self.init) == Some(save);
            ensure!(
                !needs_init,
                "--save would replace the --init file, which the adapters need"
            );
        }
        Ok(())
    }

    pub fn device(&self) -> Result<Device> {
        match self.device {
            DeviceKind::Cpu => Ok(Device::Cpu),
            DeviceKind::Cuda => {
                ensure!(
                    cfg!(feature = "cuda"),
                    "--device cuda needs a build with `--features cuda`"
                );
                Device::new_cuda(0).context("cannot open the GPU")
            }
        }
    }
}
