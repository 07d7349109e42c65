//! The specification, in plain candle ops. candle's own `gelu` and `gelu_erf` have gradients of six
//! digits, and its `silu` and `relu` other ones at their edges, so these start from smaller ops.

use std::f64::consts::FRAC_1_SQRT_2;

use candle_core::{Result, Tensor};
use candle_nn::ops::sigmoid;

use super::formulas::GeluTanh;
use super::operator::Function;
use crate::plumbing::route::{any_tracked, compute_dtype};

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
            let capped = wide.clamp(-100.0, 100.0)?;
            let growth = capped.sqr()?.affine(GeluTanh::CUBIC, GeluTanh::LINEAR)?;
            wide * sigmoid(&(capped * growth)?)?
        }
        Function::GeluErf => wide * (wide * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?,
        Function::Silu => wide * sigmoid(wide)?,
        Function::Sigmoid => sigmoid(wide),
        Function::Tanh => wide.tanh(),
        Function::Relu => replace_up_to(wide, 0.0, 0.0),
        Function::Threshold { threshold, value } => replace_up_to(wide, threshold, value),
    }?;
    match up {
        Some(up) => (y * up.to_dtype(dtype)?)?.to_dtype(x.dtype()),
        None => y.to_dtype(x.dtype()),
    }
}

fn replace_up_to(x: &Tensor, threshold: f64, value: f64) -> Result<Tensor> {
    x.detach()
        .le(threshold)?
        .where_cond(&(x.zeros_like()? + value)?, x)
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
