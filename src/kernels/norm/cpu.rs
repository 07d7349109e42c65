//! The CPU kernels. A row is read twice, the second time from the cache.

use std::borrow::Cow;

use candle_core::{Result, Tensor};

use super::op::{Norm, NormOp, Outputs, Residual};
use crate::autograd::operator::AffineInputs;
use crate::backend::cpu::buffers::{Buffer, Rows, parameter_gradient};
use crate::backend::cpu::{
    Element, Lanes, Row, RowReduceKernel, Simd, Span, inverse_sqrt, row_reduce, widened,
};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

/// The weight with its offset, or ones.
fn scale<'a, T: Element>(op: &NormOp, operands: &'a Operands) -> Result<Cow<'a, [f32]>> {
    let norm = op.norm;
    match &op.weight {
        Some(weight) => widened::<T>(operands, weight, norm.weight_offset),
        None => Ok(vec![1.0; RowShape::of(&op.x, norm.axes).width].into()),
    }
}

pub(super) fn forward<T: Element>(
    op: &NormOp,
    residual: Residual,
    keep_stats: bool,
) -> Result<Outputs> {
    let (norm, x, operands) = (op.norm, &op.x, Operands::default());
    let kernel = Forward::<T> {
        norm,
        x: operands.rows(x, norm.axes)?,
        residual: operands.optional_rows(residual.before, norm.axes)?,
        onto: operands.optional_rows(residual.after, norm.axes)?,
        weight: scale::<T>(op, &operands)?,
        bias: op
            .bias
            .as_ref()
            .map(|bias| widened::<T>(&operands, bias, 0.0))
            .transpose()?,
        y: Buffer::new(x.dims())?,
        sum: Buffer::when(residual.before.is_some(), x.dims())?,
        stats: Buffer::when(keep_stats, &norm.stats_dims(x))?,
    };
    row_reduce(&kernel, RowShape::of(x, norm.axes), 0)?;
    // SAFETY: every row has written all its buffers.
    unsafe {
        Ok(Outputs {
            y: kernel.y.finish(),
            sum: kernel.sum.map(|sum| sum.finish()),
            stats: kernel.stats.map(|stats| stats.finish()),
        })
    }
}

struct Forward<'a, T> {
    norm: Norm,
    x: Rows<'a, T>,
    residual: Option<Rows<'a, T>>,
    onto: Option<Rows<'a, T>>,
    weight: Cow<'a, [f32]>,
    bias: Option<Cow<'a, [f32]>>,
    y: Buffer<T>,
    sum: Option<Buffer<T>>,
    stats: Option<Buffer<f32>>,
}

/// The sum is normalised as it is stored, rounded, because that is what the backward reads.
#[inline(always)]
fn source<S: Simd, T: Element>(span: Span<S>, x: &[T], residual: Option<&[T]>) -> Lanes<S> {
    match residual {
        None => span.load(x),
        Some(residual) => T::round(span.load(x) + span.load(residual)),
    }
}

impl<T: Element> RowReduceKernel for Forward<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, _: &mut [f32]) {
        let (norm, weight, bias) = (self.norm, &*self.weight, self.bias.as_deref());
        let x = row.of(&self.x);
        let residual = self.residual.as_ref().map(|residual| row.of(residual));

        let (mean, variance) = if norm.centered {
            row.moments(x)
        } else {
            let sum = self.sum.as_ref().map(|sum| row.target(sum));
            let [squares] = row.sums(
                #[inline(always)]
                |span, [squares]| {
                    span.prefetch_next(x);
                    let x = source(span, x, residual);
                    *squares = x.mul_add(x, *squares);
                    if let Some(sum) = sum {
                        span.store(sum, x);
                    }
                },
            );
            (0.0, squares / row.width() as f64)
        };
        let (mean, inv_std) = (mean as f32, inverse_sqrt(variance, norm.eps));
        row.save(&self.stats, &[mean, inv_std][usize::from(!norm.centered)..]);

        let (y, onto) = (
            row.target(&self.y),
            self.onto.as_ref().map(|onto| row.of(onto)),
        );
        row.for_each_onto(
            y,
            #[inline(always)]
            |span| {
                let normalised = (source(span, x, residual) - mean) * inv_std;
                let weight = span.load(weight);
                let result = match (bias, onto) {
                    (Some(bias), _) => normalised.mul_add(weight, span.load(bias)),
                    (None, Some(onto)) => normalised.mul_add(weight, span.load(onto)),
                    (None, None) => normalised * weight,
                };
                span.store(y, result);
            },
        );
    }
}

