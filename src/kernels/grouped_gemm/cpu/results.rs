//! Where the CPU's tiles go: into a new packed tensor, or into those that the caller gave.

use std::ops::Range;

use candle_core::{DType, Result};

use super::Tile;
use crate::backend::cpu::floats::{FloatBuffer, update};
use crate::backend::output::Output;
use crate::kernels::grouped_gemm::Groups;
use crate::kernels::grouped_gemm::call::Packing;

enum Target<'a> {
    New(FloatBuffer),
    Given { tensors: Groups<'a>, adds: bool },
}

pub(super) struct Sink<'a> {
    place: Target<'a>,
    width: usize,
    /// Where each group starts in the packed result.
    offsets: Vec<usize>,
}

impl<'a> Sink<'a> {
    /// `dims` are those of the packed result.
    pub fn new(
        given: Option<Groups<'a>>,
        adds: bool,
        dims: &[usize],
        dtype: DType,
        packing: Packing,
        ranges: &[Range<usize>],
    ) -> Result<Self> {
        let stride: usize = dims[1..].iter().product();
        let offset = |(group, rows): (usize, &Range<usize>)| {
            stride
                * if packing == Packing::Rows {
                    rows.start
                } else {
                    group
                }
        };
        Ok(Self {
            place: match given {
                Some(tensors) => Target::Given { tensors, adds },
                None => Target::New(FloatBuffer::new(dims, dtype)?),
            },
            width: dims[dims.len() - 1],
            offsets: ranges.iter().enumerate().map(offset).collect(),
        })
    }

    /// A tile that `is_vacant` has no rows behind it, and is never added.
    ///
    /// # Safety
    /// No other thread may write the same elements meanwhile.
    pub unsafe fn write(&self, tile: &Tile, values: &[f32], is_vacant: bool) -> Result<()> {
        let runs = |first: usize| {
            let offsets = tile
                .rows
                .clone()
                .map(move |row| first + row * self.width + tile.columns.start);
            offsets.zip(values.chunks_exact(tile.columns.len()))
        };
        match self.place {
            // SAFETY: the caller vouches for the tile.
            Target::New(ref buffer) => runs(self.offsets[tile.group])
                .try_for_each(|(offset, values)| unsafe { buffer.write(offset, values) }),
            Target::Given { adds: true, .. } if is_vacant => Ok(()),
            Target::Given {
                tensors: Groups::Packed(tensor),
                adds,
            } => update(tensor, adds, runs(self.offsets[tile.group])),
            Target::Given {
                tensors: Groups::Listed(tensors),
                adds,
            } => update(&tensors[tile.group], adds, runs(0)),
        }
    }

    /// The new tensor, if it is one.
    ///
    /// # Safety
    /// Every element must have been written.
    pub unsafe fn finish(self) -> Option<Output> {
        match self.place {
            // SAFETY: the caller vouches for the elements.
            Target::New(buffer) => Some(unsafe { buffer.finish() }),
            Target::Given { .. } => None,
        }
    }
}
