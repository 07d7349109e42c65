//! The command line.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_fused::optim::StatePrecision;
use candle_fused::{Fp8Format, Fp8Options, Nf4Options};
use clap::{Parser, ValueEnum};

/// As a data file, standard input.
pub const STDIN: &str = "-";
/// PEFT's name for every linear layer but the output layer.
const ALL_LINEAR: &str = "all-linear";
/// Counting the steps packs every epoch once.
const MAX_EPOCHS: f64 = 1e4;

/// Fine-tunes a causal language model, and saves it for transformers or PEFT.
#[derive(Debug, Parser)]
#[command(name = "finetune")]
pub struct Options {
    /// A text, or records in JSON Lines, JSON, CSV, TSV or Parquet; - for standard input
    #[arg(long, value_name = "FILE", required_unless_present = "resume")]
    pub data: Option<PathBuf>,
    /// A Hugging Face name, a folder with config.json, tokenizer.json and safetensors weights, or an adapter's folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M")]
    pub model: String,
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long)]
    pub revision: Option<String>,
    /// What the revision came to when the run began
    #[arg(long, hide = true)]
    pub commit: Option<String>,
    /// Where the model or adapter goes, with the metrics and what --resume needs. Without it nothing is saved
    #[arg(long, value_name = "FOLDER")]
    pub output: Option<PathBuf>,
    /// Continue the run in --output, with its own flags for those that are left out
    #[arg(long, requires = "output")]
    pub resume: bool,
    /// Train new weights. --model may then be a configuration file, and without a tokenizer bytes are tokens
    #[arg(long, conflicts_with = "lora")]
    pub random_init: bool,
    /// Accept a field of config.json that this program does not know
    #[arg(long, value_name = "NAME")]
    pub ignore_field: Vec<String>,

    /// Of the data files [default: their extension's]
    #[arg(long, ignore_case = true, help_heading = "Data")]
    pub format: Option<Format>,
    /// Keep the start of a prompt or conversation that does not fit, instead of refusing it
    #[arg(long, help_heading = "Data")]
    pub truncate: bool,
    /// A Jinja file to use, and to save, in place of the model's chat template
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    pub chat_template: Option<PathBuf>,
    /// For a chat template that writes the date [default: now]
    #[arg(long, value_name = "YYYY-MM-DD", help_heading = "Data")]
    pub date: Option<jiff::civil::DateTime>,
    /// Records held out at random, or sequences from a text's end [default: a tenth, from 1 to 32]
    #[arg(long, value_name = "COUNT", help_heading = "Data")]
    pub validation: Option<usize>,
    /// Validate on this file, and hold nothing out
    #[arg(
        long,
        value_name = "FILE",
        conflicts_with = "validation",
        help_heading = "Data"
    )]
    pub eval_data: Option<PathBuf>,
    /// Do not shuffle
    #[arg(long, help_heading = "Data")]
    pub in_order: bool,

    /// Train adapters of this rank, and freeze the rest
    #[arg(long, value_name = "RANK", help_heading = "LoRA")]
    pub lora: Option<NonZeroUsize>,
    /// The adapters' scale is this over their rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", help_heading = "LoRA")]
    pub lora_alpha: Option<f64>,
    /// The probability that an element of an adapter's input is dropped [default: 0, or a loaded adapter's]
    #[arg(long, value_name = "P", help_heading = "LoRA")]
    pub lora_dropout: Option<f32>,
    /// The layers that get adapters, such as q_proj,v_proj [default: all-linear]
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        help_heading = "LoRA"
    )]
    pub lora_targets: Vec<String>,
    /// Keep the frozen layers in 4 bits (QLoRA). A model that bitsandbytes has quantised needs no flag
    #[arg(long, alias = "quantise", value_name = "FORMAT", conflicts_with_all = ["random_init", "fp8"], help_heading = "LoRA")]
    pub quantize: Option<Quantisation>,
    /// Keep the scales of --quantize in f32, as transformers does by default
    #[arg(long, help_heading = "LoRA")]
    pub no_double_quant: bool,
    /// Also save a whole model with the adapters added in, to `merged` in --output
    #[arg(long, requires = "output", help_heading = "LoRA")]
    pub merge: bool,

    /// Optimizer steps in the whole run [default: 100]
    #[arg(long, help_heading = "Training")]
    pub steps: Option<usize>,
    /// Passes over the data, in place of --steps
    #[arg(long, conflicts_with = "steps", help_heading = "Training")]
    pub epochs: Option<f64>,
    /// Sequences in a batch [default: 4, or fewer where --sequence has grown past 1024]
    #[arg(long, help_heading = "Training")]
    pub batch: Option<NonZeroUsize>,
    /// Tokens in a sequence [default: 256, or enough for the longest record]
    #[arg(long, help_heading = "Training")]
    pub sequence: Option<NonZeroUsize>,
    /// Batches in a step, for each rank that the run begins with
    #[arg(long, default_value = "1", help_heading = "Training")]
    pub accumulate: NonZeroUsize,
    #[arg(long, default_value = "adamw", help_heading = "Training")]
    pub optimizer: OptimizerKind,
    /// Of the optimizer's moments. Below f32 there are no master weights, and rounding is stochastic
    #[arg(
        long,
        value_name = "PRECISION",
        default_value = "f32",
        help_heading = "Training"
    )]
    pub optimizer_state: State,
    /// The highest learning rate [default: 1e-4, or 5e-4 for adapters]
    #[arg(long, help_heading = "Training")]
    pub lr: Option<f64>,
    /// How the learning rate falls after the warm-up
    #[arg(long, default_value = "cosine", help_heading = "Training")]
    pub schedule: Decay,
    /// Steps over which the learning rate rises [default: a twentieth of them]
    #[arg(long, value_name = "STEPS", help_heading = "Training")]
    pub warmup: Option<usize>,
    /// Decoupled, and for matrices alone
    #[arg(long, default_value_t = 0.01, help_heading = "Training")]
    pub weight_decay: f64,
    /// The largest norm of all gradients together; 0 for no clipping
    #[arg(long, default_value_t = 1.0, help_heading = "Training")]
    pub clip: f64,
    /// For the data's order, what is held out, new weights and samples
    #[arg(long, default_value_t = 0, help_heading = "Training")]
    pub seed: u64,

    /// [default: cuda in a build with that feature, otherwise cpu]
    #[arg(long, help_heading = "Hardware")]
    pub device: Option<DeviceKind>,
    /// Of weights and activations [default: bf16 on a GPU that has it, f16 on others, f32 on cpu]
    #[arg(long, help_heading = "Hardware")]
    pub dtype: Option<Precision>,
    /// Multiply in FP8 in the layers that are large enough to gain. A GPU needs compute capability 8.9
    #[arg(long, help_heading = "Hardware")]
    pub fp8: bool,
    /// The gradients' format under --fp8 [default: e4m3]
    #[arg(long, value_name = "FORMAT", help_heading = "Hardware")]
    pub fp8_gradients: Option<GradientFormat>,
    /// Keep only each layer's input, which saves memory and costs time
    #[arg(long, help_heading = "Hardware")]
    pub checkpointing: bool,
    /// --checkpointing, with those inputs in the host's memory, for long sequences
    #[arg(long, help_heading = "Hardware")]
    pub offload: bool,
    /// Never record a small batch's passes as a CUDA graph, which is faster but holds its own memory
    #[arg(long, help_heading = "Hardware")]
    pub no_replay: bool,
    /// For comparison: candle's own backward(), and no CUDA graph
    #[arg(long, help_heading = "Hardware")]
    pub plain_backward: bool,

    /// Save to --output this often and at the end
    #[arg(
        long,
        value_name = "STEPS",
        default_value = "500",
        help_heading = "Progress"
    )]
    pub save_every: NonZeroUsize,
    /// Validate this often, and keep the best model as `best` in --output [default: validate at each save]
    #[arg(long, value_name = "STEPS", help_heading = "Progress")]
    pub eval_every: Option<NonZeroUsize>,
    /// Stop after this step, to resume later
    #[arg(long, value_name = "STEP", help_heading = "Progress")]
    pub until: Option<usize>,
    /// What the samples continue, or answer with chat data [default: the start of the data]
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

    #[arg(skip)]
    pub former: FormerShape,
    /// The batches in a step, of all ranks together.
    #[arg(skip)]
    pub step_batches: usize,
}

