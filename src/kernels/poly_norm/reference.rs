//! The reference, in plain candle ops.

use candle_core::{D, DType, Result, Tensor};

use super::op::PolyNormOp;
use crate::backend::dtype::compute_dtype;

/// The output and the statistics.
pub(super) fn forward(poly: &PolyNormOp) -> Result<(Tensor, Tensor)> {
    if poly.ends.is_none() {
        return of_group(poly);
    }
    // Rows in no group stay out of the graph, since they may hold anything.
    let (ends, rows) = (poly.read_ends()?, poly.x.dim(0)?);
    let (mut start, mut outputs, mut stats) = (0, Vec::new(), Vec::new());
    for (group, end) in ends.iter().copied().chain([rows]).enumerate() {
        if end == start {
            continue;
        }
        let own = |tensor: &Tensor| tensor.narrow(0, start, end - start);
        let coefficients = |all: &Tensor| all.get(group.min(ends.len() - 1));
        let (y, inv_rms) = of_group(&PolyNormOp {
            x: own(&poly.x)?,
            up: poly.up.as_ref().map(own).transpose()?,
            weight: coefficients(&poly.weight)?,
            bias: coefficients(&poly.bias)?,
            ..poly.clone()
        })?;
        outputs.push(if group < ends.len() {
            y
        } else {
            zeros_from(poly, &y)?
        });
        stats.push(inv_rms);
        start = end;
    }
    Ok((Tensor::cat(&outputs, 0)?, Tensor::cat(&stats, 0)?))
}

/// Zeros like `y`, which give every input a zero gradient even if no group has a row.
fn zeros_from(poly: &PolyNormOp, y: &Tensor) -> Result<Tensor> {
    let never = Tensor::zeros(y.shape(), DType::U8, y.device())?;
    let mut inputs = [&poly.x, &poly.weight, &poly.bias]
        .into_iter()
        .chain(&poly.up);
    inputs.try_fold(y.zeros_like()?, |zeros, input| {
        let corner = input
            .narrow(0, 0, 1)?
            .narrow(1, 0, 1)?
            .to_dtype(y.dtype())?;
        never.where_cond(&corner.broadcast_as(y.shape())?, &zeros)
    })
}

fn of_group(poly: &PolyNormOp) -> Result<(Tensor, Tensor)> {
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
