//! Adds two gradients, for autograd, which cannot reach the kernels above it.

use candle_core::{Result, Tensor};

use super::{ElementwiseGeometry, Gpu, PtxModule, Rows, ptx_module};
use crate::backend::rows::RowShape;

static MODULE: PtxModule = ptx_module!("add", { "" => ([Rows; 3], ElementwiseGeometry) });

/// Both have one shape, which is not empty, and one dtype, which has kernels.
pub(crate) fn add(first: &Tensor, second: &Tensor) -> Result<Tensor> {
    let (gpu, axes) = (Gpu::of(first)?, first.rank());
    let (shape, sum) = (
        RowShape::of(first, axes),
        gpu.buffer(first.dims(), first.dtype())?,
    );
    let op = [
        gpu.rows(Some(first), axes)?,
        gpu.rows(Some(second), axes)?,
        gpu.target(Some(&sum), shape.width),
    ];
    // SAFETY: the array mirrors the kernel's struct, and all three have `shape`.
    unsafe { gpu.elementwise(&MODULE, "add_gradients", shape, &op)? };
    Ok(sum.finish()?.into_tensor())
}
