//! Packs a few matrices into one, in one pass, so that one GEMM can serve several layers.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Result, Tensor};

use crate::autograd::dispatch::run_kernel;

/// As in cuda/pack/pack.cu.
const MOST_PARTS: usize = 3;

pub(crate) struct Placed {
    pub matrix: Tensor,
    /// Its first row and column in the whole.
    pub corner: [usize; 2],
}

/// A matrix of `shape` with these parts, and zeros elsewhere; `None` without parts. They must have a
/// kernel's dtype, lie apart inside it and not be empty. If their dtypes differ, it is f32.
pub(crate) fn pack(mut parts: Vec<Placed>, shape: [usize; 2]) -> Result<Option<Tensor>> {
    assert!(parts.len() <= MOST_PARTS);
    let Some(first) = parts.first().map(|part| part.matrix.dtype()) else {
        return Ok(None);
    };
    let is_mixed = parts.iter().any(|part| part.matrix.dtype() != first);
    let dtype = if is_mixed { DType::F32 } else { first };
    for Placed { matrix, corner } in &mut parts {
        assert!((0..2).all(|axis| corner[axis] + matrix.dims()[axis] <= shape[axis]));
        *matrix = matrix.detach().to_dtype(dtype)?;
    }
    let first = &parts[0].matrix;
    if first.dims() == shape {
        return Ok(Some(first.clone()));
    }
    Ok(Some(run_kernel!(first, pack(&parts, shape))?.into_tensor()))
}
