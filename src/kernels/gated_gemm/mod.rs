//! A gated MLP's products that have the gate in their epilogue; see cuda/gated_gemm/gated_gemm.cu.

use candle_core::{D, DType, Result, Tensor};

use crate::backend::cuda::{Address, Buffer, Gpu, Instruction, PtxModule, TensorMap, ptx_module};
use crate::backend::output::Output;
use crate::backend::rows::RowShape;
use crate::kernels::activation::op::{Gate, PackedGateGradient};
use crate::kernels::linear::gemms::dims_with;

static MODULE: PtxModule = ptx_module!("gated_gemm", { "" => (GatedGemm, [TensorMap; 4]) });
const TILE_ROWS: usize = 128;

/// An input, and the weights that it is multiplied by. The products of a layer's factors and of its
/// adapter's are added.
pub(crate) type Factors<'a> = (&'a Tensor, &'a [Tensor]);

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Term {
    input: Address,
    weights: [Address; 2],
    k: u32,
}

#[repr(C)]
struct GatedGemm {
    terms: [Term; 2],
    gate_up: Address,
    dgate_up: Address,
    inner: Address,
    /// M and N.
    sizes: [u32; 2],
}

/// Whether the kernels take `input`, a gate of `width`, and an adapter of `rank`, which may be 0. With
/// one tile's rows or fewer, half of the blocks would have none.
pub(crate) fn applies(input: &Tensor, width: usize, rank: usize) -> Result<bool> {
    let RowShape { rows, width: k } = RowShape::of(input, 1);
    Ok(input.device().is_cuda()
        && input.dtype() != DType::F32
        && (TILE_ROWS + 1..1 << 30).contains(&rows)
        && [width, k, rank]
            .iter()
            .all(|&size| size < 1 << 30 && size.is_multiple_of(8))
        && Instruction::chosen(&Gpu::of(input)?)? == Instruction::Wgmma)
}

/// Returns the gate and up projections side by side, and their gated product. The weights are gate's
/// and up's, as `[width, K]`, of sizes that [`applies`] accepts.
pub(crate) fn forward(
    gate: Gate,
    layer: Factors,
    adapter: Option<Factors>,
) -> Result<(Tensor, Tensor)> {
    let (normed, width) = (layer.0, layer.1[0].dim(0)?);
    let gpu = Gpu::of(normed)?;
    let result = |width| gpu.buffer(&dims_with(normed, width), normed.dtype());
    let (gate_up, inner) = (result(2 * width)?, result(width)?);
    let job = GatedGemm {
        terms: [term(&gpu, Some(layer))?, term(&gpu, adapter)?],
        gate_up: gate_up.address,
        dgate_up: 0,
        inner: inner.address,
        sizes: [RowShape::of(normed, 1).rows as u32, width as u32],
    };
    // SAFETY: the sublayer has checked the shapes.
    unsafe { launch(&gpu, gate, &job)? };
    Ok((
        gate_up.finish()?.into_tensor(),
        inner.finish()?.into_tensor(),
    ))
}

/// The gradient of `gate_up`, given that of the down projection's output and its weight, which is
/// `[K, width]`; and on request that projection's input.
pub(crate) fn backward(
    gate: Gate,
    layer: Factors,
    adapter: Option<Factors>,
    gate_up: &Tensor,
    needs_inner: bool,
) -> Result<PackedGateGradient> {
    let (dy, width) = (layer.0, layer.1[0].dim(1)?);
    let gpu = Gpu::of(dy)?;
    let dgate_up = gpu.buffer(gate_up.dims(), dy.dtype())?;
    let inner = gpu.buffer_when(needs_inner, &dims_with(dy, width), dy.dtype())?;
    let job = GatedGemm {
        terms: [term(&gpu, Some(layer))?, term(&gpu, adapter)?],
        gate_up: gpu.in_packs(gate_up)?,
        dgate_up: dgate_up.address,
        inner: Buffer::address_of(&inner),
        sizes: [RowShape::of(dy, 1).rows as u32, width as u32],
    };
    // SAFETY: the sublayer has checked the shapes.
    unsafe { launch(&gpu, gate, &job)? };
    Ok(PackedGateGradient {
        dgate_up: dgate_up.finish()?.into_tensor(),
        output: Buffer::finish_optional(inner)?.map(Output::into_tensor),
    })
}

fn term(gpu: &Gpu, factors: Option<Factors>) -> Result<Term> {
    let mut term = Term::default();
    if let Some((input, weights)) = factors {
        (term.input, term.k) = (gpu.in_packs(input)?, input.dim(D::Minus1)? as u32);
        for (address, weight) in term.weights.iter_mut().zip(weights) {
            *address = gpu.in_packs(weight)?;
        }
    }
    Ok(term)
}

/// # Safety
/// `job` must describe live memory.
unsafe fn launch(gpu: &Gpu, gate: Gate, job: &GatedGemm) -> Result<()> {
    const BOX: u32 = 64;
    let ([rows, width], is_forward) = (job.sizes.map(|size| size as usize), job.dgate_up == 0);
    let (pass, tile_columns) = match is_forward {
        true => ("_forward", 128),
        false => ("_backward", 256),
    };
    let maps_of = |term: Term| -> Result<[TensorMap; 2]> {
        let (k, origin) = (term.k as usize, job.terms[0].input);
        Ok([
            gpu.tensor_map(k, BOX, true, origin)?,
            gpu.tensor_map(if is_forward { k } else { width }, BOX, is_forward, origin)?,
        ])
    };
    let layer = maps_of(job.terms[0])?;
    let adapter = if job.terms[1].k > 0 {
        maps_of(job.terms[1])?
    } else {
        layer
    };
    let maps = [layer[0], adapter[0], layer[1], adapter[1]];
    let items = rows.div_ceil(2 * TILE_ROWS) * width.div_ceil(tile_columns);
    let config = gpu.mainloop_config(items)?;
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
