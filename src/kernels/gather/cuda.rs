//! Launches the kernel of cuda/gather/gather.cu, whose struct this mirrors.

use candle_core::{DType, Result, Tensor};

use super::Extents;
use crate::backend::cuda::{Address, Gpu, Ids, PtxModule, config, ptx_module};

static MODULE: PtxModule = ptx_module!("gather" in "f32", { "" => (Flatten, Extents) });

#[repr(C)]
struct Flatten {
    ids: Ids,
    flat: Address,
}

pub(super) fn flat_ids(name: &'static str, ids: &Tensor, extents: &Extents) -> Result<Tensor> {
    const THREADS: usize = 256;
    let gpu = Gpu::new(ids.device(), DType::F32)?;
    let flat = gpu.buffer(&[ids.elem_count()], DType::U32)?;
    let op = Flatten {
        ids: gpu.ids(name, ids, extents.size as usize)?,
        flat: flat.address,
    };
    let config = config(ids.elem_count().div_ceil(THREADS), (THREADS, 1))?;
    // SAFETY: the structs mirror the kernel's, and `flat` has a place for each index.
    unsafe { gpu.launch(&MODULE, "flatten_ids", config, (&op, extents))? };
    Ok(flat.finish()?.into_tensor())
}
