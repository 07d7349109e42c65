//! The CPU kernels. A set is read twice, the second time from the cache if it fits.

mod small_planes;

use std::borrow::Cow;
use std::ops::Range;

use candle_core::{DType, Result, Tensor, WithDType};

use super::op::{Blend, ChannelNormInputs, ChannelNormOp};
use crate::backend::cpu::buffers::{Buffer, Rows, parameter_gradient};
use crate::backend::cpu::{Element, SetKernel, Sets, Simd, inverse_sqrt, reduce_sets, widened};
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

    /// For each set, the value of the channel that is so many after `first`.
    #[inline(always)]
    fn of<S: Simd, const W: usize>(
        &self,
        sets: &Sets<S, W>,
        first: usize,
        absent: f32,
    ) -> [f32; W] {
        sets.each(|set| self.0.as_ref().map_or(absent, |values| values[first + set]))
    }
}

impl ChannelNormOp {
    /// The channels of a set, or those of the first of `sets`.
    #[inline(always)]
    fn channels<S: Simd, const W: usize>(&self, sets: &Sets<S, W>) -> Range<usize> {
        let set = sets.indices().start;
        let first = self
            .groups()
            .map_or(set, |groups| set % groups * self.shape.lines);
        first..first + self.set_channels()
    }

    fn set_channels(&self) -> usize {
        self.groups().map_or(1, |_| self.shape.lines)
    }

    /// The lines of a set's `nth` channel.
    #[inline(always)]
    fn lines_of(&self, nth: usize) -> Range<usize> {
        self.groups().map_or(0..self.shape.lines, |_| nth..nth + 1)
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
        moments: Buffer::when(update.is_some(), &[op.shape.sets(), 2])?,
    };
    reduce_sets(&kernel, op.shape)?;
    // SAFETY: every set has written all its buffers.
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
    /// Each set's mean and variance.
    moments: Option<Buffer<f64>>,
}

