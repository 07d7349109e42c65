//! Products by cuBLASLt, and the kernels of cuda/fp8/quantise.cu, whose structs this mirrors.

use candle_core::{D, DType, Result, Tensor};

use super::{ALIGNMENT, Factor, NAME, Quantised, Request};
use crate::backend::check::fail;
use crate::backend::cuda::{
    Address, Buffer, CAPABILITY, Fp8Scale, Gemm, Gpu, HAS_FP8, Matrix, PtxModule, ScaleTarget,
    config, ptx_module,
};
use crate::backend::output::Output;
use crate::backend::rows::RowShape;
use crate::kernels::activation::op::Gate;
use crate::kernels::matmul::{self, Dest};

static MODULE: PtxModule = ptx_module!("quantise", {
    "pad_groups" => (Groups, PaddingPlaces),
    "" => (Inputs, [Target; 3]),
});

/// These constants mirror the kernels'.
const THREADS: usize = 256;
const TILE_ROWS: usize = 128;
const TILE_PACKS: usize = 8;

#[repr(C)]
#[derive(Default)]
struct Inputs {
    data: [Address; 3],
    strides: [usize; 3],
    rows: usize,
    columns: usize,
    table: Address,
    bands: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Target {
    codes: Address,
    transposed: Address,
    stride: usize,
    transposed_stride: usize,
    scaling: ScaleTarget,
}

#[repr(C)]
struct Groups {
    ends: Address,
    count: u32,
    rows: u32,
}

/// Mirrors `Padding`.
#[repr(C)]
struct PaddingPlaces {
    bands: Address,
    ends: Address,
    band_count: u32,
}

/// Where the rows of each group lie in a transposed copy, in which TMA needs each to start a pack.
#[derive(Clone, Debug)]
pub(crate) struct Padding {
    /// The first row and the number of rows for each pack of a line.
    bands: Tensor,
    /// The groups' ends in such a line, in pairs of codes.
    #[cfg_attr(not(hopper), expect(dead_code))]
    pub ends: Tensor,
}

impl Padding {
    pub(super) fn new(ends: &Tensor, rows: usize) -> Result<Self> {
        const THREADS: usize = 1024;
        let (gpu, count) = (Gpu::new(ends.device(), DType::BF16)?, ends.elem_count());
        let band_count = rows / ALIGNMENT + count;
        let (bands, padded_ends) = (
            gpu.buffer(&[band_count, 2], DType::U32)?,
            gpu.buffer(&[count], DType::U32)?,
        );
        let groups = Groups {
            ends: gpu.contiguous(ends)?,
            count: count as u32,
            rows: rows as u32,
        };
        let places = PaddingPlaces {
            bands: bands.address,
            ends: padded_ends.address,
            band_count: band_count as u32,
        };
        // SAFETY: the structs mirror the kernel's, which has a thread for each group.
        unsafe {
            gpu.launch(
                &MODULE,
                "fp8_pad_groups",
                config(1, (THREADS, 1))?,
                (&groups, &places),
            )?
        };
        Ok(Self {
            bands: bands.finish()?.into_tensor(),
            ends: padded_ends.finish()?.into_tensor(),
        })
    }

    fn of(request: &Request) -> Option<&Self> {
        request.groups.as_ref()?.padding.as_ref()
    }

    /// The length of a line.
    fn places(&self) -> usize {
        self.bands.dims()[0] * ALIGNMENT
    }
}

pub(super) fn check_capability() -> Result<()> {
    if HAS_FP8 {
        return Ok(());
    }
    let expected = "have compute capability 8.9 or later, as Ada, Hopper and Blackwell do";
    let got = format!("a build for {}.{}", CAPABILITY / 10, CAPABILITY % 10);
    fail(NAME, "the GPU", expected, got)
}

impl Inputs {
    /// Each tensor's rows are cut into so many inputs, side by side.
    fn new(gpu: &Gpu, tensors: &[(&Tensor, usize)]) -> Result<Self> {
        let (mut inputs, mut next) = (Self::default(), 0);
        for &(tensor, pieces) in tensors {
            let (RowShape { rows, width }, data) = (RowShape::of(tensor, 1), gpu.in_packs(tensor)?);
            (inputs.rows, inputs.columns) = (rows, width / pieces);
            for piece in 0..pieces {
                inputs.data[next] = gpu.advance(data, piece * inputs.columns);
                inputs.strides[next] = width;
                next += 1;
            }
        }
        Ok(inputs)
    }

