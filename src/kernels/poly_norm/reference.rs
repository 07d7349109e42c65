//! The reference, in plain candle ops.

use candle_core::{D, Result, Tensor};

use super::op::PolyNormOp;
use crate::backend::dtype::compute_dtype;

/// The output and the statistics.
pub(super) fn forward(poly: &PolyNormOp) -> Result<(Tensor, Tensor)> {
    let dtype = compute_dtype(poly.x.dtype());
    let (x, weight) = (poly.x.to_dtype(dtype)?, poly.weight.to_dtype(dtype)?);
    let square = x.sqr()?;
    let cube = square.mul(&x)?;

    let mut y = poly.bias.to_dtype(dtype)?;
    let mut stats = Vec::new();
    for (k, power) in [cube, square, x].iter().enumerate() {
        let rms = (power.sqr()?.mean_keepdim(D::Minus1)? + poly.eps)?.sqrt()?;
        let term = power
            .broadcast_div(&rms)?
            .broadcast_mul(&weight.narrow(0, k, 1)?)?;
        y = y.broadcast_add(&term)?;
        stats.push(rms.detach().recip()?);
    }
    if let Some(up) = poly.up.as_ref() {
        y = y.mul(&up.to_dtype(dtype)?)?;
    }
    Ok((y.to_dtype(poly.x.dtype())?, Tensor::cat(&stats, D::Minus1)?))
}
