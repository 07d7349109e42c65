//! The CPU kernels. Arrays of three run from the cube down, as the weight does.

use std::array::from_fn;
use std::borrow::Cow;

use candle_core::{Result, Tensor};

use super::op::{PolyNormInputs, PolyNormOp};
use crate::backend::cpu::buffers::{Buffer, Rows, parameter_gradient};
use crate::backend::cpu::{
    Element, Lanes, Row, RowReduceKernel, Simd, Span, inverse_sqrt, row_reduce, widened,
};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

/// What both passes read.
struct Arguments<'a, T> {
    x: Rows<'a, T>,
    up: Option<Rows<'a, T>>,
    weights: Cow<'a, [f32]>,
    biases: Cow<'a, [f32]>,
    ends: Vec<usize>,
}

impl<'a, T: Element> Arguments<'a, T> {
    fn read(poly: &PolyNormOp, operands: &'a Operands) -> Result<Self> {
        Ok(Self {
            ends: poly.read_ends()?,
            x: operands.rows(&poly.x, 1)?,
            up: operands.optional_rows(poly.up.as_ref(), 1)?,
            weights: widened::<T>(operands, &poly.weight, 0.0)?,
            biases: widened::<T>(operands, &poly.bias, 0.0)?,
        })
    }

    /// The group of `row`, with its weight and bias. Rows past the last end have none.
    #[inline(always)]
    fn group_of(&self, row: usize) -> Option<(usize, [f32; 3], f32)> {
        let group = self.ends.partition_point(|&end| end <= row);
        let bias = *self.biases.get(group)?;
        Some((group, from_fn(|k| self.weights[3 * group + k]), bias))
    }
}

/// A row's output before `up`.
#[inline(always)]
fn cubic<S: Simd>(x: Lanes<S>, scale: [f32; 3], bias: f32) -> Lanes<S> {
    x.mul_add(Lanes::splat(scale[0]), Lanes::splat(scale[1]))
        .mul_add(x, Lanes::splat(scale[2]))
        .mul_add(x, Lanes::splat(bias))
}

#[inline(always)]
fn gated<S: Simd, T: Element>(span: Span<S>, lanes: Lanes<S>, up: Option<&[T]>) -> Lanes<S> {
    match up {
        None => lanes,
        Some(up) => lanes * span.load(up),
    }
}

pub(super) fn forward<T: Element>(
    poly: &PolyNormOp,
    keep_stats: bool,
) -> Result<(Output, Option<Output>)> {
    let operands = Operands::default();
    let kernel = Forward::<T> {
        arguments: Arguments::read(poly, &operands)?,
        eps: poly.eps,
        y: Buffer::new(poly.x.dims())?,
        inv_rms: Buffer::when(keep_stats, &poly.stats_dims())?,
    };
    row_reduce(&kernel, RowShape::of(&poly.x, 1), 0)?;
    // SAFETY: every row has written both buffers.
    unsafe {
        Ok((
            kernel.y.finish(),
            kernel.inv_rms.map(|stats| stats.finish()),
        ))
    }
}

struct Forward<'a, T> {
    arguments: Arguments<'a, T>,
    eps: f64,
    y: Buffer<T>,
    inv_rms: Option<Buffer<f32>>,
}

impl<T: Element> RowReduceKernel for Forward<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, _: &mut [f32]) {
        let Arguments { x, up, .. } = self.arguments;
        let (x, up) = (row.of(&x), up.as_ref().map(|up| row.of(up)));
        let squares = row.sums(
            #[inline(always)]
            |span, [sixth, fourth, second]| {
                let x = span.load(x);
                let square = x * x;
                let cube = square * x;
                *sixth = cube.mul_add(cube, *sixth);
                *fourth = square.mul_add(square, *fourth);
                *second = *second + square;
            },
        );
        let inv_rms = squares.map(|sum| inverse_sqrt(sum / row.width() as f64, self.eps));
        row.save(&self.inv_rms, &inv_rms);
        let Some((_, weight, bias)) = self.arguments.group_of(row.index()) else {
            return row.copy_or_zero(None, None, &self.y);
        };
        let y = row.target(&self.y);
        let scale = from_fn(|k| weight[k] * inv_rms[k]);
        row.for_each(
            #[inline(always)]
            |span| {
                span.prefetch_next(x);
                span.store(y, gated(span, cubic(span.load(x), scale, bias), up));
            },
        );
    }
}

