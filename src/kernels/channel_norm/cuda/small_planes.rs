//! Launches the kernels of cuda/channel_norm/small_planes.cu, whose struct this mirrors.

use candle_core::{DType, Result, Tensor};

use super::{Backward, Forward};
use crate::backend::cuda::{
    Accumulation, Address, Buffer, Divisor, Gpu, PtxModule, config, ptx_module,
};
use crate::backend::reduction::Grouping;
use crate::kernels::channel_norm::op::ChannelNormOp;

static MODULE: PtxModule = ptx_module!("small_planes", {
    "forward" => (Forward, Bundles),
    "backward" => (Backward, Bundles),
});

const THREADS: usize = 256;
const PACK_BYTES: usize = 16;
/// Three such blocks share an SM of Hopper's.
const SHARED_BYTES: usize = 72 << 10;
const STATIC_SHARED_BYTES: usize = 2 << 10;
/// Every member reads the accumulators of all.
const MOST_MEMBERS: usize = 256;
/// How far ahead a block prefetches, of the blocks that run at once.
const AHEAD_EIGHTHS: usize = 3;

#[repr(C)]
struct Bundles {
    samples: usize,
    sample_stride: usize,
    partials_buffer: Address,
    members: Divisor,
    columns: Divisor,
    plane: Divisor,
    channels: u32,
    block_samples: u32,
    row_step: u32,
    lane_bits: u32,
    gathers: u32,
    ahead: u32,
}

pub(super) struct BundlePlan {
    kernel: &'static str,
    bundles: Bundles,
    /// The blocks that share each bundle.
    pub members: usize,
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
    waits: bool,
}

impl BundlePlan {
    /// `None` unless it is a contiguous BatchNorm whose planes are small, and not whole packs.
    pub fn new(
        gpu: &Gpu,
        op: &ChannelNormOp,
        dy: Option<&Tensor>,
        accumulation: Accumulation,
    ) -> Result<Option<Self>> {
        let (shape, pack) = (op.shape, gpu.pack());
        let (samples, channels, plane) = (shape.segments, shape.interleaved, shape.width);
        let is_packed =
            |t: &Tensor| t.is_contiguous() && t.layout().start_offset().is_multiple_of(pack);
        let suits = matches!(op.norm.grouping, Grouping::Channel(_))
            && (op.norm.centered && !shape.across)
            && (plane > pack && !plane.is_multiple_of(pack))
            && (is_packed(&op.x) && dy.is_none_or(is_packed));
        let is_whole = |&bundle: &usize| {
            channels.is_multiple_of(bundle)
                && (bundle * plane).is_multiple_of(pack)
                && bundle * plane <= THREADS / 2 * pack
        };
        let Some(bundle) = [8, 4, 2].into_iter().find(is_whole).filter(|_| suits) else {
            return Ok(None);
        };
        let (columns, inputs) = (bundle * plane / pack, 1 + usize::from(dy.is_some()));
        let rows = THREADS / columns;
        let threads = (rows * columns).next_multiple_of(32);
        // Each thread also has two accumulators there.
        let packs = SHARED_BYTES.min(gpu.shared_memory_limit()? - STATIC_SHARED_BYTES) / PACK_BYTES
            - 2 * threads;
        let packs_per_thread = packs / (rows * columns);
        let members = samples.div_ceil(rows * (packs_per_thread / inputs));
        let block_samples = samples.div_ceil(members);
        let shared_bytes =
            (2 * threads + block_samples.div_ceil(rows) * inputs * rows * columns) * PACK_BYTES;
        let kernel = dy.map_or("small_planes_forward", |_| "small_planes_backward");
        let resident = gpu.resident_blocks(
            &gpu.function(&MODULE, kernel, shared_bytes)?,
            threads,
            shared_bytes,
        )?;
        let waits = accumulation == Accumulation::PerGroup && members > 1;
        if waits && members > resident.min(MOST_MEMBERS) {
            return Ok(None);
        }
        #[cfg(test)]
        let shared_bytes = crate::backend::cuda::tests::crowd(gpu, &MODULE, kernel, shared_bytes)?;
        Ok(Some(Self {
            kernel,
            bundles: Bundles {
                samples,
                sample_stride: channels * plane,
                partials_buffer: 0,
                members: Divisor::new(members),
                columns: Divisor::new(columns),
                plane: Divisor::new(plane),
                channels: bundle as u32,
                block_samples: block_samples as u32,
                row_step: rows as u32,
                lane_bits: (threads / bundle).ilog2().min(5),
                gathers: (accumulation != Accumulation::None).into(),
                ahead: (resident * AHEAD_EIGHTHS / 8) as u32,
            },
            members,
            threads,
            blocks: channels / bundle * members,
            shared_bytes,
            waits,
        }))
    }

    /// # Safety
    /// `args` must mirror the planned kernel's struct, with operands of its shape.
    pub unsafe fn launch<Args>(mut self, gpu: &Gpu, args: &Args) -> Result<()> {
        let places = [
            self.blocks,
            self.bundles.channels as usize,
            PACK_BYTES / size_of::<u32>(),
        ];
        let partials_buffer = self
            .waits
            .then(|| gpu.zeros(&places, DType::U32))
            .transpose()?;
        self.bundles.partials_buffer = Buffer::address_of(&partials_buffer);
        let mut config = config(self.blocks, (self.threads, 1))?;
        config.shared_mem_bytes = self.shared_bytes as u32;
        // SAFETY: the caller vouches for `args`, and the plan covers the shape.
        unsafe { gpu.launch(&MODULE, self.kernel, config, (args, &self.bundles)) }
    }
}
