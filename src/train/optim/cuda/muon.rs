//! Muon's step on the GPU. Matrices of one shape go through the Newton-Schulz iteration together, as
//! batched products in f16. The structs mirror those of cuda/optim/muon.cu.

use std::ops::Range;

use candle_core::{DType, Result};

use super::{CHUNK, Control, Params, Table, kernel_for};
use crate::backend::cuda::{
    self, Address, Gemm, Gpu, MOST_WORKSPACE, Matrix, ORIGIN_WORDS, PtxModule, config, ptx_module,
};
use crate::train::optim::StatePrecision;
use crate::train::optim::algorithm::Method;
use crate::train::optim::newton_schulz::{
    Instruction, NewtonSchulz, Product, RECTANGLES, SLOTS, Slot,
};
use crate::train::optim::step::Update;

static MODULE: PtxModule = ptx_module!("muon" in "f32", {
    "add_identity" => (Squares, f32),
    "mirror" => (Squares, u32),
    "" => (Table, Matrices),
});

/// These bound a batch, and so the workspace. It still fills a GPU with a quarter of its rows.
const MOST_ELEMENTS: usize = 1 << 28;
const MOST_MATRICES: usize = 1 << 12;
/// As in the kernel that mirrors.
const TILE: usize = 64;
const SMALL_THREADS: usize = 256;
/// Each matrix starts on a multiple of this many elements.
const ALIGNMENT: usize = 128;

/// Mirrors `Batch`.
#[repr(C)]
struct Matrices {
    control: Control,
    squares: Address,
    matrices: Address,
    stride: usize,
}

#[repr(C)]
struct Squares {
    data: Address,
    stride: usize,
    side: u32,
}

/// All of a step's batches, and the memory that they use in turn.
pub(super) struct Batches {
    all: Vec<Batch>,
    workspace: Address,
    squares: Address,
}

struct Batch {
    /// Its places among the updates.
    range: Range<usize>,
    shape: [usize; 2],
    iteration: NewtonSchulz,
}

impl Batches {
    /// The `updates` from `first` on are Muon's, sorted by shape.
    pub fn new(gpu: &Gpu, updates: &[Update], first: usize) -> Result<Self> {
        let (mut all, mut start) = (Vec::new(), first);
        for alike in updates[first..].chunk_by(|a, b| a.variable.dims() == b.variable.dims()) {
            let (Method::Muon(step), &[rows, columns]) =
                (&alike[0].method, alike[0].variable.dims())
            else {
                candle_core::bail!("Muon got a variable that is not its own")
            };
            let most = (MOST_ELEMENTS / (rows * columns)).clamp(1, MOST_MATRICES);
            for part in alike.chunks(alike.len().div_ceil(alike.len().div_ceil(most))) {
                all.push(Batch {
                    range: start..start + part.len(),
                    shape: [rows, columns],
                    iteration: step.iteration,
                });
                start += part.len();
            }
        }
        let scratch = |count: fn(&Batch) -> usize, dtype: DType| {
            let most = all.iter().map(count).max();
            most.map_or(Ok(0), |most| gpu.scratch(most * dtype.size_in_bytes()))
        };
        let blocks =
            |batch: &Batch| (batch.range.len() * batch.stride(0).div_ceil(CHUNK)).max(ORIGIN_WORDS);
        let workspace = scratch(|batch| batch.offset(SLOTS), DType::F16)?;
        let squares = scratch(blocks, DType::F32)?;
        // The products take their own workspace later, which the pool then has.
        drop(gpu.buffer_when(!all.is_empty(), &[MOST_WORKSPACE], DType::U8)?);
        Ok(Self {
            all,
            workspace,
            squares,
        })
    }

    /// In a step that is left out the products still run, on whatever the workspace holds.
    pub fn step(
        &self,
        gpu: &Gpu,
        params: &Params,
        (control, state): (Control, StatePrecision),
    ) -> Result<()> {
        for batch in &self.all {
            let (table, blocks) = params.part(batch.range.clone());
            let launch = |name, slot| {
                let (name, threads) = kernel_for(name, state);
                let matrices = Matrices {
                    control,
                    squares: self.squares,
                    matrices: gpu.advance(self.workspace, batch.offset(slot)),
                    stride: batch.stride(slot),
                };
                // SAFETY: the structs mirror the kernels', and the workspace fits every batch.
                unsafe {
                    gpu.launch(
                        &MODULE,
                        &name,
                        config(blocks, (threads, 1))?,
                        (&table, &matrices),
                    )
                }
            };
            launch("muon_momentum", 0)?;
            launch("muon_normalise", 0)?;
            let (program, result) = batch.iteration.program(batch.shape);
            for instruction in program {
                match instruction {
                    Instruction::Product(product) => batch.multiply(gpu, self, &product)?,
                    Instruction::AddIdentity(slot, times) => {
                        let blocks = batch.dims(slot)[0].div_ceil(SMALL_THREADS);
                        let kernel = ("muon_add_identity", blocks);
                        batch.on_squares(gpu, kernel, (self.workspace, slot), times as f32)?;
                    }
                }
            }
            launch("muon_descend", result)?;
        }
        Ok(())
    }
}

