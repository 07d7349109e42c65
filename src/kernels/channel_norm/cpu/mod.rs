//! The CPU kernels. A group is read twice, the second time from the cache if it fits.

mod small_planes;

use std::borrow::Cow;
use std::ops::Range;

use candle_core::{DType, Result, Tensor, WithDType};

use super::op::{Blend, ChannelNormOp};
use crate::autograd::operator::AffineInputs;
use crate::backend::cpu::buffers::{Buffer, Rows, parameter_gradient};
use crate::backend::cpu::{
    Element, ReductionGroups, Simd, StridedReduceKernel, inverse_sqrt, strided_reduce, widened,
};
use crate::backend::in_place::update_in_place;
use crate::backend::operands::Operands;
use crate::backend::output::Output;

/// A value for each channel.
struct PerChannel<'a>(Option<Cow<'a, [f32]>>);

impl<'a> PerChannel<'a> {
    fn new<T: Element>(operands: &'a Operands, tensor: Option<&Tensor>) -> Result<Self> {
        tensor
            .map(|tensor| widened::<T>(operands, tensor, 0.0))
            .transpose()
            .map(Self)
    }

    /// For each group, the value of the channel that is so many after `first`.
    #[inline(always)]
    fn of<S: Simd, const W: usize>(
        &self,
        groups: &ReductionGroups<S, W>,
        first: usize,
        absent: f32,
    ) -> [f32; W] {
        groups.each(|group| {
            self.0
                .as_ref()
                .map_or(absent, |values| values[first + group])
        })
    }
}

impl ChannelNormOp {
    /// The channels of a group, or those of the first of `groups`.
    #[inline(always)]
    fn channels<S: Simd, const W: usize>(&self, groups: &ReductionGroups<S, W>) -> Range<usize> {
        let group = groups.indices().start;
        let first = self
            .num_groups()
            .map_or(group, |num_groups| group % num_groups * self.shape.segments);
        first..first + self.channels_per_group()
    }

    fn channels_per_group(&self) -> usize {
        self.num_groups().map_or(1, |_| self.shape.segments)
    }

    /// The segments of a group's `nth` channel.
    #[inline(always)]
    fn segments_of(&self, nth: usize) -> Range<usize> {
        self.num_groups()
            .map_or(0..self.shape.segments, |_| nth..nth + 1)
    }
}

pub(super) fn forward<T: Element>(
    op: &ChannelNormOp,
    keep_stats: bool,
) -> Result<(Output, Option<Output>)> {
    if small_planes::suits(op) {
        return small_planes::forward::<T>(op, keep_stats);
    }
    let (operands, given, update) = (Operands::default(), op.given_stats(), op.update());
    let per_channel = |tensor| PerChannel::new::<T>(&operands, tensor);
    let kernel = Forward::<T> {
        op,
        x: operands.rows(&op.x, op.shape.axes)?,
        weight: per_channel(op.weight.as_ref())?,
        bias: per_channel(op.bias.as_ref())?,
        given: [
            per_channel(given.map(|stats| &stats.0))?,
            per_channel(given.map(|stats| &stats.1))?,
        ],
        y: Buffer::new(op.x.dims())?,
        stats: Buffer::when(keep_stats, &op.stats_dims())?,
        moments: Buffer::when(update.is_some(), &[op.shape.groups(), 2])?,
    };
    strided_reduce(&kernel, op.shape)?;
    // SAFETY: every group has written all its buffers.
    let (y, stats, moments) = unsafe {
        let stats = kernel.stats.map(|stats| stats.finish());
        (
            kernel.y.finish(),
            stats,
            kernel.moments.map(|moments| moments.into_vec()),
        )
    };
    // The running statistics may share storage with an input.
    drop((kernel.weight, kernel.bias, kernel.given));
    drop(operands);
    if let (Some((running, blend)), Some(moments)) = (update, moments) {
        update_running::<T>(&running, blend, &moments)?;
    }
    Ok((y, stats))
}