    /// # Safety
    /// The targets must have room for so many `matrices` of the inputs' shape.
    unsafe fn launch(
        &self,
        gpu: &Gpu,
        kernel: [&str; 2],
        matrices: usize,
        targets: &[Target],
    ) -> Result<()> {
        let targets: [Target; 3] =
            std::array::from_fn(|i| targets.get(i).copied().unwrap_or_default());
        let tiles = self.rows.div_ceil(TILE_ROWS) * self.columns.div_ceil(TILE_PACKS * gpu.pack());
        let mut config = config(tiles, (THREADS, 1))?;
        config.grid_dim.1 = matrices as u32;
        // SAFETY: the structs mirror the kernel's, and the caller vouches for the targets.
        unsafe { gpu.launch(&MODULE, &kernel.concat(), config, (self, &targets)) }
    }
}

/// The memory of a matrix that is being converted.
struct Unfinished {
    request: Request,
    new_scale: Option<Buffer>,
    copies: [Option<Buffer>; 2],
    whole: Target,
}

impl Unfinished {
    fn new(gpu: &Gpu, [rows, columns]: [usize; 2], request: Request) -> Result<Self> {
        let padded =
            Padding::of(&request).map_or(rows.next_multiple_of(ALIGNMENT), Padding::places);
        let copies = [
            gpu.buffer_when(request.plain, &[rows, columns], DType::U8)?,
            gpu.buffer_when(request.transposed, &[columns, padded], DType::U8)?,
        ];
        let new_scale = request
            .scale
            .is_none()
            .then(|| gpu.zeros(&[], DType::F32))
            .transpose()?;
        let scale = match &request.scale {
            Some(scale) => gpu.address(scale)?,
            None => Buffer::address_of(&new_scale),
        };
        let whole = Target {
            codes: Buffer::address_of(&copies[0]),
            transposed: Buffer::address_of(&copies[1]),
            stride: columns,
            transposed_stride: padded,
            scaling: ScaleTarget::new(scale, request.format),
        };
        Ok(Self {
            request,
            new_scale,
            copies,
            whole,
        })
    }

    /// The part from this row and column on.
    fn at(&self, row: usize, column: usize) -> Target {
        let advance = |data: Address, by: usize| if data == 0 { 0 } else { data + by as Address };
        Target {
            codes: advance(self.whole.codes, row * self.whole.stride + column),
            transposed: advance(
                self.whole.transposed,
                column * self.whole.transposed_stride + row,
            ),
            ..self.whole
        }
    }

    /// What the names of the kernels that fill it begin with.
    fn passes(&self) -> impl Iterator<Item = &'static str> {
        let measure = self.new_scale.as_ref().map(|_| "fp8_measure");
        let has_copy = self.request.plain || self.request.transposed;
        measure.into_iter().chain(has_copy.then_some("fp8_cast"))
    }

    fn finish(self) -> Result<Quantised> {
        let finish = |buffer| Result::Ok(Buffer::finish_optional(buffer)?.map(Output::into_tensor));
        let ([plain, transposed], scale) = (self.copies.map(finish), finish(self.new_scale)?);
        let Some(scale) = scale.or(self.request.scale) else {
            candle_core::bail!("{NAME}: a scale is missing")
        };
        Ok(Quantised {
            format: self.request.format,
            scale,
            plain: plain?,
            transposed: transposed?,
            groups: self.request.groups,
        })
    }
}

