//! The command line.

use std::f64::consts::PI;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use clap::{Parser, ValueEnum};

const PROJECTIONS: &str = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj";

/// Fine-tunes a Llama, Mistral or Qwen2 model, and saves it for transformers or PEFT.
#[derive(Debug, Parser)]
pub struct Options {
    /// A UTF-8 text, or a .jsonl file whose lines have "text", or "prompt" and "completion", or "input_ids"
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// A Hugging Face name, or a folder with config.json, tokenizer.json and safetensors weights
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M")]
    pub model: String,
    /// Where the model or adapter goes, with what --resume needs. Without it nothing is saved
    #[arg(long, value_name = "FOLDER")]
    pub output: Option<PathBuf>,
    /// Continue the run in --output
    #[arg(long, requires = "output")]
    pub resume: bool,
    /// Train new weights. --model may then be a configuration file, and without a tokenizer bytes are tokens
    #[arg(long, conflicts_with = "lora")]
    pub random_init: bool,
    /// Accept a field of config.json that this program does not know
    #[arg(long, value_name = "NAME")]
    pub ignore_field: Vec<String>,

    /// Train adapters of this rank, and freeze the rest
    #[arg(long, value_name = "RANK", help_heading = "LoRA")]
    pub lora: Option<NonZeroUsize>,
    /// The adapters' scale is this over their rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", requires = "lora", help_heading = "LoRA")]
    pub lora_alpha: Option<f64>,
    /// The probability that an element of an adapter's input is dropped
    #[arg(
        long,
        value_name = "P",
        default_value_t = 0.0,
        requires = "lora",
        help_heading = "LoRA"
    )]
    pub lora_dropout: f32,
    /// The layers that get adapters
    #[arg(long, value_name = "NAMES", value_delimiter = ',', default_value = PROJECTIONS)]
    #[arg(requires = "lora", help_heading = "LoRA")]
    pub lora_targets: Vec<String>,

    /// Optimizer steps in the whole run
    #[arg(long, default_value_t = 100, help_heading = "Training")]
    pub steps: usize,
    /// Sequences in a batch
    #[arg(long, default_value = "4", help_heading = "Training")]
    pub batch: NonZeroUsize,
    /// Tokens in a sequence
    #[arg(long, default_value = "256", help_heading = "Training")]
    pub sequence: NonZeroUsize,
    /// Batches in a step
    #[arg(long, default_value = "1", help_heading = "Training")]
    pub accumulate: NonZeroUsize,
    /// The highest learning rate [default: 1e-4, or 5e-4 with --lora]
    #[arg(long, help_heading = "Training")]
    pub lr: Option<f64>,
    /// How the learning rate falls after the warm-up
    #[arg(long, default_value = "cosine", help_heading = "Training")]
    pub schedule: Schedule,
    /// Steps over which the learning rate rises [default: a twentieth of them]
    #[arg(long, value_name = "STEPS", help_heading = "Training")]
    pub warmup: Option<usize>,
    /// AdamW's, for matrices alone
    #[arg(long, default_value_t = 0.01, help_heading = "Training")]
    pub weight_decay: f64,
    /// The largest norm of all gradients together; 0 for no clipping
    #[arg(long, default_value_t = 1.0, help_heading = "Training")]
    pub clip: f64,
    /// For the order of the sequences, new weights and samples
    #[arg(long, default_value_t = 0, help_heading = "Training")]
    pub seed: u64,
    /// Do not shuffle the sequences
    #[arg(long, help_heading = "Training")]
    pub in_order: bool,

    /// [default: cuda in a build with that feature, otherwise cpu]
    #[arg(long, help_heading = "Hardware")]
    pub device: Option<DeviceKind>,
    /// Of weights and activations; the optimizer's state is f32 [default: bf16 on cuda, f32 on cpu]
    #[arg(long, help_heading = "Hardware")]
    pub dtype: Option<Precision>,
    /// Keep only each sublayer's input, which saves memory and costs time
    #[arg(long, help_heading = "Hardware")]
    pub checkpointing: bool,
    /// Never record a small batch's passes as a CUDA graph, which is faster but holds its own memory
    #[arg(long, help_heading = "Hardware")]
    pub no_replay: bool,
    /// For comparison: a node for each sublayer, and candle's own backward()
    #[arg(long, help_heading = "Hardware")]
    pub plain_backward: bool,

    /// Sequences held out from the end of the data [default: a tenth, from 1 to 32]
    #[arg(long, value_name = "SEQUENCES", help_heading = "Progress")]
    pub validation: Option<usize>,
    /// Validate, and save to --output, this often and at the end
    #[arg(
        long,
        value_name = "STEPS",
        default_value = "500",
        help_heading = "Progress"
    )]
    pub save_every: NonZeroUsize,
    /// Stop after this step, to resume later
    #[arg(long, value_name = "STEP", help_heading = "Progress")]
    pub until: Option<usize>,
    /// What the samples continue [default: the start of the data]
    #[arg(long, help_heading = "Progress")]
    pub prompt: Option<String>,
    /// The length of the samples before and after; 0 for none
    #[arg(
        long,
        value_name = "TOKENS",
        default_value_t = 48,
        help_heading = "Progress"
    )]
    pub sample: usize,
    /// Write the losses, the speed and the peak memory as JSON
    #[arg(long, value_name = "FILE", help_heading = "Progress")]
    pub report: Option<PathBuf>,
    /// Write the first batch's gradients as safetensors
    #[arg(long, value_name = "FILE", help_heading = "Progress")]
    pub gradients: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Schedule {
    Cosine,
    Linear,
    Constant,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Precision {
    Bf16,
    F32,
}

impl Options {
    pub fn check(&self) -> Result<()> {
        for (flag, value) in [
            ("--lr", self.lr),
            ("--weight-decay", Some(self.weight_decay)),
            ("--clip", Some(self.clip)),
            ("--lora-alpha", self.lora_alpha),
        ] {
            let value = value.unwrap_or(0.0);
            let is_valid = value.is_finite() && value >= 0.0;
            ensure!(
                is_valid,
                "{flag} must be finite and not negative, not {value}"
            );
        }
        let tokens = [self.sequence, self.accumulate]
            .into_iter()
            .try_fold(self.batch, NonZeroUsize::checked_mul);
        ensure!(
            tokens.is_some_and(|tokens| tokens.get() < 1 << 31),
            "--batch, --sequence and --accumulate make a step of 2^31 tokens or more"
        );
        Ok(())
    }

    fn is_on_gpu(&self) -> bool {
        self.device
            .map_or(cfg!(feature = "cuda"), |kind| kind == DeviceKind::Cuda)
    }

    pub fn device(&self) -> Result<Device> {
        if !self.is_on_gpu() {
            return Ok(Device::Cpu);
        }
        let is_built = cfg!(feature = "cuda");
        ensure!(is_built, "--device cuda needs `--features cuda`");
        Device::new_cuda(0).context("cannot open the GPU; --device cpu trains without one")
    }

    pub fn dtype(&self) -> DType {
        match (self.dtype, self.is_on_gpu()) {
            (Some(Precision::Bf16), _) | (None, true) => DType::BF16,
            _ => DType::F32,
        }
    }

    pub fn lora_alpha(&self) -> f64 {
        let rank = self.lora.map_or(0, NonZeroUsize::get);
        self.lora_alpha.unwrap_or(2.0 * rank as f64)
    }

    /// `step` counts from 1. It would reach zero one step after the last.
    pub fn learning_rate(&self, step: usize) -> f64 {
        let highest = self.lr.unwrap_or(self.lora.map_or(1e-4, |_| 5e-4));
        let warmup = self.warmup.unwrap_or(self.steps / 20);
        if step <= warmup {
            return highest * step as f64 / warmup as f64;
        }
        let progress = (step - warmup - 1) as f64 / (self.steps - warmup) as f64;
        highest
            * match self.schedule {
                Schedule::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
                Schedule::Linear => 1.0 - progress,
                Schedule::Constant => 1.0,
            }
    }
}
