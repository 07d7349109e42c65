//! The exp epilogue, which gives the logits' gradient without a pass over them.
//! cuda/cross_entropy/exp_epilogue.cu explains it, and this mirrors its structs.

use candle_core::{DType, Result, Tensor};

use super::{Factors, Job, Loss, LossPass, launch};
use crate::backend::cuda::{
    Address, Buffer, Gpu, Instruction, PtxModule, Rows, WARP, config, ptx_module,
};
use crate::kernels::cross_entropy::chunk::{Chunk, LogitGrads};
use crate::kernels::cross_entropy::targets::{Incoming, STATS};
use crate::kernels::grouped_gemm::check::Checked;
use crate::kernels::grouped_gemm::{GemmLayout, GroupedGemmOptions, Launch};
use crate::kernels::matmul::Operand;

static MODULE: PtxModule = ptx_module!("exp_epilogue", {
    "shifts" => (Loss, Work),
    "factors" => (Loss, Work),
    "scaled" => (Scaling, usize),
});

const THREADS: usize = 256;
/// The f32 values in the least that memory sends.
const SECTOR: usize = 8;

/// The arguments of `ExpEpilogue` in cuda/grouped_gemm/job.cuh.
#[derive(Clone, Copy, Default)]
struct ExpEpilogue {
    shifts: Address,
    sums: Address,
    gate: Address,
}

impl ExpEpilogue {
    /// The columns of each of the sums.
    const TILE_COLUMNS: usize = 256;

    /// Whether the kernel that has them was built, and takes `x weight^T`.
    fn suit(x: &Tensor, weight: &Tensor) -> Result<bool> {
        let is_in_pieces = |t: &Tensor| match (t.dims(), t.stride()) {
            (&[_, width @ (1..)], &[stride, 1]) => {
                stride >= width
                    && [width, stride, t.layout().start_offset()]
                        .iter()
                        .all(|n| n.is_multiple_of(8))
            }
            _ => false,
        };
        Ok(Instruction::chosen(&Gpu::of(x)?)? > Instruction::Mma
            && x.dtype() == DType::BF16
            && weight.dim(0)?.is_multiple_of(8)
            && is_in_pieces(x)
            && is_in_pieces(weight))
    }

    /// Writes `x weight^T`, or its exponentials, to `result`.
    ///
    /// # Safety
    /// The operands must suit, and the addresses be null or have room for the rows of `x`.
    unsafe fn multiply(
        self,
        name: &'static str,
        x: &Tensor,
        weight: &Tensor,
        result: &Tensor,
    ) -> Result<()> {
        let (sizes, weight) = ([x.dim(0)?], weight.unsqueeze(0)?);
        let options = GroupedGemmOptions::new()
            .with_sizes(&sizes)
            .with_output(result);
        let checked = Checked::new(
            name,
            GemmLayout::Forward,
            x.into(),
            (&weight).into(),
            options,
        )?;
        let (kernel, launch) = (
            (self.shifts != 0).then_some("powers"),
            Launch::new(checked.call(), false)?,
        );
        // SAFETY: the caller vouches for the factors and the addresses.
        let launch = unsafe { launch.with_epilogue(kernel, [self.shifts, self.sums, self.gate]) };
        launch.run().map(drop)
    }
}

#[repr(C)]
struct Work {
    hidden: Rows,
    weight: Rows,
    width: usize,
    rows: usize,
    shifts: Address,
    sums: Address,
    tiles: usize,
    exps: Address,
    stats: Address,
    factors: Address,
    overflowed: Address,
    incoming: Factors,
}

/// What each row of the exponentials must still be multiplied by.
pub(in crate::kernels::cross_entropy) struct RowFactors {
    factors: Buffer,
    overflowed: Buffer,
}