fn update_running<T: Element>(
    running: &[&Tensor],
    blend: Blend<f64>,
    moments: &[f64],
) -> Result<()> {
    fn update<P: WithDType>(stat: &mut [P], k: usize, blend: Blend<f64>, moments: &[f64]) {
        for (stat, moments) in stat.iter_mut().zip(moments.chunks(2)) {
            *stat = P::from_f64(stat.to_f64() * blend.kept + moments[k] * blend.taken[k]);
        }
    }
    update_in_place("batch_norm", running, |held| {
        for ((stat, tensor), k) in held.into_iter().zip(running).zip(2 - running.len()..) {
            match tensor.dtype() {
                DType::F32 => update::<f32>(stat.into_slice()?, k, blend, moments),
                _ => update::<T>(stat.into_slice()?, k, blend, moments),
            }
        }
        Ok(())
    })
}

struct Forward<'a, T> {
    op: &'a ChannelNormOp,
    x: Rows<'a, T>,
    weight: PerChannel<'a>,
    bias: PerChannel<'a>,
    given: [PerChannel<'a>; 2],
    y: Buffer<T>,
    stats: Option<Buffer<f32>>,
    /// Each group's mean and variance.
    moments: Option<Buffer<f64>>,
}

impl<T: Element> StridedReduceKernel for Forward<'_, T> {
    #[inline(always)]
    fn groups<S: Simd, const W: usize>(&self, groups: ReductionGroups<S, W>, _: &mut [f32]) {
        let (op, channels) = (self.op, self.op.channels(&groups));
        let [mean, variance] = if op.norm.given_stats {
            self.given
                .each_ref()
                .map(|stat| stat.of(&groups, channels.start, 0.0).map(f64::from))
        } else if op.norm.centered {
            groups.moments(&self.x)
        } else {
            let [squares] = groups.sums(
                [&self.x],
                #[inline(always)]
                |span, [x], [sum]| *sum = span.load(x).mul_add(span.load(x), *sum),
            );
            [
                [0.0; W],
                groups.each(|group| squares[group] * op.per_count()),
            ]
        };
        groups.save(&self.moments, (0, 2), &mean);
        groups.save(&self.moments, (1, 2), &variance);
        let mean = groups.each(|group| mean[group] as f32);
        let inv_std = groups.each(|group| inverse_sqrt(variance[group], op.norm.eps));
        let len = op.stats_per_group();
        for (k, stat) in [&mean, &inv_std][2 - len..].iter().enumerate() {
            groups.save(&self.stats, (k, len), stat);
        }

        for (nth, channel) in channels.enumerate() {
            let (weight, bias) = (
                self.weight.of(&groups, channel, 1.0),
                self.bias.of(&groups, channel, 0.0),
            );
            let scale = groups.each(|group| inv_std[group] * weight[group]);
            for index in op.segments_of(nth) {
                let segment = groups.segment(index);
                let (x, y) = (segment.of(&self.x), segment.target(&self.y));
                segment.for_each_onto(
                    y,
                    #[inline(always)]
                    |span| {
                        span.prefetch(groups.ahead(x));
                        let centered = span.load(x) - groups.spread(span, &mean);
                        span.store(
                            y,
                            centered
                                .mul_add(groups.spread(span, &scale), groups.spread(span, &bias)),
                        );
                    },
                );
            }
        }
    }
}

pub(super) fn backward<T: Element>(
    op: &ChannelNormOp,
    dy: &Tensor,
    stats: &Tensor,
    needs_grad: AffineInputs<bool>,
) -> Result<AffineInputs<Option<Output>>> {
    if small_planes::suits(op) {
        return small_planes::backward::<T>(op, dy, stats, needs_grad);
    }
    let (operands, shape) = (Operands::default(), op.shape);
    let kernel = Backward::<T> {
        op,
        x: operands.rows(&op.x, shape.axes)?,
        dy: operands.rows(dy, shape.axes)?,
        weight: PerChannel::new::<T>(&operands, op.weight.as_ref())?,
        stats: operands.flat(stats)?,
        dx: Buffer::when(needs_grad.x, op.x.dims())?,
        partials: Buffer::when(
            needs_grad.weight || needs_grad.bias,
            &[shape.groups(), op.channels_per_group(), 2],
        )?,
    };
    strided_reduce(&kernel, shape)?;
    // SAFETY: every group has written its part of both.
    let (dx, partials) = unsafe {
        (
            kernel.dx.map(|dx| dx.finish()),
            kernel.partials.map(|partials| partials.into_vec()),
        )
    };
    let gradient = |k: usize, parameter: &Tensor| {
        let mut totals = vec![0.0; parameter.elem_count()];
        for sample in partials
            .iter()
            .flat_map(|partials| partials.chunks(2 * parameter.elem_count()))
        {
            totals
                .iter_mut()
                .zip(sample.chunks(2))
                .for_each(|(total, sums)| *total += sums[k]);
        }
        parameter_gradient::<T>(&totals, parameter)
    };
    Ok(AffineInputs {
        x: dx,
        weight: op
            .weight
            .as_ref()
            .filter(|_| needs_grad.weight)
            .map(|weight| gradient(0, weight)),
        bias: op
            .bias
            .as_ref()
            .filter(|_| needs_grad.bias)
            .map(|bias| gradient(1, bias)),
    })
}

