//! The self-attention sublayer.

mod kind;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::kind::Call;
use super::node;
use super::passes::{Sublayer, check_norm};
use super::projection::{Projection, check_widths, refuse};
use super::sequences::Sequences;
use crate::backend::check::fail;
use crate::kernels::norm::options::RmsNormOptions;
use crate::kernels::qk_norm::LARGEST_NORMED_HEAD;
use crate::nn::kv_cache::ConcatKvCache;
use crate::nn::layer_norm::{RmsNorm, rms_norm_with};
use crate::nn::linear::Linear;
use kind::{Attention, Heads};

const NAME: &str = "self_attention";

/// Describes a [`SelfAttention`] for [`self_attention`].
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{sublayer, VarBuilder, VarMap, sublayer::SelfAttentionConfig};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let qwen2 = SelfAttentionConfig::new(8, 2, 1, 1e-6).with_qkv_bias(true);
/// sublayer::self_attention(qwen2, vb)?;
/// assert!(variables.data().lock().unwrap().contains_key("self_attn.k_proj.bias"));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SelfAttentionConfig {
    /// The width of the input and output.
    pub hidden_size: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads (GQA). It divides `heads`.
    pub kv_heads: usize,
    /// The width of one head, which must be even for RoPE.
    pub head_size: usize,
    /// The RMSNorm's epsilon.
    pub eps: f64,
    /// Whether `q_proj`, `k_proj` and `v_proj` have biases.
    pub qkv_bias: bool,
    /// Whether `o_proj` has a bias.
    pub output_bias: bool,
    /// Whether `qkv_proj` stands for `q_proj`, `k_proj` and `v_proj`.
    pub fused_qkv: bool,
    /// Whether there are a `q_norm` and a `k_norm`.
    pub qk_norm: bool,
    /// Whether `post_attention_layernorm` follows `o_proj`.
    pub post_norm: bool,
    /// Whether the norms scale by `1 + weight`.
    pub unit_offset: bool,
}

impl SelfAttentionConfig {
    /// As in Llama and Mistral: no biases, and heads that together have the hidden size.
    pub fn new(hidden_size: usize, heads: usize, kv_heads: usize, eps: f64) -> Self {
        Self {
            hidden_size,
            heads,
            kv_heads,
            head_size: hidden_size.checked_div(heads).unwrap_or(0),
            eps,
            qkv_bias: false,
            output_bias: false,
            fused_qkv: false,
            qk_norm: false,
            post_norm: false,
            unit_offset: false,
        }
    }

    /// Sets the width of one head, which configurations call `head_dim`.
    #[must_use]
    pub fn with_head_size(mut self, head_size: usize) -> Self {
        self.head_size = head_size;
        self
    }

    /// Gives `q_proj`, `k_proj` and `v_proj` biases, as in Qwen2.
    #[must_use]
    pub fn with_qkv_bias(mut self, qkv_bias: bool) -> Self {
        self.qkv_bias = qkv_bias;
        self
    }

    /// Gives `o_proj` a bias. For Llama's `attention_bias`, set this and [`Self::with_qkv_bias`].
    #[must_use]
    pub fn with_output_bias(mut self, output_bias: bool) -> Self {
        self.output_bias = output_bias;
        self
    }

    /// Loads one `qkv_proj`, as in Phi-3.
    #[must_use]
    pub fn with_fused_qkv(mut self, fused_qkv: bool) -> Self {
        self.fused_qkv = fused_qkv;
        self
    }

    /// Loads `q_norm` and `k_norm`, as in Qwen3 and Gemma 3.
    #[must_use]
    pub fn with_qk_norm(mut self, qk_norm: bool) -> Self {
        self.qk_norm = qk_norm;
        self
    }

    /// Loads `post_attention_layernorm` as a norm of the output, as in Gemma 2 and 3.
    #[must_use]
    pub fn with_post_norm(mut self, post_norm: bool) -> Self {
        self.post_norm = post_norm;
        self
    }

    /// Makes every norm scale by `1 + weight`, as in Gemma.
    #[must_use]
    pub fn with_unit_offset(mut self, unit_offset: bool) -> Self {
        self.unit_offset = unit_offset;
        self
    }
}

