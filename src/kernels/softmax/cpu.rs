//! The CPU kernels. Later passes read a set from the cache.

use candle_core::{DType, Result, Tensor};
use half::{bf16, f16};

use super::op::{Form, SoftmaxConfig};
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{Element, SetKernel, Sets, Simd, reduce_sets};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::reduction::{Grouping, SetShape};

pub(super) fn forward<T: Element>(config: SoftmaxConfig, x: &Tensor) -> Result<Output> {
    match config.dtype {
        DType::F32 => forward_to::<T, f32>(config, x),
        _ => forward_to::<T, T>(config, x),
    }
}

fn forward_to<T: Element, Y: Element>(config: SoftmaxConfig, x: &Tensor) -> Result<Output> {
    let (shape, operands) = (
        SetShape::of(x.dims(), Grouping::Along(config.axis)),
        Operands::default(),
    );
    let kernel = Forward::<T, Y> {
        form: config.form,
        x: operands.rows(x, shape.axes)?,
        y: Buffer::new(x.dims())?.written_slowly(shape.across && config.form == Form::Plain),
    };
    reduce_sets(&kernel, shape)?;
    // SAFETY: every set has been written.
    Ok(unsafe { kernel.y.finish() })
}

struct Forward<'a, T, Y> {
    form: Form,
    x: Rows<'a, T>,
    y: Buffer<Y>,
}

impl<T: Element, Y: Element> SetKernel for Forward<'_, T, Y> {
    fn wants_scratch(&self) -> bool {
        self.form == Form::Plain
    }

    #[inline(always)]
    fn sets<S: Simd, const W: usize>(&self, sets: Sets<S, W>, powers: &mut [f32]) {
        let (form, largest) = (self.form, sets.largest(&self.x));
        let keeps_powers = W == 1 && !powers.is_empty();
        let [sums] = sets.sums(
            [&self.x],
            #[inline(always)]
            |span, [x], [sum]| {
                // This pass computes the most, so it hides the most latency.
                span.prefetch(sets.ahead(x));
                let power = (span.load(x) - sets.spread(span, &largest)).exp();
                *sum = *sum + span.trim(power);
                if keeps_powers {
                    span.keep(powers, power);
                }
            },
        );
        let normalisers = sets.each(|set| match form {
            Form::Plain => sums[set].recip() as f32,
            Form::Log => sums[set].ln() as f32,
        });
        for index in 0..sets.line_count() {
            let line = sets.line(index);
            let (x, y) = (line.of(&self.x), line.target(&self.y));
            line.for_each_onto(
                y,
                #[inline(always)]
                |span| {
                    let shifted = span.load(x) - sets.spread(span, &largest);
                    let normaliser = sets.spread(span, &normalisers);
                    match form {
                        Form::Plain if keeps_powers => {
                            span.store(y, span.load(powers) * normaliser)
                        }
                        Form::Plain => span.store(y, shifted.exp() * normaliser),
                        Form::Log => span.store(y, shifted - normaliser),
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
        SetShape::of(y.dims(), Grouping::Along(config.axis)),
        Operands::default(),
    );
    let kernel = Backward::<Y, T> {
        form: config.form,
        dy: operands.rows(dy, shape.axes)?,
        y: operands.rows(y, shape.axes)?,
        dx: Buffer::new(y.dims())?.written_slowly(config.form == Form::Log),
    };
    reduce_sets(&kernel, shape)?;
    // SAFETY: every set has been written.
    Ok(unsafe { kernel.dx.finish() })
}

/// `dx = y * (dy - sum(dy * y))`, or for the logarithm, `dy - e^y * sum(dy)`.
struct Backward<'a, Y, T> {
    form: Form,
    dy: Rows<'a, Y>,
    y: Rows<'a, Y>,
    dx: Buffer<T>,
}

impl<Y: Element, T: Element> SetKernel for Backward<'_, Y, T> {
    #[inline(always)]
    fn sets<S: Simd, const W: usize>(&self, sets: Sets<S, W>, _: &mut [f32]) {
        let form = self.form;
        let [sums] = sets.sums(
            [&self.dy, &self.y],
            #[inline(always)]
            |span, [dy, y], [sum]| {
                // Sets side by side are prefetched by `sums` itself.
                if W == 1 {
                    span.prefetch(sets.ahead(dy));
                    span.prefetch(sets.ahead(y));
                }
                match form {
                    Form::Plain => *sum = span.load(dy).mul_add(span.load(y), *sum),
                    Form::Log => *sum = span.load(dy) + *sum,
                }
            },
        );
        let sums = sets.each(|set| sums[set] as f32);
        for index in 0..sets.line_count() {
            let line = sets.line(index);
            let (dy, y, dx) = (line.of(&self.dy), line.of(&self.y), line.target(&self.dx));
            line.for_each_onto(
                dx,
                #[inline(always)]
                |span| {
                    let (dy, y, sum) = (span.load(dy), span.load(y), sets.spread(span, &sums));
                    match form {
                        Form::Plain => span.store(dx, y * (dy - sum)),
                        Form::Log => span.store(dx, y.exp().mul_add(-sum, dy)),
                    }
                },
            );
        }
    }
}
