//! Launch plans for the templates in cuda/common/row_reduce.cuh, column_reduce.cuh and
//! elementwise_sum.cuh.

use std::ops::RangeInclusive;

use candle_core::{DType, Result};

use super::{Address, Buffer, Gpu, PACK_BYTES, PtxModule, WARP, config, variant};
use crate::backend::rows::RowShape;

/// Room for the scratch of `reduce_row` in cuda/common/reduce.cuh.
const STATIC_SHARED_MEMORY: usize = 1 << 10;
/// Fewer, and the reduction's cost shows; more, and too few bytes are in flight.
const SPANS_PER_THREAD: usize = 5;
const MAX_ROW_THREADS: usize = 512;
const MIN_BLOCK_THREADS: usize = 128;

/// As in cuda/common/column_reduce.cuh.
const COLUMNS_PER_THREAD: usize = 32;
const PERSISTENT_THREADS: usize = 512;
const COLUMN_THREADS: usize = 128;
/// Keeps partial sums a small fraction of the input.
const MIN_ROWS_PER_PARTIAL: usize = 16;
/// The bytes on their way to each SM that just cover an H100's memory latency. With many more, SMs
/// share the bandwidth unevenly, so larger stages are asked for later.
const IDEAL_IN_FLIGHT: RangeInclusive<usize> = 30 << 10..=34 << 10;
const TOO_MUCH_IN_FLIGHT: usize = 44 << 10;

/// A family of kernels that one of the templates' macros defines.
pub(crate) struct RowReduceKernel<'a> {
    pub module: &'a PtxModule,
    pub name: &'a str,
    /// The operator's `INPUTS`.
    pub inputs: usize,
    pub shape: RowShape,
}

/// Mirrors `Prefetch` in cuda/common/row_reduce.cuh.
#[repr(i32)]
#[derive(Clone, Copy)]
enum Prefetch {
    BeforeRow,
    BetweenPasses,
    AfterRow,
}

/// Mirrors `RowGeometry` in cuda/common/row_reduce.cuh.
#[repr(C)]
pub(crate) struct RowGeometry {
    rows: usize,
    width: usize,
    spans: usize,
    stages: u32,
    stage_bytes: u32,
    per_width: f32,
    prefetch: Prefetch,
}

/// How a block's threads cover rows.
struct Plan {
    variant: &'static str,
    aligned: bool,
    spans: usize,
    stage_bytes: usize,
    row_threads: usize,
    block_rows: usize,
    stages: usize,
    prefetch: Prefetch,
    /// Shared memory after the stages.
    weight_bytes: usize,
    grid: (usize, usize),
}

impl Plan {
    fn new(gpu: &Gpu, width: usize) -> Self {
        let element_bytes = gpu.dtype.size_in_bytes();
        let (pack, aligned) = (gpu.pack(), gpu.is_aligned(width));
        let row_bytes = (width * element_bytes).next_multiple_of(PACK_BYTES);
        let (spans, stage_bytes) = if aligned {
            (width / pack, row_bytes)
        } else {
            let per_warp = WARP * pack;
            let spans = width / per_warp * WARP + (width % per_warp).min(WARP);
            (spans, row_bytes + PACK_BYTES)
        };
        Self {
            variant: "",
            aligned,
            spans,
            stage_bytes,
            row_threads: 1,
            block_rows: 1,
            stages: 0,
            prefetch: Prefetch::AfterRow,
            weight_bytes: 0,
            grid: (1, 1),
        }
    }

    /// Enough threads that none has more than `spans_per_thread`, in a count that `reduce_row` takes.
    fn threads_for(&self, spans_per_thread: usize) -> usize {
        let threads = self.spans.div_ceil(spans_per_thread);
        if self.aligned && threads < WARP {
            threads.next_power_of_two()
        } else {
            threads.next_multiple_of(WARP)
        }
    }

    /// The shared memory of one stage of a block.
    fn block_stage_bytes(&self, kernel: &RowReduceKernel) -> usize {
        self.block_rows * kernel.inputs * self.stage_bytes
    }
}

