//! Plans the tiles of cuda/pool/tile.cuh.

use candle_core::Result;
use candle_core::cuda::cudarc::driver::LaunchConfig;

use crate::backend::cuda::{Divisor, Gpu, config, even_share};

pub(super) const THREADS: usize = 256;

#[repr(C)]
pub(super) struct Tiling {
    planes: usize,
    plane_step: usize,
    tiles: [Divisor; 2],
    sizes: [Divisor; 2],
    tile_planes: u32,
    starts: [u32; 3],
    pub pitches: [u32; 3],
}

/// What a tile keeps of one plane in shared memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Area {
    pub rows: usize,
    pub pitch: usize,
    pub element_bytes: usize,
}

/// The part of a plane that a tile has.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub sizes: [usize; 2],
    whole: [usize; 2],
}

impl Cut {
    /// The most that the tile needs of another tensor's plane of `whole`. Along an axis that is cut,
    /// that is `bound(axis, size)`.
    pub fn counterpart(self, whole: [usize; 2], bound: impl Fn(usize, usize) -> usize) -> Self {
        let size = |i: usize| {
            if self.sizes[i] < self.whole[i] {
                bound(i, self.sizes[i])
            } else {
                whole[i]
            }
        };
        Self {
            sizes: [0, 1].map(size),
            whole,
        }
    }

    /// Its image in shared memory. Rows that are cut must be padded, to have room for the ragged chunks at their ends.
    pub fn staged(self, gpu: &Gpu, is_padded: bool) -> Area {
        let ([rows, columns], width, pack) = (self.sizes, self.whole[1], gpu.pack());
        Area {
            rows,
            pitch: match is_padded {
                true => (columns + pack).next_multiple_of(pack) + width % pack,
                false => width,
            },
            element_bytes: gpu.dtype().size_in_bytes(),
        }
    }

    pub fn is_cut_across(self) -> bool {
        self.sizes[1] < self.whole[1]
    }
}

pub(super) struct Plan {
    pub tiling: Tiling,
    pub cut: Cut,
    pub config: LaunchConfig,
}

/// Tiles for `planes` of `whole`, which take the `areas` in shared memory. A tile must not have more
/// `columns` than a block has threads. `None` if no tile is small enough. A block that `is_persistent`
/// takes several.
pub(super) fn plan(
    gpu: &Gpu,
    (planes, whole): (usize, [usize; 2]),
    columns: &dyn Fn(Cut) -> usize,
    areas: &dyn Fn(Cut) -> [Area; 3],
    is_persistent: bool,
) -> Result<Option<Plan>> {
    const BLOCKS_PER_SM: usize = 4;
    const FEWEST_BYTES: usize = 4 << 10;
    const MOST_BYTES: usize = 54 << 10;
    /// Persistent blocks come in this many waves, so that the last ends evenly.
    const WAVES: usize = 16;
    // An area's elements may start and end anywhere in a chunk.
    let size_of = |area: Area, planes: usize| {
        let bytes = [area.rows, area.pitch, area.element_bytes]
            .into_iter()
            .fold(planes, usize::saturating_mul);
        bytes.min(1 << 40).next_multiple_of(128) + 128
    };
    let cut = |sizes| Cut { sizes, whole };
    let bytes = |sizes, planes| {
        areas(cut(sizes))
            .map(|area| size_of(area, planes))
            .iter()
            .sum::<usize>()
    };
    let fits = |sizes| columns(cut(sizes)) <= THREADS && bytes(sizes, 1) <= MOST_BYTES;
    // Rows are cut at multiples of `unit` columns, which is best a whole chunk.
    let cut_at = |unit: usize| {
        unit * even_share(whole[1].div_ceil(unit), (whole[1] - 1) / unit, &|units| {
            fits([1, unit * units])
        })
    };
    let widths = [whole[1], cut_at(8), cut_at(1)];
    let Some(width) = widths
        .into_iter()
        .find(|&width| width <= whole[1] && fits([1, width]))
    else {
        return Ok(None);
    };
    // A small tensor takes smaller tiles, so that it fills the GPU.
    let budget =
        (bytes(whole, planes) / (BLOCKS_PER_SM * gpu.sm_count()?)).clamp(FEWEST_BYTES, MOST_BYTES);
    let height = match bytes([whole[0], width], 1) <= budget {
        true => whole[0],
        false => even_share(whole[0], whole[0] - 1, &|height| {
            bytes([height, width], 1) <= budget
        }),
    };
    let sizes = [height, width];
    let tile_planes = match height == whole[0] {
        true => even_share(planes, planes, &|planes| bytes(sizes, planes) <= budget),
        false => 1,
    };
    let (areas, tiles) = (
        areas(cut(sizes)),
        [0, 1].map(|i| whole[i].div_ceil(sizes[i])),
    );
    let mut bands = planes.div_ceil(tile_planes);
    if is_persistent {
        let blocks = WAVES * BLOCKS_PER_SM * gpu.sm_count()?;
        bands = even_share(bands, blocks / (tiles[0] * tiles[1]), &|_| true);
    }
    let mut config = config(bands * tiles[0] * tiles[1], (THREADS, 1))?;
    let starts = areas.map(|area| {
        let start = config.shared_mem_bytes;
        config.shared_mem_bytes += size_of(area, tile_planes) as u32;
        start
    });
    let tiling = Tiling {
        planes,
        plane_step: bands * tile_planes,
        tiles: tiles.map(Divisor::new),
        sizes: sizes.map(Divisor::new),
        tile_planes: tile_planes as u32,
        starts,
        pitches: areas.map(|area| area.pitch as u32),
    };
    Ok(Some(Plan {
        tiling,
        cut: cut(sizes),
        config,
    }))
}
