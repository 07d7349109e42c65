//! Holds a function's second output to its first.

use candle_core::{DType, Device, Result, Tensor, WithDType};
use half::{bf16, f16};

use super::differs;
use crate::plumbing::operands::Operands;

/// The operator and the argument under which a GPU reports a difference.
#[cfg(feature = "cuda")]
pub(crate) const CHANGED_OUTPUT: [&str; 2] = [super::NAME, "output"];

pub(crate) fn changed_output<T>() -> Result<T> {
    differs("other values in an output, as from `Tensor::rand` or a KV cache")
}

/// `dy`, if the outputs are equal. A GPU is not waited for: it reports later, and gives NaN where
/// they differ.
pub(super) fn unless_changed(first: &Tensor, second: &Tensor, dy: Tensor) -> Result<Tensor> {
    fn are_equal<T: WithDType>([first, second]: &[Tensor; 2]) -> Result<bool> {
        let operands = Operands::default();
        let pairs = operands
            .flat::<T>(first)?
            .iter()
            .zip(operands.flat::<T>(second)?);
        let is_nan = |value: &T| value.partial_cmp(value).is_none();
        Ok(pairs.fold(true, |all, (a, b)| all & (a == b || is_nan(a) && is_nan(b))))
    }

    if dy.elem_count() == 0 {
        return Ok(dy);
    }
    #[cfg(feature = "cuda")]
    if dy.device().is_cuda() {
        return cuda::unless_changed(first, &second.detach(), &dy);
    }
    let both = [
        first.to_device(&Device::Cpu)?,
        second.detach().to_device(&Device::Cpu)?,
    ];
    let is_unchanged = match dy.dtype() {
        DType::F16 => are_equal::<f16>(&both)?,
        DType::BF16 => are_equal::<bf16>(&both)?,
        DType::F64 => are_equal::<f64>(&both)?,
        _ => are_equal::<f32>(&[both[0].to_dtype(DType::F32)?, both[1].to_dtype(DType::F32)?])?,
    };
    if is_unchanged {
        Ok(dy)
    } else {
        changed_output()
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use candle_core::{DType, Result, Tensor};

    use crate::plumbing::cuda::{Gpu, Ids, Module, Rows, include_module};
    use crate::plumbing::route::has_kernel;
    use crate::plumbing::rows::{RowShape, adjacent_axes};

    static MODULE: Module = include_module!("compare");

    /// Mirrors `Compare` in cuda/compare.cu.
    #[repr(C)]
    struct Compare {
        inputs: [Rows; 3],
        result: Rows,
        reporter: Ids,
    }

    pub fn unless_changed(first: &Tensor, second: &Tensor, dy: &Tensor) -> Result<Tensor> {
        if !has_kernel(dy) {
            let (first, second) = (first.to_dtype(DType::F32)?, second.to_dtype(DType::F32)?);
            return dy
                * unless_changed(&first, &second, &first.ones_like()?)?.to_dtype(dy.dtype())?;
        }
        let inputs = [first, second, dy].map(Some);
        let (gpu, axes) = (Gpu::of(dy)?, adjacent_axes(&inputs));
        let (result, shape) = (gpu.buffer(dy.dims(), dy.dtype())?, RowShape::of(dy, axes));
        let [first, second, dy] = inputs.map(|input| gpu.rows(input, axes));
        let op = Compare {
            inputs: [first?, second?, dy?],
            result: gpu.target(Some(&result), shape.width),
            reporter: gpu.indices(super::CHANGED_OUTPUT, 0, 0, 0)?,
        };
        // SAFETY: all four have one shape and dtype.
        unsafe { gpu.map(&MODULE, "compare", shape, &op)? };
        Ok(result.finish()?.into_tensor())
    }
}