/// With `g = dy * weight` and `n` the normalised group: `dx = inv_std * (g - n * mean(g * n) -
/// mean(g) if centred)`, or `inv_std * g` for given statistics.
struct Backward<'a, T> {
    op: &'a ChannelNormOp,
    x: Rows<'a, T>,
    dy: Rows<'a, T>,
    weight: PerChannel<'a>,
    stats: &'a [f32],
    dx: Option<Buffer<T>>,
    /// For each channel of each group, the sums of `dy * n` and `dy`.
    partials: Option<Buffer<f64>>,
}

impl<T: Element> StridedReduceKernel for Backward<'_, T> {
    #[inline(always)]
    fn groups<S: Simd, const W: usize>(&self, groups: ReductionGroups<S, W>, _: &mut [f32]) {
        let (op, channels) = (self.op, self.op.channels(&groups));
        let (given, len) = (op.norm.given_stats, op.stats_per_group());
        let stats = &self.stats[groups.indices().start * len..];
        let mean = groups.each(|group| if len == 2 { stats[2 * group] } else { 0.0 });
        let inv_std = groups.each(|group| stats[len * group + len - 1]);

        let (mut sum_gn, mut sum_g) = ([0.0; W], [0.0; W]);
        let summed = if given && self.partials.is_none() {
            0..0
        } else {
            channels.clone()
        };
        for (nth, channel) in summed.enumerate() {
            let sums = groups.within(op.segments_of(nth)).sums(
                [&self.x, &self.dy],
                #[inline(always)]
                |span, [x, dy], [sum_dyn, sum_dy]| {
                    let (centered, dy) = (
                        span.trim(span.load(x) - groups.spread(span, &mean)),
                        span.load(dy),
                    );
                    *sum_dyn = dy.mul_add(centered * groups.spread(span, &inv_std), *sum_dyn);
                    *sum_dy = *sum_dy + dy;
                },
            );
            let weight = self.weight.of(&groups, channel, 1.0);
            for (k, totals) in [&mut sum_gn, &mut sum_g].into_iter().enumerate() {
                groups.save(&self.partials, (2 * nth + k, 2 * channels.len()), &sums[k]);
                *totals =
                    groups.each(|group| totals[group] + f64::from(weight[group]) * sums[k][group]);
            }
        }

        let Some(dx) = &self.dx else { return };
        let minus_mean_gn = groups.each(|group| -(sum_gn[group] * op.per_count()) as f32);
        let centering = if op.norm.centered {
            op.per_count()
        } else {
            0.0
        };
        let minus_mean_g = groups.each(|group| -(sum_g[group] * centering) as f32);
        for (nth, channel) in channels.enumerate() {
            let weight = self.weight.of(&groups, channel, 1.0);
            for index in op.segments_of(nth) {
                let segment = groups.segment(index);
                let (x, dy, dx) = (
                    segment.of(&self.x),
                    segment.of(&self.dy),
                    segment.target(dx),
                );
                segment.for_each_onto(
                    dx,
                    #[inline(always)]
                    |span| {
                        span.prefetch(groups.ahead(x));
                        span.prefetch(groups.ahead(dy));
                        let (weight, inv_std) =
                            (groups.spread(span, &weight), groups.spread(span, &inv_std));
                        if given {
                            return span.store(dx, span.load(dy) * weight * inv_std);
                        }
                        let normalised = (span.load(x) - groups.spread(span, &mean)) * inv_std;
                        let g = span
                            .load(dy)
                            .mul_add(weight, groups.spread(span, &minus_mean_g));
                        span.store(
                            dx,
                            normalised.mul_add(groups.spread(span, &minus_mean_gn), g) * inv_std,
                        );
                    },
                );
            }
        }
    }
}
