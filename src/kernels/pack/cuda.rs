//! Launches the kernels of cuda/pack/pack.cu, whose structs this mirrors.

use candle_core::{Result, Tensor};

use super::{MOST_PARTS, Placed};
use crate::backend::cuda::{Address, Gpu, PtxModule, config, ptx_module, variant};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("pack", { "" => ([Part; MOST_PARTS], Whole) });

const THREADS: usize = 512;

#[repr(C)]
#[derive(Default)]
struct Part {
    data: Address,
    first_row: usize,
    rows: usize,
    first_column: usize,
    columns: usize,
}

#[repr(C)]
struct Whole {
    data: Address,
    count: usize,
    columns: usize,
}

pub(super) fn pack(placed: &[Placed], [rows, columns]: [usize; 2]) -> Result<Output> {
    let first: &Tensor = &placed[0].matrix;
    let (gpu, mut parts) = (Gpu::of(first)?, <[Part; MOST_PARTS]>::default());
    for (part, Placed { matrix, corner }) in parts.iter_mut().zip(placed) {
        *part = Part {
            data: gpu.parameter(Some(matrix))?.address(),
            first_row: corner[0],
            rows: matrix.dim(0)?,
            first_column: corner[1],
            columns: matrix.dim(1)?,
        };
    }
    let aligned = parts.iter().all(|part| {
        [part.first_column, part.columns, columns]
            .into_iter()
            .all(|width| gpu.is_aligned(width))
    });
    let unit = if aligned { gpu.pack() } else { 1 };
    for part in &mut parts {
        (part.first_column, part.columns) = (part.first_column / unit, part.columns / unit);
    }
    let packed = gpu.buffer(&[rows, columns], first.dtype())?;
    let whole = Whole {
        data: packed.address,
        count: rows * columns / unit,
        columns: columns / unit,
    };
    let config = config(whole.count.div_ceil(THREADS), (THREADS, 1))?;
    let name = ["join", variant(aligned)].concat();
    // SAFETY: the structs mirror the kernel's, which reads each part within its own shape.
    unsafe { gpu.launch(&MODULE, &name, config, (&parts, &whole))? };
    packed.finish()
}
