//! Compares a checkpoint's recomputed output with its first.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Device, Result, Tensor, WithDType};
use half::{bf16, f16};

use crate::backend::index_error::changed_output;
use crate::backend::operands::Operands;

/// `dy`, if the outputs are equal. A GPU is not waited for: it reports later, and gives NaN where
/// they differ.
pub(crate) fn unless_changed(first: &Tensor, second: &Tensor, dy: Tensor) -> Result<Tensor> {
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
