//! Launches cuda/optim/symmetric_gemm.cu, whose structs these mirror.

use candle_core::Result;

use crate::backend::cuda::{
    Address, Batch, Gemm, Gpu, Instruction, Matrix, PtxModule, TensorMap, ptx_module,
};

static MODULE: PtxModule =
    ptx_module!("symmetric_gemm" in "f16", { "" => (SymmetricGemm, [TensorMap; 2]) });

/// The side of a cluster's two tiles.
const SIDE: usize = 256;
const BOX: u32 = 64;

#[repr(C)]
struct Factors {
    first: Address,
    stride: usize,
    batch_stride: usize,
}

#[repr(C)]
struct SymmetricGemm {
    factors: [Factors; 2],
    addend: Address,
    result: Address,
    batch_stride: usize,
    side: u32,
    k: u32,
    count: u32,
    scale: f32,
    weight: f32,
}

/// Whether the kernel takes the products of a matrix of this shape. With few tiles a side, most of
/// them lie on the diagonal, and nothing is saved.
pub(super) fn applies(gpu: &Gpu, shape: [usize; 2]) -> Result<bool> {
    let suits = |size: usize| (2 * SIDE..1 << 20).contains(&size) && size.is_multiple_of(8);
    Ok(shape.into_iter().all(suits) && Instruction::chosen(gpu)? == Instruction::Wgmma)
}

/// [`Gpu::gemms`] in f16, for contiguous results that are symmetric.
///
/// # Safety
/// All must describe live memory, of a shape that [`applies`] accepts. TMA may read `origin`.
pub(super) unsafe fn multiply(
    gpu: &Gpu,
    (gemm, batch): (&Gemm, Batch),
    result: Address,
    origin: Address,
) -> Result<()> {
    let [side, _, k] = gemm.shape;
    let factors = |matrix: Matrix, batch_stride| Factors {
        first: matrix.data,
        stride: matrix.stride,
        batch_stride,
    };
    let job = SymmetricGemm {
        factors: [
            factors(gemm.a, batch.strides[0]),
            factors(gemm.b, batch.strides[1]),
        ],
        addend: gemm.addend,
        result,
        batch_stride: batch.strides[2],
        side: side as u32,
        k: k as u32,
        count: batch.count as u32,
        scale: gemm.scale,
        weight: gemm.addend_scale,
    };
    let name = match (gemm.a.transposed, gemm.b.transposed) {
        (false, true) => "symmetric_gram_of_rows",
        (true, false) => "symmetric_gram_of_columns",
        (false, false) => "symmetric_product",
        (true, true) => candle_core::bail!("Muon has no product of two transposed factors"),
    };
    let maps = [
        gpu.tensor_map(gemm.a.stride, BOX, !gemm.a.transposed, origin)?,
        gpu.tensor_map(gemm.b.stride, BOX, gemm.b.transposed, origin)?,
    ];
    let across = side.div_ceil(SIDE);
    let config = gpu.mainloop_config(batch.count * across * (across + 1) / 2)?;
    // SAFETY: the structs mirror the kernel's, and the caller vouches for the memory.
    unsafe { gpu.launch(&MODULE, name, config, (&job, &maps)) }
}
