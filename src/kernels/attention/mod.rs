//! Flash attention with GQA, sliding windows, padding masks and packed sequences.

pub(crate) mod call;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod layout;
pub(crate) mod mask;
mod op;
pub(crate) mod options;
mod reference;

use candle_core::{Context, Result, Tensor};

use crate::autograd::operator::Operator;
use crate::backend::fp8::FusedAmax;
use call::AttentionOp;
use layout::QkvLayout;
use op::AttentionInputs;
use options::AttentionOptions;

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
    AttentionOp::new("attention", QkvLayout::TokensFirst, &[q, k, v], options)?.apply()
}

/// `(y, lse)` of [`ops::attention_with`](crate::ops::attention_with). `lse` is
/// `[batch, heads, queries]`: the logarithm of the sum of `e^logit` over the keys that a query sees.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec3_round};
/// # use candle_fused::{forward, AttentionOptions};
/// let q = Tensor::zeros((1, 3, 1, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::new(&[2f32, 4., 8.], &Device::Cpu)?.reshape(q.shape())?;
/// let options = AttentionOptions::new(1.).with_causal(true);
/// let (_, lse) = forward::attention(&q, &q, &v, &options)?;
/// assert_eq!(to_vec3_round(&lse, 3)?, [[[0., 0.693, 1.099]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn attention_forward(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    options: &AttentionOptions,
) -> Result<(Tensor, Tensor)> {
    AttentionOp::new("attention", QkvLayout::TokensFirst, &[q, k, v], options)?.forward()
}

/// `[dq, dk, dv]` of [`ops::attention_with`](crate::ops::attention_with). An additive mask gets its
/// gradient only in the graph.
///
/// With the probabilities `p` and `s = scale p (dy v^T - sum(dy y))`: `dq = s k`, `dk = s^T q` and
/// `dv = p^T dy`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{forward, backward, AttentionOptions};
/// let q = Tensor::zeros((1, 3, 1, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::new(&[2f32, 4., 8.], &Device::Cpu)?.reshape(q.shape())?;
/// let options = AttentionOptions::new(1.).with_causal(true);
/// let (y, lse) = forward::attention(&q, &q, &v, &options)?;
/// let dy = y.ones_like()?;
/// let [.., dv] = backward::attention(&dy, &q, &q, &v, &y, &lse, &options, [true; 3])?;
/// assert_eq!(to_vec1_round(&dv.unwrap().flatten_all()?, 3)?, [1.833, 0.833, 0.333]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[expect(
    clippy::too_many_arguments,
    reason = "the forward's own, as for every operator"
)]
pub fn attention_backward(
    dy: &Tensor,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    y: &Tensor,
    lse: &Tensor,
    options: &AttentionOptions,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = AttentionOp::new("attention", QkvLayout::TokensFirst, &[q, k, v], options)?;
    let [q, k, v] = needs_grad;
    let gradients = op.backward(
        dy,
        y,
        lse,
        AttentionInputs {
            q,
            k,
            v,
            additive_mask: false,
        },
    )?;
    Ok([gradients.q, gradients.k, gradients.v])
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
    let layout = QkvLayout::Packed { heads, kv_heads };
    AttentionOp::new("attention_qkv", layout, &[qkv], options)?.apply()
}

/// `(y, lse)` of [`ops::attention_qkv`](crate::ops::attention_qkv), as for
/// [`attention`](crate::forward::attention).
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec3_round};
/// # use candle_fused::{forward, AttentionOptions};
/// let qkv = Tensor::new(&[[[0f32, 0., 2.], [0., 0., 4.]]], &Device::Cpu)?;
/// let options = AttentionOptions::new(1.).with_causal(true);
/// let (_, lse) = forward::attention_qkv(&qkv, 1, 1, &options)?;
/// assert_eq!(to_vec3_round(&lse, 3)?, [[[0., 0.693]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn attention_qkv_forward(
    qkv: &Tensor,
    heads: usize,
    kv_heads: usize,
    options: &AttentionOptions,
) -> Result<(Tensor, Tensor)> {
    attention_qkv_forward_and_amax(qkv, [heads, kv_heads], options, FusedAmax::default())
}

/// [`attention_qkv_forward`], which takes the `amax` of its output.
pub(crate) fn attention_qkv_forward_and_amax(
    qkv: &Tensor,
    [heads, kv_heads]: [usize; 2],
    options: &AttentionOptions,
    amax: FusedAmax,
) -> Result<(Tensor, Tensor)> {
    let layout = QkvLayout::Packed { heads, kv_heads };
    let op = AttentionOp::new("attention_qkv", layout, &[qkv], options)?;
    AttentionOp { amax, ..op }.forward()
}

/// `dqkv` of [`ops::attention_qkv`](crate::ops::attention_qkv).
///
/// It packs the results of [`attention`](crate::backward::attention) as `qkv` is packed.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec3_round};
/// # use candle_fused::{forward, backward, AttentionOptions};
/// let qkv = Tensor::new(&[[[0f32, 0., 2.], [0., 0., 4.]]], &Device::Cpu)?;
/// let options = AttentionOptions::new(1.).with_causal(true);
/// let (y, lse) = forward::attention_qkv(&qkv, 1, 1, &options)?;
/// let dqkv = backward::attention_qkv(&y.ones_like()?, &qkv, &y, &lse, 1, 1, &options)?;
/// assert_eq!(to_vec3_round(&dqkv, 3)?, [[[0., 0., 1.5], [0., 0., 0.5]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn attention_qkv_backward(
    dy: &Tensor,
    qkv: &Tensor,
    y: &Tensor,
    lse: &Tensor,
    heads: usize,
    kv_heads: usize,
    options: &AttentionOptions,
) -> Result<Tensor> {
    Ok(attention_qkv_backward_and_rope(
        dy,
        qkv,
        [y, lse],
        [heads, kv_heads],
        options,
        Default::default(),
    )?
    .0)
}

/// The same, and whether its kernels have also turned dq and dk back by the `rope` tables, which spares
/// RoPE's backward pass.
pub(crate) fn attention_qkv_backward_and_rope(
    dy: &Tensor,
    qkv: &Tensor,
    [y, lse]: [&Tensor; 2],
    [heads, kv_heads]: [usize; 2],
    options: &AttentionOptions,
    (rope, amax): (Option<&[Tensor; 2]>, FusedAmax),
) -> Result<(Tensor, bool)> {
    let layout = QkvLayout::Packed { heads, kv_heads };
    let mut op = AttentionOp::new("attention_qkv", layout, &[qkv], options)?;
    let rope = rope.filter(|tables| op.can_turn_back(tables));
    (op.rope, op.amax) = (rope.cloned(), amax);
    let needs_grad = AttentionInputs {
        q: true,
        ..Default::default()
    };
    let dqkv = op.backward(dy, y, lse, needs_grad)?.q;
    Ok((
        dqkv.context("attention_qkv: the gradient is missing")?,
        rope.is_some(),
    ))
}