impl Gpu<'_> {
    /// Runs `row_reduce`.
    ///
    /// # Safety
    /// `op` must mirror the kernel's struct, with operands of `kernel.shape` from this `Gpu`.
    pub unsafe fn row_reduce<Op>(&self, kernel: &RowReduceKernel, op: &Op) -> Result<()> {
        let mut plan = Plan::new(self, kernel.shape.width);
        plan.row_threads = plan.threads_for(SPANS_PER_THREAD).min(MAX_ROW_THREADS);
        plan.block_rows = (MIN_BLOCK_THREADS / plan.row_threads).max(1);
        let stage = plan.block_stage_bytes(kernel);
        plan.stages = usize::from(self.has_shared_memory(stage + STATIC_SHARED_MEMORY)?);
        plan.grid.0 = kernel.shape.rows.div_ceil(plan.block_rows);
        // SAFETY: the caller vouches for `op`.
        unsafe { self.launch_plan(kernel, &plan, op) }
    }

    /// Runs an operator with `column_sums` sums over its rows, and returns their partials, of
    /// shape `[groups, column_sums * width]`. `op` builds its struct from their address.
    ///
    /// # Safety
    /// As for [`Self::row_reduce`].
    pub unsafe fn row_and_column_reduce<Op>(
        &self,
        kernel: &RowReduceKernel,
        column_sums: usize,
        writes_rows: bool,
        op: impl FnOnce(Address) -> Op,
    ) -> Result<Buffer> {
        let persistent = self.plan_persistent(kernel, column_sums)?;
        let rows_apart = writes_rows && persistent.is_none();
        let (groups, plan) = match persistent {
            Some(plan) => (plan.grid.0, plan),
            None => {
                let plan = self.plan_columns(kernel.shape)?;
                (plan.grid.1, plan)
            }
        };
        let partials = self.buffer(&[groups, column_sums * kernel.shape.width], DType::F32)?;
        let op = op(partials.address);
        // SAFETY: the caller vouches for `op`, and the partials have a row for each group.
        unsafe {
            self.launch_plan(kernel, &plan, &op)?;
            if rows_apart {
                self.row_reduce(kernel, &op)?;
            }
        }
        Ok(partials)
    }

    /// One block for each SM. `None` if a row does not fit its registers and shared memory.
    fn plan_persistent(
        &self,
        kernel: &RowReduceKernel,
        column_sums: usize,
    ) -> Result<Option<Plan>> {
        let mut plan = Plan::new(self, kernel.shape.width);
        plan.variant = "_persistent";
        let slots = COLUMNS_PER_THREAD * self.dtype.size_in_bytes() / PACK_BYTES;
        plan.row_threads = plan.threads_for(slots);
        if !plan.aligned && plan.row_threads > PERSISTENT_THREADS / 2 {
            // Unaligned rows are bound by instructions, so a lone row takes every thread.
            plan.row_threads = plan.row_threads.max(PERSISTENT_THREADS);
        }
        if !plan.aligned {
            // The second pass reads whole spans without bounds checks.
            let row_bytes = plan.stage_bytes - PACK_BYTES;
            plan.stage_bytes = row_bytes.next_multiple_of(WARP * PACK_BYTES) + PACK_BYTES;
        }
        if column_sums > 1 {
            let threads = plan.row_threads.next_multiple_of(WARP);
            plan.weight_bytes = threads * COLUMNS_PER_THREAD * size_of::<f32>();
        }

        let room = self
            .shared_memory_limit()?
            .saturating_sub(STATIC_SHARED_MEMORY + plan.weight_bytes);
        let row_bytes = kernel.inputs * plan.stage_bytes;
        let rows_per_warp = WARP.div_ceil(plan.row_threads);
        let rows_in = |bytes: usize| {
            let rows = (bytes / row_bytes).min(PERSISTENT_THREADS / plan.row_threads);
            rows - rows % rows_per_warp
        };
        let ideal_rows = rows_in(*IDEAL_IN_FLIGHT.end());
        let reaches_ideal = plan.aligned
            && IDEAL_IN_FLIGHT.contains(&(ideal_rows * row_bytes))
            && ideal_rows * plan.row_threads >= PERSISTENT_THREADS / 2;
        plan.block_rows = rows_in(if reaches_ideal {
            room.min(*IDEAL_IN_FLIGHT.end())
        } else {
            room
        });
        if plan.block_rows == 0 {
            return Ok(None);
        }
        let in_flight = plan.block_stage_bytes(kernel);
        (plan.stages, plan.prefetch) = if 2 * in_flight > room {
            (1, Prefetch::AfterRow)
        } else if plan.aligned && in_flight > TOO_MUCH_IN_FLIGHT {
            (2, Prefetch::BetweenPasses)
        } else {
            (2, Prefetch::BeforeRow)
        };
        let groups = kernel
            .shape
            .rows
            .div_ceil(MIN_ROWS_PER_PARTIAL.max(plan.block_rows));
        plan.grid.0 = groups.min(self.sm_count()?);
        Ok(Some(plan))
    }

    fn plan_columns(&self, shape: RowShape) -> Result<Plan> {
        const BLOCKS_PER_SM: usize = 12;
        let mut plan = Plan::new(self, shape.width);
        plan.variant = "_columns";
        plan.row_threads = COLUMN_THREADS;
        let tiles = plan.spans.div_ceil(COLUMN_THREADS);
        let groups = (BLOCKS_PER_SM * self.sm_count()?).div_ceil(tiles);
        plan.grid = (tiles, groups.min(shape.rows.div_ceil(MIN_ROWS_PER_PARTIAL)));
        Ok(plan)
    }

    unsafe fn launch_plan<Op>(&self, kernel: &RowReduceKernel, plan: &Plan, op: &Op) -> Result<()> {
        let RowShape { rows, width } = kernel.shape;
        let mut config = config(plan.grid.0, (plan.row_threads, plan.block_rows))?;
        config.grid_dim.1 = plan.grid.1 as u32;
        config.shared_mem_bytes =
            (plan.stages * plan.block_stage_bytes(kernel) + plan.weight_bytes) as u32;
        let geometry = RowGeometry {
            rows,
            width,
            spans: plan.spans,
            stages: plan.stages as u32,
            stage_bytes: plan.stage_bytes as u32,
            per_width: (width as f64).recip() as f32,
            prefetch: plan.prefetch,
        };
        let name = [kernel.name, plan.variant, variant(plan.aligned)].concat();
        // SAFETY: the caller vouches for `op`, and the plan covers the shape.
        unsafe { self.launch(kernel.module, &name, config, (op, &geometry)) }
    }
}

