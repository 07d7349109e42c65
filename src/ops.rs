//! Operators as functions: all of candle-nn's, and fused ones that `backward()` differentiates.
//!
//! The norms take f32, f16, bf16 or f64 input of any strides. Their parameters have the input's
//! dtype, or f32 under half-precision input.

use candle_core::{Result, Tensor};
#[doc(no_inline)]
pub use candle_nn::ops::*;

pub use crate::norm::options::{LayerNormOptions, RmsNormOptions};
use crate::norm::{Inputs, Norm};
use crate::plumbing::graph::refuse_backward;
use crate::poly_norm::operator::Poly;
pub use crate::softmax::softmax_last_dim;

/// `xs / sqrt(mean(xs^2) + eps) * alpha` over the last axis.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
///
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let weight = Var::new(&[1f32, 1.], &Device::Cpu)?;
/// let y = candle_fused::ops::rms_norm(&x, &weight, 1e-5)?;
/// assert!(y.sum_all()?.backward()?.get(&weight).is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    rms_norm_with(xs, alpha, RmsNormOptions::new(eps.into()))
}

/// [`rms_norm`] with options.
pub fn rms_norm_with(x: &Tensor, weight: &Tensor, options: RmsNormOptions) -> Result<Tensor> {
    Ok(Norm::rms(options)
        .apply(Inputs::new(x, Some(weight), None))?
        .y)
}

/// `(rms_norm(x + residual), x + residual)` in one pass. The sum is rounded before it is
/// normalised, so the results are those of the two separate operators.
pub fn add_rms_norm(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    eps: f32,
) -> Result<(Tensor, Tensor)> {
    add_rms_norm_with(x, residual, weight, RmsNormOptions::new(eps.into()))
}

/// [`add_rms_norm`] with options.
pub fn add_rms_norm_with(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    options: RmsNormOptions,
) -> Result<(Tensor, Tensor)> {
    let inputs = Inputs::new(x, Some(weight), None).with_residual(Some(residual));
    let outputs = Norm::add_rms(options).apply(inputs)?;
    let sum = outputs.sum()?;
    Ok((outputs.y, sum))
}

/// `(xs - mean) / sqrt(variance + eps) * alpha + beta` over the last axis.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    layer_norm_with(
        xs,
        Some(alpha),
        Some(beta),
        LayerNormOptions::new(eps.into()),
    )
}

/// [`layer_norm`] with options, and with a weight and bias only if they are given.
pub fn layer_norm_with(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: LayerNormOptions,
) -> Result<Tensor> {
    Ok(Norm::layer(options).apply(Inputs::new(x, weight, bias))?.y)
}

/// `weight[0] N(x^3) + weight[1] N(x^2) + weight[2] N(x) + bias[0]`, where
/// `N(u) = u / sqrt(mean(u^2) + eps)` over the last axis.
///
/// A row whose sum of `x^6` overflows f32 gives NaN. No f16 input does.
pub fn poly_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    Poly::new(x, None, weight, bias, eps).apply()
}

/// `poly_norm(gate) * up`, rounded once.
pub fn poly_norm_mul(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    eps: f32,
) -> Result<Tensor> {
    Poly::new(gate, Some(up), weight, bias, eps).apply()
}

/// [`candle_nn::ops::sdpa`]. It has no gradient, so `backward()` through it is an error.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let result = candle_nn::ops::sdpa(q, k, v, mask, do_causal, scale, softcapping)?;
    refuse_backward("sdpa", result, &[Some(q), Some(k), Some(v), mask])
}
