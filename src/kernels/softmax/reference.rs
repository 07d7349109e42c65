//! The reference, in plain candle ops.

use candle_core::{Result, Tensor};

use super::op::{SoftmaxConfig, SoftmaxKind};
use crate::autograd::mode::is_tracked;
use crate::backend::dtype::compute_dtype;

pub(super) fn forward(
    SoftmaxConfig { kind, axis, dtype }: SoftmaxConfig,
    x: &Tensor,
) -> Result<Tensor> {
    let on_metal_kernel = x.device().is_metal() && !is_tracked(x) && x.is_contiguous();
    if on_metal_kernel && (kind, axis + 1, dtype) == (SoftmaxKind::Plain, x.rank(), x.dtype()) {
        return candle_nn::ops::softmax_last_dim(x);
    }
    let x = x.to_dtype(compute_dtype(x.dtype()))?;
    // The shift cancels out, so its gradient is not worth computing.
    let shifted = x.broadcast_sub(&x.detach().max_keepdim(axis)?)?;
    let powers = shifted.exp()?;
    let sum = powers.sum_keepdim(axis)?;
    match kind {
        SoftmaxKind::Plain => powers.broadcast_div(&sum)?.to_dtype(dtype),
        SoftmaxKind::Log => shifted.broadcast_sub(&sum.log()?)?.to_dtype(dtype),
    }
}

pub(super) fn backward(config: SoftmaxConfig, dy: &Tensor, y: &Tensor) -> Result<Tensor> {
    let wide = compute_dtype(y.dtype());
    let (dy, y) = (&dy.to_dtype(wide)?, &y.to_dtype(wide)?);
    let dx = match config.kind {
        SoftmaxKind::Plain => y * dy.broadcast_sub(&(dy * y)?.sum_keepdim(config.axis)?)?,
        SoftmaxKind::Log => dy - y.exp()?.broadcast_mul(&dy.sum_keepdim(config.axis)?)?,
    };
    dx?.to_dtype(config.dtype)
}