/// Mirrors `Chunks` in cuda/common/elementwise_sum.cuh.
#[repr(C)]
pub(crate) struct Chunks {
    rows: usize,
    width: usize,
    spans: usize,
    partials: Address,
    channels: usize,
    per_row: u32,
    chunk_spans: u32,
    scale: f32,
}

/// What `elementwise_sum` adds up: `scale` times the terms of every `channels`-th row.
#[derive(Clone, Copy)]
pub(crate) struct ChannelSums {
    pub channels: usize,
    pub scale: f32,
}

impl Gpu<'_> {
    /// Runs `elementwise_sum`. With `sums` it returns their partials, of shape `[groups, channels]`.
    ///
    /// # Safety
    /// As for [`Self::row_reduce`].
    pub unsafe fn elementwise_sum<Op>(
        &self,
        kernel: &RowReduceKernel,
        sums: Option<ChannelSums>,
        op: &Op,
    ) -> Result<Option<Buffer>> {
        let (RowShape { rows, width }, plan) = (kernel.shape, Plan::new(self, kernel.shape.width));
        // A second span for each thread pays for the reduction.
        let (spans_per_thread, block_threads) = if sums.is_some() { (2, 256) } else { (1, 512) };
        let per_row = plan.spans.div_ceil(spans_per_thread * block_threads);
        let threads = plan.threads_for(spans_per_thread * per_row);
        let block_rows = block_threads / threads;
        let ChannelSums { channels, scale } = sums.unwrap_or(ChannelSums {
            channels: 1,
            scale: 0.0,
        });
        let dims = [rows / channels * per_row, channels];
        let partials = self.buffer_when(sums.is_some(), &dims, DType::F32)?;
        let config = config(rows.div_ceil(block_rows) * per_row, (threads, block_rows))?;
        let chunks = Chunks {
            rows,
            width,
            spans: plan.spans,
            partials: Buffer::address_of(&partials),
            channels,
            per_row: per_row as u32,
            chunk_spans: (threads * spans_per_thread) as u32,
            scale,
        };
        let name = [kernel.name, variant(plan.aligned)].concat();
        // SAFETY: the caller vouches for `op`, and the partials have a place for each chunk.
        unsafe { self.launch(kernel.module, &name, config, (op, &chunks))? };
        Ok(partials)
    }
}