/// `None` where the kernels do not apply.
pub(in crate::kernels::cross_entropy) fn stats_and_gradient(
    chunk: &Chunk,
    incoming: Incoming,
) -> Result<Option<(Tensor, LogitGrads)>> {
    let (objective, first, rows) = (chunk.objective, chunk.rows.start, chunk.rows.len());
    let head = chunk.head;
    let operand = Operand::new(&head.hidden(&chunk.rows)?, head.weight.tensor().dtype())?;
    let (hidden, weight) = (operand.tensor(), head.weight.tensor());
    let is_plain =
        !(objective.is_general() || operand.is_transposed() || head.weight.is_transposed());
    if !(hidden.device().is_cuda() && is_plain && ExpEpilogue::suit(hidden, weight)?) {
        return Ok(None);
    }
    let (gpu, tiles) = (
        Gpu::of(hidden)?,
        objective.classes.div_ceil(ExpEpilogue::TILE_COLUMNS),
    );
    let floats = |dims: &[usize]| gpu.buffer(dims, DType::F32);
    let (shifts, sums, stats) = (
        floats(&[rows])?,
        floats(&[tiles, rows])?,
        floats(&[rows, STATS])?,
    );
    let (factors, overflowed) = (floats(&[rows])?, gpu.buffer(&[], DType::U32)?);
    let exps = gpu.buffer(&[rows, objective.classes], hidden.dtype())?;
    let (loss, (incoming, _totals)) = (
        Loss::new(&gpu, objective, first)?,
        Factors::new(&gpu, incoming)?,
    );
    let work = Work {
        hidden: gpu.rows(Some(hidden), 1)?,
        weight: gpu.rows(Some(weight), 1)?,
        width: hidden.dim(1)?,
        rows,
        shifts: shifts.address,
        sums: sums.address,
        tiles,
        exps: exps.address,
        stats: stats.address,
        factors: factors.address,
        overflowed: overflowed.address,
        incoming,
    };
    let in_place = gpu.target(Some(&exps), objective.classes);
    let dlogits = exps.finish()?.into_tensor();
    let (block, gate) = ((WARP, THREADS / WARP), work.overflowed);
    // SAFETY: the structs mirror the kernels', and the buffers were sized from the operands.
    unsafe {
        gpu.launch(
            &MODULE,
            "shifts",
            config(rows.div_ceil(block.1), block)?,
            (&loss, &work),
        )?;
        ExpEpilogue {
            shifts: work.shifts,
            sums: work.sums,
            gate: 0,
        }
        .multiply(objective.name, hidden, weight, &dlogits)?;
        gpu.launch(
            &MODULE,
            "factors",
            config(rows.div_ceil(SECTOR), (SECTOR, THREADS / SECTOR))?,
            (&loss, &work),
        )?;

        ExpEpilogue {
            gate,
            ..ExpEpilogue::default()
        }
        .multiply(objective.name, hidden, weight, &dlogits)?;
        let job = Job {
            logits: in_place,
            gradient: in_place,
            stats: work.stats,
            incoming: work.incoming,
            gate,
            rows,
            ..Job::default()
        };
        launch(&gpu, LossPass::Both, objective, first, job)?;
    }
    let row_factors = Some(RowFactors {
        factors,
        overflowed,
    });
    Ok(Some((
        stats.finish()?.into_tensor(),
        LogitGrads {
            dlogits,
            row_factors,
        },
    )))
}

#[repr(C)]
struct Scaling {
    from: Address,
    to: Address,
    factors: Address,
    overflowed: Address,
}

impl RowFactors {
    /// `matrix` is f32 or bf16, and its width a multiple of 8.
    pub fn times(&self, matrix: &Tensor) -> Result<Tensor> {
        let (gpu, (rows, width)) = (Gpu::of(matrix)?, matrix.dims2()?);
        let scaled = gpu.buffer(matrix.dims(), matrix.dtype())?;
        let matrix = match matrix.layout().start_offset().is_multiple_of(gpu.pack()) {
            true => matrix.clone(),
            false => matrix.force_contiguous()?,
        };
        let op = Scaling {
            from: gpu.contiguous(&matrix)?,
            to: scaled.address,
            factors: self.factors.address,
            overflowed: self.overflowed.address,
        };
        let threads = (width / gpu.pack()).next_multiple_of(WARP).min(THREADS);
        // SAFETY: the struct mirrors the kernel's, and there is a factor for each row.
        unsafe {
            gpu.launch(
                &MODULE,
                "scaled",
                config(rows, (threads, 1))?,
                (&op, &width),
            )?
        };
        Ok(scaled.finish()?.into_tensor())
    }
}
