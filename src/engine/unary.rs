//! candle's functions of one tensor, forward and backward.

use std::f64::consts::FRAC_2_SQRT_PI;

use candle_core::op::{Op, UnaryOp};
use candle_core::{Result, Tensor, bail};

use super::accumulate::Scaled;
use super::record::as_node;
use super::rules::zeros_like;
use super::{is_fused, is_fused_gradient};
use crate::autograd::node::carries_gradient;
use crate::backend::dtype::compute_dtype;
use crate::kernels::activation::op::Function as Activation;
use crate::kernels::strided::{Formula, Function, map};

/// On tracked input it is this crate's operator in any dtype, whose reference has the right kinks.
pub(super) fn activation(activation: Activation, x: &Tensor) -> Result<Option<Tensor>> {
    (is_fused(x) || carries_gradient(x))
        .then(|| activation.apply(x))
        .transpose()
}

pub(super) fn forward(op: UnaryOp, x: &Tensor) -> Result<Option<Tensor>> {
    let function = |function| Formula::Unary(function, 0.0);
    let formula = match op {
        UnaryOp::Gelu => return activation(Activation::Gelu, x),
        UnaryOp::GeluErf => return activation(Activation::GeluErf, x),
        UnaryOp::Silu => return activation(Activation::Silu, x),
        UnaryOp::Relu => return activation(Activation::Relu, x),
        // Its reference is candle's own tanh.
        UnaryOp::Tanh => {
            return is_fused_gradient(x)
                .then(|| Activation::Tanh.apply(x))
                .transpose();
        }
        UnaryOp::Neg => Formula::sum([-1.0; 4]),
        UnaryOp::Exp => function(Function::Exp),
        UnaryOp::Log => function(Function::Log),
        UnaryOp::Sin => function(Function::Sin),
        UnaryOp::Cos => function(Function::Cos),
        UnaryOp::Abs => function(Function::Abs),
        UnaryOp::Recip => function(Function::Recip),
        UnaryOp::Sqr => function(Function::Sqr),
        UnaryOp::Sqrt => function(Function::Sqrt),
        UnaryOp::Erf => function(Function::Erf),
        UnaryOp::Floor => function(Function::Floor),
        UnaryOp::Ceil => function(Function::Ceil),
        UnaryOp::Round => function(Function::Round),
        UnaryOp::Sign => function(Function::Sign),
    };
    let y = is_fused(x)
        .then(|| map(formula, &[x], x.dtype()))
        .transpose()?;
    Ok(y.map(|y| as_node(y, &[x], || Op::Unary(x.clone(), op))))
}

/// `dy` times the `slope` at `saved`, by the `kernel` if that can run.
fn chain(
    dy: &Scaled,
    saved: &Tensor,
    kernel: Option<Formula>,
    slope: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Scaled> {
    let (dtype, wide) = (saved.dtype(), compute_dtype(saved.dtype()));
    dy.through(|dy| match kernel.filter(|_| is_fused_gradient(dy)) {
        Some(formula) => Ok(map(formula, &[dy, saved], dtype)?.into_tensor()),
        None => (dy.to_dtype(wide)? * slope(&saved.to_dtype(wide)?)?)?.to_dtype(dtype),
    })
}

pub(super) fn gradient(op: UnaryOp, dy: &Scaled, x: &Tensor, y: &Tensor) -> Result<Scaled> {
    let kernel = |function| Some(Formula::UnaryGradient(function, 0.0));
    match op {
        UnaryOp::Neg => dy.times(-1.0),
        UnaryOp::Exp => dy.mul(y).map(Scaled::from),
        UnaryOp::Sqr => dy.times(2.0)?.mul(x).map(Scaled::from),
        UnaryOp::Log => chain(dy, x, kernel(Function::Log), Tensor::recip),
        UnaryOp::Sin => chain(dy, x, kernel(Function::Sin), Tensor::cos),
        UnaryOp::Cos => chain(dy, x, kernel(Function::Cos), |x| x.sin()?.neg()),
        UnaryOp::Abs => chain(dy, x, kernel(Function::Abs), Tensor::sign),
        UnaryOp::Recip => chain(dy, y, kernel(Function::Recip), |y| y.sqr()?.neg()),
        UnaryOp::Sqrt => chain(dy, y, kernel(Function::Sqrt), |y| y.recip()? * 0.5),
        UnaryOp::Erf => chain(dy, x, kernel(Function::Erf), |x| {
            x.sqr()?.neg()?.exp()? * FRAC_2_SQRT_PI
        }),
        UnaryOp::Tanh => chain(dy, y, None, |y| 1.0 - y.sqr()?),
        UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round | UnaryOp::Sign => {
            zeros_like(x).map(Scaled::from)
        }
        UnaryOp::Gelu | UnaryOp::GeluErf | UnaryOp::Silu | UnaryOp::Relu => {
            bail!("backward: a node was built before the engine was in place")
        }
    }
}

pub(super) fn power_gradient(exponent: f64, dy: &Scaled, x: &Tensor) -> Result<Scaled> {
    if exponent == 0.0 {
        return zeros_like(x).map(Scaled::from);
    }
    let kernel = Formula::UnaryGradient(Function::Powf, exponent as f32);
    chain(dy, x, Some(kernel), |x| x.powf(exponent - 1.0)? * exponent)
}
