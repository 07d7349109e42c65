//! Asks a kernel for the FP8 scale of what it writes; see cuda/fp8/amax.cuh.

use candle_core::{DType, Result};

use super::{Address, Gpu};
use crate::backend::fp8::{Fp8Format, FusedAmax};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct ScaleTarget {
    scale: Address,
    is_e5m2: i32,
}

impl ScaleTarget {
    pub fn new(scale: Address, format: Fp8Format) -> Self {
        Self {
            scale,
            is_e5m2: (format == Fp8Format::E5M2).into(),
        }
    }
}

impl Gpu<'_> {
    /// The target of `amax`, if one is asked for. The caller's kernels must then cover every value.
    pub fn scale_target(&self, amax: &FusedAmax) -> Result<Option<ScaleTarget>> {
        let Some(format) = amax.format().filter(|_| super::HAS_FP8) else {
            return Ok(None);
        };
        let scale = self.zeros(&[], DType::F32)?;
        let target = ScaleTarget::new(scale.address, format);
        amax.give(scale.finish()?.into_tensor());
        Ok(Some(target))
    }
}
