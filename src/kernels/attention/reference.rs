//! The reference, in plain candle ops. It stores every score.

use candle_core::{D, Result, Tensor};

use super::call::AttentionOp;
use super::layout::QkvLayout;
use crate::backend::dtype::compute_dtype;

/// The output, and its rows' log-sum-exp.
pub(super) fn forward(call: &AttentionOp) -> Result<(Tensor, Tensor)> {
    let (sizes, [q, k, v]) = (call.sizes, call.layout.views(&call.inputs)?);
    let dtype = compute_dtype(q.dtype());
    // A group's heads are stacked, so k and v are not repeated.
    let matrices = |heads_first: Tensor| {
        let (count, width) = (sizes.batch * sizes.kv_heads, heads_first.dim(3)?);
        heads_first
            .to_dtype(dtype)?
            .contiguous()?
            .reshape((count, (), width))
    };
    let transposed_keys = matrices(k.transpose(1, 2)?)?.t()?.contiguous()?;
    let scores = matrices(q.transpose(1, 2)?)?.matmul(&transposed_keys)?;
    let scores = scores.reshape((sizes.batch, sizes.heads, sizes.queries, sizes.keys))?;
    let scalar = |value: f32| Tensor::new(value, q.device())?.to_dtype(dtype);
    // `affine` would cut the graph at a scale of 0.
    let mut logits = scores.broadcast_mul(&scalar(call.options.scale)?)?;
    if let Some(cap) = call.options.soft_cap {
        logits = ((logits / cap)?.tanh()? * cap)?;
    }
    if let Some(mask) = &call.options.additive_mask {
        logits = logits.broadcast_add(&mask.to_dtype(dtype)?)?;
    }
    let hidden = scalar(f32::NEG_INFINITY)?;
    let seen = seen(call)?.broadcast_as(logits.shape())?;
    let logits = seen.where_cond(&logits, &hidden.broadcast_as(logits.shape())?)?;

    // The shift cancels out, so its gradient is not worth computing.
    let largest = logits.detach().max_keepdim(D::Minus1)?;
    let is_blind = largest.broadcast_eq(&hidden)?;
    let shift = is_blind.where_cond(&largest.zeros_like()?, &largest)?;
    let powers = logits.broadcast_sub(&shift)?.exp()?;
    let sum = (powers.sum_keepdim(D::Minus1)? + is_blind.to_dtype(dtype)?)?;
    let lse = (sum.detach().log()? + largest)?.squeeze(D::Minus1)?;

    let y = matrices(powers.broadcast_div(&sum)?)?.matmul(&matrices(v.transpose(1, 2)?)?)?;
    let y = y.reshape((sizes.batch, sizes.heads, sizes.queries, sizes.value_size))?;
    let y = match call.layout {
        QkvLayout::HeadsFirst => y,
        _ => y
            .transpose(1, 2)?
            .contiguous()?
            .reshape(call.output_place()?.dims)?,
    };
    Ok((y.to_dtype(q.dtype())?, lse))
}

/// 1 where a query sees a key, in a shape that broadcasts to the scores'.
fn seen(call: &AttentionOp) -> Result<Tensor> {
    let (sizes, device) = (call.sizes, call.views[0].device());
    let mut ends = Vec::with_capacity(2 * sizes.queries);
    for sequence in call.sequences()? {
        for query in sequence.queries.clone() {
            let keys = sequence.seen_by(query, call.window);
            ends.extend([keys.start as u32, keys.end as u32]);
        }
    }
    let ends = Tensor::from_vec(ends, (sizes.queries, 2), device)?;
    let keys = Tensor::arange(0, sizes.keys as u32, device)?;
    let from_first = keys.broadcast_ge(&ends.narrow(1, 0, 1)?)?;
    let seen = from_first.mul(&keys.broadcast_lt(&ends.narrow(1, 1, 1)?)?)?;
    match &call.options.key_mask {
        Some(mask) => seen.broadcast_mul(&mask.reshape((sizes.batch, 1, 1, sizes.keys))?),
        None => Ok(seen),
    }
}
