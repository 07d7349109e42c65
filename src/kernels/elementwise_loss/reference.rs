//! The losses in plain candle ops.

use candle_core::{Result, Tensor};

use super::op::Criterion;
use crate::backend::dtype::compute_dtype;
use crate::kernels::activation::reference::softplus;

pub(super) fn forward(criterion: Criterion, inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    let wide = compute_dtype(inp.dtype());
    let (x, target) = (&inp.to_dtype(wide)?, &target.to_dtype(wide)?);
    let terms = match criterion {
        Criterion::Huber { delta } if delta.is_finite() => {
            let error = (x - target)?;
            let sign = error.detach().sign()?;
            let far = (&error * sign)?.affine(delta, -0.5 * delta * delta)?;
            let is_far = error.detach().abs()?.gt(delta)?;
            is_far.where_cond(&far, &(error.sqr()? * 0.5)?)?
        }
        Criterion::Huber { .. } => ((x - target)?.sqr()? * 0.5)?,
        Criterion::KlDiv(options) => {
            // What a probability of zero hides must not reach the gradients as NaN.
            let is_zero = target.detach().eq(if options.log_target {
                f64::NEG_INFINITY
            } else {
                0.0
            })?;
            let filled = |values: &Tensor, value: f64| {
                is_zero.where_cond(&(values.zeros_like()? + value)?, values)
            };
            let (p, log_p) = match options.log_target {
                true => filled(target, 0.0).and_then(|log_p| Ok((log_p.exp()?, log_p)))?,
                false => filled(target, 1.0).and_then(|p| Ok((p.clone(), p.log()?)))?,
            };
            filled(&(p * (log_p - filled(x, 0.0)?)?)?, 0.0)?
        }
        Criterion::Mse => (x - target)?.sqr()?,
        Criterion::BinaryCrossEntropy => {
            ((target * softplus(&x.neg()?)?)? + ((1.0 - target)? * softplus(x)?)?)?
        }
    };
    (blocked_sum(&terms)? / criterion.count(inp).max(1) as f64)?.to_dtype(inp.dtype())
}

/// candle adds one term after another, so its error grows with their number.
fn blocked_sum(terms: &Tensor) -> Result<Tensor> {
    const BLOCK: usize = 256;
    let count = terms.elem_count();
    if count <= BLOCK {
        return terms.sum_all();
    }
    let padding = count.next_multiple_of(BLOCK) - count;
    let padded = terms.flatten_all()?.pad_with_zeros(0, 0, padding)?;
    blocked_sum(&padded.reshape(((), BLOCK))?.sum(1)?)
}
