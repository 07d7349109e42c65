//! A model's config.json: what all families read alike.

use std::path::Path;

use candle_core::{Error, Result};
use serde_json::Value;

use super::families::Family;
use super::fields::{Fields, Object, invalid};
use super::rope::{Rope, RopeContext};
use crate::nn::activation::Activation;
use crate::nn::moe::MoeConfig;
use crate::nn::sublayer::{GatedMlpConfig, SelfAttentionConfig};

const MOST_LAYERS: usize = 1 << 16;
const QUANTIZATION: &str = "quantization_config";

/// They change neither the loss nor its gradients.
const HARMLESS: [&str; 16] = [
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "cache_implementation",
    "dtype",
    "is_llama_config",
    "output_attentions",
    "output_hidden_states",
    "pretraining_tp",
    "return_dict",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
];

/// Describes a [`Decoder`](super::Decoder). [The module](super) has an example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DecoderConfig {
    /// The number of tokens.
    pub vocab_size: usize,
    /// What all layers' attention shares.
    pub attention: SelfAttentionConfig,
    /// The MLP of the layers without experts.
    pub mlp: GatedMlpConfig,
    /// The longest sequence that the model was made for. The decoder does not enforce it.
    pub max_position_embeddings: Option<usize>,
    /// Whether the embedding is the LM head too.
    pub tie_word_embeddings: bool,
    /// The standard deviation that transformers gives new weights.
    pub initializer_range: f64,
    /// The tokens that end generation.
    pub eos_token_ids: Vec<u32>,
    /// The token whose row of the embedding gets no gradient from a lookup.
    pub pad_token_id: Option<usize>,
    /// The bound of the logits' soft cap.
    pub logit_soft_cap: Option<f64>,
    /// The factor of the routers' balance loss in [`Decoder::loss`](super::Decoder::loss). As in
    /// transformers it is `router_aux_loss_coef` if `output_router_logits` is set, and otherwise 0.
    pub balance_loss_weight: f64,
    /// Whether each layer keeps only its input, and recomputes the rest.
    pub checkpointing: bool,
    /// The same, with those inputs in the host's memory.
    pub offload: bool,
    pub(super) layers: Vec<Layer>,
    pub(super) ropes: Vec<Rope>,
    pub(super) rotary_size: usize,
    pub(super) activation: Activation,
    pub(super) attention_scale: Option<f64>,
    pub(super) attention_soft_cap: Option<f64>,
    pub(super) embedding_scale: Option<f64>,
    /// The experts, with their name in a layer.
    pub(super) moe: Option<(MoeConfig, &'static str)>,
}

/// What may differ from layer to layer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layer {
    pub window: Option<usize>,
    /// Its place among the ropes.
    pub rope: Option<usize>,
    pub has_experts: bool,
}

