//! A gated MLP's products that have the gate in their epilogue; see cuda/gated_gemm/gated_gemm.cu.
//!
//! Both give `None` where their kernel does not apply.

use candle_core::{D, DType, Result, Tensor};

use crate::backend::cuda::{
    Address, Buffer, Gpu, Instruction, PtxModule, TensorMap, config, ptx_module,
};
use crate::backend::output::Output;
use crate::kernels::activation::op::{Gate, PackedGateGradient};
use crate::kernels::linear::gemms::{LinearParams, dims_with};

static MODULE: PtxModule = ptx_module!("gated_gemm", { "" => (GatedGemm, [TensorMap; 2]) });
const TILE_ROWS: usize = 128;

#[repr(C)]
struct GatedGemm {
    input: Address,
    weights: [Address; 2],
    gate_up: Address,
    dgate_up: Address,
    inner: Address,
    /// M, N and K.
    sizes: [u32; 3],
}

/// Returns the gate and up projections side by side, and their gated product.
pub(crate) fn forward(
    gate: Gate,
    normed: &Tensor,
    layers: [LinearParams; 2],
) -> Result<Option<(Tensor, Tensor)>> {
    let is_plain = |layer: &LinearParams| layer.bias.is_none() && layer.lora.is_none();
    let width = layers[0].weight.dim(0)?;
    let Some(sizes) = sizes_for(normed, width)?.filter(|_| layers.iter().all(is_plain)) else {
        return Ok(None);
    };
    let gpu = Gpu::of(normed)?;
    let result = |width| gpu.buffer(&dims_with(normed, width), normed.dtype());
    let (gate_up, inner) = (result(2 * width)?, result(width)?);
    let weight = |i: usize| in_packs(&gpu, layers[i].weight, normed.dtype());
    let job = GatedGemm {
        input: in_packs(&gpu, normed, normed.dtype())?,
        weights: [weight(0)?, weight(1)?],
        gate_up: gate_up.address,
        dgate_up: 0,
        inner: inner.address,
        sizes,
    };
    // SAFETY: the sublayer has checked the shapes.
    unsafe { launch(&gpu, gate, &job)? };
    Ok(Some((
        gate_up.finish()?.into_tensor(),
        inner.finish()?.into_tensor(),
    )))
}

/// The gradient of `gate_up`, given that of the output of `down`; and on request that layer's input.
pub(crate) fn backward(
    gate: Gate,
    dy: &Tensor,
    down: LinearParams,
    gate_up: &Tensor,
    needs_inner: bool,
) -> Result<Option<PackedGateGradient>> {
    let (width, dtype) = (down.weight.dim(1)?, dy.dtype());
    let Some(sizes) = sizes_for(dy, width)?.filter(|_| down.lora.is_none()) else {
        return Ok(None);
    };
    let gpu = Gpu::of(dy)?;
    let dgate_up = gpu.buffer(gate_up.dims(), dtype)?;
    let inner = gpu.buffer_when(needs_inner, &dims_with(dy, width), dtype)?;
    let job = GatedGemm {
        input: in_packs(&gpu, dy, dtype)?,
        weights: [in_packs(&gpu, down.weight, dtype)?, 0],
        gate_up: in_packs(&gpu, gate_up, dtype)?,
        dgate_up: dgate_up.address,
        inner: Buffer::address_of(&inner),
        sizes,
    };
    // SAFETY: the sublayer has checked the shapes.
    unsafe { launch(&gpu, gate, &job)? };
    Ok(Some(PackedGateGradient {
        dgate_up: dgate_up.finish()?.into_tensor(),
        output: Buffer::finish_optional(inner)?.map(Output::into_tensor),
    }))
}

/// With one tile's rows or fewer, half of the blocks would have none.
fn sizes_for(input: &Tensor, width: usize) -> Result<Option<[u32; 3]>> {
    let k = input.dim(D::Minus1)?;
    let sizes = [input.elem_count() / k, width, k];
    let applies = input.device().is_cuda()
        && input.dtype() != DType::F32
        && sizes[0] > TILE_ROWS
        && sizes.iter().all(|&size| size < 1 << 30)
        && sizes[1..].iter().all(|size| size.is_multiple_of(8))
        && Instruction::chosen()? == Instruction::Wgmma;
    Ok(applies.then(|| sizes.map(|size| size as u32)))
}

/// Copies `tensor` only if it has another dtype, or TMA cannot read it.
fn in_packs(gpu: &Gpu, tensor: &Tensor, dtype: DType) -> Result<Address> {
    let tensor = tensor.detach().to_dtype(dtype)?;
    match tensor.layout().start_offset().is_multiple_of(gpu.pack()) {
        true => gpu.contiguous(&tensor),
        false => gpu.contiguous(&tensor.force_contiguous()?),
    }
}

/// # Safety
/// `job` must describe live memory.
unsafe fn launch(gpu: &Gpu, gate: Gate, job: &GatedGemm) -> Result<()> {
    const BOX: u32 = 64;
    let ([rows, width, k], is_forward) = (job.sizes.map(|size| size as usize), job.dgate_up == 0);
    let (pass, tile_columns, weight_stride) = match is_forward {
        true => ("_forward", 128, k),
        false => ("_backward", 256, width),
    };
    let maps = [
        gpu.tensor_map(k, BOX, true, job.input)?,
        gpu.tensor_map(weight_stride, BOX, is_forward, job.input)?,
    ];
    let items = rows.div_ceil(2 * TILE_ROWS) * width.div_ceil(tile_columns);
    let mut config = config(2 * items.min(gpu.sm_count()? / 2), (384, 1))?;
    config.shared_mem_bytes = 227 << 10;
    // SAFETY: the structs mirror the kernel's, and the caller vouches for the memory.
    unsafe {
        gpu.launch(
            &MODULE,
            &[gate.function.name(), pass].concat(),
            config,
            (job, &maps),
        )
    }
}