/// What a run of format version 1 had. Whole records may need other values, so these are only defaults.
#[derive(Debug, Default)]
pub struct FormerShape {
    pub sequence: Option<usize>,
    pub validation: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    /// JSON Lines, or one array
    #[value(aliases = ["jsonl", "jsonlines", "ndjson"])]
    Json,
    Csv,
    Tsv,
    Parquet,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Decay {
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
    /// With loss scaling
    F16,
    F32,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum OptimizerKind {
    Adamw,
    /// With AdamW for the embedding, the LM head and vectors. AdamW's --lr suits it too
    Muon,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Quantisation {
    Nf4,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum State {
    F32,
    Bf16,
    /// Block-wise
    #[value(name = "8bit")]
    Int8,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum GradientFormat {
    E4m3,
    E5m2,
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
        let epochs = self.epochs.unwrap_or(1.0);
        ensure!(
            epochs > 0.0 && epochs <= MAX_EPOCHS,
            "--epochs must be above 0 and at most {MAX_EPOCHS}, not {epochs}"
        );
        let dropout = self.lora_dropout.unwrap_or(0.0);
        ensure!(
            (0.0..1.0).contains(&dropout),
            "--lora-dropout must be at least 0 and below 1, not {dropout}"
        );
        // clap cannot check these, since --lora may come from the run that is resumed.
        ensure!(
            self.lora.is_some() || (self.lora_alpha.is_none() && self.lora_targets.is_empty()),
            "--lora-alpha and --lora-targets need --lora"
        );
        ensure!(
            self.fp8 || self.fp8_gradients.is_none(),
            "--fp8-gradients needs --fp8"
        );
        ensure!(
            self.quantize.is_some() || !self.no_double_quant,
            "--no-double-quant needs --quantize"
        );
        let [size, sequence] =
            [self.batch, self.sequence].map(|given| given.map_or(1, NonZeroUsize::get));
        self.check_step(size, sequence)?;

        self.data()?;
        let is_piped = |path: &&PathBuf| *path == Path::new(STDIN);
        ensure!(
            self.data
                .iter()
                .chain(&self.eval_data)
                .filter(is_piped)
                .count()
                < 2,
            "--data and --eval-data cannot both be standard input"
        );
        for path in self.inputs() {
            ensure!(path.exists(), "there is no file {}", path.display());
        }
        Ok(())
    }

    /// Ranks that shared a pipe would each get a part of it.
    pub fn check_rereadable(&self) -> Result<()> {
        for path in self.data.iter().chain(&self.eval_data) {
            ensure!(
                path != Path::new(STDIN) && path.is_file(),
                "every rank reads all the data, so {} must be a file, not a pipe",
                path.display()
            );
        }
        Ok(())
    }

    pub fn check_step(&self, size: usize, sequence: usize) -> Result<()> {
        let tokens = [sequence, self.accumulate.get()]
            .into_iter()
            .try_fold(size, usize::checked_mul);
        ensure!(
            tokens.is_some_and(|tokens| tokens < 1 << 31),
            "--batch, --sequence and --accumulate make a step of 2^31 tokens or more"
        );
        Ok(())
    }

    pub fn data(&self) -> Result<&Path> {
        (self.data.as_deref()).context("the run does not record where its data is: pass --data")
    }

    /// The files that flags name to be read, apart from the model's.
    pub fn inputs(&self) -> impl Iterator<Item = &Path> {
        let named = [&self.data, &self.eval_data, &self.chat_template]
            .into_iter()
            .flatten();
        named
            .map(PathBuf::as_path)
            .filter(|path| *path != Path::new(STDIN))
    }

    pub fn fp8(&self) -> Option<Fp8Options> {
        let usual = self.fp8.then(Fp8Options::new)?;
        Some(match self.fp8_gradients {
            Some(GradientFormat::E4m3) => usual.with_gradient_format(Fp8Format::E4M3),
            Some(GradientFormat::E5m2) => usual.with_gradient_format(Fp8Format::E5M2),
            None => usual,
        })
    }

    pub fn nf4(&self) -> Option<Nf4Options> {
        self.quantize
            .map(|_| Nf4Options::new().with_double_quantisation(!self.no_double_quant))
    }

    pub fn state_precision(&self) -> StatePrecision {
        match self.optimizer_state {
            State::F32 => StatePrecision::F32,
            State::Bf16 => StatePrecision::BF16,
            State::Int8 => StatePrecision::Int8,
        }
    }

    pub fn lora_alpha(&self) -> f64 {
        let rank = self.lora.map_or(0, NonZeroUsize::get);
        self.lora_alpha.unwrap_or(2.0 * rank as f64)
    }

    /// `all` are the model's layers that can have adapters.
    pub fn lora_targets<'a>(&'a self, all: &[&'a str]) -> Vec<&'a str> {
        let given = self.lora_targets.iter().map(String::as_str);
        let mut names: Vec<&str> = given.filter(|name| *name != ALL_LINEAR).collect();
        if names.is_empty() || names.len() < self.lora_targets.len() {
            names.retain(|name| !all.contains(name));
            names.extend(all);
        }
        names
    }
}