impl DecoderConfig {
    /// Reads a `config.json`, or the one in a folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() {
            &path.join("config.json")
        } else {
            path
        };
        let read = || Self::from_json(&std::fs::read_to_string(path)?);
        read().map_err(|error| Error::Msg(format!("{}: {error}", path.display())))
    }

    /// Reads a configuration as transformers 4 or 5 wrote it. A field that the decoder does not know,
    /// or cannot honour, is an error that names it.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::from_json_ignoring(text, &[])
    }

    /// [`Self::from_json`], where these unknown fields are known not to change the model.
    pub fn from_json_ignoring(text: &str, ignored: &[&str]) -> Result<Self> {
        let object = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        let object = object.map_err(|error| Error::Msg(error.to_string()))?;
        let mut fields = Fields::new(object, ignored);
        let family = Family::named(&fields.require::<String>("model_type")?)?;
        let defaults: Object =
            serde_json::from_str(family.defaults).map_err(candle_core::Error::wrap)?;
        for (name, value) in defaults {
            fields.left.entry(name).or_insert(value);
        }
        let mut config = Self::of_any_family(&mut fields)?;
        (family.describe)(&mut config, &mut fields)?;
        if config.ropes.is_empty() {
            let context = RopeContext::take(&mut fields, config.max_position_embeddings)?;
            config.ropes.push(context.take_rope(&mut fields)?);
        }
        config
            .ropes
            .iter()
            .try_for_each(|rope| rope.check(config.rotary_size))?;
        for switch in [
            "attention_bias",
            "mlp_bias",
            "rope_interleaved",
            "use_bidirectional_attention",
            "use_mrope",
        ] {
            fields.expect(switch, false)?;
        }
        fields.expect("attention_dropout", 0.0)?;
        if !ignored.contains(&QUANTIZATION) {
            take_quantization(&mut fields)?;
        }
        fields.skip(&HARMLESS);
        fields.finish().map(|()| config)
    }

    /// Turns on [activation checkpointing of whole layers](crate::sublayer::Stack::set_layer_checkpointing).
    #[must_use]
    pub fn with_checkpointing(mut self, checkpointing: bool) -> Self {
        self.checkpointing = checkpointing;
        self
    }

    /// Turns that on too, and [offloads](crate::sublayer::Stack::set_offload) the layers' inputs.
    #[must_use]
    pub fn with_offload(mut self, offload: bool) -> Self {
        self.offload = offload;
        self
    }

    pub(super) fn is_checkpointed(&self) -> bool {
        self.checkpointing || self.offload
    }

    /// The names of the layers that can have LoRA adapters: every projection of the decoder layers, but
    /// for routers and experts.
    pub fn lora_targets(&self) -> Vec<&'static str> {
        let attention: &[&str] = match self.attention.fused_qkv {
            true => &["qkv_proj", "o_proj"],
            false => &["q_proj", "k_proj", "v_proj", "o_proj"],
        };
        let mlp: &[&str] = match self.layers.iter().filter(|layer| layer.has_experts).count() {
            0 if self.mlp.fused_gate_up => &["gate_up_proj", "down_proj"],
            0 => &["gate_proj", "up_proj", "down_proj"],
            // PEFT takes these names for the experts' too.
            _ => &[],
        };
        [attention, mlp].concat()
    }

    fn of_any_family(fields: &mut Fields) -> Result<Self> {
        let (vocab_size, layers) = (
            fields.size("vocab_size")?,
            fields.size("num_hidden_layers")?,
        );
        if layers > MOST_LAYERS {
            return invalid!(
                "`num_hidden_layers` is {layers}, and at most {MOST_LAYERS} are supported"
            );
        }
        let (hidden, inner) = (
            fields.size("hidden_size")?,
            fields.size("intermediate_size")?,
        );
        let heads = fields.size("num_attention_heads")?;
        let kv_heads = fields.take("num_key_value_heads")?.unwrap_or(heads);
        let eps = fields.take("rms_norm_eps")?.unwrap_or(1e-6);
        let mut attention = SelfAttentionConfig::new(hidden, heads, kv_heads, eps);
        attention.head_size = fields.take("head_dim")?.unwrap_or(attention.head_size);
        let ends = match fields.take::<Value>("eos_token_id")? {
            Some(Value::Array(several)) => several,
            one => one.into_iter().collect(),
        };
        // PyTorch counts a negative one from the end.
        let from_start =
            |id: isize| usize::try_from(id).unwrap_or(vocab_size.wrapping_add_signed(id));
        Ok(Self {
            vocab_size,
            attention,
            mlp: GatedMlpConfig::new(hidden, inner, eps),
            max_position_embeddings: fields.take("max_position_embeddings")?,
            tie_word_embeddings: fields.is_set("tie_word_embeddings")?,
            initializer_range: fields.take("initializer_range")?.unwrap_or(0.02),
            eos_token_ids: serde_json::from_value(ends.into())
                .map_err(|error| Error::Msg(format!("`eos_token_id`: {error}")))?,
            pad_token_id: fields.take("pad_token_id")?.map(from_start),
            logit_soft_cap: None,
            balance_loss_weight: 0.0,
            checkpointing: false,
            offload: false,
            layers: vec![
                Layer {
                    window: None,
                    rope: Some(0),
                    has_experts: false
                };
                layers
            ],
            ropes: Vec::new(),
            rotary_size: attention.head_size,
            activation: fields.take("hidden_act")?.unwrap_or(Activation::Silu),
            attention_scale: None,
            attention_soft_cap: None,
            embedding_scale: None,
            moe: None,
        })
    }
}

/// FP8 and NF4 are only how the weights are stored, which [`Pretrained`](crate::Pretrained) takes care of.
fn take_quantization(fields: &mut Fields) -> Result<()> {
    let Some(config) = fields.take::<Value>(QUANTIZATION)? else {
        return Ok(());
    };
    let is_transformed = config["transform_config"]
        .as_object()
        .is_some_and(|all| !all.is_empty());
    match (config["quant_method"].as_str(), config["format"].as_str()) {
        (Some("fp8" | "fbgemm_fp8"), _) => Ok(()),
        (Some("compressed-tensors"), Some("float-quantized")) if !is_transformed => Ok(()),
        (Some("bitsandbytes"), _) => match (
            config["load_in_8bit"] == true,
            config["bnb_4bit_quant_type"].as_str(),
        ) {
            (false, Some("nf4")) => Ok(()),
            (is_8_bit, other) => invalid!(
                "the field `quantization_config` has the method \"bitsandbytes\" in {}, and only its nf4 is supported",
                if is_8_bit {
                    "int8"
                } else {
                    other.unwrap_or("fp4")
                }
            ),
        },
        _ => invalid!(
            "the field `quantization_config` has the method {}, and only plain FP8 and bitsandbytes' NF4 are supported",
            config["quant_method"]
        ),
    }
}
