//! The CPU kernel.

use candle_core::{DType, Result, Tensor};

use super::op::RopeLaunch;
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{Element, ElementwiseKernel, Row, Simd, elementwise};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

pub(super) fn rotate<T: Element>(call: RopeLaunch) -> Result<Output> {
    let (x, operands) = (call.x, Operands::default());
    let RowShape { rows, width } = RowShape::of(x, 1);
    let spread = |table: &Tensor| {
        let (mut dims, axis) = ([1, 1, 1, width / 2], call.rotation.sequence_axis);
        dims[0] = if table.rank() == 3 { x.dim(0)? } else { 1 };
        dims[axis] = x.dim(axis)?;
        let table = table.to_dtype(DType::F32)?.reshape(&dims)?;
        operands.rows(
            &table.broadcast_as([&x.dims()[..3], &[width / 2]].concat())?,
            1,
        )
    };
    let kernel = Rotate::<T> {
        x: operands.rows(x, 1)?,
        cos: spread(&call.tables[0])?,
        sin: spread(&call.tables[1])?,
        sign: call.sign,
        interleaved: call.rotation.interleaved,
        y: Buffer::new(x.dims())?,
    };
    elementwise(&kernel, RowShape { rows, width })?;
    // SAFETY: every piece has been written.
    Ok(unsafe { kernel.y.finish() })
}

struct Rotate<'a, T> {
    x: Rows<'a, T>,
    cos: Rows<'a, f32>,
    sin: Rows<'a, f32>,
    sign: f32,
    interleaved: bool,
    y: Buffer<T>,
}

impl<T: Element> ElementwiseKernel for Rotate<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, scratch: &mut [f32]) {
        let row = self.x.get(piece.index());
        let (cos, sin) = (self.cos.get(piece.index()), self.sin.get(piece.index()));
        let (half, first) = (row.len() / 2, piece.offset() - piece.index() * row.len());
        if self.interleaved {
            let (x, y) = (piece.columns_of(row), piece.target(&self.y));
            piece.for_each(
                #[inline(always)]
                |span| span.keep(scratch, span.load(x)),
            );
            // The compiler finds the shuffles that vectorise this.
            let angles = cos[first / 2..].iter().zip(&sin[first / 2..]);
            for (pair, (cos, sin)) in scratch.as_chunks_mut().0.iter_mut().zip(angles) {
                let ([a, b], sin) = (*pair, self.sign * sin);
                *pair = [a * cos - b * sin, a * sin + b * cos];
            }
            return piece.for_each(
                #[inline(always)]
                |span| span.store(y, span.load(scratch)),
            );
        }
        for (start, other, sign) in [(0, half, -self.sign), (half, 0, self.sign)] {
            let (from, to) = (first.max(start), (first + piece.width()).min(start + half));
            if from >= to {
                continue;
            }
            let (part, pair) = (piece.narrow(from - first, to - from), from - start);
            let (x, partner, y) = (&row[from..], &row[other + pair..], part.target(&self.y));
            let (cos, sin) = (&cos[pair..], &sin[pair..]);
            part.for_each(
                #[inline(always)]
                |span| {
                    let turned = span.load(partner) * span.load(sin) * sign;
                    span.store(y, span.load(x).mul_add(span.load(cos), turned));
                },
            );
        }
    }
}
