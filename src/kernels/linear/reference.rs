//! A linear layer in plain candle ops.

use candle_core::{Result, Tensor};

use super::gemms::{LinearParams, dims_with};
use crate::backend::dtype::compute_dtype;

pub(super) fn forward(input: &Tensor, params: LinearParams) -> Result<Tensor> {
    let (dtype, rows) = (input.dtype(), input.elem_count() / params.weight.dim(1)?);
    // candle's CPU matmul lacks bf16.
    let wide = if input.device().is_cpu() {
        compute_dtype(dtype)
    } else {
        dtype
    };
    let operand = |tensor: &Tensor| tensor.to_dtype(dtype)?.to_dtype(wide)?.contiguous();
    let times = |x: &Tensor, weight| x.matmul(&operand(weight)?.t()?);
    let x = operand(input)?.reshape((rows, ()))?;
    let weight = params.weight_values(dtype)?;
    let mut y = times(&x, &weight)?;
    if let Some(lora) = params.lora {
        y = (y + (times(&times(&lora.masked(&x)?, lora.a())?, lora.b())? * lora.scale())?)?;
    }
    if let Some(bias) = params.bias {
        y = y.broadcast_add(&operand(bias)?)?;
    }
    y.to_dtype(dtype)?
        .reshape(dims_with(input, params.weight.dim(0)?))
}