pub(super) fn backward<T: Element>(
    poly: &PolyNormOp,
    dy: &Tensor,
    stats: &Tensor,
    needs_grad: PolyNormInputs<bool>,
) -> Result<PolyNormInputs<Option<Output>>> {
    let operands = Operands::default();
    let kernel = Backward::<T> {
        arguments: Arguments::read(poly, &operands)?,
        dy: operands.rows(dy, 1)?,
        inv_rms: operands.rows(stats, 1)?,
        dx: Buffer::when(needs_grad.x, &poly.dx_dims())?,
        dup: Buffer::when(needs_grad.up && !poly.is_packed, poly.x.dims())?,
        is_packed: poly.is_packed,
    };
    let groups = poly.bias.elem_count();
    let totals = row_reduce(&kernel, RowShape::of(&poly.x, 1), 4 * groups)?;
    // SAFETY: every row has written both buffers.
    let [dx, dup] = [kernel.dx, kernel.dup].map(|buffer| buffer.map(|b| unsafe { b.finish() }));
    let dweight = needs_grad
        .weight
        .then(|| parameter_gradient::<T>(&totals[..3 * groups], &poly.weight));
    let dbias = needs_grad
        .bias
        .then(|| parameter_gradient::<T>(&totals[3 * groups..], &poly.bias));
    Ok(PolyNormInputs {
        x: dx,
        up: dup,
        weight: dweight,
        bias: dbias,
    })
}

/// With `g = dy * up`, each power `u` of `x` adds to `dx`:
/// `weight * inv_rms * (g - u * inv_rms^2 * mean(g * u)) * du/dx`.
struct Backward<'a, T> {
    arguments: Arguments<'a, T>,
    dy: Rows<'a, T>,
    inv_rms: Rows<'a, f32>,
    dx: Option<Buffer<T>>,
    dup: Option<Buffer<T>>,
    is_packed: bool,
}

impl<T: Element> RowReduceKernel for Backward<'_, T> {
    /// The partials are dweight, then dbias.
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, partials: &mut [f32]) {
        let Arguments { x, up, .. } = self.arguments;
        let (x, up) = (row.of(&x), up.as_ref().map(|up| row.of(up)));
        let Some((group, weight, bias)) = self.arguments.group_of(row.index()) else {
            for gradient in self.dx.iter().chain(&self.dup) {
                row.copy_or_zero(None, None, gradient);
            }
            return;
        };
        let (dy, inv_rms) = (row.of(&self.dy), row.saved(&self.inv_rms));
        let sums = row.sums(
            #[inline(always)]
            |span, [by_cube, by_square, by_x, plain]| {
                let (x, g) = (span.load(x), gated(span, span.load(dy), up));
                let gx = g * x;
                *by_cube = (gx * x).mul_add(x, *by_cube);
                *by_square = gx.mul_add(x, *by_square);
                *by_x = *by_x + gx;
                *plain = *plain + g;
            },
        );
        let mut projection = [0.0; 3];
        for k in 0..3 {
            let dweight = sums[k] * f64::from(inv_rms[k]);
            projection[k] = (dweight / row.width() as f64 * f64::from(inv_rms[k])) as f32;
            partials[3 * group + k] += dweight as f32;
        }
        partials[3 * self.arguments.ends.len() + group] += sums[3] as f32;

        // A pass for each output: interleaved streams of non-temporal stores flush each other.
        let scale = from_fn(|k| weight[k] * inv_rms[k]);
        let parts = 1 + usize::from(self.is_packed);
        if let Some(dx) = &self.dx {
            let dx = row.target_in_packed(dx, 0, parts);
            row.for_each(
                #[inline(always)]
                |span| {
                    span.prefetch_next(x);
                    span.prefetch_next(dy);
                    let (x, g) = (span.load(x), gated(span, span.load(dy), up));
                    let square = x * x;
                    let third = (g - square * x * projection[0]) * (3.0 * scale[0]);
                    let second = (g - square * projection[1]) * (2.0 * scale[1]);
                    let first = (g - x * projection[2]) * scale[2];
                    span.store(dx, third.mul_add(x, second).mul_add(x, first));
                },
            );
        }
        if let Some(dup) = if self.is_packed { &self.dx } else { &self.dup } {
            let dup = row.target_in_packed(dup, parts - 1, parts);
            row.for_each(
                #[inline(always)]
                |span| span.store(dup, span.load(dy) * cubic(span.load(x), scale, bias)),
            );
        }
    }
}
