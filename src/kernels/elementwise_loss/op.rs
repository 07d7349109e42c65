//! Losses that are a mean over pairs of elements: MSE, Huber's, and binary cross entropy.

use candle_core::{Result, Tensor};

use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use crate::autograd::dispatch::{
    composed_gradients, lacks_kernel, run_kernel, wants_second_order, zero_gradients,
};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;
use crate::kernels::activation::reference::softplus;

#[derive(Clone, Copy)]
pub(crate) enum Criterion {
    Mse,
    Huber { delta: f64 },
    BinaryCrossEntropy,
}

impl Criterion {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Mse => "mse",
            Self::Huber { .. } => "huber",
            Self::BinaryCrossEntropy => "binary_cross_entropy_with_logit",
        }
    }

    /// The kernels compute the squared error as twice Huber's loss with an infinite `delta`.
    pub(super) fn delta(self) -> Option<f32> {
        match self {
            Self::Mse => Some(f32::INFINITY),
            Self::Huber { delta } => Some(delta as f32),
            Self::BinaryCrossEntropy => None,
        }
    }

    /// What turns a kernel's sum into the loss.
    pub(super) fn scale(self, inp: &Tensor) -> f64 {
        let factor = if matches!(self, Self::Mse) { 2.0 } else { 1.0 };
        factor / inp.elem_count() as f64
    }

    pub(super) fn check<'a>(self, inp: &'a Tensor, target: &Tensor) -> Result<Check<'a>> {
        let check = Check::float(self.name(), "inp", inp)?;
        check.like_x("target", Some(target))?;
        match self {
            Self::Huber { delta } if delta.is_nan() || delta < 0.0 => {
                check.fail("delta", "not be negative", delta)
            }
            _ => Ok(check),
        }
    }

    /// The loss, in the graph.
    pub fn apply(self, inp: &Tensor, target: &Tensor) -> Result<Tensor> {
        self.check(inp, target)?;
        let inputs = [Some(inp), Some(target)];
        if lacks_kernel(inp) || wants_second_order(&inputs) {
            return self.composed(inp, target).map(detach_under_no_grad);
        }
        let loss = match inp.elem_count() {
            0 => Output::zeros(&[], inp.dtype(), inp.device())?,
            _ => run_kernel!(inp, forward(self, inp, target))?,
        };
        let (inp, target) = (inp.detach(), target.detach());
        attach(self.name(), loss, inputs, move |dy, wanted| {
            self.backward(dy, &inp, &target, wanted)
        })
    }

    pub fn backward(
        self,
        dy: &Tensor,
        inp: &Tensor,
        target: &Tensor,
        wanted: [bool; 2],
    ) -> Result<[Option<Tensor>; 2]> {
        self.check(inp, target)?.like_x_but_shaped("dy", dy, &[])?;
        let inputs = [Some(inp), Some(target)];
        if inp.elem_count() == 0 || wanted == [false; 2] {
            return zero_gradients(inputs, wanted);
        }
        if lacks_kernel(inp) {
            return composed_gradients(dy, inputs, wanted, |leaves| {
                self.composed(leaves[0].unwrap_or(inp), leaves[1].unwrap_or(target))
            });
        }
        let gradients = run_kernel!(inp, backward(self, dy, inp, target, wanted))?;
        Ok(gradients.map(|gradient| gradient.map(Output::into_tensor)))
    }

    /// The specification, in plain candle ops.
    pub(super) fn composed(self, inp: &Tensor, target: &Tensor) -> Result<Tensor> {
        let wide = compute_dtype(inp.dtype());
        let (x, target) = (&inp.to_dtype(wide)?, &target.to_dtype(wide)?);
        let terms = match self {
            Self::Huber { delta } if delta.is_finite() => {
                let error = (x - target)?;
                let sign = error.detach().sign()?;
                let far = (&error * sign)?.affine(delta, -0.5 * delta * delta)?;
                let is_far = error.detach().abs()?.gt(delta)?;
                is_far.where_cond(&far, &(error.sqr()? * 0.5)?)?
            }
            Self::Huber { .. } => ((x - target)?.sqr()? * 0.5)?,
            Self::Mse => (x - target)?.sqr()?,
            Self::BinaryCrossEntropy => {
                ((target * softplus(&x.neg()?)?)? + ((1.0 - target)? * softplus(x)?)?)?
            }
        };
        (blocked_sum(&terms)? / inp.elem_count().max(1) as f64)?.to_dtype(inp.dtype())
    }
}

/// candle adds one term after another, so its error grows with their number.
pub(super) fn blocked_sum(terms: &Tensor) -> Result<Tensor> {
    const BLOCK: usize = 256;
    let count = terms.elem_count();
    if count <= BLOCK {
        return terms.sum_all();
    }
    let padding = count.next_multiple_of(BLOCK) - count;
    let padded = terms.flatten_all()?.pad_with_zeros(0, 0, padding)?;
    blocked_sum(&padded.reshape(((), BLOCK))?.sum(1)?)
}
