//! The model: an embedding, a stack of sublayers, a norm and the LM head.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::config::{DecoderConfig, Layer};
use super::tables::Tables;
use super::{DecoderInputs, NAME};
use crate::autograd::mode::detach_under_no_grad;
use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::kernels::cross_entropy::linear_cross_entropy_with;
use crate::kernels::cross_entropy::options::CrossEntropyOptions;
use crate::kernels::head_loss::linear_log_probs_with;
use crate::kernels::head_loss::options::LogProbOptions;
use crate::kernels::index_select::options::EmbeddingOptions;
use crate::kernels::linear::linear;
use crate::kernels::norm::options::RmsNormOptions;
use crate::nn::builder::really_contains;
use crate::nn::embedding::{Embedding, embedding};
use crate::nn::layer_norm::{RmsNorm, rms_norm_with};
use crate::nn::linear::unquantised;
use crate::nn::moe::moe;
use crate::nn::sublayer::{MixtureOfExperts, Stack, gated_mlp, self_attention};

/// A causal language model whose layers are one [`Stack`]. [The module](super) has an example.
#[derive(Clone, Debug)]
pub struct Decoder {
    config: DecoderConfig,
    embedding: Embedding,
    pub(super) layers: Stack,
    pub(super) norm: RmsNorm,
    head: Tensor,
    /// One for each RoPE, and at least one.
    pub(super) tables: Arc<[Tables]>,
}

impl Decoder {
    /// Loads the weights under transformers' names, with any adapters that `vb` has for the
    /// [projections](DecoderConfig::lora_targets).
    pub fn new(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        let (hidden, count) = (config.attention.hidden_size, config.layers.len());
        let mut lookup = EmbeddingOptions::new();
        lookup.padding_idx = config.pad_token_id;
        let embedding = embedding(config.vocab_size, hidden, vb.pp("model.embed_tokens"))?;
        let mut layers = Stack::new();
        layers.set_layer_checkpointing(config.is_checkpointed());
        layers.set_offload(config.offload);
        for (index, layer) in config.layers.iter().enumerate() {
            push_layer(&mut layers, config, layer, vb.pp("model.layers").pp(index))?;
        }
        if really_contains(&vb.pp("model.layers").pp(count), "input_layernorm.weight") {
            let got = format!("more than the {count} layers of `num_hidden_layers`");
            return fail(NAME, "the weights", "fit the configuration", got);
        }
        let head = match config.tie_word_embeddings {
            true => embedding.embeddings().clone(),
            false => match unquantised(hidden, config.vocab_size, vb.pp("lm_head"))? {
                head if head.lora().is_none() => head.weight().clone(),
                _ => return fail(NAME, "lm_head", "have no adapter", "one"),
            },
        };
        let dtype = compute_dtype(vb.dtype());
        let tables = config
            .ropes
            .iter()
            .map(|rope| Tables::new(rope.clone(), config.rotary_size, dtype, vb.device()));
        Ok(Self {
            config: config.clone(),
            embedding: embedding.with_options(lookup),
            layers,
            norm: norm(config, vb.pp("model.norm"))?,
            head,
            tables: tables.collect(),
        })
    }

    /// The configuration that the model was built from.
    pub fn config(&self) -> &DecoderConfig {
        &self.config
    }

    /// The LM head's weight, `[vocabulary, hidden size]`.
    pub fn head(&self) -> &Tensor {
        &self.head
    }

    /// The layers, as for [`Stack::set_gradient_hook`].
    pub fn layers_mut(&mut self) -> &mut Stack {
        &mut self.layers
    }

    /// What the LM head reads, `[batch, tokens, hidden size]`.
    pub fn hidden_states(&self, inputs: &DecoderInputs) -> Result<Tensor> {
        self.norm.forward(
            &self
                .layers
                .forward(&self.embed(&inputs.tokens)?, &inputs.sequences)?,
        )
    }

