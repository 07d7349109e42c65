//! Operands and launch plans for the template in cuda/common/strided_reduce.cuh.

use candle_core::cuda::cudarc::driver::CudaFunction;
use candle_core::{Context, DType, Layout, Result, Tensor};

use super::launch::MOST_STATIC_SHARED_MEMORY;
use super::{Address, Buffer, Cut, Gpu, PACK_BYTES, PtxModule, Rows, WARP, config, variant};
use crate::backend::reduction::{Grouping, ReductionShape};
use crate::backend::rows::{RowLayout, merge_axes};

/// Segments shorter than this that alternate between groups would waste most of each memory access.
const SHORT_SEGMENT: usize = 16;
/// The 16-byte packs that a thread holds, over all inputs together.
const PACKS_PER_THREAD: usize = 8;
/// A block group's blocks have a fixed cost, so they take more: unaligned, then aligned.
const BLOCK_GROUP_PACKS_PER_THREAD: [usize; 2] = [12, 16];
/// Every member reads every accumulator. Beyond this, reading the group twice in a smaller block
/// group is cheaper.
const PARTIALS_PER_THREAD: usize = 16;
/// A waiting block prefetches for a later one: how far ahead, of the blocks that run at once, and how
/// much of its chunk. More would leave the L2 cache before it is read.
const AHEAD_EIGHTHS: usize = 5;
const PREFETCHED_EIGHTHS: usize = 6;
/// Enough for a group's threads to read whole cache lines.
const MIN_LANES: usize = 8;
const MIN_THREADS: usize = 128;
const MAX_THREADS: usize = 1024;
const BLOCK_GROUP_THREADS: usize = 256;
/// As in cuda/common/reduce.cuh.
const ACROSS_THREADS: usize = 256;
/// As in cuda/common/block_group.cuh.
const WORDS_PER_PLACE: usize = 4;

/// Mirrors `GroupView` in the template.
#[repr(C)]
#[derive(Default)]
pub(crate) struct GroupView {
    starts: Rows,
    segment_stride: usize,
    element_stride: usize,
}

/// How far past a 16-byte boundary the segments of the operands so far start.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Skews {
    #[default]
    NoOperand,
    /// Each segment as far in all of them: their strides, modulo a pack, and the sizes of their
    /// axes.
    Shared([usize; 4], [u32; 2]),
    /// Or the elements of a segment are not adjacent.
    Different,
}

/// Mirrors `Format` in the template.
#[repr(i32)]
pub(crate) enum Format {
    F32,
    F16,
    BF16,
}

impl From<DType> for Format {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::F16 => Self::F16,
            DType::BF16 => Self::BF16,
            _ => Self::F32,
        }
    }
}

/// Where groups start, and the strides of their segments and elements. `None` if that needs a copy.
fn group_layout(layout: &Layout, grouping: Grouping) -> Option<(RowLayout, [usize; 2])> {
    let (mut dims, mut strides) = (layout.dims().to_vec(), layout.stride().to_vec());
    let rank = dims.len();
    let (segments, elements) = match grouping {
        Grouping::Along(axis) => (axis..axis, axis..axis + 1),
        Grouping::Channel(axis) if ReductionShape::of(&dims, grouping).across => (0..0, 0..axis),
        Grouping::Channel(axis) => (0..axis, axis + 1..rank),
        Grouping::Groups(num_groups) => {
            dims[1] /= num_groups;
            strides.insert(1, strides[1] * dims[1]);
            dims.insert(1, num_groups);
            (2..3, 3..rank + 1)
        }
    };
    let mut inner = [0, 1];
    for (stride, axes) in inner.iter_mut().zip([segments, elements]) {
        match merge_axes(&dims[axes.clone()], &strides[axes.clone()])[..] {
            [] => {}
            [(_, only)] => *stride = only,
            _ => return None,
        }
        dims[axes].fill(1);
    }
    let starts = RowLayout::over(layout.start_offset(), &merge_axes(&dims, &strides))?;
    Some((starts, inner))
}

/// What an operator needs the first pass to accumulate.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Accumulation {
    None,
    /// Each block keeps its own accumulator, so that none waits for another.
    PerChunk,
    PerGroup,
}

/// A pair of kernels that `STRIDED_REDUCE` defines.
pub(crate) struct StridedReduceKernel<'a> {
    pub module: &'a PtxModule,
    pub name: &'a str,
    /// The operator's `INPUTS`.
    pub inputs: usize,
    /// The shared memory that the operator takes for each span that a block holds.
    pub span_bytes: usize,
    pub accumulation: Accumulation,
    pub shape: ReductionShape,
}

/// Mirrors `StridedGeometry` in the template.
#[repr(C)]
pub(crate) struct StridedGeometry {
    groups: usize,
    segments: usize,
    cut: Cut,
    partials_buffer: Address,
    block_group_size: u32,
    chunks: u32,
    parts: u32,
    chunk_segments: u32,
    chunk_spans: u32,
    chunk_spans_inverse: u32,
    held: i32,
    across: i32,
    gathers: i32,
    ahead: u32,
    prefetched: u32,
}

