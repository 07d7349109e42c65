//! Forward passes outside the graph, which also return what [`backward`](crate::backward) needs.
//!
//! `stats` is f32 (f64 for f64 input). Its shape is the input's, with the normalised axes replaced
//! by one short axis.

use candle_core::{Result, Tensor};

use crate::norm::{Inputs, Norm};
use crate::ops::{LayerNormOptions, RmsNormOptions};
use crate::poly_norm::operator::Poly;

/// `(y, stats)` of [`ops::rms_norm`](crate::ops::rms_norm). Per row: `[inv_rms]`.
pub fn rms_norm(x: &Tensor, weight: &Tensor, options: RmsNormOptions) -> Result<(Tensor, Tensor)> {
    let outputs = Norm::rms(options).forward(Inputs::new(x, Some(weight), None))?;
    Ok((outputs.y.clone(), outputs.stats()?))
}

/// `(normed, sum, stats)` of [`ops::add_rms_norm`](crate::ops::add_rms_norm). Per row: `[inv_rms]`.
pub fn add_rms_norm(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    options: RmsNormOptions,
) -> Result<(Tensor, Tensor, Tensor)> {
    let inputs = Inputs::new(x, Some(weight), None).with_residual(Some(residual));
    let outputs = Norm::add_rms(options).forward(inputs)?;
    Ok((outputs.y.clone(), outputs.sum()?, outputs.stats()?))
}

/// `(y, stats)` of [`ops::layer_norm`](crate::ops::layer_norm). Per row: `[mean, inv_std]`.
pub fn layer_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: LayerNormOptions,
) -> Result<(Tensor, Tensor)> {
    let outputs = Norm::layer(options).forward(Inputs::new(x, weight, bias))?;
    Ok((outputs.y.clone(), outputs.stats()?))
}

/// `(y, stats)` of [`ops::poly_norm`](crate::ops::poly_norm). Per row: the `inv_rms` of `x^3`,
/// `x^2` and `x`.
pub fn poly_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
    Poly::new(x, None, weight, bias, eps).forward()
}

/// `(y, stats)` of [`ops::poly_norm_mul`](crate::ops::poly_norm_mul), as for [`poly_norm`].
pub fn poly_norm_mul(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    eps: f32,
) -> Result<(Tensor, Tensor)> {
    Poly::new(gate, Some(up), weight, bias, eps).forward()
}
