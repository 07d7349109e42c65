//! Launches the kernels of cuda/reduce/reduce.cu, whose structs this mirrors.

use candle_core::{DType, Result, Tensor};

use super::{Pass, Reduction};
use crate::backend::cuda::{Address, Gpu, Parameter, PtxModule, WARP, config, ptx_module, variant};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("reduce", { "" => (Reduce, Pass) });

const THREADS: usize = 256;

#[repr(C)]
struct Reduce {
    x: Address,
    y: Parameter,
    sign: f32,
    lanes: i32,
}

/// The elements in one access, and the threads that share a part of a row.
fn access(gpu: &Gpu, x: &Tensor, pass: Pass) -> Result<(usize, usize)> {
    const LOADS_PER_LANE: usize = 4;
    let line = if pass.inner == 1 {
        pass.length
    } else {
        pass.inner
    };
    let is_aligned = gpu.address(x)?.is_multiple_of(16) && line.is_multiple_of(gpu.pack());
    // Few columns are bound by latency, and single elements give them more threads.
    let is_small = pass.inner > 1 && x.elem_count() < 1 << 21;
    let width = if is_aligned && !is_small {
        gpu.pack()
    } else {
        1
    };
    let lanes = (pass.length / (LOADS_PER_LANE * gpu.pack()))
        .next_power_of_two()
        .min(WARP);
    Ok((width, if pass.inner == 1 { lanes } else { 1 }))
}

/// Enough parts to fill the GPU, and to keep each thread's running sum short.
pub(super) fn parts_for(pass: Pass, x: &Tensor) -> Result<usize> {
    const THREADS_PER_SM: usize = 1024;
    const FEWEST_TERMS: usize = 32;
    const MOST_TERMS: usize = 1024;
    let gpu = Gpu::of(x)?;
    let (width, lanes) = access(&gpu, x, pass)?;
    let (threads, terms) = match pass.inner {
        1 => (pass.outer * lanes, pass.length.div_ceil(lanes * width)),
        _ => (pass.outer * pass.inner / width, pass.length),
    };
    let filling = (THREADS_PER_SM * gpu.sm_count()? / threads).min(terms / FEWEST_TERMS);
    // A further pass must pay for its launch.
    let filling = if terms < 4 * FEWEST_TERMS { 1 } else { filling };
    Ok(filling.max(terms.div_ceil(MOST_TERMS)))
}

pub(super) fn run(
    reduction: Reduction,
    x: &Tensor,
    pass: Pass,
    dims: &[usize],
    dtype: DType,
) -> Result<Output> {
    let narrows = x.dtype() == DType::F32 && dtype != DType::F32;
    let gpu = Gpu::new(x.device(), if narrows { dtype } else { x.dtype() })?;
    let (y, (width, lanes)) = (gpu.buffer(dims, dtype)?, access(&gpu, x, pass)?);
    let op = Reduce {
        x: gpu.address(x)?,
        y: Parameter::to_buffer(Some(&y)),
        sign: match reduction {
            Reduction::Sum => 0.0,
            Reduction::Max => 1.0,
            Reduction::Min => -1.0,
        },
        lanes: lanes as i32,
    };
    let threads = pass.outer
        * pass.parts
        * if pass.inner == 1 {
            lanes
        } else {
            pass.inner / width
        };
    let name = [
        if narrows { "reduce_from_f32" } else { "reduce" },
        variant(width > 1),
    ]
    .concat();
    let config = config(threads.div_ceil(THREADS), (THREADS, 1))?;
    // SAFETY: the structs mirror the kernel's, and `x` and `y` have the pass's shapes.
    unsafe { gpu.launch(&MODULE, &name, config, (&op, &pass))? };
    y.finish()
}
