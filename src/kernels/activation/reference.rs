//! The reference, in plain candle ops. candle's own `gelu` and `gelu_erf` have gradients of six
//! digits, and its `silu` and `relu` other ones at their edges, so these start from smaller ops.

use std::f64::consts::FRAC_1_SQRT_2;

use candle_core::{Result, Tensor};
use candle_nn::ops::sigmoid;

use super::formulas::GeluTanh;
use super::op::Function;
use crate::autograd::dispatch::any_tracked;
use crate::autograd::mode::detach_under_no_grad;
use crate::backend::dtype::compute_dtype;

pub(super) fn forward(function: Function, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    let on_metal_kernel = x.device().is_metal() && !any_tracked(&[Some(x), up]);
    let dtype = if on_metal_kernel {
        x.dtype()
    } else {
        compute_dtype(x.dtype())
    };
    let wide = &x.to_dtype(dtype)?;
    let y = match function {
        Function::Gelu if on_metal_kernel => x.gelu(),
        Function::GeluErf if on_metal_kernel => x.gelu_erf(),
        Function::Silu if on_metal_kernel => x.silu(),
        Function::Relu if on_metal_kernel => x.relu(),
        Function::Gelu => {
            let capped = clamp(wide, -100.0, 100.0)?;
            let growth = capped.sqr()?.affine(GeluTanh::CUBIC, GeluTanh::LINEAR)?;
            wide * sigmoid(&(capped * growth)?)?
        }
        Function::GeluErf => wide * (wide * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?,
        Function::Silu => wide * sigmoid(wide)?,
        Function::Sigmoid => sigmoid(wide),
        Function::Tanh => wide.tanh(),
        Function::Relu => replace_up_to(wide, 0.0, 0.0),
        Function::Threshold { threshold, value } => replace_up_to(wide, threshold, value),
        Function::SquaredRelu => replace_up_to(wide, 0.0, 0.0)?.sqr(),
        Function::Relu6 => clamp(wide, 0.0, 6.0),
        Function::HardSigmoid => hard_sigmoid(wide),
        Function::HardSwish => wide * hard_sigmoid(wide)?,
        Function::Mish => wide * softplus(wide)?.tanh()?,
        Function::Elu { alpha } => elu(wide, alpha),
        Function::Selu { alpha, gamma } => elu(wide, alpha.into())? * f64::from(gamma),
        Function::LeakyRelu { negative_slope } => {
            if_positive(wide, wide, &(wide * negative_slope)?)
        }
        Function::Softplus => softplus(wide),
        Function::LogSigmoid => softplus(&wide.neg()?)?.neg(),
    }?;
    let y = match up {
        Some(up) => (y * up.to_dtype(dtype)?)?,
        None => y,
    };
    y.to_dtype(x.dtype()).map(detach_under_no_grad)
}

fn replace_up_to(x: &Tensor, threshold: f64, value: f64) -> Result<Tensor> {
    x.detach()
        .le(threshold)?
        .where_cond(&(x.zeros_like()? + value)?, x)
}

pub(crate) fn if_positive(x: &Tensor, then: &Tensor, otherwise: &Tensor) -> Result<Tensor> {
    x.detach().gt(0.0)?.where_cond(then, otherwise)
}

/// Its gradient at both bounds is 0, where that of candle's is a half.
fn clamp(x: &Tensor, low: f64, high: f64) -> Result<Tensor> {
    replace_up_to(&replace_up_to(x, low, low)?.neg()?, -high, -high)?.neg()
}

fn hard_sigmoid(x: &Tensor) -> Result<Tensor> {
    (clamp(x, -3.0, 3.0)? + 3.0)? / 6.0
}

/// The branch that is not taken gets zeros, since its gradient could be infinity times zero.
fn elu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    let below = (if_positive(x, &x.zeros_like()?, x)?.exp()? - 1.0)?;
    if_positive(x, x, &(below * alpha)?)
}

pub(crate) fn softplus(x: &Tensor) -> Result<Tensor> {
    let small = if_positive(x, &x.neg()?, x)?.exp()?;
    replace_up_to(x, 0.0, 0.0)? + (small + 1.0)?.log()?
}

pub(super) fn backward_from_output(function: Function, dy: &Tensor, y: &Tensor) -> Result<Tensor> {
    let dtype = compute_dtype(y.dtype());
    let wide = &y.to_dtype(dtype)?;
    let slope = match function {
        Function::Sigmoid => wide * (1.0 - wide)?,
        _ => 1.0 - wide.sqr()?,
    };
    (dy.to_dtype(dtype)? * slope?)?.to_dtype(y.dtype())
}
