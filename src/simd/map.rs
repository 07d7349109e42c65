//! The map skeleton: rows are cut into pieces that fit the L1 cache, and spread over threads.

use std::ops::Range;

use candle_core::Result;
use macerator::{Simd, WithSimd};

use super::{InstructionSet, Row, for_ranges};
use crate::plumbing::rows::RowShape;

const PIECE: usize = 2048;

pub(crate) trait MapKernel: Sync {
    /// Writes one piece of every output. `scratch` has a place for each of its columns.
    fn piece<S: Simd>(&self, piece: Row<S>, scratch: &mut [f32]);
}

/// Runs `kernel` on every element. The shape must not be empty.
pub(crate) fn map<K: MapKernel>(kernel: &K, shape: RowShape) -> Result<()> {
    let instructions = InstructionSet::chosen()?;
    let RowShape { rows, width } = shape;
    for_ranges(rows * width.div_ceil(PIECE), width.min(PIECE), &|pieces| {
        instructions.run::<K, _>(Pieces {
            kernel,
            pieces,
            width,
        });
    });
    Ok(())
}

struct Pieces<'a, K> {
    kernel: &'a K,
    pieces: Range<usize>,
    width: usize,
}

impl<K: MapKernel> WithSimd for Pieces<'_, K> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self) {
        let (per_row, mut scratch) = (self.width.div_ceil(PIECE), [0.0; PIECE]);
        for piece in self.pieces {
            let first = piece % per_row * PIECE;
            let columns = first..self.width.min(first + PIECE);
            // SAFETY: pieces do not overlap.
            let piece = unsafe { Row::<S>::part(piece / per_row, columns, self.width) };
            self.kernel.piece(piece, &mut scratch[..piece.width()]);
        }
        super::bypass::flush();
    }
}
