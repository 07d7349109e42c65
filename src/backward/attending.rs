//! Attention.

use candle_core::{Context, Result, Tensor};

use crate::attention::call::Call as Attention;
use crate::attention::form::Form as AttentionForm;
use crate::ops::AttentionOptions;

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
pub fn attention(
    dy: &Tensor,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    y: &Tensor,
    lse: &Tensor,
    options: &AttentionOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let call = Attention::new("attention", AttentionForm::TokensFirst, &[q, k, v], options)?;
    let mut gradients = call.backward(dy, y, lse, &wanted)?;
    Ok(std::array::from_fn(|i| gradients[i].take()))
}

/// `dqkv` of [`ops::attention_qkv`](crate::ops::attention_qkv).
///
/// It packs the results of [`attention`] as `qkv` is packed.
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
pub fn attention_qkv(
    dy: &Tensor,
    qkv: &Tensor,
    y: &Tensor,
    lse: &Tensor,
    heads: usize,
    kv_heads: usize,
    options: &AttentionOptions,
) -> Result<Tensor> {
    let call = Attention::new(
        "attention_qkv",
        AttentionForm::Packed { heads, kv_heads },
        &[qkv],
        options,
    )?;
    call.backward(dy, y, lse, &[true])?
        .remove(0)
        .context("attention_qkv: the gradient is missing")
}
