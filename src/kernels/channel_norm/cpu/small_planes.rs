//! GroupNorm where a pass for each plane would cost more than its few elements, as at rank 2.
//! A sample is one row, a group is a run of its columns, and parameters are repeated to match.

use std::iter::repeat_n;

use candle_core::{Result, Tensor};

use super::{ChannelNormOp, PerChannel};
use crate::autograd::operator::AffineInputs;
use crate::backend::cpu::buffers::{Buffer, Rows, parameter_gradient};
use crate::backend::cpu::{Element, Lanes, Row, RowReduceKernel, Simd, inverse_sqrt, row_reduce};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

const LARGEST_PLANE: usize = 16;

pub(super) fn suits(op: &ChannelNormOp) -> bool {
    op.num_groups().is_some() && op.shape.width <= LARGEST_PLANE
}

impl ChannelNormOp {
    fn sample_axes(&self) -> usize {
        self.x.rank() - 1
    }

    fn samples(&self) -> RowShape {
        RowShape::of(&self.x, self.sample_axes())
    }

    /// The parameter's value for each column of a sample.
    fn repeated<T: Element>(&self, parameter: Option<&Tensor>, absent: f32) -> Result<Vec<f32>> {
        let operands = Operands::default();
        Ok(match PerChannel::new::<T>(&operands, parameter)?.0 {
            Some(values) => values
                .iter()
                .flat_map(|&value| repeat_n(value, self.shape.width))
                .collect(),
            None => vec![absent; self.samples().width],
        })
    }
}

pub(super) fn forward<T: Element>(
    op: &ChannelNormOp,
    keep_stats: bool,
) -> Result<(Output, Option<Output>)> {
    let operands = Operands::default();
    let kernel = Forward::<T> {
        op,
        x: operands.rows(&op.x, op.sample_axes())?,
        weight: op.repeated::<T>(op.weight.as_ref(), 1.0)?,
        bias: op.repeated::<T>(op.bias.as_ref(), 0.0)?,
        y: Buffer::new(op.x.dims())?,
        stats: Buffer::when(keep_stats, &op.stats_dims())?,
    };
    row_reduce(&kernel, op.samples(), 0)?;
    // SAFETY: every sample has written both.
    unsafe { Ok((kernel.y.finish(), kernel.stats.map(|stats| stats.finish()))) }
}

struct Forward<'a, T> {
    op: &'a ChannelNormOp,
    x: Rows<'a, T>,
    weight: Vec<f32>,
    bias: Vec<f32>,
    y: Buffer<T>,
    stats: Option<Buffer<f32>>,
}

impl<T: Element> RowReduceKernel for Forward<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, sample: Row<S>, _: &mut [f32]) {
        let len = self.op.shape.group_len();
        let mut stats = Vec::with_capacity(sample.width() / len * 2);
        for first in (0..sample.width()).step_by(len) {
            let group = sample.narrow(first, len);
            let (x, y) = (group.of(&self.x), group.target(&self.y));
            let (weight, bias) = (group.columns_of(&self.weight), group.columns_of(&self.bias));
            let (mean, variance) = group.moments(x);
            let (mean, inv_std) = (mean as f32, inverse_sqrt(variance, self.op.norm.eps));
            stats.extend([mean, inv_std]);
            group.for_each(
                #[inline(always)]
                |span| {
                    let normalised = (span.load(x) - mean) * inv_std;
                    span.store(y, normalised.mul_add(span.load(weight), span.load(bias)));
                },
            );
        }
        sample.save(&self.stats, &stats);
    }
}

pub(super) fn backward<T: Element>(
    op: &ChannelNormOp,
    dy: &Tensor,
    stats: &Tensor,
    needs_grad: AffineInputs<bool>,
) -> Result<AffineInputs<Option<Output>>> {
    let (operands, samples) = (Operands::default(), op.samples());
    let kernel = Backward::<T> {
        op,
        x: operands.rows(&op.x, op.sample_axes())?,
        dy: operands.rows(dy, op.sample_axes())?,
        weight: op.repeated::<T>(op.weight.as_ref(), 1.0)?,
        stats: operands.rows(stats, 2)?,
        dx: Buffer::when(needs_grad.x, op.x.dims())?,
    };
    let sums = usize::from(needs_grad.weight || needs_grad.bias) * 2 * samples.width;
    let totals = row_reduce(&kernel, samples, sums)?;
    let (dweight, dbias) = totals.split_at(sums / 2);
    let gradient = |totals: &[f64], parameter: Option<&Tensor>, wanted: bool| {
        let planes = totals.chunks(op.shape.width);
        let totals: Vec<f64> = planes.map(|plane| plane.iter().sum()).collect();
        parameter
            .filter(|_| wanted)
            .map(|parameter| parameter_gradient::<T>(&totals, parameter))
    };
    Ok(AffineInputs {
        // SAFETY: every sample has written its part.
        x: kernel.dx.map(|dx| unsafe { dx.finish() }),
        weight: gradient(dweight, op.weight.as_ref(), needs_grad.weight),
        bias: gradient(dbias, op.bias.as_ref(), needs_grad.bias),
    })
}

/// Its sums are each column's `dy * n`, and then each one's `dy`.
struct Backward<'a, T> {
    op: &'a ChannelNormOp,
    x: Rows<'a, T>,
    dy: Rows<'a, T>,
    weight: Vec<f32>,
    stats: Rows<'a, f32>,
    dx: Option<Buffer<T>>,
}

impl<T: Element> RowReduceKernel for Backward<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, sample: Row<S>, partials: &mut [f32]) {
        let len = self.op.shape.group_len();
        let (dweight, dbias) = partials.split_at_mut(partials.len() / 2);
        let (stats, _) = sample.saved(&self.stats).as_chunks();
        for (first, &[mean, inv_std]) in (0..).step_by(len).zip(stats) {
            let group = sample.narrow(first, len);
            let (x, dy) = (group.of(&self.x), group.of(&self.dy));
            let weight = group.columns_of(&self.weight);
            let sums = group.sums(
                #[inline(always)]
                |span, [sum_gn, sum_g]| {
                    let (normalised, dy) =
                        (span.trim((span.load(x) - mean) * inv_std), span.load(dy));
                    if !dweight.is_empty() {
                        span.add_to(&mut dweight[first..], dy * normalised);
                        span.add_to(&mut dbias[first..], dy);
                    }
                    let g = dy * span.load(weight);
                    (*sum_gn, *sum_g) = (g.mul_add(normalised, *sum_gn), *sum_g + g);
                },
            );
            let Some(dx) = &self.dx else { continue };
            let dx = group.target(dx);
            let [minus_mean_gn, minus_mean_g] = sums.map(|sum| -(sum / len as f64) as f32);
            group.for_each(
                #[inline(always)]
                |span| {
                    let normalised = (span.load(x) - mean) * inv_std;
                    let g = span
                        .load(dy)
                        .mul_add(span.load(weight), Lanes::splat(minus_mean_g));
                    span.store(
                        dx,
                        normalised.mul_add(Lanes::splat(minus_mean_gn), g) * inv_std,
                    );
                },
            );
        }
    }
}
