//! The elementwise template: rows are cut into pieces that fit the L1 cache, and spread over
//! threads.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::Result;
use macerator::{Simd, WithSimd};

use super::{InstructionSet, Row, for_ranges};
use crate::backend::rows::RowShape;

const PIECE: usize = 2048;

pub(crate) trait ElementwiseKernel: Sync {
    /// Writes one piece of every output. `scratch` has a place for each of its columns.
    fn piece<S: Simd>(&self, piece: Row<S>, scratch: &mut [f32]);
}

/// Runs `kernel` on every element. The shape must not be empty.
pub(crate) fn elementwise<K: ElementwiseKernel>(kernel: &K, shape: RowShape) -> Result<()> {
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

pub(crate) trait ElementwiseSumKernel: Sync {
    /// Writes one piece of any outputs, and returns its term of the row's sum.
    fn piece<S: Simd>(&self, piece: Row<S>) -> f64;
}

/// [`elementwise`], which returns each row's sum.
pub(crate) fn elementwise_sum<K: ElementwiseSumKernel>(
    kernel: &K,
    shape: RowShape,
) -> Result<Vec<f64>> {
    let per_row = shape.width.div_ceil(PIECE);
    let summing = Summing {
        kernel,
        width: shape.width,
        terms: (0..shape.rows * per_row).map(|_| 0.into()).collect(),
    };
    elementwise(&summing, shape)?;
    let value = |bits: &AtomicU64| f64::from_bits(bits.load(Relaxed));
    let rows = summing.terms.chunks(per_row);
    Ok(rows.map(|terms| terms.iter().map(value).sum()).collect())
}

struct Summing<'a, K> {
    kernel: &'a K,
    width: usize,
    /// One for each piece, so that they are added in order.
    terms: Vec<AtomicU64>,
}

impl<K: ElementwiseSumKernel> ElementwiseKernel for Summing<'_, K> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, _: &mut [f32]) {
        let (row, term) = (piece.index(), self.kernel.piece(piece));
        let index = row * self.width.div_ceil(PIECE) + (piece.offset() - row * self.width) / PIECE;
        self.terms[index].store(term.to_bits(), Relaxed);
    }
}

struct Pieces<'a, K> {
    kernel: &'a K,
    pieces: Range<usize>,
    width: usize,
}

impl<K: ElementwiseKernel> WithSimd for Pieces<'_, K> {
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
        super::non_temporal::flush();
    }
}
