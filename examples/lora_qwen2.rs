//! Tunes candle-transformers' unchanged Qwen2 with LoRA. docs/drop-in.md walks through it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fused::{AdamW, LoraConfig, Optimizer, Pretrained, VarBuilder, VarMap, loss};
use clap::Parser;
use tokenizers::Tokenizer;
// In your project this is the published candle-transformers, after `cargo fused`.
use candle_transformers::models::qwen2::{Config, Model};

#[derive(Parser)]
#[command(about = "Tunes candle-transformers' Qwen2 on a text, and saves a LoRA adapter.")]
struct Options {
    /// A folder with config.json, tokenizer.json and safetensors weights.
    model: PathBuf,
    /// A UTF-8 text.
    text: PathBuf,
    /// The folder for the adapter.
    output: PathBuf,
    #[arg(long, default_value_t = 100)]
    steps: usize,
    /// Tokens in each step.
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    #[arg(long, default_value_t = 3e-4)]
    lr: f64,
}

/// `ModelForCausalLM` gives the last position's logits alone, so the output layer is kept apart.
struct Qwen2 {
    body: Model,
    head: Tensor,
}

impl Qwen2 {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let head = match config.tie_word_embeddings {
            true => "model.embed_tokens.weight",
            false => "lm_head.weight",
        };
        Ok(Self {
            head: vb.get((config.vocab_size, config.hidden_size), head)?,
            body: Model::new(config, vb)?,
        })
    }

    /// Of each token but the first, given those before it.
    fn loss(&mut self, ids: &Tensor) -> Result<Tensor> {
        let len = ids.dim(0)? - 1;
        // The cache would prepend the last step's keys, and keep its graph alive.
        self.body.clear_kv_cache();
        // With a mask of its own, the model would no longer be causal.
        let hidden = self
            .body
            .forward(&ids.narrow(0, 0, len)?.unsqueeze(0)?, 0, None)?;
        let targets = ids.narrow(0, 1, len)?;
        Ok(loss::linear_cross_entropy(
            &hidden.squeeze(0)?,
            &self.head,
            &targets,
        )?)
    }
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Fills in what newer versions of transformers write elsewhere, or as null.
fn read_config(folder: &Path) -> Result<Config> {
    let parse = |text: String| {
        let mut json: serde_json::Map<_, _> = serde_json::from_str(&text)?;
        let moved = json
            .get("rope_parameters")
            .map(|rope| rope["rope_theta"].clone());
        json.entry("rope_theta")
            .or_insert(moved.unwrap_or_default());
        // The model applies its window whatever `use_sliding_window` says.
        if json.get("use_sliding_window") != Some(&true.into()) {
            json.insert("sliding_window".into(), u32::MAX.into());
        }
        serde_json::from_value(json.into())
    };
    parse(read(&folder.join("config.json"))?).context("config.json is not Qwen2's")
}

fn read_tokens(options: &Options, device: &Device) -> Result<Tensor> {
    let tokenizer: Result<Tokenizer, _> = read(&options.model.join("tokenizer.json"))?.parse();
    let text = read(&options.text)?;
    let encoded = tokenizer.and_then(|t| t.encode(text.trim_start_matches('\u{feff}'), false));
    let encoded = encoded
        .map_err(anyhow::Error::from_boxed)
        .context("tokenizer.json")?;
    Ok(Tensor::new(encoded.get_ids(), device)?)
}

/// Returns each step's loss.
fn tune(options: &Options, device: &Device) -> Result<Vec<f32>> {
    let (config, ids) = (read_config(&options.model)?, read_tokens(options, device)?);
    ensure!(ids.dim(0)? > 1, "the text has fewer than two tokens");
    let most = config.max_position_embeddings.min(ids.dim(0)? - 1);
    ensure!(
        (1..=most).contains(&options.tokens),
        "--tokens must be from 1 to {most} for this model and text"
    );
    fs::create_dir_all(&options.output).context("cannot make the output folder")?;

    candle_fused::set_seed(0);
    let adapters = LoraConfig::new(8, ["q_proj", "k_proj", "v_proj", "o_proj"]).with_alpha(16.0);
    let (weights, variables) = (
        Pretrained::open(&options.model)?.with_lora(adapters)?,
        VarMap::new(),
    );
    // The model counts its positions in this dtype, and bf16 is exact only up to 256.
    let mut model = Qwen2::new(
        &config,
        weights.var_builder(&variables, DType::F32, device)?,
    )?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), options.lr)?;

    let (windows, mut losses) = ((ids.dim(0)? - 1) / options.tokens, Vec::new());
    for step in 0..options.steps {
        let loss =
            model.loss(&ids.narrow(0, step % windows * options.tokens, options.tokens + 1)?)?;
        let gradients = loss.backward()?;
        let missing = candle_fused::without_gradient(&variables, &gradients);
        ensure!(missing.is_empty(), "no gradient reaches {missing:?}");
        optimizer.step(&gradients)?;
        losses.push(loss.to_scalar::<f32>()?);
        candle_fused::check_indices(device)?;
        println!("step {step}: loss {:.4}", losses[step]);
    }
    weights.save_adapter(&variables, &options.output)?;
    Ok(losses)
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    candle_fused::retain_freed_memory(&device)?;
    tune(&Options::parse(), &device).map(drop)
}

#[test]
fn the_adapter_learns_and_loads_again() -> Result<()> {
    let (data, folder) = (
        Path::new("examples/finetune/tests/data"),
        tempfile::tempdir()?,
    );
    for file in [
        "qwen2/config.json",
        "qwen2/model.safetensors",
        "tokenizer.json",
    ] {
        fs::copy(
            data.join(file),
            folder.path().join(file.trim_start_matches("qwen2/")),
        )?;
    }
    let options = Options {
        model: folder.path().into(),
        text: data.join("text.txt"),
        output: folder.path().join("adapter"),
        steps: 200,
        tokens: 48,
        lr: 0.01,
    };
    let device = &Device::cuda_if_available(0)?;
    let before = tune(&options, device)?[0];

    let weights = Pretrained::open(&options.model)?.with_adapter(&options.output)?;
    let vb = weights.var_builder(&VarMap::new(), DType::F32, device)?;
    let first_window = read_tokens(&options, device)?.narrow(0, 0, options.tokens + 1)?;
    let after = Qwen2::new(&read_config(&options.model)?, vb)?.loss(&first_window)?;
    assert!(
        after.to_scalar::<f32>()? < 0.8 * before,
        "{before} and {after}"
    );
    Ok(())
}
