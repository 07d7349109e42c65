//! The self-attention sublayer.

use candle_core::{D, Result, Tensor};
use candle_nn::VarBuilder;

use super::common::{Sublayer, SublayerKind};
use super::node;
use super::sequences::Sequences;
use crate::backend::check::fail;
use crate::kernels::attention::options::AttentionOptions;
use crate::kernels::attention::{attention_qkv_backward, attention_qkv_forward, attention_with};
use crate::kernels::rope::op::Rotation;
use crate::kernels::rope::rope_thd;
use crate::nn::kv_cache::ConcatKvCache;
use crate::nn::layer_norm::{RmsNorm, rms_norm};
use crate::nn::linear::Linear;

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
}

/// `x + o(attention(rope(q(n)), rope(k(n)), v(n)))` with `n = norm(x)`, as one node of the graph.
/// Attention is causal, and scaled by `1 / sqrt(head size)`.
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
pub struct SelfAttention(pub(super) Sublayer);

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
    let kind = SublayerKind::Attention(Heads::new(config.heads, config.kv_heads));
    let (inner, within) = (
        config.heads.saturating_mul(config.head_size),
        vb.pp("self_attn"),
    );
    kind.refuse(&within, "q_norm.weight")?;
    let (qkv, output) = (config.qkv_bias, config.output_bias);
    let projections = kind.load(
        [config.hidden_size, inner],
        &[qkv, qkv, qkv, output],
        &within,
    )?;
    let norm = rms_norm(config.hidden_size, config.eps, vb.pp("input_layernorm"))?;
    Sublayer::new(norm, projections, kind).map(SelfAttention)
}

impl SelfAttention {
    /// From its norm, and the projections `[q, k, v, o]`.
    pub fn new(
        norm: RmsNorm,
        projections: [Linear; 4],
        heads: usize,
        kv_heads: usize,
    ) -> Result<Self> {
        let kind = SublayerKind::Attention(Heads::new(heads, kv_heads));
        Sublayer::new(norm, projections.into(), kind).map(Self)
    }

    /// A token sees only the latest `tokens`, itself included, as with Mistral's `sliding_window`.
    pub fn with_sliding_window(mut self, tokens: usize) -> Result<Self> {
        let Some(before) = tokens.checked_sub(1) else {
            return fail(NAME, "the window", "be at least 1", tokens);
        };
        if let SublayerKind::Attention(heads) = &mut self.0.kind {
            heads.window = Some(before);
        }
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
        node::apply(std::slice::from_ref(&self.0), x, Some(sequences))
    }

    /// For generation: `x` follows the tokens in `cache`, which appends along axis 1, and joins them.
    /// The tables and any key mask of `sequences` start at the first of those.
    pub fn forward_cached(
        &self,
        x: &Tensor,
        sequences: &Sequences,
        cache: &mut ConcatKvCache,
    ) -> Result<Tensor> {
        self.0.check(x)?;
        self.0.reference(x, Some(sequences), Some(cache))
    }
}

/// RoPE and causal attention, which lie between the projections.
#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    heads: usize,
    kv_heads: usize,
    /// The sliding window: how many earlier tokens a token attends to.
    window: Option<usize>,
}

impl Heads {
    fn new(heads: usize, kv_heads: usize) -> Self {
        Self {
            heads,
            kv_heads,
            window: None,
        }
    }

    /// `inner` is the width of all queries.
    pub fn check(self, inner: usize) -> Result<()> {
        let (heads, kv_heads) = (self.heads, self.kv_heads);
        if heads == 0 || !heads.is_multiple_of(kv_heads) {
            let expected = format!("be a positive multiple of kv_heads, {kv_heads}");
            return fail(NAME, "heads", expected, heads);
        }
        if !inner.is_multiple_of(heads.saturating_mul(2)) {
            let got = format!("{inner} / {heads}");
            return fail(NAME, "the head size", "be an even number", got);
        }
        Ok(())
    }

    /// The widths of the q, k and v projections.
    pub fn widths(self, inner: usize) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|count| inner / self.heads * count)
    }

    fn options(self, head_size: usize, sequences: &Sequences) -> AttentionOptions {
        let scale = (head_size as f64).sqrt().recip() as f32;
        let mut options = AttentionOptions::new(scale).with_causal(true);
        options.window = self.window.map(|before| (before, 0));
        options.key_mask = sequences.key_mask.clone();
        options.offsets = sequences.offsets.clone().map(|all| (all.clone(), all));
        options
    }

    fn head_size(self, qkv: &Tensor) -> Result<usize> {
        Ok(qkv.dim(2)? / (self.heads + 2 * self.kv_heads))
    }

    fn rotate(self, qkv: &Tensor, sequences: &Sequences, sign: f32) -> Result<()> {
        let (batch, tokens, _) = qkv.dims3()?;
        let all = qkv.reshape((batch, tokens, (), self.head_size(qkv)?))?;
        let tables = [&sequences.cos, &sequences.sin];
        Rotation::HEADS_LAST.in_place(&all, self.heads + self.kv_heads, tables, sign)
    }

    /// The output and its log-sum-exp. It rotates `qkv` in place.
    pub fn forward(self, qkv: &Tensor, sequences: &Sequences) -> Result<(Tensor, Tensor)> {
        self.rotate(qkv, sequences, 1.0)?;
        let options = self.options(self.head_size(qkv)?, sequences);
        attention_qkv_forward(qkv, self.heads, self.kv_heads, &options)
    }

    /// The gradient of `qkv` as it was before its rotation.
    pub fn backward(
        self,
        dy: &Tensor,
        qkv: &Tensor,
        y: &Tensor,
        lse: &Tensor,
        sequences: &Sequences,
    ) -> Result<Tensor> {
        let options = self.options(self.head_size(qkv)?, sequences);
        let dqkv = attention_qkv_backward(dy, qkv, y, lse, self.heads, self.kv_heads, &options)?;
        self.rotate(&dqkv, sequences, -1.0)?;
        Ok(dqkv)
    }

    pub fn reference(
        self,
        [q, k, v]: [Tensor; 3],
        sequences: &Sequences,
        cache: Option<&mut ConcatKvCache>,
    ) -> Result<Tensor> {
        let (batch, tokens, inner) = q.dims3()?;
        let size = inner / self.heads;
        let split = |flat: Tensor| flat.reshape((batch, tokens, flat.dim(2)? / size, size));
        let earlier = match &cache {
            Some(cache) if cache.dim() != 1 => {
                return fail(NAME, "the cache", "append along axis 1", cache.dim());
            }
            Some(cache) => cache.current_seq_len(),
            None => 0,
        };
        let from_here = |table: &Tensor| match table.dim(D::Minus2)? {
            rows if rows >= earlier + tokens => table.narrow(D::Minus2, earlier, tokens),
            rows => {
                let expected = format!("have {} positions or more", earlier + tokens);
                fail(NAME, "the tables", expected, rows)
            }
        };
        let (cos, sin) = (from_here(&sequences.cos)?, from_here(&sequences.sin)?);
        let rotated = |flat: Tensor| rope_thd(&split(flat)?, &cos, &sin);
        let (q, mut k, mut v) = (rotated(q)?, rotated(k)?, split(v)?);
        // A call that fails leaves the cache as it was.
        let mut longer = cache.as_deref().cloned();
        if let Some(longer) = &mut longer {
            (k, v) = longer.append(&k, &v)?;
        }
        let y = attention_with(&q, &k, &v, &self.options(size, sequences))?;
        if let Some((cache, longer)) = cache.zip(longer) {
            *cache = longer;
        }
        y.reshape((batch, tokens, inner))
    }
}
