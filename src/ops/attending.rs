//! Attention.

use candle_core::{Result, Tensor};

use crate::attention::form::Form as AttentionForm;
use crate::attention::options::AttentionOptions;
use crate::attention::{operator as attend, stock};

/// `softmax(scale * q k^T) v` for each head, in memory that is linear in the tokens.
///
/// `q` and the output are `[batch, queries, heads, head size]`. `k` and `v` are
/// `[batch, keys, kv heads, head size]`, and each of their heads serves `heads / kv heads` adjacent
/// ones of `q`. If `causal`, the last query sees every key, the one before it all but the last, and
/// so on. A query that sees no key gives zeros.
///
/// ```
/// use candle_core::{DType, Device, Tensor, Var};
///
/// let q = Tensor::zeros((1, 2, 4, 8), DType::F32, &Device::Cpu)?;
/// let k = Tensor::zeros((1, 2, 1, 8), DType::F32, &Device::Cpu)?;
/// let v = Var::ones((1, 2, 1, 8), DType::F32, &Device::Cpu)?;
/// let gradients = candle_fused::ops::attention(&q, &k, &v, 0.35, true)?.backward()?;
/// // In each of four heads, the first query sees one key and the second both.
/// assert_eq!(gradients.get(&v).unwrap().mean((0, 2, 3))?.to_vec1::<f32>()?, [6., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, scale: f32, causal: bool) -> Result<Tensor> {
    attention_with(q, k, v, &AttentionOptions::new(scale).with_causal(causal))
}

/// [`attention`] with options.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{ops, AttentionOptions};
/// // Each token averages its own value and the one before.
/// let q = Tensor::zeros((1, 3, 1, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::new(&[2f32, 4., 8.], &Device::Cpu)?.reshape(q.shape())?;
/// let options = AttentionOptions::new(1.).with_window(1, 0);
/// let y = ops::attention_with(&q, &q, &v, &options)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [2., 3., 6.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn attention_with(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    options: &AttentionOptions,
) -> Result<Tensor> {
    attend::apply("attention", AttentionForm::TokensFirst, &[q, k, v], options)
}

/// [`attention_with`] on one projection, which gets one gradient. Each token has its `heads` of q,
/// then its `kv_heads` of k and those of v.
///
/// `qkv` is `[batch, tokens, all heads * head size]` or `[batch, tokens, all heads, head size]`, and
/// the output has the same form, with `heads`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops, AttentionOptions};
/// let qkv = Tensor::new(&[[[0f32, 0., 2.], [0., 0., 4.]]], &Device::Cpu)?;
/// let options = AttentionOptions::new(1.).with_causal(true);
/// assert_eq!(ops::attention_qkv(&qkv, 1, 1, &options)?.to_vec3::<f32>()?, [[[2.], [3.]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn attention_qkv(
    qkv: &Tensor,
    heads: usize,
    kv_heads: usize,
    options: &AttentionOptions,
) -> Result<Tensor> {
    attend::apply(
        "attention_qkv",
        AttentionForm::Packed { heads, kv_heads },
        &[qkv],
        options,
    )
}

/// [`attention_with`] on `[batch, heads, tokens, head size]`, with candle-nn's arguments: `mask` is
/// additive, and a `softcapping` of 1 is none. Unlike candle-nn's, it runs on every device.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::ops;
/// let q = Tensor::zeros((1, 1, 2, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::new(&[2f32, 4.], &Device::Cpu)?.reshape(q.shape())?;
/// let y = ops::sdpa(&q, &q, &v, None, true, 1., 1.)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [2., 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    stock::sdpa([q, k, v], mask, do_causal, scale, softcapping)
}