/// `x + o(attention(rope(q(n)), rope(k(n)), v(n)))` with `n = norm(x)`, as one node of the graph.
/// Attention is causal, and by default scaled by `1 / sqrt(head size)`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{sublayer, VarBuilder, VarMap, sublayer::SelfAttentionConfig};
/// # use candle_fused::{sublayer::Sequences, kv_cache::ConcatKvCache};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = sublayer::self_attention(SelfAttentionConfig::new(8, 2, 1, 1e-5), vb)?;
/// let angles = Tensor::zeros((3, 2), DType::F32, &Device::Cpu)?;
/// let sequences = Sequences::new(angles.cos()?, angles.sin()?);
/// let x = Tensor::ones((1, 3, 8), DType::F32, &Device::Cpu)?;
/// let mut cache = ConcatKvCache::new(1);
/// layer.forward_cached(&x.narrow(1, 0, 2)?, &sequences, &mut cache)?;
/// let next = layer.forward_cached(&x.narrow(1, 2, 1)?, &sequences, &mut cache)?;
/// assert_eq!(next.dims(), [1, 1, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SelfAttention(pub(super) Sublayer<Attention>);

/// Loads `input_layernorm` and `self_attn.{q,k,v,o}_proj` from a decoder layer's `vb`, such as
/// `model.layers.0`, with any adapters that it has for them.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{sublayer, VarBuilder, VarMap, sublayer::SelfAttentionConfig};
/// # use candle_fused::sublayer::Sequences;
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = sublayer::self_attention(SelfAttentionConfig::new(8, 2, 1, 1e-5), vb)?;
/// let angles = Tensor::zeros((3, 2), DType::F32, &Device::Cpu)?;
/// let sequences = Sequences::new(angles.cos()?, angles.sin()?);
/// let x = Tensor::ones((1, 3, 8), DType::F32, &Device::Cpu)?;
/// assert_eq!(layer.forward(&x, &sequences)?.dims(), [1, 3, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn self_attention(config: SelfAttentionConfig, vb: VarBuilder) -> Result<SelfAttention> {
    let (hidden, inner) = (
        config.hidden_size,
        config.heads.saturating_mul(config.head_size),
    );
    check_widths(NAME, hidden, inner)?;
    let (heads, within) = (
        Heads::new(config.heads, config.kv_heads, inner)?,
        vb.pp("self_attn"),
    );
    if !config.qk_norm {
        refuse(NAME, &within, "q_norm.weight")?;
    }
    let qkv = Projection::load(
        NAME,
        hidden,
        &parts(heads, config.fused_qkv),
        config.qkv_bias,
        &within,
    )?;
    let output = Projection::load(
        NAME,
        inner,
        &[("o_proj", hidden)],
        config.output_bias,
        &within,
    )?
    .remove(0);
    let options = RmsNormOptions::new(config.eps).with_unit_offset(config.unit_offset);
    let norm = |size, vb| rms_norm_with(size, options, vb);
    let first = norm(hidden, vb.pp("input_layernorm"))?;
    let mut sublayer = SelfAttention::of(first, qkv, output, [config.heads, config.kv_heads])?;
    if config.qk_norm {
        sublayer = sublayer.with_qk_norm(
            norm(heads.size, within.pp("q_norm"))?,
            norm(heads.size, within.pp("k_norm"))?,
        )?;
    }
    match config.post_norm {
        true => sublayer.with_post_norm(norm(hidden, vb.pp("post_attention_layernorm"))?),
        false => Ok(sublayer),
    }
}

fn parts(heads: Heads, is_fused: bool) -> Vec<(&'static str, usize)> {
    match is_fused {
        true => vec![("qkv_proj", heads.widths().iter().sum())],
        false => ["q_proj", "k_proj", "v_proj"]
            .into_iter()
            .zip(heads.widths())
            .collect(),
    }
}

impl SelfAttention {
    /// From its norm, and the projections `[q, k, v, o]`.
    pub fn new(
        norm: RmsNorm,
        projections: [Linear; 4],
        heads: usize,
        kv_heads: usize,
    ) -> Result<Self> {
        let [q, k, v, output] = projections;
        Self::of(norm, vec![q, k, v], output, [heads, kv_heads])
    }

    /// From its norm, and the projections `[qkv, o]`. The first has the rows of q, then of k and of v.
    pub fn new_fused(
        norm: RmsNorm,
        projections: [Linear; 2],
        heads: usize,
        kv_heads: usize,
    ) -> Result<Self> {
        let [qkv, output] = projections;
        Self::of(norm, vec![qkv], output, [heads, kv_heads])
    }