    /// All logits of these hidden states, after any soft cap, in f32 or f64. The losses do without them.
    pub fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        let logits = linear(hidden_states, &self.head, None)?
            .to_dtype(compute_dtype(hidden_states.dtype()))?;
        match self.config.logit_soft_cap {
            Some(cap) => (logits / cap)?.tanh()? * cap,
            None => Ok(logits),
        }
    }

    /// The mean cross entropy, plus any [balance loss](DecoderConfig::balance_loss_weight).
    ///
    /// `targets` has the token that follows each input, so it is already shifted. -100 and `u32::MAX`
    /// are ignored.
    pub fn loss(&self, inputs: &DecoderInputs, targets: &Tensor) -> Result<Tensor> {
        let (targets, weight) = (
            flat_targets(inputs, targets)?,
            self.config.balance_loss_weight,
        );
        let mut options = CrossEntropyOptions::new();
        (options.soft_cap, options.chunk_rows) = (self.config.logit_soft_cap, self.logit_rows());
        let loss = |hidden: Tensor| {
            linear_cross_entropy_with(&hidden.flatten_to(1)?, &self.head, &targets, &options)
        };
        if weight == 0.0 {
            return loss(self.hidden_states(inputs)?);
        }
        let (x, balance) = self
            .layers
            .forward_with_balance_loss(&self.embed(&inputs.tokens)?, &inputs.sequences)?;
        loss(self.norm.forward(&x)?)? + (balance * weight)?
    }

    /// The log-probability of each of the [`targets`](Self::loss) as `[batch, tokens]`, and 0 for those
    /// that are ignored.
    pub fn log_probs(&self, inputs: &DecoderInputs, targets: &Tensor) -> Result<Tensor> {
        let (flat, hidden) = (
            flat_targets(inputs, targets)?,
            self.hidden_states(inputs)?.flatten_to(1)?,
        );
        let mut options = LogProbOptions::new();
        options.soft_cap = self.config.logit_soft_cap;
        linear_log_probs_with(&hidden, &self.head, &flat, options)?
            .log_probs
            .reshape(targets.shape())
    }

    /// The rows whose logits exist at once, if fewer than usual. Long chunks serve the head's own gradient,
    /// and fill the GPU where the model is narrow.
    pub(super) fn logit_rows(&self) -> Option<usize> {
        let is_wide = self.config.attention.hidden_size >= 3072 && self.head.device().is_cuda();
        (self.config.is_checkpointed() && is_wide && !self.head.track_op()).then_some(1024)
    }

    pub(super) fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = self.embedding.forward(tokens)?;
        match self.config.embedding_scale {
            Some(scale) => (x * scale).map(detach_under_no_grad),
            None => Ok(x),
        }
    }
}

fn flat_targets(inputs: &DecoderInputs, targets: &Tensor) -> Result<Tensor> {
    if targets.dims() != inputs.tokens.dims() {
        let expected = format!("have the tokens' shape, {:?}", inputs.tokens.dims());
        return fail(NAME, "targets", expected, format!("{:?}", targets.dims()));
    }
    targets.flatten_all()
}

fn norm(config: &DecoderConfig, vb: VarBuilder) -> Result<RmsNorm> {
    let options = RmsNormOptions::new(config.mlp.eps).with_unit_offset(config.mlp.unit_offset);
    rms_norm_with(config.mlp.hidden_size, options, vb)
}

/// A builder that still shows a weight's FP8 scale gives the bare codes for that weight.
fn refuse_scales(config: &DecoderConfig, layer: &VarBuilder) -> Result<()> {
    let attention = ["q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"]
        .map(|name| format!("self_attn.{name}"));
    let mlp =
        ["gate_proj", "up_proj", "gate_up_proj", "down_proj"].map(|name| format!("mlp.{name}"));
    let experts = config
        .moe
        .iter()
        .flat_map(|(_, block)| ["down_proj", "w2"].map(|name| format!("{block}.experts.0.{name}")));
    for projection in attention.into_iter().chain(mlp).chain(experts) {
        let vb = layer.pp(projection);
        if let Some(scale) = ["weight_scale", "weight_scale_inv"]
            .into_iter()
            .find(|scale| really_contains(&vb, scale))
        {
            let expected = "have their scales applied, as `Pretrained` does for FP8";
            return fail(
                NAME,
                "the weights",
                expected,
                format!("{}.{scale}", vb.prefix()),
            );
        }
    }
    Ok(())
}

fn push_layer(
    stack: &mut Stack,
    config: &DecoderConfig,
    layer: &Layer,
    vb: VarBuilder,
) -> Result<()> {
    refuse_scales(config, &vb)?;
    let mut attention = self_attention(config.attention, vb.clone())?
        .with_rotary_size(layer.rope.map_or(0, |_| config.rotary_size))?
        .with_tables(layer.rope.unwrap_or(0));
    if let Some(tokens) = layer.window {
        attention = attention.with_sliding_window(tokens)?;
    }
    if let Some(scale) = config.attention_scale {
        attention = attention.with_scale(scale)?;
    }
    if let Some(cap) = config.attention_soft_cap {
        attention = attention.with_soft_cap(cap)?;
    }
    stack.push_attention(attention);

    match config.moe.filter(|_| layer.has_experts) {
        Some((experts, name)) => {
            let norm = norm(config, vb.pp("post_attention_layernorm"))?;
            let sublayer = MixtureOfExperts::new(norm, moe(experts, vb.pp(name))?)?;
            stack.push_moe(sublayer);
        }
        None => {
            let sublayer = gated_mlp(config.mlp, vb)?.with_activation(config.activation)?;
            stack.push_mlp(sublayer);
        }
    }
    Ok(())
}