impl<T: Element> SetKernel for Forward<'_, T> {
    #[inline(always)]
    fn sets<S: Simd, const W: usize>(&self, sets: Sets<S, W>, _: &mut [f32]) {
        let (op, channels) = (self.op, self.op.channels(&sets));
        let [mean, variance] = if op.norm.given_stats {
            self.given
                .each_ref()
                .map(|stat| stat.of(&sets, channels.start, 0.0).map(f64::from))
        } else if op.norm.centered {
            sets.moments(&self.x)
        } else {
            let [squares] = sets.sums(
                [&self.x],
                #[inline(always)]
                |span, [x], [sum]| *sum = span.load(x).mul_add(span.load(x), *sum),
            );
            [[0.0; W], sets.each(|set| squares[set] * op.per_count())]
        };
        sets.save(&self.moments, (0, 2), &mean);
        sets.save(&self.moments, (1, 2), &variance);
        let mean = sets.each(|set| mean[set] as f32);
        let inv_std = sets.each(|set| inverse_sqrt(variance[set], op.norm.eps));
        let len = op.stats_per_set();
        for (k, stat) in [&mean, &inv_std][2 - len..].iter().enumerate() {
            sets.save(&self.stats, (k, len), stat);
        }

        for (nth, channel) in channels.enumerate() {
            let (weight, bias) = (
                self.weight.of(&sets, channel, 1.0),
                self.bias.of(&sets, channel, 0.0),
            );
            let scale = sets.each(|set| inv_std[set] * weight[set]);
            for index in op.lines_of(nth) {
                let line = sets.line(index);
                let (x, y) = (line.of(&self.x), line.target(&self.y));
                line.for_each_onto(
                    y,
                    #[inline(always)]
                    |span| {
                        span.prefetch(sets.ahead(x));
                        let centered = span.load(x) - sets.spread(span, &mean);
                        span.store(
                            y,
                            centered.mul_add(sets.spread(span, &scale), sets.spread(span, &bias)),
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
    needs_grad: ChannelNormInputs<bool>,
) -> Result<ChannelNormInputs<Option<Output>>> {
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
            &[shape.sets(), op.set_channels(), 2],
        )?,
    };
    reduce_sets(&kernel, shape)?;
    // SAFETY: every set has written its part of both.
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
    Ok(ChannelNormInputs {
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

/// With `g = dy * weight` and `n` the normalised set:
/// `dx = inv_std * (g - n * mean(g * n) - mean(g) if centred)`, or `inv_std * g` for given statistics.
struct Backward<'a, T> {
    op: &'a ChannelNormOp,
    x: Rows<'a, T>,
    dy: Rows<'a, T>,
    weight: PerChannel<'a>,
    stats: &'a [f32],
    dx: Option<Buffer<T>>,
    /// For each channel of each set, the sums of `dy * n` and `dy`.
    partials: Option<Buffer<f64>>,
}

impl<T: Element> SetKernel for Backward<'_, T> {
    #[inline(always)]
    fn sets<S: Simd, const W: usize>(&self, sets: Sets<S, W>, _: &mut [f32]) {
        let (op, channels) = (self.op, self.op.channels(&sets));
        let (given, len) = (op.norm.given_stats, op.stats_per_set());
        let stats = &self.stats[sets.indices().start * len..];
        let mean = sets.each(|set| if len == 2 { stats[2 * set] } else { 0.0 });
        let inv_std = sets.each(|set| stats[len * set + len - 1]);

        let (mut sum_gn, mut sum_g) = ([0.0; W], [0.0; W]);
        let summed = if given && self.partials.is_none() {
            0..0
        } else {
            channels.clone()
        };
        for (nth, channel) in summed.enumerate() {
            let sums = sets.within(op.lines_of(nth)).sums(
                [&self.x, &self.dy],
                #[inline(always)]
                |span, [x, dy], [sum_dyn, sum_dy]| {
                    let (centered, dy) = (
                        span.trim(span.load(x) - sets.spread(span, &mean)),
                        span.load(dy),
                    );
                    *sum_dyn = dy.mul_add(centered * sets.spread(span, &inv_std), *sum_dyn);
                    *sum_dy = *sum_dy + dy;
                },
            );
            let weight = self.weight.of(&sets, channel, 1.0);
            for (k, totals) in [&mut sum_gn, &mut sum_g].into_iter().enumerate() {
                sets.save(&self.partials, (2 * nth + k, 2 * channels.len()), &sums[k]);
                *totals = sets.each(|set| totals[set] + f64::from(weight[set]) * sums[k][set]);
            }
        }

        let Some(dx) = &self.dx else { return };
        let minus_mean_gn = sets.each(|set| -(sum_gn[set] * op.per_count()) as f32);
        let centering = if op.norm.centered {
            op.per_count()
        } else {
            0.0
        };
        let minus_mean_g = sets.each(|set| -(sum_g[set] * centering) as f32);
        for (nth, channel) in channels.enumerate() {
            let weight = self.weight.of(&sets, channel, 1.0);
            for index in op.lines_of(nth) {
                let line = sets.line(index);
                let (x, dy, dx) = (line.of(&self.x), line.of(&self.dy), line.target(dx));
                line.for_each_onto(
                    dx,
                    #[inline(always)]
                    |span| {
                        span.prefetch(sets.ahead(x));
                        span.prefetch(sets.ahead(dy));
                        let (weight, inv_std) =
                            (sets.spread(span, &weight), sets.spread(span, &inv_std));
                        if given {
                            return span.store(dx, span.load(dy) * weight * inv_std);
                        }
                        let normalised = (span.load(x) - sets.spread(span, &mean)) * inv_std;
                        let g = span
                            .load(dy)
                            .mul_add(weight, sets.spread(span, &minus_mean_g));
                        span.store(
                            dx,
                            normalised.mul_add(sets.spread(span, &minus_mean_gn), g) * inv_std,
                        );
                    },
                );
            }
        }
    }
}
