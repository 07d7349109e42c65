//! Products by cuBLAS, and the kernels of cuda/matmul/bias.cu, whose structs this mirrors.

use candle_core::{Context, DType, Result, Tensor};

use super::{Dest, Operand, Product};
use crate::backend::cuda::{
    Address, Buffer, Cut, Gemm, Gpu, Matrix, PtxModule, config, ptx_module, variant,
};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("bias", {
    "sum_down" => (Columns, Cut),
    "add_bias" => (Biased, usize),
});

pub(super) fn multiply(product: &Product, dest: Dest) -> Result<Output> {
    let gpu = Gpu::of(&product.a.tensor)?;
    let matrix = |operand: &Operand| -> Result<Matrix> {
        Ok(Matrix {
            data: gpu.address(&operand.tensor)?,
            stride: operand.stride,
            transposed: operand.transposed,
        })
    };
    let gemm = Gemm {
        scale: product.scale as f32,
        ..Gemm::new(matrix(&product.a)?, matrix(&product.b)?, product.shape())
    };
    // SAFETY: the operands describe their tensors, and the callers size `dest` from them.
    unsafe { run(&gpu, gemm, product.bias, dest) }
}

/// Gives `gemm` its bias and its place, and runs it.
///
/// # Safety
/// `gemm` must describe live memory, and the others have its shape.
pub(crate) unsafe fn run(
    gpu: &Gpu,
    gemm: Gemm,
    bias: Option<&Tensor>,
    dest: Dest,
) -> Result<Output> {
    let (result, addend) = match dest {
        Dest::New(dims, dtype) => (gpu.buffer(&dims, dtype)?, 0),
        Dest::Accumulate(output) => {
            let result = Buffer::reopen(output)?;
            let addend = result.address;
            (result, addend)
        }
        Dest::AddResidual(addend) => (
            gpu.buffer(addend.dims(), addend.dtype())?,
            gpu.contiguous(&addend)?,
        ),
    };
    let gemm = Gemm {
        bias: bias.map_or(Ok(0), |bias| gpu.contiguous(bias))?,
        addend,
        ..gemm
    };
    // SAFETY: the caller vouches for it.
    unsafe {
        if gemm.bias == 0 || gpu.fuses_bias(&gemm) {
            gpu.gemm(&gemm, &result)?;
        } else {
            add_bias_apart(gpu, gemm, &result)?;
        }
    }
    result.finish()
}

#[repr(C)]
struct Biased {
    products: Address,
    bias: Address,
    result: Address,
    count: usize,
    addend: Address,
}

/// # Safety
/// As for [`Gpu::gemm`]. The result's rows must not be padded.
unsafe fn add_bias_apart(gpu: &Gpu, gemm: Gemm, result: &Buffer) -> Result<()> {
    const THREADS: usize = 256;
    let [rows, width, _] = gemm.shape;
    let products = gpu.buffer(&[rows, width], DType::F32)?;
    let op = Biased {
        products: products.address,
        bias: gemm.bias,
        result: result.address,
        count: rows * width,
        addend: gemm.addend,
    };
    let config = config(op.count.div_ceil(THREADS * gpu.pack()), (THREADS, 1))?;
    // SAFETY: the caller vouches for the product, and the struct mirrors the kernel's.
    unsafe {
        gpu.gemm(
            &Gemm {
                bias: 0,
                addend: 0,
                ..gemm
            },
            &products,
        )?;
        gpu.launch(&MODULE, "add_bias", config, (&op, &width))
    }
}

#[repr(C)]
struct Columns {
    data: Address,
    rows: usize,
    stride: usize,
    partials: Address,
}

pub(super) fn bias_gradient(dy: &Operand, bias: &Tensor) -> Result<Output> {
    /// `ACROSS_THREADS` in cuda/common/reduce.cuh.
    const THREADS: usize = 256;
    const BLOCKS_PER_SM: usize = 8;
    const LEAST_ROWS_PER_THREAD: usize = 8;

    let (gpu, [rows, width]) = (Gpu::of(&dy.tensor)?, dy.shape());
    // Notes their alignment.
    gpu.rows(Some(&dy.tensor), 1)?;
    let cut = gpu.cut(width);
    let across = cut.spans.next_power_of_two().min(32);
    let (block, tiles) = ((across, THREADS / across), cut.spans.div_ceil(across));
    let groups = (BLOCKS_PER_SM * gpu.sm_count()? / tiles)
        .clamp(1, rows.div_ceil(block.1 * LEAST_ROWS_PER_THREAD));
    let partials = gpu.buffer(&[groups, width], DType::F32)?;
    let columns = Columns {
        data: gpu.address(&dy.tensor)?,
        rows,
        stride: dy.stride,
        partials: partials.address,
    };
    let mut config = config(tiles, block)?;
    config.grid_dim.1 = groups as u32;
    let name = ["sum_down", variant(gpu.is_aligned(width))].concat();
    // SAFETY: the struct mirrors the kernel's, and the partials have a row for each group.
    unsafe { gpu.launch(&MODULE, &name, config, (&columns, &cut))? };
    let [gradient, _] = gpu.parameter_gradients(partials, width, [Some(bias), None])?;
    gradient.context("the bias gradient is missing")
}
