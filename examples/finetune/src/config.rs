//! A model's config.json, with transformers' defaults.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_fused::Activation;
use candle_fused::sublayer::{GatedMlpConfig, SelfAttentionConfig};
use serde_json::{Map, Value};

use crate::fields::Fields;
use crate::rope::Rope;
use crate::source::read_json;

/// They change neither the loss nor its gradients.
const HARMLESS: [&str; 13] = [
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "dtype",
    "is_llama_config",
    "output_attentions",
    "output_hidden_states",
    "pretraining_tp",
    "return_dict",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "use_cache",
];

/// Marks a saved model that was trained without a tokenizer.
pub const READS_BYTES: &str = "tokens_are_bytes";

pub struct Config {
    /// As it was read.
    pub json: Map<String, Value>,
    pub vocab_size: usize,
    pub attention: SelfAttentionConfig,
    pub mlp: GatedMlpConfig,
    pub activation: Activation,
    /// One for each layer.
    pub windows: Vec<Option<usize>>,
    pub rope: Rope,
    pub most_positions: Option<usize>,
    pub is_tied: bool,
    /// Of new weights.
    pub deviation: f32,
    pub end_tokens: Vec<u32>,
    pub padding_token: Option<usize>,
    pub reads_bytes: bool,
}

impl Config {
    pub fn read(path: &Path, ignored: &[String]) -> Result<Self> {
        Self::parse(read_json(path)?, ignored).with_context(|| path.display().to_string())
    }

    /// The most tokens that the model takes at once.
    pub fn context(&self) -> usize {
        self.most_positions.unwrap_or(usize::MAX)
    }

    pub fn parse(json: Map<String, Value>, ignored: &[String]) -> Result<Self> {
        let mut fields = Fields(json.clone());
        let family: String = fields.require("model_type")?;
        ensure!(
            ["llama", "mistral", "qwen2"].contains(&&*family),
            "`model_type` is {family}, and only llama, mistral and qwen2 are supported"
        );
        let mut size = |name| fields.require(name).map(NonZeroUsize::get);
        let (vocab_size, layers) = (size("vocab_size")?, size("num_hidden_layers")?);
        let (hidden, inner) = (size("hidden_size")?, size("intermediate_size")?);
        let heads = size("num_attention_heads")?;
        let kv_heads = match &*family {
            "llama" => fields.take("num_key_value_heads")?.unwrap_or(heads),
            _ => size("num_key_value_heads")?,
        };
        let eps = fields.take("rms_norm_eps")?.unwrap_or(1e-6);
        let mut attention = SelfAttentionConfig::new(hidden, heads, kv_heads, eps);
        let mut mlp = GatedMlpConfig::new(hidden, inner, eps);
        attention.head_size = fields.take("head_dim")?.unwrap_or(attention.head_size);
        if family == "llama" {
            let bias = fields.take("attention_bias")?.unwrap_or(false);
            attention = attention.with_qkv_bias(bias).with_output_bias(bias);
            mlp.bias = fields.take("mlp_bias")?.unwrap_or(false);
        }
        attention.qkv_bias |= family == "qwen2";

        fields.expect("attention_dropout", 0.0)?;
        for switch in [
            "attention_bias",
            "mlp_bias",
            "rope_interleaved",
            "use_mrope",
        ] {
            fields.expect(switch, false)?;
        }
        let end_tokens = match fields.take::<Value>("eos_token_id")? {
            Some(Value::Array(several)) => several,
            one => one.into_iter().collect(),
        };
        let config = Self {
            vocab_size,
            attention,
            mlp,
            activation: fields.take("hidden_act")?.unwrap_or(Activation::Silu),
            windows: windows(&mut fields, &family, layers)?,
            rope: Rope::take(&mut fields, ignored)?,
            most_positions: fields.take("max_position_embeddings")?,
            is_tied: fields.take("tie_word_embeddings")?.unwrap_or(false),
            deviation: fields.take("initializer_range")?.unwrap_or(0.02),
            end_tokens: serde_json::from_value(end_tokens.into()).context("`eos_token_id`")?,
            // PyTorch counts a negative one from the end.
            padding_token: (fields.take::<isize>("pad_token_id")?).map(|id| {
                if id < 0 {
                    vocab_size.wrapping_add_signed(id)
                } else {
                    id as usize
                }
            }),
            reads_bytes: fields.take(READS_BYTES)?.unwrap_or(false),
            json,
        };
        fields.0.retain(|name, _| !HARMLESS.contains(&&**name));
        fields.finish(ignored)?;
        Ok(config)
    }
}

fn windows(fields: &mut Fields, family: &str, layers: usize) -> Result<Vec<Option<usize>>> {
    if family == "llama" {
        return Ok(vec![None; layers]);
    }
    let window = match fields.0.contains_key("sliding_window") {
        true => fields.take("sliding_window")?,
        false => Some(4096),
    };
    if family == "mistral" {
        return Ok(vec![window; layers]);
    }
    let is_used = fields.take("use_sliding_window")?.unwrap_or(false);
    let (window, first) = (
        window.filter(|_| is_used),
        fields.take("max_window_layers")?.unwrap_or(28),
    );
    let Some(kinds) = fields.take::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|i| window.filter(|_| i >= first)).collect());
    };
    let count = kinds.len();
    ensure!(
        count == layers,
        "`layer_types` has {count} of {layers} layers"
    );
    let of_kind = |kind: String| match &*kind {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        _ => bail!("`layer_types` has {kind}, which is not supported with these settings"),
    };
    kinds.into_iter().map(of_kind).collect()
}
