//! Operands and launch plans for the skeleton in cuda/common/strided_reduce.cuh.

use candle_core::cuda::cudarc::driver::CudaFunction;
use candle_core::{Context, DType, Layout, Result, Tensor};

use super::launch::MOST_STATIC_SHARED_MEMORY;
use super::{Address, Buffer, Cut, Gpu, Module, PACK_BYTES, Rows, WARP, config, variant};
use crate::backend::reduction::{Grouping, SetShape};
use crate::backend::rows::{RowLayout, merge_axes};

/// Lines shorter than this that alternate between sets would waste most of each memory access.
const SHORT_LINE: usize = 16;
/// Of all inputs together.
const PACKS_PER_THREAD: usize = 8;
/// A team's blocks have a fixed cost, so they take more: unaligned, then aligned.
const TEAM_PACKS_PER_THREAD: [usize; 2] = [12, 16];
/// Every member reads every summary. Beyond this, reading the set twice in a smaller team is cheaper.
const SUMMARIES_PER_THREAD: usize = 16;
/// A waiting block prefetches for a later one: how far ahead, of the blocks that run at once, and how
/// much of its chunk. More would leave the L2 cache before it is read.
const AHEAD_EIGHTHS: usize = 5;
const PREFETCHED_EIGHTHS: usize = 6;
/// Enough for a set's threads to read whole cache lines.
const MIN_LANES: usize = 8;
const MIN_THREADS: usize = 128;
const MAX_THREADS: usize = 1024;
const TEAM_THREADS: usize = 256;
/// As in cuda/common/reduce.cuh.
const ACROSS_THREADS: usize = 256;
/// As in cuda/common/block_group.cuh.
const WORDS_PER_PLACE: usize = 4;

/// Mirrors `Sets` in the skeleton.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Sets {
    starts: Rows,
    line_stride: usize,
    element_stride: usize,
}

/// How far past a 16-byte boundary the lines of the operands so far start.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Skews {
    #[default]
    NoOperand,
    /// Each line as far in all of them: their strides, modulo a pack, and the sizes of their axes.
    Shared([usize; 4], [u32; 2]),
    /// Or the elements of a line are not adjacent.
    Different,
}

/// Mirrors `Format` in the skeleton.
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

/// Where sets start, and the strides of their lines and elements. `None` if that needs a copy.
fn set_layout(layout: &Layout, grouping: Grouping) -> Option<(RowLayout, [usize; 2])> {
    let (mut dims, mut strides) = (layout.dims().to_vec(), layout.stride().to_vec());
    let rank = dims.len();
    let (lines, elements) = match grouping {
        Grouping::Along(axis) => (axis..axis, axis..axis + 1),
        Grouping::Channel(axis) if SetShape::of(&dims, grouping).across => (0..0, 0..axis),
        Grouping::Channel(axis) => (0..axis, axis + 1..rank),
        Grouping::Groups(groups) => {
            dims[1] /= groups;
            strides.insert(1, strides[1] * dims[1]);
            dims.insert(1, groups);
            (2..3, 3..rank + 1)
        }
    };
    let mut inner = [0, 1];
    for (stride, axes) in inner.iter_mut().zip([lines, elements]) {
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

/// What an operator needs of the first pass.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Summary {
    None,
    /// Each block's own, so that none waits for another.
    OfChunk,
    OfSet,
}

/// A pair of kernels that `REDUCE_SETS` defines.
pub(crate) struct SetKernel<'a> {
    pub module: &'a Module,
    pub name: &'a str,
    /// The operator's `INPUTS`.
    pub inputs: usize,
    /// The shared memory that the operator takes for each span that a block holds.
    pub span_bytes: usize,
    pub summary: Summary,
    pub shape: SetShape,
}

/// Mirrors `SetGeometry` in the skeleton.
#[repr(C)]
struct Geometry {
    sets: usize,
    lines: usize,
    cut: Cut,
    board: Address,
    team: u32,
    chunks: u32,
    parts: u32,
    chunk_lines: u32,
    chunk_spans: u32,
    chunk_spans_inverse: u32,
    held: i32,
    across: i32,
    gathers: i32,
    ahead: u32,
    prefetched: u32,
}

