//! Direct preference optimisation with LoRA. The reference model is the same weights with the adapters
//! switched off. docs/decoder.md walks through it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fused::decoder::{Decoder, DecoderConfig};
use candle_fused::{
    AdamW, LoraConfig, Optimizer, Pretrained, VarMap, no_grad, ops, without_adapters,
};
use clap::Parser;
use serde::Deserialize;
use tokenizers::Tokenizer;

/// A target that has no log-probability.
const IGNORED: u32 = u32::MAX;

#[derive(Parser)]
#[command(about = "Tunes a language model on preferences with DPO, and saves a LoRA adapter.")]
struct Options {
    /// A folder with config.json, tokenizer.json and safetensors weights.
    model: PathBuf,
    /// JSON Lines, each with the texts "prompt", "chosen" and "rejected".
    pairs: PathBuf,
    /// The folder for the adapter.
    output: PathBuf,
    #[arg(long, default_value_t = 100)]
    steps: usize,
    /// How strongly the model is held to its reference.
    #[arg(long, default_value_t = 0.1)]
    beta: f64,
    #[arg(long, default_value_t = 5e-5)]
    lr: f64,
}

#[derive(Deserialize)]
struct Pair {
    prompt: String,
    chosen: String,
    rejected: String,
}

/// The inputs and the targets, with the chosen answer in the first row and the rejected in the second.
fn encode(pair: &Pair, tokenizer: &Tokenizer, model: &Decoder) -> Result<[Tensor; 2]> {
    let ids = |text: &str| {
        tokenizer
            .encode(text, true)
            .map(|all| all.get_ids().to_vec())
            .map_err(Error::from_boxed)
    };
    let prompt = ids(&pair.prompt)?;
    let mut rows = Vec::new();
    for answer in [&pair.chosen, &pair.rejected] {
        // A token may span the end of the prompt, so the two are encoded together.
        let mut row = ids(&format!("{}{answer}", pair.prompt))?;
        row.extend(model.config().eos_token_ids.first());
        rows.push(row);
    }
    let width = rows[0].len().max(rows[1].len());
    ensure!(width > 1, "it has no text");
    let (mut inputs, mut targets) = (Vec::new(), Vec::new());
    for row in &rows {
        let shared = row
            .iter()
            .zip(&prompt)
            .take_while(|(own, other)| own == other)
            .count();
        inputs.extend((0..width - 1).map(|at| row.get(at).copied().unwrap_or(0)));
        targets.extend((1..width).map(|at| {
            row.get(at)
                .copied()
                .filter(|_| at >= shared)
                .unwrap_or(IGNORED)
        }));
    }
    let upload = |ids| Tensor::from_vec(ids, (2, width - 1), model.head().device());
    Ok([upload(inputs)?, upload(targets)?])
}

/// How much more than the reference the model prefers the chosen answer, in nats.
fn margin(model: &Decoder, [tokens, targets]: &[Tensor; 2]) -> Result<Tensor> {
    let inputs = model.inputs(tokens)?;
    let log_probs = || model.log_probs(&inputs, targets)?.sum(1);
    let reference = no_grad(|| without_adapters(log_probs))?;
    let gains = (log_probs()? - reference)?;
    Ok((gains.get(0)? - gains.get(1)?)?)
}

fn read_pairs(options: &Options, model: &Decoder) -> Result<Vec<[Tensor; 2]>> {
    let tokenizer = Tokenizer::from_file(options.model.join("tokenizer.json"));
    let tokenizer = tokenizer
        .map_err(Error::from_boxed)
        .context("tokenizer.json")?;
    let text =
        fs::read_to_string(&options.pairs).with_context(|| options.pairs.display().to_string())?;
    let pairs = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    let encoded = pairs.zip(1..).map(|(pair, number)| {
        let pair = pair
            .map_err(Error::from)
            .and_then(|pair| encode(&pair, &tokenizer, model));
        pair.with_context(|| format!("pair {number}"))
    });
    encoded.collect()
}

/// Returns each step's loss.
fn tune(options: &Options, device: &Device) -> Result<Vec<f32>> {
    candle_fused::set_seed(0);
    let (config, variables) = (DecoderConfig::open(&options.model)?, VarMap::new());
    let adapters = LoraConfig::new(8, config.lora_targets()).with_alpha(16.0);
    let weights = Pretrained::open(&options.model)?.with_lora(adapters)?;
    let dtype = if device.is_cuda() && device.supports_bf16() {
        DType::BF16
    } else {
        DType::F32
    };
    let model = Decoder::new(&config, weights.var_builder(&variables, dtype, device)?)?;
    let pairs = read_pairs(options, &model)?;
    ensure!(
        !pairs.is_empty(),
        "{} has no pairs",
        options.pairs.display()
    );
    fs::create_dir_all(&options.output).context("cannot make the output folder")?;

    let (mut optimizer, mut losses) =
        (AdamW::new_lr(variables.all_vars(), options.lr)?, Vec::new());
    for (step, pair) in pairs.iter().cycle().take(options.steps).enumerate() {
        let loss = ops::log_sigmoid(&(margin(&model, pair)? * options.beta)?)?.neg()?;
        optimizer.backward_step(&loss)?;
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
fn the_saved_adapter_prefers_the_chosen_answers() -> Result<()> {
    let (data, folder) = (
        PathBuf::from("examples/finetune/tests/data"),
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
        pairs: folder.path().join("pairs.jsonl"),
        output: folder.path().join("adapter"),
        steps: 40,
        beta: 0.1,
        lr: 0.003,
    };
    let pairs = r#"{"prompt": "2+2=", "chosen": "4", "rejected": "22"}
        {"prompt": "Say yes: ", "chosen": "yes, gladly", "rejected": "no"}"#;
    fs::write(&options.pairs, pairs)?;
    let device = &Device::cuda_if_available(0)?;
    // New adapters change nothing, so the model starts as its reference.
    approx::assert_abs_diff_eq!(tune(&options, device)?[0], 2f32.ln(), epsilon = 1e-3);

    let weights = Pretrained::open(&options.model)?.with_adapter(&options.output)?;
    let vb = weights.var_builder(&VarMap::new(), DType::F32, device)?;
    let model = Decoder::new(&DecoderConfig::open(&options.model)?, vb)?;
    for pair in read_pairs(&options, &model)? {
        assert!(margin(&model, &pair)?.to_scalar::<f32>()? > 5.0);
    }
    Ok(())
}