/// How blocks cover the groups.
pub(crate) struct StridedPlan {
    function: CudaFunction,
    geometry: StridedGeometry,
    blocks: usize,
    block: (usize, usize),
    groups_per_block: usize,
    shared_bytes: usize,
    /// Whether a block group's blocks wait for one another's partial accumulators.
    has_partials_buffer: bool,
}

impl StridedPlan {
    /// The chunks that each segment is cut into.
    pub fn parts(&self) -> usize {
        self.geometry.parts as usize
    }

    /// The blocks that share each group.
    pub fn block_group_size(&self) -> usize {
        self.geometry.block_group_size as usize
    }
}

const TOO_LARGE: &str = "the input has too many sets for one launch";

impl Gpu<'_> {
    pub fn groups(&self, tensor: &Tensor, grouping: Grouping) -> Result<GroupView> {
        let (tensor, (starts, inner)) = match group_layout(tensor.layout(), grouping) {
            Some(layout) => (tensor.clone(), layout),
            None => {
                let copy = tensor.detach().force_contiguous()?;
                let layout = group_layout(copy.layout(), grouping).context(TOO_LARGE)?;
                (copy, layout)
            }
        };
        Ok(self.groups_at(self.locate(self.operands.hold(tensor), starts)?, inner))
    }

    /// Where a kernel writes `buffer`, if there is one.
    pub fn target_groups(&self, buffer: Option<&Buffer>, grouping: Grouping) -> Result<GroupView> {
        let Some(buffer) = buffer else {
            return Ok(GroupView::default());
        };
        let layout = Layout::contiguous(&buffer.shape);
        let (RowLayout { strides, sizes, .. }, inner) =
            group_layout(&layout, grouping).context(TOO_LARGE)?;
        let starts = Rows {
            data: buffer.address,
            allocation_end: 0,
            strides,
            sizes,
        };
        Ok(self.groups_at(starts, inner))
    }

    fn groups_at(&self, starts: Rows, [segment_stride, element_stride]: [usize; 2]) -> GroupView {
        self.note_alignment(starts.data, &starts.strides);
        self.note_alignment(starts.data, &[segment_stride]);
        self.aligned.set(self.aligned.get() && element_stride == 1);
        let [outer, middle, inner] = starts.strides;
        let strides = [outer, middle, inner, segment_stride].map(|stride| stride % self.pack());
        let skews = Skews::Shared(strides, starts.sizes);
        let is_shared = element_stride == 1
            && (starts.data as usize).is_multiple_of(PACK_BYTES)
            && [Skews::NoOperand, skews].contains(&self.skews.get());
        self.skews
            .set(if is_shared { skews } else { Skews::Different });
        GroupView {
            starts,
            segment_stride,
            element_stride,
        }
    }

    /// Call it once all operands are known.
    pub fn plan_strided_reduce(&self, kernel: &StridedReduceKernel) -> Result<StridedPlan> {
        let shape = kernel.shape;
        let (segments, length, neighbours) = match shape.across {
            true => (1, shape.segments, shape.width),
            false if shape.width < SHORT_SEGMENT => {
                (shape.segments, shape.width, shape.interleaved)
            }
            false => (shape.segments, shape.width, 1),
        };
        let across = neighbours > 1;
        let (aligned, variant, cut) = if !across && self.is_aligned(length) {
            (true, variant(true), self.cut(length))
        } else if !across && length >= SHORT_SEGMENT && self.skews.get() != Skews::Different {
            (true, "_clipped", self.clipped_cut(length))
        } else {
            (false, variant(false), self.cut(length))
        };

        let span_bytes = kernel.inputs * PACK_BYTES + kernel.span_bytes;
        let (lanes, groups_per_block, held) = if across {
            Self::threads_across(kernel, segments * cut.spans, neighbours)
        } else {
            self.threads_along(kernel, segments, cut, aligned, span_bytes)?
        };

        // Chunks of even size, and no more shared memory than they fill.
        let parts = cut.spans.div_ceil(lanes * held);
        let chunk_spans = cut.spans.div_ceil(parts);
        let bands = segments.div_ceil(if parts == 1 {
            lanes * held / chunk_spans
        } else {
            1
        });
        let (chunk_segments, chunks) = (segments.div_ceil(bands), bands * parts);
        let held = (chunk_segments * chunk_spans).div_ceil(lanes);
        let threads = lanes * groups_per_block;
        let shared_bytes = threads * held * span_bytes;

        let name = [kernel.name, variant].concat();
        let function = self.function(kernel.module, &name, shared_bytes)?;
        let block_groups = shape.groups().div_ceil(groups_per_block);
        let (block_group_size, ahead, prefetched) =
            if kernel.accumulation != Accumulation::PerGroup || chunks == 1 {
                (chunks, 0, 0)
            } else {
                // A block group that cannot all run at once is right, but slow.
                let resident = self.resident_blocks(&function, threads, shared_bytes)?;
                if chunks <= resident.min(lanes * PARTIALS_PER_THREAD) {
                    let prefetched = chunk_segments * chunk_spans * PREFETCHED_EIGHTHS / 8;
                    (chunks, resident * AHEAD_EIGHTHS / 8, prefetched)
                } else {
                    ((resident / block_groups).clamp(1, chunks), 0, 0)
                }
            };

        #[cfg(test)]
        let shared_bytes = super::tests::crowd(self, kernel.module, &name, shared_bytes)?;

        let narrow = |count: usize| {
            i32::try_from(count)
                .ok()
                .context(TOO_LARGE)
                .map(|n| n as u32)
        };
        Ok(StridedPlan {
            function,
            geometry: StridedGeometry {
                groups: shape.groups(),
                segments,
                cut,
                partials_buffer: 0,
                block_group_size: narrow(block_group_size)?,
                chunks: narrow(chunks)?,
                parts: narrow(parts)?,
                chunk_segments: chunk_segments as u32,
                chunk_spans: chunk_spans as u32,
                chunk_spans_inverse: (1u32 << 31).div_ceil(chunk_spans as u32),
                held: held as i32,
                across: across.into(),
                gathers: (kernel.accumulation != Accumulation::None).into(),
                ahead: narrow(ahead)?,
                prefetched: narrow(prefetched)?,
            },
            blocks: block_groups * block_group_size,
            block: if across {
                (groups_per_block, lanes)
            } else {
                (lanes, groups_per_block)
            },
            groups_per_block,
            shared_bytes,
            has_partials_buffer: kernel.accumulation == Accumulation::PerGroup
                && block_group_size > 1,
        })
    }

    /// The threads of a group, the groups of a block, and the spans of a thread, where neighbouring
    /// threads take neighbouring groups.
    fn threads_across(
        kernel: &StridedReduceKernel,
        spans: usize,
        neighbours: usize,
    ) -> (usize, usize, usize) {
        let held = PACKS_PER_THREAD / kernel.inputs;
        let most = ACROSS_THREADS / neighbours.next_power_of_two().min(WARP);
        let lanes = spans.div_ceil(held).next_power_of_two().min(most);
        (lanes, ACROSS_THREADS / lanes, held)
    }

    /// The same, where neighbouring threads share a group.
    fn threads_along(
        &self,
        kernel: &StridedReduceKernel,
        segments: usize,
        cut: Cut,
        aligned: bool,
        span_bytes: usize,
    ) -> Result<(usize, usize, usize)> {
        let fits =
            |spans: usize| self.has_shared_memory(spans * span_bytes + MOST_STATIC_SHARED_MEMORY);
        let held = PACKS_PER_THREAD / kernel.inputs;
        let lanes = match (segments * cut.spans).div_ceil(held) {
            few @ ..WARP => few.max(cut.spans.min(MIN_LANES)).next_power_of_two(),
            many => many.next_multiple_of(WARP),
        };
        // A block that has an SM to itself is slower than a block group, unless each chunk ends
        // with work of the operator's own.
        let most = if kernel.span_bytes > 0 {
            MAX_THREADS
        } else {
            MAX_THREADS / 2
        };
        if lanes <= most && fits(lanes * held)? {
            return Ok((lanes, (MIN_THREADS / lanes).max(1), held));
        }
        let more = BLOCK_GROUP_PACKS_PER_THREAD[usize::from(aligned)] / kernel.inputs;
        let threads = BLOCK_GROUP_THREADS;
        let waits = kernel.accumulation == Accumulation::PerGroup;
        Ok((
            threads,
            1,
            if waits && fits(threads * more)? {
                more
            } else {
                held
            },
        ))
    }

    /// # Safety
    /// `op` must mirror the planned kernel's struct, with operands of its shape from this `Gpu`.
    pub unsafe fn strided_reduce<Op>(&self, mut plan: StridedPlan, op: &Op) -> Result<()> {
        let words = plan.blocks * plan.groups_per_block * WORDS_PER_PLACE;
        let partials_buffer = plan
            .has_partials_buffer
            .then(|| self.zeros(&[words], DType::U32));
        let partials_buffer = partials_buffer.transpose()?;
        plan.geometry.partials_buffer = Buffer::address_of(&partials_buffer);
        let mut config = config(plan.blocks, plan.block)?;
        config.shared_mem_bytes = plan.shared_bytes as u32;
        // SAFETY: the caller vouches for `op`, and the plan covers the shape.
        unsafe { self.launch_function(&plan.function, config, (op, &plan.geometry)) }
    }
}
