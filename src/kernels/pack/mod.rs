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
/// kernel's dtype, lie apart inside it and not be empty.
pub(crate) fn pack(mut parts: Vec<Placed>, shape: [usize; 2]) -> Result<Option<Tensor>> {
    assert!(parts.len() <= MOST_PARTS);
    if parts.is_empty() {
        return Ok(None);
    }
    let dtype = packed_dtype(parts.iter().map(|part| &part.matrix));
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

/// The dtype that the `parts` share, or else f32.
pub(crate) fn packed_dtype<'a>(parts: impl IntoIterator<Item = &'a Tensor>) -> DType {
    let dtypes = parts.into_iter().map(Tensor::dtype);
    let shared = dtypes.reduce(|a, b| if a == b { a } else { DType::F32 });
    shared.unwrap_or(DType::F32)
}