pub(super) fn backward<T: Element>(
    op: &NormOp,
    dy: &Tensor,
    dsum: Option<&Tensor>,
    stats: &Tensor,
    needs_grad: AffineInputs<bool>,
) -> Result<AffineInputs<Option<Output>>> {
    let (norm, x, operands) = (op.norm, &op.x, Operands::default());
    let shape = RowShape::of(x, norm.axes);
    let kernel = Backward::<T> {
        norm,
        x: operands.rows(x, norm.axes)?,
        dy: operands.rows(dy, norm.axes)?,
        dsum: operands.optional_rows(dsum, norm.axes)?,
        weight: scale::<T>(op, &operands)?,
        stats: operands.rows(stats, 1)?,
        dx: Buffer::when(needs_grad.x, x.dims())?,
        dweight_len: if needs_grad.weight { shape.width } else { 0 },
    };
    let sums = kernel.dweight_len + if needs_grad.bias { shape.width } else { 0 };
    let totals = row_reduce(&kernel, shape, sums)?;
    let (dweight, dbias) = totals.split_at(kernel.dweight_len);
    let weight = op.weight.as_ref().filter(|_| needs_grad.weight);
    let bias = op.bias.as_ref().filter(|_| needs_grad.bias);
    Ok(AffineInputs {
        // SAFETY: every row has written its part.
        x: kernel.dx.map(|dx| unsafe { dx.finish() }),
        weight: weight.map(|weight| parameter_gradient::<T>(dweight, weight)),
        bias: bias.map(|bias| parameter_gradient::<T>(dbias, bias)),
    })
}

/// With `g = dy * weight` and `n` the normalised row:
/// `dx = inv_std * (g - n * mean(g * n) - mean(g) if centred) + dsum`.
struct Backward<'a, T> {
    norm: Norm,
    x: Rows<'a, T>,
    dy: Rows<'a, T>,
    dsum: Option<Rows<'a, T>>,
    weight: Cow<'a, [f32]>,
    stats: Rows<'a, f32>,
    dx: Option<Buffer<T>>,
    /// The partials are dweight, then dbias; either is empty when it is not wanted.
    dweight_len: usize,
}

impl<T: Element> RowReduceKernel for Backward<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, partials: &mut [f32]) {
        let (norm, weight) = (self.norm, &*self.weight);
        let (x, dy, stats) = (row.of(&self.x), row.of(&self.dy), row.saved(&self.stats));
        let (mean, inv_std) = if norm.centered {
            (stats[0], stats[1])
        } else {
            (0.0, stats[0])
        };
        let (dweight, dbias) = partials.split_at_mut(self.dweight_len);

        let [sum_gn, sum_g] = row.sums(
            #[inline(always)]
            |span, [sum_gn, sum_g]| {
                span.prefetch_next(x);
                span.prefetch_next(dy);
                let dy = span.load(dy);
                let normalised = span.trim(span.load(x) - mean) * inv_std;
                let g = dy * span.load(weight);
                *sum_gn = g.mul_add(normalised, *sum_gn);
                *sum_g = *sum_g + g;
                if !dweight.is_empty() {
                    span.add_to(dweight, dy * normalised);
                }
                if !dbias.is_empty() {
                    span.add_to(dbias, dy);
                }
            },
        );

        let Some(dx) = &self.dx else { return };
        let (dx, width) = (row.target(dx), row.width() as f64);
        let mean_gn = (sum_gn / width) as f32;
        let mean_g = if norm.centered { sum_g / width } else { 0.0 } as f32;
        let dsum = self.dsum.as_ref().map(|dsum| row.of(dsum));
        row.for_each_onto(
            dx,
            #[inline(always)]
            |span| {
                let normalised = (span.load(x) - mean) * inv_std;
                let g = span.load(dy) * span.load(weight);
                let gradient = normalised.mul_add(Lanes::splat(-mean_gn), g - mean_g) * inv_std;
                match dsum {
                    None => span.store(dx, gradient),
                    Some(dsum) => span.store(dx, gradient + span.load(dsum)),
                }
            },
        );
    }
}
