//! Softmax over the last axis, composed from candle ops where a gradient is needed.

use candle_core::{D, DType, Result, Tensor};

use crate::plumbing::check::Check;
use crate::plumbing::route::compute_dtype;

/// Softmax over the last axis. Unlike candle-nn's, it keeps the gradient and takes any strides.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    Check::new("softmax_last_dim", "xs", xs, 1)?;
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    if xs.track_op() {
        let x = xs.to_dtype(compute_dtype(xs.dtype()))?;
        // The shift cancels out, so its gradient is not worth computing.
        let powers = x
            .broadcast_sub(&x.detach().max_keepdim(D::Minus1)?)?
            .exp()?;
        let y = powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?;
        return y.to_dtype(xs.dtype());
    }
    // candle-nn's CPU kernel would sum half-precision rows in half precision.
    let dtype = match xs.dtype() {
        DType::F16 | DType::BF16 if xs.device().is_cpu() => DType::F32,
        dtype => dtype,
    };
    candle_nn::ops::softmax_last_dim(&xs.to_dtype(dtype)?.contiguous()?)?.to_dtype(xs.dtype())
}