pub(super) fn quantise(parts: &[Tensor], request: Request) -> Result<Quantised> {
    /// More parts are experts, which share a launch. That uploads, so a CUDA graph cannot record it.
    const MOST_LAUNCHES: usize = 3;
    let are_alike = |a: &Tensor, b: &Tensor| {
        parts.len() > MOST_LAUNCHES && (a.dims(), a.dtype()) == (b.dims(), b.dtype())
    };
    let (mut launches, mut rows) = (Vec::new(), 0);
    for alike in parts.chunk_by(are_alike) {
        let gpu = Gpu::of(&alike[0])?;
        let (mut inputs, first_row) = (Inputs::new(&gpu, &[(&alike[0], 1)])?, rows);
        rows += alike.len() * inputs.rows;
        if alike.len() > 1 {
            let addresses = alike.iter().map(|part| gpu.in_packs(part));
            inputs.table = gpu.upload(&addresses.collect::<Result<Vec<_>>>()?)?;
        }
        if let Some(padding) = Padding::of(&request) {
            (inputs.bands, inputs.rows) = (gpu.address(&padding.bands)?, padding.places());
        }
        launches.push((gpu, inputs, first_row, alike.len()));
    }
    let result = Unfinished::new(&launches[0].0, [rows, parts[0].dim(D::Minus1)?], request)?;
    for pass in result.passes() {
        for (gpu, inputs, row, matrices) in &launches {
            // SAFETY: the result has the rows of all parts.
            unsafe { inputs.launch(gpu, [pass, ""], *matrices, &[result.at(*row, 0)])? };
        }
    }
    result.finish()
}

pub(super) fn gate(gate: Gate, gate_up: &Tensor, request: Request) -> Result<Quantised> {
    let (gpu, source) = (Gpu::of(gate_up)?, format!("_{}", gate.function.name()));
    let inputs = Inputs::new(&gpu, &[(gate_up, 2)])?;
    let result = Unfinished::new(&gpu, [inputs.rows, inputs.columns], request)?;
    for pass in result.passes() {
        // SAFETY: the result has the inputs' shape.
        unsafe { inputs.launch(&gpu, [pass, &source], 1, &[result.whole])? };
    }
    result.finish()
}

pub(super) fn gate_gradient(
    gate: Gate,
    [dy, gate_up]: [&Tensor; 2],
    [of_gradient, of_output]: [Request; 2],
) -> Result<[Quantised; 2]> {
    let (gpu, source) = (
        Gpu::of(gate_up)?,
        format!("_{}_gradient", gate.function.name()),
    );
    let inputs = Inputs::new(&gpu, &[(gate_up, 2), (dy, 1)])?;
    let dgate_up = Unfinished::new(&gpu, [inputs.rows, 2 * inputs.columns], of_gradient)?;
    let output = Unfinished::new(&gpu, [inputs.rows, inputs.columns], of_output)?;
    let targets = [dgate_up.whole, dgate_up.at(0, inputs.columns), output.whole];
    for pass in ["fp8_measure", "fp8_cast"] {
        // SAFETY: each target has the inputs' shape.
        unsafe { inputs.launch(&gpu, [pass, &source], 1, &targets)? };
    }
    Ok([dgate_up.finish()?, output.finish()?])
}

pub(super) fn multiply([a, b]: [Factor; 2], bias: Option<&Tensor>, dest: Dest) -> Result<Output> {
    let (gpu, (rows, k)) = (Gpu::new(a.codes.device(), dest.dtype())?, a.codes.dims2()?);
    let (columns, other_k) = b.codes.dims2()?;
    assert_eq!(k, other_k);
    let operand = |factor: Factor, transposed| {
        let matrix = Matrix {
            data: gpu.address(factor.codes)?,
            stride: k,
            transposed,
        };
        let scale = Fp8Scale {
            format: factor.of.format,
            scale: gpu.address(&factor.of.scale)?,
        };
        Result::Ok((matrix, scale))
    };
    let ((a, a_scale), (b, b_scale)) = (operand(a, false)?, operand(b, true)?);
    let gemm = Gemm {
        fp8: Some([a_scale, b_scale]),
        ..Gemm::new(a, b, [rows, columns, k])
    };
    // SAFETY: the matrices are the factors' own, and the callers size `dest` from them.
    unsafe { matmul::cuda::run(&gpu, gemm, bias, dest) }
}
