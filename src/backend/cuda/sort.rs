//! Groups positions by their index, with cuda/common/sort_ids.cu, whose structs these mirror.

use candle_core::{DType, Result};

use super::{Address, Buffer, Gpu, Ids, PtxModule, config, ptx_module};

static MODULE: PtxModule = ptx_module!("sort_ids", {
    "digits" => (Source, RadixPass),
    "find_starts" => (Source, Address),
});

const THREADS: usize = 1024;
const DIGIT_BITS: usize = 8;
/// Each block reads every block's counts.
const MAX_BLOCKS: usize = 128;

#[repr(C)]
struct Source {
    ids: Ids,
    entries: Address,
    skipped: i64,
    count: usize,
}

#[repr(C)]
struct RadixPass {
    counts: Address,
    sorted: Address,
    block_entries: usize,
    shift: i32,
}

pub(crate) struct SortedIds {
    /// `[count, (index, position)]`, by index and then position. Those that select nothing, are
    /// out of range or are skipped come last, with the limit for an index.
    pub entries: Buffer,
    /// `[limit + 1]`: where each index's entries begin.
    pub starts: Buffer,
}

impl Gpu<'_> {
    /// # Safety
    /// `ids` must come from this `Gpu` and have `count` elements. That and their limit must be
    /// above zero, and fit u32.
    pub unsafe fn sort_ids(
        &self,
        ids: Ids,
        count: usize,
        skipped: Option<usize>,
    ) -> Result<SortedIds> {
        const SEARCH_THREADS: usize = 256;
        let block_entries = count.div_ceil(MAX_BLOCKS).next_multiple_of(THREADS);
        let blocks = count.div_ceil(block_entries);
        let counts = self.buffer(&[blocks, 1 << DIGIT_BITS], DType::U32)?;
        let mut entries = self.buffer(&[count, 2], DType::U32)?;
        let mut spare = self.buffer(&[count, 2], DType::U32)?;
        let mut source = Source {
            ids,
            entries: 0,
            skipped: skipped.map_or(-1, |index| index as i64),
            count,
        };
        for shift in (0..=ids.limit.ilog2() as i32).step_by(DIGIT_BITS) {
            std::mem::swap(&mut entries, &mut spare);
            let pass = RadixPass {
                counts: counts.address,
                sorted: entries.address,
                block_entries,
                shift,
            };
            for kernel in ["count_digits", "scatter_digits"] {
                let config = config(blocks, (THREADS, 1))?;
                // SAFETY: the buffers have a place for each entry, and for each block's counts.
                unsafe { self.launch(&MODULE, kernel, config, (&source, &pass))? };
            }
            source.entries = entries.address;
        }
        let starts = self.buffer(&[ids.limit + 1], DType::U32)?;
        let config = config(
            (ids.limit + 1).div_ceil(SEARCH_THREADS),
            (SEARCH_THREADS, 1),
        )?;
        // SAFETY: `starts` has a place for each key.
        unsafe { self.launch(&MODULE, "find_starts", config, (&source, &starts.address))? };
        Ok(SortedIds { entries, starts })
    }
}
