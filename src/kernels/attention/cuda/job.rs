//! Describes a call to the kernels. The structs mirror cuda/attention/job.cuh.

use candle_core::{DType, Layout, Result, Tensor};

use crate::backend::cuda::{Address, Buffer, Gpu, Ids, ScaleTarget};
use crate::kernels::attention::call::AttentionOp;
use crate::kernels::attention::mask::OFFSETS_NAMES;

/// Sums of three positions must fit an `int`.
const MOST_TOKENS: usize = 1 << 29;

/// `RowStats`.
pub(super) const STATS_ROWS: usize = 64;
pub(super) const PADDED_STATS_ROWS: usize = 128;
pub(super) const STATS_WORDS: usize = 2 * STATS_ROWS + 4;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Heads {
    data: Address,
    batch_stride: usize,
    pub token_stride: usize,
    head_stride: usize,
}

impl Heads {
    /// `view`, or a copy of it if its rows are not whole packs, or overlap.
    pub fn read(gpu: &Gpu, view: &Tensor) -> Result<Self> {
        let strides = strides(view.layout());
        let offsets = [view.layout().start_offset()].into_iter().chain(strides);
        if view.stride()[3] != 1
            || strides[1] < view.dims()[3]
            || offsets
                .into_iter()
                .any(|offset| !offset.is_multiple_of(gpu.pack()))
        {
            return Self::read(gpu, &view.force_contiguous()?);
        }
        Ok(Self::new(gpu.address(view)?, strides))
    }

    pub fn write(buffer: &Buffer, view: &Layout) -> Self {
        let skipped = view.start_offset() * buffer.dtype().size_in_bytes();
        Self::new(buffer.address + skipped as Address, strides(view))
    }

    fn new(data: Address, [batch_stride, token_stride, head_stride]: [usize; 3]) -> Self {
        Self {
            data,
            batch_stride,
            token_stride,
            head_stride,
        }
    }

    pub fn exists(self) -> bool {
        self.data != 0
    }
}

/// An axis of one may have any stride, so it gets one that suits.
fn strides(view: &Layout) -> [usize; 3] {
    let (dims, strides) = (view.dims(), view.stride());
    [0, 1, 2].map(|axis| {
        if dims[axis] > 1 {
            strides[axis]
        } else {
            dims[3]
        }
    })
}

#[repr(C)]
#[derive(Default)]
struct Tokens {
    offsets: Address,
    count: i32,
    heads: i32,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct Rope {
    pub tables: [Address; 2],
    pub batch_stride: usize,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct Job {
    pub q: Heads,
    pub k: Heads,
    pub v: Heads,
    pub y: Heads,
    pub dy: Heads,
    /// The gradients of q, k and v.
    pub gradients: [Heads; 3],
    tokens: [Tokens; 2],
    padding: Address,
    pub plan: Address,
    pub lse: Address,
    pub stats: Address,
    pub key_parts: Address,
    pub dq_sums: Address,
    pub dq_turns: Address,
    pub rope: Rope,
    scaling: ScaleTarget,
    batch: i32,
    head_size: i32,
    sequences: i32,
    pub stats_tiles: i32,
    pub parts: i32,
    before: i32,
    after: i32,
    scale: f32,
    cap: f32,
}

impl Job {
    /// A job with the inputs and options. The outputs and scratch memory are still absent.
    pub fn new(gpu: &Gpu, call: &AttentionOp) -> Result<Self> {
        let (sizes, options) = (call.sizes, &call.options);
        let sequences = options
            .offsets
            .as_ref()
            .map_or(0, |(of, _)| of.elem_count() - 1);
        let most = [
            sizes.batch,
            sizes.queries,
            sizes.keys,
            sizes.heads,
            sequences,
        ];
        if let Some(count) = most.into_iter().find(|&count| count >= MOST_TOKENS) {
            return call
                .check()
                .fail("every axis", "be shorter than 2^29 on CUDA", count);
        }
        let address = |tensor: Option<&Tensor>| tensor.map_or(Ok(0), |t| gpu.contiguous(t));
        let tokens = |offsets: Option<&Tensor>, count: usize, heads: usize| -> Result<Tokens> {
            Ok(Tokens {
                offsets: address(offsets)?,
                count: count as i32,
                heads: heads as i32,
            })
        };
        let (query_offsets, key_offsets) = options.offsets.as_ref().map(|(q, k)| (q, k)).unzip();
        let reach = |keys: i64| keys.min(MOST_TOKENS as i64) as i32;
        Ok(Self {
            q: Heads::read(gpu, &call.views[0])?,
            k: Heads::read(gpu, &call.views[1])?,
            v: Heads::read(gpu, &call.views[2])?,
            tokens: [
                tokens(query_offsets, sizes.queries, sizes.heads)?,
                tokens(key_offsets, sizes.keys, sizes.kv_heads)?,
            ],
            scaling: match gpu.dtype() {
                DType::F32 => ScaleTarget::default(),
                _ => gpu.scale_target(&call.amax)?.unwrap_or_default(),
            },
            padding: address(options.key_mask.as_ref())?,
            batch: sizes.batch as i32,
            head_size: sizes.head_size as i32,
            sequences: sequences as i32,
            parts: 1,
            before: reach(call.window.before),
            after: reach(call.window.after),
            scale: options.scale,
            cap: options.soft_cap.unwrap_or(0.0) as f32,
            ..Self::default()
        })
    }

    pub fn is_packed(&self) -> bool {
        self.tokens[0].offsets != 0
    }

    /// A guess at how many of a sample's `tokens` a sequence has, without reading the offsets. Most
    /// of the work is in those above the mean, and a batch of fixed size has empty ones.
    pub fn per_sequence(&self, tokens: usize) -> usize {
        2 * tokens / self.sequences.max(2) as usize
    }

    /// The slots of one head's `tokens`, in tiles of `rows`.
    pub fn slots(&self, tokens: usize, rows: usize) -> usize {
        if self.is_packed() {
            tokens / rows + self.sequences as usize + 2
        } else {
            tokens.div_ceil(rows)
        }
    }

    /// The samples whose padding the plan describes.
    pub fn padded_samples(&self) -> usize {
        if self.padding == 0 {
            0
        } else {
            self.batch as usize
        }
    }

    /// `Offsets` in cuda/attention/attention_rows.cu.
    pub fn offsets(&self, gpu: &Gpu, name: &'static str) -> Result<[Ids; 2]> {
        let of = |side: usize| {
            let Tokens { offsets, count, .. } = self.tokens[side];
            let bytes = DType::U32.size_in_bytes();
            gpu.indices(
                [name, OFFSETS_NAMES[side]],
                offsets,
                bytes,
                count as usize + 1,
            )
        };
        if self.is_packed() {
            Ok([of(0)?, of(1)?])
        } else {
            Ok([Ids::default(); 2])
        }
    }
}
