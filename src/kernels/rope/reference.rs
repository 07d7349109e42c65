//! RoPE in plain candle ops.

use candle_core::{Result, Tensor};

use super::op::Rotation;
use crate::backend::dtype::compute_dtype;

pub(super) fn forward(
    rotation: Rotation,
    xs: &Tensor,
    cos: &Tensor,
    sin: &Tensor,
) -> Result<Tensor> {
    let dtype = compute_dtype(xs.dtype());
    let (a, b, c, head_dim) = xs.dims4()?;
    let (split, pair_axis) = if rotation.interleaved {
        ((a, b, c, head_dim / 2, 2), 4)
    } else {
        ((a, b, c, 2, head_dim / 2), 3)
    };
    let spread = |table: &Tensor| {
        let mut dims = [1, 1, 1, split.3, split.4];
        dims[0] = if table.rank() == 3 { a } else { 1 };
        dims[rotation.sequence_axis] = xs.dims()[rotation.sequence_axis];
        dims[pair_axis] = 1;
        table.to_dtype(dtype)?.reshape(&dims)
    };
    let (cos, sin) = (spread(cos)?, spread(sin)?);
    let x = xs.to_dtype(dtype)?.reshape(split)?;
    let (real, imaginary) = (x.narrow(pair_axis, 0, 1)?, x.narrow(pair_axis, 1, 1)?);
    let rotated = [
        (real.broadcast_mul(&cos)? - imaginary.broadcast_mul(&sin)?)?,
        (real.broadcast_mul(&sin)? + imaginary.broadcast_mul(&cos)?)?,
    ];
    Tensor::cat(&rotated, pair_axis)?
        .reshape(xs.shape())?
        .to_dtype(xs.dtype())
}
