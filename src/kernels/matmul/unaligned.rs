//! Launches the kernels of cuda/matmul/unaligned_gemm.cu, whose structs this mirrors.

use candle_core::{DType, Result, Tensor};

use crate::backend::cuda::{Address, Divisor, Gpu, Instruction, PtxModule, config, ptx_module};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("unaligned_gemm", { "" => (Batch, Tiles) });

const TILE: usize = 64;
const THREADS: usize = 128;
/// The half-precision elements in 16 bytes.
const PACK: usize = 8;

#[repr(C)]
struct Matrices {
    data: Address,
    step: usize,
    stride: i32,
    is_aligned: i32,
}

#[repr(C)]
struct Batch {
    a: Matrices,
    b: Matrices,
    product: Matrices,
}

#[repr(C)]
struct Tiles {
    shape: [i32; 3],
    across: Divisor,
    down: Divisor,
}

/// A dense operand's layout.
#[derive(Clone, Copy)]
pub(crate) struct Lines {
    pub is_row_major: bool,
    /// The elements in a row or a column, whichever is adjacent in memory.
    pub len: usize,
}

/// Whether [`multiply`] takes a `batch` of these M, N and K, and is faster than cuBLAS.
pub(crate) fn suits(
    x: &Tensor,
    batch: usize,
    [rows, columns, k]: [usize; 3],
    operands: [Lines; 2],
) -> Result<bool> {
    const FEWEST_TILES: usize = 128;
    let is_half = matches!(x.dtype(), DType::F16 | DType::BF16);
    let tiles = batch * rows.div_ceil(TILE) * columns.div_ceil(TILE);
    // On rows that start on 4-byte boundaries cuBLAS is as fast.
    let is_odd = (operands[0].len | operands[1].len | columns) % 2 == 1;
    Ok(x.device().is_cuda()
        && is_half
        && is_odd
        && rows.min(columns) >= TILE / 4
        && (FEWEST_TILES..1 << 31).contains(&tiles)
        && rows.max(columns).max(k) < 1 << 30
        && Instruction::chosen(&Gpu::of(x)?)? >= Instruction::Mma)
}

/// Of `[batch, rows, k]` and `[batch, k, columns]`, whose matrices are dense.
pub(crate) fn multiply(a: &Tensor, b: &Tensor, operands: [Lines; 2]) -> Result<Output> {
    let (gpu, (batch, rows, k), columns) = (Gpu::of(a)?, a.dims3()?, b.dim(2)?);
    let product = gpu.buffer(&[batch, rows, columns], a.dtype())?;
    let matrices = |data: Address, step: usize, stride: usize| Matrices {
        data,
        step,
        stride: stride as i32,
        is_aligned: (gpu.vector(data, step | stride) == PACK).into(),
    };
    let op = Batch {
        a: matrices(gpu.address(a)?, a.stride()[0], operands[0].len),
        b: matrices(gpu.address(b)?, b.stride()[0], operands[1].len),
        product: matrices(product.address, rows * columns, columns),
    };
    let [down, across] = [rows, columns].map(|size| size.div_ceil(TILE));
    let tiles = Tiles {
        shape: [rows, columns, k].map(|size| size as i32),
        across: Divisor::new(across),
        down: Divisor::new(down),
    };
    let name = operands
        .map(|lines| {
            if lines.is_row_major {
                "rows"
            } else {
                "columns"
            }
        })
        .join("_by_");
    let config = config(batch * down * across, (THREADS, 1))?;
    // SAFETY: the structs mirror the kernel's, and describe all three tensors.
    unsafe { gpu.launch(&MODULE, &name, config, (&op, &tiles))? };
    product.finish()
}
