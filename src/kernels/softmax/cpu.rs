//! The CPU kernels. Later passes read a group from the cache.

use candle_core::{DType, Result, Tensor};
use half::{bf16, f16};

use super::op::{SoftmaxConfig, SoftmaxKind};
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{Element, ReductionGroups, Simd, StridedReduceKernel, strided_reduce};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::reduction::{Grouping, ReductionShape};

pub(super) fn forward<T: Element>(config: SoftmaxConfig, x: &Tensor) -> Result<Output> {
    match config.dtype {
        DType::F32 => forward_to::<T, f32>(config, x),
        _ => forward_to::<T, T>(config, x),
    }
}

fn forward_to<T: Element, Y: Element>(config: SoftmaxConfig, x: &Tensor) -> Result<Output> {
    let (shape, operands) = (
        ReductionShape::of(x.dims(), Grouping::Along(config.axis)),
        Operands::default(),
    );
    let kernel = Forward::<T, Y> {
        kind: config.kind,
        x: operands.rows(x, shape.axes)?,
        y: Buffer::new(x.dims())?.written_slowly(shape.across && config.kind == SoftmaxKind::Plain),
    };
    strided_reduce(&kernel, shape)?;
    // SAFETY: every group has been written.
    Ok(unsafe { kernel.y.finish() })
}

struct Forward<'a, T, Y> {
    kind: SoftmaxKind,
    x: Rows<'a, T>,
    y: Buffer<Y>,
}

impl<T: Element, Y: Element> StridedReduceKernel for Forward<'_, T, Y> {
    fn wants_scratch(&self) -> bool {
        self.kind == SoftmaxKind::Plain
    }

    #[inline(always)]
    fn groups<S: Simd, const W: usize>(&self, groups: ReductionGroups<S, W>, powers: &mut [f32]) {
        let (kind, largest) = (self.kind, groups.largest(&self.x));
        let keeps_powers = W == 1 && !powers.is_empty();
        let [sums] = groups.sums(
            [&self.x],
            #[inline(always)]
            |span, [x], [sum]| {
                // This pass computes the most, so it hides the most latency.
                span.prefetch(groups.ahead(x));
                let power = (span.load(x) - groups.spread(span, &largest)).exp();
                *sum = *sum + span.trim(power);
                if keeps_powers {
                    span.keep(powers, power);
                }
            },
        );
        let normalisers = groups.each(|group| match kind {
            SoftmaxKind::Plain => sums[group].recip() as f32,
            SoftmaxKind::Log => sums[group].ln() as f32,
        });
        for index in 0..groups.segment_count() {
            let segment = groups.segment(index);
            let (x, y) = (segment.of(&self.x), segment.target(&self.y));
            segment.for_each_onto(
                y,
                #[inline(always)]
                |span| {
                    let shifted = span.load(x) - groups.spread(span, &largest);
                    let normaliser = groups.spread(span, &normalisers);
                    match kind {
                        SoftmaxKind::Plain if keeps_powers => {
                            span.store(y, span.load(powers) * normaliser)
                        }
                        SoftmaxKind::Plain => span.store(y, shifted.exp() * normaliser),
                        SoftmaxKind::Log => span.store(y, shifted - normaliser),
                    }
                },
            );
        }
    }
}

pub(super) fn backward<Y: Element>(
    config: SoftmaxConfig,
    dy: &Tensor,
    y: &Tensor,
) -> Result<Output> {
    match (y.dtype(), config.dtype) {
        (DType::F32, DType::F16) => backward_to::<f32, f16>(config, dy, y),
        (DType::F32, DType::BF16) => backward_to::<f32, bf16>(config, dy, y),
        _ => backward_to::<Y, Y>(config, dy, y),
    }
}

fn backward_to<Y: Element, T: Element>(
    config: SoftmaxConfig,
    dy: &Tensor,
    y: &Tensor,
) -> Result<Output> {
    let (shape, operands) = (
        ReductionShape::of(y.dims(), Grouping::Along(config.axis)),
        Operands::default(),
    );
    let kernel = Backward::<Y, T> {
        kind: config.kind,
        dy: operands.rows(dy, shape.axes)?,
        y: operands.rows(y, shape.axes)?,
        dx: Buffer::new(y.dims())?.written_slowly(config.kind == SoftmaxKind::Log),
    };
    strided_reduce(&kernel, shape)?;
    // SAFETY: every group has been written.
    Ok(unsafe { kernel.dx.finish() })
}

/// `dx = y * (dy - sum(dy * y))`, or for the logarithm, `dy - e^y * sum(dy)`.
struct Backward<'a, Y, T> {
    kind: SoftmaxKind,
    dy: Rows<'a, Y>,
    y: Rows<'a, Y>,
    dx: Buffer<T>,
}

impl<Y: Element, T: Element> StridedReduceKernel for Backward<'_, Y, T> {
    #[inline(always)]
    fn groups<S: Simd, const W: usize>(&self, groups: ReductionGroups<S, W>, _: &mut [f32]) {
        let kind = self.kind;
        let [sums] = groups.sums(
            [&self.dy, &self.y],
            #[inline(always)]
            |span, [dy, y], [sum]| {
                // Groups side by side are prefetched by `sums` itself.
                if W == 1 {
                    span.prefetch(groups.ahead(dy));
                    span.prefetch(groups.ahead(y));
                }
                match kind {
                    SoftmaxKind::Plain => *sum = span.load(dy).mul_add(span.load(y), *sum),
                    SoftmaxKind::Log => *sum = span.load(dy) + *sum,
                }
            },
        );
        let sums = groups.each(|group| sums[group] as f32);
        for index in 0..groups.segment_count() {
            let segment = groups.segment(index);
            let (dy, y, dx) = (
                segment.of(&self.dy),
                segment.of(&self.y),
                segment.target(&self.dx),
            );
            segment.for_each_onto(
                dx,
                #[inline(always)]
                |span| {
                    let (dy, y, sum) = (span.load(dy), span.load(y), groups.spread(span, &sums));
                    match kind {
                        SoftmaxKind::Plain => span.store(dx, y * (dy - sum)),
                        SoftmaxKind::Log => span.store(dx, y.exp().mul_add(-sum, dy)),
                    }
                },
            );
        }
    }
}
