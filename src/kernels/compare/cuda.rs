//! Launches the kernel of cuda/compare/compare.cu.

use candle_core::{DType, Result, Tensor};

use crate::autograd::dispatch::has_kernel;
use crate::backend::cuda::{ElementwiseGeometry, Gpu, Ids, PtxModule, Rows, ptx_module};
use crate::backend::index_error::CHANGED_OUTPUT;
use crate::backend::rows::{RowShape, adjacent_axes};

static MODULE: PtxModule = ptx_module!("compare", { "" => (Compare, ElementwiseGeometry) });

/// Mirrors `Compare` in cuda/compare/compare.cu.
#[repr(C)]
struct Compare {
    inputs: [Rows; 3],
    result: Rows,
    reporter: Ids,
}

pub(super) fn unless_changed(first: &Tensor, second: &Tensor, dy: &Tensor) -> Result<Tensor> {
    if !has_kernel(dy) {
        let (first, second) = (first.to_dtype(DType::F32)?, second.to_dtype(DType::F32)?);
        return dy * unless_changed(&first, &second, &first.ones_like()?)?.to_dtype(dy.dtype())?;
    }
    let inputs = [first, second, dy].map(Some);
    let (gpu, axes) = (Gpu::of(dy)?, adjacent_axes(&inputs));
    let (result, shape) = (gpu.buffer(dy.dims(), dy.dtype())?, RowShape::of(dy, axes));
    let [first, second, dy] = inputs.map(|input| gpu.rows(input, axes));
    let op = Compare {
        inputs: [first?, second?, dy?],
        result: gpu.target(Some(&result), shape.width),
        reporter: gpu.indices(CHANGED_OUTPUT, 0, 0, 0)?,
    };
    // SAFETY: all four have one shape and dtype.
    unsafe { gpu.elementwise(&MODULE, "compare", shape, &op)? };
    Ok(result.finish()?.into_tensor())
}
