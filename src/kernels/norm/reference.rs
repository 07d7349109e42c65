//! The specification, in plain candle ops.

use candle_core::{D, Result, Tensor};

use super::op::{Inputs, Norm, Outputs};
use crate::backend::dtype::compute_dtype;

pub(super) fn forward(norm: Norm, inputs: Inputs) -> Result<Outputs<Tensor>> {
    let sum = inputs.residual.map(|r| inputs.x.add(r)).transpose()?;
    let x = sum.as_ref().unwrap_or(inputs.x);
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
    if let Some(weight) = inputs.weight {
        y = y.broadcast_mul(&(weight.to_dtype(dtype)? + f64::from(norm.weight_offset))?)?;
    }
    if let Some(bias) = inputs.bias {
        y = y.broadcast_add(&bias.to_dtype(dtype)?)?;
    }
    Ok(Outputs {
        y: y.to_dtype(x.dtype())?,
        stats: Some(Tensor::cat(&stats, D::Minus1)?),
        sum,
    })
}
