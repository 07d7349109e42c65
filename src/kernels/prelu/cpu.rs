//! The CPU kernels.

use std::borrow::Cow;

use candle_core::{Result, Tensor};

use super::op::{PreluInputs, PreluOp};
use crate::backend::cpu::buffers::{Buffer, Rows, parameter_gradient};
use crate::backend::cpu::{
    Element, ElementwiseKernel, ElementwiseSumKernel, Lanes, Row, RowReduceKernel, Simd, Span,
    elementwise, elementwise_sum, row_reduce, widened,
};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

struct Slopes<'a> {
    values: Cow<'a, [f32]>,
    by_column: bool,
}

impl<'a> Slopes<'a> {
    fn new<T: Element>(operands: &'a Operands, weight: &Tensor, by_column: bool) -> Result<Self> {
        let values = widened::<T>(operands, weight, 0.0)?;
        Ok(Self { values, by_column })
    }

    /// Those of a row's columns, or else the one for all of them.
    #[inline(always)]
    fn of<S: Simd>(&self, row: Row<S>) -> (Option<&[f32]>, Lanes<S>) {
        match self.by_column {
            true => (Some(row.columns_of(&self.values)), Lanes::splat(0.0)),
            false => (
                None,
                Lanes::splat(self.values[row.index() % self.values.len()]),
            ),
        }
    }
}

#[inline(always)]
fn load<S: Simd>(span: Span<S>, (of_columns, shared): (Option<&[f32]>, Lanes<S>)) -> Lanes<S> {
    match of_columns {
        Some(slopes) => span.load(slopes),
        None => shared,
    }
}

pub(super) fn forward<T: Element>(prelu: &PreluOp) -> Result<Output> {
    let (view, operands) = (prelu.view(None), Operands::default());
    let kernel = Forward::<T> {
        x: operands.rows(&prelu.x, view.axes)?,
        slopes: Slopes::new::<T>(&operands, &prelu.weight, view.by_column)?,
        y: Buffer::new(prelu.x.dims())?,
    };
    elementwise(&kernel, RowShape::of(&prelu.x, view.axes))?;
    // SAFETY: every piece has been written.
    Ok(unsafe { kernel.y.finish() })
}

struct Forward<'a, T> {
    x: Rows<'a, T>,
    slopes: Slopes<'a>,
    y: Buffer<T>,
}

impl<T: Element> ElementwiseKernel for Forward<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, _: &mut [f32]) {
        let (x, y, slopes) = (
            piece.of(&self.x),
            piece.target(&self.y),
            self.slopes.of(piece),
        );
        piece.for_each(
            #[inline(always)]
            |span| {
                span.prefetch_next(x);
                let x = span.load(x);
                span.store(y, x.if_above(0.0, x, x * load(span, slopes)));
            },
        );
    }
}

pub(super) fn backward<T: Element>(
    prelu: &PreluOp,
    dy: &Tensor,
    needs_grad: PreluInputs<bool>,
) -> Result<PreluInputs<Option<Output>>> {
    let (view, operands) = (prelu.view(Some(dy)), Operands::default());
    let (shape, count) = (RowShape::of(dy, view.axes), prelu.weight.elem_count());
    let kernel = Backward::<T> {
        x: operands.rows(&prelu.x, view.axes)?,
        dy: operands.rows(dy, view.axes)?,
        slopes: Slopes::new::<T>(&operands, &prelu.weight, view.by_column)?,
        dx: Buffer::when(needs_grad.x, dy.dims())?,
    };
    let totals = if view.by_column {
        row_reduce(&kernel, shape, count)?
    } else {
        let (of_rows, mut totals) = (elementwise_sum(&kernel, shape)?, vec![0.0; count]);
        (of_rows.iter().enumerate()).for_each(|(row, sum)| totals[row % count] += sum);
        totals
    };
    // SAFETY: every row has been written.
    let dx = kernel.dx.map(|dx| unsafe { dx.finish() });
    Ok(PreluInputs {
        x: dx,
        weight: needs_grad
            .weight
            .then(|| parameter_gradient::<T>(&totals, &prelu.weight)),
    })
}

struct Backward<'a, T> {
    x: Rows<'a, T>,
    dy: Rows<'a, T>,
    slopes: Slopes<'a>,
    dx: Option<Buffer<T>>,
}

impl<T: Element> Backward<'_, T> {
    /// A step along `row` that writes `dx`, and returns the terms of the weight's gradient.
    #[inline(always)]
    fn step<S: Simd>(&self, row: Row<S>) -> impl Fn(Span<S>) -> Lanes<S> {
        let (x, dy, slopes) = (row.of(&self.x), row.of(&self.dy), self.slopes.of(row));
        let dx = self.dx.as_ref().map(|dx| row.target(dx));
        #[inline(always)]
        move |span| {
            span.prefetch_next(x);
            span.prefetch_next(dy);
            let (x, dy) = (span.load(x), span.load(dy));
            if let Some(dx) = dx {
                span.store(dx, x.if_above(0.0, dy, dy * load(span, slopes)));
            }
            x.if_above(0.0, Lanes::splat(0.0), dy * x)
        }
    }
}

impl<T: Element> ElementwiseSumKernel for Backward<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>) -> f64 {
        let step = self.step(piece);
        let [sum] = piece.sums(
            #[inline(always)]
            |span, [sum]| *sum = *sum + step(span),
        );
        sum
    }
}

impl<T: Element> RowReduceKernel for Backward<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, partials: &mut [f32]) {
        let step = self.step(row);
        row.for_each(
            #[inline(always)]
            |span| span.add_to(partials, step(span)),
        );
    }
}