    fn of(
        norm: RmsNorm,
        qkv: Vec<Linear>,
        output: Linear,
        [heads, kv_heads]: [usize; 2],
    ) -> Result<Self> {
        let (output, [hidden, inner]) = Projection::last(NAME, "o_proj", output)?;
        let heads = Heads::new(heads, kv_heads, inner)?;
        let qkv = Projection::new(NAME, hidden, &parts(heads, qkv.len() == 1), qkv)?;
        Sublayer::new(
            norm,
            Attention {
                qkv,
                output,
                qk_norm: None,
                heads,
            },
            hidden,
        )
        .map(Self)
    }

    /// Applies these to each head of the queries and of the keys, before RoPE. A head may then have at
    /// most 512 columns.
    pub fn with_qk_norm(mut self, q_norm: RmsNorm, k_norm: RmsNorm) -> Result<Self> {
        let size = self.0.kind.heads.size;
        if size > LARGEST_NORMED_HEAD {
            return fail(
                NAME,
                "the head size",
                format!("be at most {LARGEST_NORMED_HEAD} for QK-norm"),
                size,
            );
        }
        check_norm(NAME, "q_norm", &q_norm, size)?;
        check_norm(NAME, "k_norm", &k_norm, size)?;
        self.0.kind.qk_norm = Some([q_norm, k_norm]);
        Ok(self)
    }

    /// Applies `norm` to the output of `o`, before the input is added.
    pub fn with_post_norm(self, norm: RmsNorm) -> Result<Self> {
        self.0.with_post_norm(norm).map(Self)
    }

    /// RoPE turns only so many of each head's first columns, and the tables have half as many. With 0
    /// the layer has no RoPE.
    pub fn with_rotary_size(mut self, columns: usize) -> Result<Self> {
        let heads = &mut self.0.kind.heads;
        if columns > heads.size || !columns.is_multiple_of(2) {
            return fail(
                NAME,
                "the rotary size",
                format!("be even, and at most {}", heads.size),
                columns,
            );
        }
        heads.rotary_size = columns;
        Ok(self)
    }

    /// RoPE takes this [set of the sequences' tables](Sequences::with_tables), in place of set 0.
    #[must_use]
    pub fn with_tables(mut self, set: usize) -> Self {
        self.0.kind.heads.tables = set;
        self
    }

    /// Multiplies the scores by this.
    pub fn with_scale(mut self, scale: f64) -> Result<Self> {
        if !(scale as f32).is_finite() {
            return fail(NAME, "scale", "be finite", scale);
        }
        self.0.kind.heads.scale = scale;
        Ok(self)
    }

    /// Replaces the scaled scores by `cap * tanh(scores / cap)`, as in Gemma 2.
    pub fn with_soft_cap(mut self, cap: f64) -> Result<Self> {
        if !(cap > 0.0 && (cap as f32).is_normal()) {
            return fail(NAME, "soft_cap", "be finite and positive", cap);
        }
        self.0.kind.heads.soft_cap = Some(cap);
        Ok(self)
    }

    /// A token sees only the latest `tokens`, itself included, as with Mistral's `sliding_window`.
    pub fn with_sliding_window(mut self, tokens: usize) -> Result<Self> {
        let Some(before) = tokens.checked_sub(1) else {
            return fail(NAME, "the window", "be at least 1", tokens);
        };
        self.0.kind.heads.window = Some(before);
        Ok(self)
    }

    /// Turns on activation checkpointing: only the input is kept, and the backward pass recomputes
    /// the rest.
    #[must_use]
    pub fn with_checkpointing(mut self, checkpointing: bool) -> Self {
        self.0.checkpointing = checkpointing;
        self
    }

    /// `x` is `[batch, tokens, hidden size]`.
    pub fn forward(&self, x: &Tensor, sequences: &Sequences) -> Result<Tensor> {
        node::apply(self.0.erased(), x, Some(sequences))
    }

    /// For generation: `x` follows the tokens in `cache`, which appends along axis 1, and joins them.
    /// The tables and any key mask of `sequences` start at the first of those.
    pub fn forward_cached(
        &self,
        x: &Tensor,
        sequences: &Sequences,
        cache: &mut ConcatKvCache,
    ) -> Result<Tensor> {
        let sublayer = self.0.erased();
        sublayer.check(x)?;
        sublayer.reference(
            x,
            &mut Call {
                sequences: Some(sequences),
                cache: Some(cache),
                ..Call::default()
            },
        )
    }
}
