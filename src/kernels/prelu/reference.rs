//! PReLU in plain candle ops.

use candle_core::{Result, Tensor};

use crate::backend::dtype::compute_dtype;
use crate::kernels::activation::reference::if_positive;

pub(super) fn forward(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let dtype = compute_dtype(x.dtype());
    let (wide, mut weight) = (x.to_dtype(dtype)?, weight.to_dtype(dtype)?);
    if weight.dims() != x.dims() {
        let size = |axis| if axis == 1 { weight.elem_count() } else { 1 };
        weight = weight.reshape(Vec::from_iter((0..x.rank()).map(size)))?;
    }
    if_positive(&wide, &wide, &wide.broadcast_mul(&weight)?)?.to_dtype(x.dtype())
}
