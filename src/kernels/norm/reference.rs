//! The reference, in plain candle ops.

use candle_core::{D, Result, Tensor};

use super::op::NormOp;
use crate::backend::dtype::compute_dtype;

/// The output and the statistics.
pub(super) fn forward(op: &NormOp) -> Result<(Tensor, Tensor)> {
    let (norm, x) = (op.norm, &op.x);
    let dtype = compute_dtype(x.dtype());

    let mut rows = x.to_dtype(dtype)?.flatten_from(x.rank() - norm.axes)?;
    let mut stats = Vec::new();
    if norm.centered {
        let mean = rows.mean_keepdim(D::Minus1)?;
        rows = rows.broadcast_sub(&mean)?;
        stats.push(mean.detach());
    }
    let deviation = (rows.sqr()?.mean_keepdim(D::Minus1)? + norm.eps)?.sqrt()?;
    stats.push(deviation.detach().recip()?);

    let mut y = rows.broadcast_div(&deviation)?.reshape(x.shape())?;
    if let Some(weight) = &op.weight {
        y = y.broadcast_mul(&(weight.to_dtype(dtype)? + f64::from(norm.weight_offset))?)?;
    }
    if let Some(bias) = &op.bias {
        y = y.broadcast_add(&bias.to_dtype(dtype)?)?;
    }
    Ok((y.to_dtype(x.dtype())?, Tensor::cat(&stats, D::Minus1)?))
}