impl Batch {
    fn dims(&self, slot: Slot) -> [usize; 2] {
        match slot < RECTANGLES {
            true => self.shape,
            false => [self.shape[0].min(self.shape[1]); 2],
        }
    }

    /// The elements from one matrix of `slot` to the next.
    fn stride(&self, slot: Slot) -> usize {
        let [rows, columns] = self.dims(slot);
        (rows * columns).next_multiple_of(ALIGNMENT)
    }

    /// The elements of the workspace before `slot`.
    fn offset(&self, slot: Slot) -> usize {
        self.range.len() * (0..slot).map(|earlier| self.stride(earlier)).sum::<usize>()
    }

    /// Without Hopper's kernel for it, a large symmetric result is computed in four panels of rows, each
    /// up to the diagonal, and then mirrored. That is five eighths of the work.
    fn multiply(&self, gpu: &Gpu, memory: &Batches, product: &Product) -> Result<()> {
        const LEAST_SIDE_FOR_PANELS: usize = 1024;
        let workspace = memory.workspace;
        let ([rows, columns], [(a, a_transposed), (b, b_transposed)]) =
            (self.dims(product.result), product.factors);
        let has_panels = product.result >= RECTANGLES
            && rows >= LEAST_SIDE_FOR_PANELS
            && rows.is_multiple_of(TILE);
        let panel = match has_panels {
            true => rows.div_ceil(4).next_multiple_of(2 * TILE),
            false => rows,
        };
        let from_row = |slot: Slot, transposed: bool, row: usize| {
            let stride = self.dims(slot)[1];
            let skipped = if transposed { row } else { row * stride };
            Matrix {
                data: gpu.advance(workspace, self.offset(slot) + skipped),
                stride,
                transposed,
            }
        };
        let batch = cuda::Batch {
            count: self.range.len(),
            strides: [a, b, product.result].map(|slot| self.stride(slot)),
        };
        let gemm_of = |row: usize, [height, width]: [usize; 2]| {
            let k = self.dims(a)[usize::from(!a_transposed)];
            let mut gemm = Gemm::new(
                from_row(a, a_transposed, row),
                from_row(b, b_transposed, 0),
                [height, width, k],
            );
            gemm.scale = product.scale as f32;
            if let Some((slot, weight)) = product.addend {
                (gemm.addend, gemm.addend_scale) = (from_row(slot, false, row).data, weight as f32);
            }
            gemm
        };
        #[cfg(hopper)]
        if product.result >= RECTANGLES && super::symmetric::applies(gpu, self.shape)? {
            let (whole, result) = (gemm_of(0, [rows; 2]), from_row(product.result, false, 0));
            // SAFETY: the program's shapes agree, and the sums of squares have the room of an origin.
            return unsafe {
                super::symmetric::multiply(gpu, (&whole, batch), result.data, memory.squares)
            };
        }
        for row in (0..rows).step_by(panel) {
            let end = rows.min(row + panel);
            let gemm = gemm_of(row, [end - row, if has_panels { end } else { columns }]);
            let result = (
                from_row(product.result, false, row).data,
                columns,
                DType::F16,
            );
            // SAFETY: the program's shapes agree, and its addends have their results' shape.
            unsafe { gpu.gemms(&gemm, Some(batch), result)? };
        }
        if has_panels {
            let kernel = ("muon_mirror", (rows / TILE).pow(2));
            self.on_squares(gpu, kernel, (workspace, product.result), panel as u32)?;
        }
        Ok(())
    }

    /// Launches a kernel with so many blocks for each matrix of `slot`.
    fn on_squares<T>(
        &self,
        gpu: &Gpu,
        (kernel, blocks): (&str, usize),
        (workspace, slot): (Address, Slot),
        argument: T,
    ) -> Result<()> {
        let squares = Squares {
            data: gpu.advance(workspace, self.offset(slot)),
            stride: self.stride(slot),
            side: self.dims(slot)[0] as u32,
        };
        let mut config = config(blocks, (SMALL_THREADS, 1))?;
        config.grid_dim.1 = self.range.len() as u32;
        // SAFETY: the struct mirrors the kernels', and both callers pass their second argument.
        unsafe { gpu.launch(&MODULE, kernel, config, (&squares, &argument)) }
    }
}
