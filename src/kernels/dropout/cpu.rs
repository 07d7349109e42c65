//! The CPU kernel. It works out a piece's factors, then multiplies.

use candle_core::{Result, Tensor};

use super::op::{Choice, Rate};
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{Element, ElementwiseKernel, Row, Simd, elementwise};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rng::{BATCH_WORDS, RandomKey};
use crate::backend::rows::{RowShape, adjacent_axes};

pub(super) fn dropout<T: Element>(
    rate: Rate,
    x: &Tensor,
    choice: Choice,
) -> Result<(Output, Option<Output>)> {
    let (axes, operands) = (adjacent_axes(&[Some(x)]), Operands::default());
    let kernel = Kernel::<T> {
        rate,
        x: operands.rows(x, axes)?,
        source: match choice {
            Choice::Key(key) | Choice::Recorded(key) => Source::Drawn(key),
            Choice::Mask(mask) => Source::Given(operands.flat(mask)?),
        },
        y: Buffer::new(x.dims())?,
        mask: Buffer::when(matches!(choice, Choice::Recorded(_)), x.dims())?,
    };
    elementwise(&kernel, RowShape::of(x, axes))?;
    // SAFETY: every piece has written its part of both.
    unsafe { Ok((kernel.y.finish(), kernel.mask.map(|mask| mask.finish()))) }
}

enum Source<'a> {
    Drawn(RandomKey),
    Given(&'a [u8]),
}

struct Kernel<'a, T> {
    rate: Rate,
    x: Rows<'a, T>,
    source: Source<'a>,
    y: Buffer<T>,
    mask: Option<Buffer<u8>>,
}

impl<T: Element> ElementwiseKernel for Kernel<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, factors: &mut [f32]) {
        let (least_kept, scale) = (self.rate.least_kept(), self.rate.scale() as f32);
        match self.source {
            Source::Given(mask) => {
                for (factor, &kept) in factors.iter_mut().zip(&mask[piece.offset()..]) {
                    *factor = if kept == 0 { 0.0 } else { scale };
                }
            }
            Source::Drawn(key) => {
                let mut done = 0;
                while done < factors.len() {
                    let at = piece.offset() + done;
                    let words = key.words(at as u64 / 4);
                    for (factor, &word) in factors[done..].iter_mut().zip(&words[at % 4..]) {
                        *factor = if word < least_kept { 0.0 } else { scale };
                    }
                    done += BATCH_WORDS - at % 4;
                }
            }
        }
        if let Some(mask) = &self.mask {
            let target = mask.part(piece.offset(), factors.len());
            for (i, &factor) in factors.iter().enumerate() {
                // SAFETY: `part` checked the bounds, and the piece is this thread's.
                unsafe { target.add(i).write(u8::from(factor != 0.0)) };
            }
        }
        let (x, y) = (piece.of(&self.x), piece.target(&self.y));
        piece.for_each(
            #[inline(always)]
            |span| span.store(y, span.load(x) * span.load(factors)),
        );
    }
}