/// How blocks cover the sets.
pub(crate) struct SetPlan {
    function: CudaFunction,
    geometry: Geometry,
    blocks: usize,
    block: (usize, usize),
    block_sets: usize,
    shared_bytes: usize,
    /// Whether a team's blocks wait for one another's summaries.
    has_board: bool,
}

impl SetPlan {
    /// The chunks that each line is cut into.
    pub fn parts(&self) -> usize {
        self.geometry.parts as usize
    }

    /// The blocks that share each set.
    pub fn team(&self) -> usize {
        self.geometry.team as usize
    }
}

const TOO_LARGE: &str = "the input has too many sets for one launch";

impl Gpu<'_> {
    pub fn sets(&self, tensor: &Tensor, grouping: Grouping) -> Result<Sets> {
        let (tensor, (starts, inner)) = match set_layout(tensor.layout(), grouping) {
            Some(layout) => (tensor.clone(), layout),
            None => {
                let copy = tensor.detach().force_contiguous()?;
                let layout = set_layout(copy.layout(), grouping).context(TOO_LARGE)?;
                (copy, layout)
            }
        };
        Ok(self.sets_at(self.locate(self.operands.hold(tensor), starts)?, inner))
    }

    /// Where a kernel writes `buffer`, if there is one.
    pub fn target_sets(&self, buffer: Option<&Buffer>, grouping: Grouping) -> Result<Sets> {
        let Some(buffer) = buffer else {
            return Ok(Sets::default());
        };
        let layout = Layout::contiguous(&buffer.shape);
        let (RowLayout { strides, sizes, .. }, inner) =
            set_layout(&layout, grouping).context(TOO_LARGE)?;
        let starts = Rows {
            data: buffer.address,
            allocation_end: 0,
            strides,
            sizes,
        };
        Ok(self.sets_at(starts, inner))
    }

    fn sets_at(&self, starts: Rows, [line_stride, element_stride]: [usize; 2]) -> Sets {
        self.note_alignment(starts.data, &starts.strides);
        self.note_alignment(starts.data, &[line_stride]);
        self.aligned.set(self.aligned.get() && element_stride == 1);
        let [outer, middle, inner] = starts.strides;
        let strides = [outer, middle, inner, line_stride].map(|stride| stride % self.pack());
        let skews = Skews::Shared(strides, starts.sizes);
        let is_shared = element_stride == 1
            && (starts.data as usize).is_multiple_of(PACK_BYTES)
            && [Skews::NoOperand, skews].contains(&self.skews.get());
        self.skews
            .set(if is_shared { skews } else { Skews::Different });
        Sets {
            starts,
            line_stride,
            element_stride,
        }
    }

    /// Call it once all operands are known.
    pub fn plan_sets(&self, kernel: &SetKernel) -> Result<SetPlan> {
        let shape = kernel.shape;
        let (lines, length, neighbours) = match shape.across {
            true => (1, shape.lines, shape.width),
            false if shape.width < SHORT_LINE => (shape.lines, shape.width, shape.interleaved),
            false => (shape.lines, shape.width, 1),
        };
        let across = neighbours > 1;
        let (aligned, variant, cut) = if !across && self.is_aligned(length) {
            (true, variant(true), self.cut(length))
        } else if !across && length >= SHORT_LINE && self.skews.get() != Skews::Different {
            (true, "_clipped", self.clipped_cut(length))
        } else {
            (false, variant(false), self.cut(length))
        };

        let span_bytes = kernel.inputs * PACK_BYTES + kernel.span_bytes;
        let (lanes, block_sets, held) = if across {
            Self::threads_across(kernel, lines * cut.spans, neighbours)
        } else {
            self.threads_along(kernel, lines, cut, aligned, span_bytes)?
        };

        // Chunks of even size, and no more shared memory than they fill.
        let parts = cut.spans.div_ceil(lanes * held);
        let chunk_spans = cut.spans.div_ceil(parts);
        let bands = lines.div_ceil(if parts == 1 {
            lanes * held / chunk_spans
        } else {
            1
        });
        let (chunk_lines, chunks) = (lines.div_ceil(bands), bands * parts);
        let held = (chunk_lines * chunk_spans).div_ceil(lanes);
        let threads = lanes * block_sets;
        let shared_bytes = threads * held * span_bytes;

        let name = [kernel.name, variant].concat();
        let function = self.function(kernel.module, &name, shared_bytes)?;
        let teams = shape.sets().div_ceil(block_sets);
        let (team, ahead, prefetched) = if kernel.summary != Summary::OfSet || chunks == 1 {
            (chunks, 0, 0)
        } else {
            // A team that cannot all run at once is right, but slow.
            let resident = self.resident_blocks(&function, threads, shared_bytes)?;
            if chunks <= resident.min(lanes * SUMMARIES_PER_THREAD) {
                let prefetched = chunk_lines * chunk_spans * PREFETCHED_EIGHTHS / 8;
                (chunks, resident * AHEAD_EIGHTHS / 8, prefetched)
            } else {
                ((resident / teams).clamp(1, chunks), 0, 0)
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
        Ok(SetPlan {
            function,
            geometry: Geometry {
                sets: shape.sets(),
                lines,
                cut,
                board: 0,
                team: narrow(team)?,
                chunks: narrow(chunks)?,
                parts: narrow(parts)?,
                chunk_lines: chunk_lines as u32,
                chunk_spans: chunk_spans as u32,
                chunk_spans_inverse: (1u32 << 31).div_ceil(chunk_spans as u32),
                held: held as i32,
                across: across.into(),
                gathers: (kernel.summary != Summary::None).into(),
                ahead: narrow(ahead)?,
                prefetched: narrow(prefetched)?,
            },
            blocks: teams * team,
            block: if across {
                (block_sets, lanes)
            } else {
                (lanes, block_sets)
            },
            block_sets,
            shared_bytes,
            has_board: kernel.summary == Summary::OfSet && team > 1,
        })
    }

    /// The threads of a set, the sets of a block, and the spans of a thread, where neighbouring
    /// threads take neighbouring sets.
    fn threads_across(
        kernel: &SetKernel,
        spans: usize,
        neighbours: usize,
    ) -> (usize, usize, usize) {
        let held = PACKS_PER_THREAD / kernel.inputs;
        let most = ACROSS_THREADS / neighbours.next_power_of_two().min(WARP);
        let lanes = spans.div_ceil(held).next_power_of_two().min(most);
        (lanes, ACROSS_THREADS / lanes, held)
    }

    /// The same, where neighbouring threads share a set.
    fn threads_along(
        &self,
        kernel: &SetKernel,
        lines: usize,
        cut: Cut,
        aligned: bool,
        span_bytes: usize,
    ) -> Result<(usize, usize, usize)> {
        let fits =
            |spans: usize| self.has_shared_memory(spans * span_bytes + MOST_STATIC_SHARED_MEMORY);
        let held = PACKS_PER_THREAD / kernel.inputs;
        let lanes = match (lines * cut.spans).div_ceil(held) {
            few @ ..WARP => few.max(cut.spans.min(MIN_LANES)).next_power_of_two(),
            many => many.next_multiple_of(WARP),
        };
        // A block that has an SM to itself is slower than a team, unless each chunk ends with work of
        // the operator's own.
        let most = if kernel.span_bytes > 0 {
            MAX_THREADS
        } else {
            MAX_THREADS / 2
        };
        if lanes <= most && fits(lanes * held)? {
            return Ok((lanes, (MIN_THREADS / lanes).max(1), held));
        }
        let more = TEAM_PACKS_PER_THREAD[usize::from(aligned)] / kernel.inputs;
        let threads = TEAM_THREADS;
        let waits = kernel.summary == Summary::OfSet;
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
    pub unsafe fn reduce_sets<Op>(&self, mut plan: SetPlan, op: &Op) -> Result<()> {
        let words = plan.blocks * plan.block_sets * WORDS_PER_PLACE;
        let board = plan.has_board.then(|| self.zeros(&[words], DType::U32));
        let board = board.transpose()?;
        plan.geometry.board = Buffer::address_of(&board);
        let mut config = config(plan.blocks, plan.block)?;
        config.shared_mem_bytes = plan.shared_bytes as u32;
        // SAFETY: the caller vouches for `op`, and the plan covers the shape.
        unsafe { self.launch_function(&plan.function, config, (op, &plan.geometry)) }
    }
}
