//! The CPU kernels. cuda/elementwise_loss/elementwise_loss.cu has the same formulas.

use candle_core::{Result, Tensor};

use super::op::{Criterion, LossInputs};
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{
    Element, ElementwiseKernel, ElementwiseSumKernel, Lanes, Row, Simd, elementwise,
    elementwise_sum,
};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::{RowShape, adjacent_axes};

trait Formula: Copy + Sync {
    fn value<S: Simd>(self, x: Lanes<S>, target: Lanes<S>) -> Lanes<S>;

    /// The derivatives by `x` and by the target.
    fn slopes<S: Simd>(self, x: Lanes<S>, target: Lanes<S>) -> [Lanes<S>; 2];
}

/// Huber's loss, with its `delta`.
#[derive(Clone, Copy)]
struct Huber(f32);

impl Formula for Huber {
    #[inline(always)]
    fn value<S: Simd>(self, x: Lanes<S>, target: Lanes<S>) -> Lanes<S> {
        let error = (x - target).abs();
        error.if_at_most(self.0, error * 0.5 * error, (error - 0.5 * self.0) * self.0)
    }

    #[inline(always)]
    fn slopes<S: Simd>(self, x: Lanes<S>, target: Lanes<S>) -> [Lanes<S>; 2] {
        let (error, delta) = (x - target, Lanes::splat(self.0));
        let clamped = error.if_at_most(-self.0, -delta, (-error).if_at_most(-self.0, delta, error));
        [clamped, -clamped]
    }
}

/// Each side of zero has a form in which a confident, right answer does not cancel.
#[derive(Clone, Copy)]
struct BinaryCrossEntropy;

impl Formula for BinaryCrossEntropy {
    #[inline(always)]
    fn value<S: Simd>(self, x: Lanes<S>, target: Lanes<S>) -> Lanes<S> {
        let miss = x.if_at_most(0.0, -target, -target + 1.0);
        x.mul_add(miss, (-x.abs()).exp().ln_1p())
    }

    #[inline(always)]
    fn slopes<S: Simd>(self, x: Lanes<S>, target: Lanes<S>) -> [Lanes<S>; 2] {
        let lower = (-x.abs()).logistic().value;
        [x.if_at_most(0.0, lower - target, -target + 1.0 - lower), -x]
    }
}

/// KL divergence, with whether the target is a logarithm.
#[derive(Clone, Copy)]
struct KlDiv(bool);

impl KlDiv {
    /// The target's probability, and the logarithm of that over the input's; or zeros.
    #[inline(always)]
    fn terms<S: Simd>(self, x: Lanes<S>, target: Lanes<S>) -> [Lanes<S>; 2] {
        let (p, log_p) = if self.0 {
            (target.exp(), target)
        } else {
            (target, target.ln())
        };
        [p, p.abs().if_at_most(0.0, Lanes::splat(0.0), log_p - x)]
    }
}

impl Formula for KlDiv {
    #[inline(always)]
    fn value<S: Simd>(self, x: Lanes<S>, target: Lanes<S>) -> Lanes<S> {
        let [p, log_ratio] = self.terms(x, target);
        p * log_ratio
    }

    #[inline(always)]
    fn slopes<S: Simd>(self, x: Lanes<S>, target: Lanes<S>) -> [Lanes<S>; 2] {
        let [p, log_ratio] = self.terms(x, target);
        let dp = p.abs().if_at_most(0.0, Lanes::splat(0.0), log_ratio + 1.0);
        [-p, if self.0 { dp * p } else { dp }]
    }
}

struct Pairs<'a, T> {
    inp: Rows<'a, T>,
    target: Rows<'a, T>,
    shape: RowShape,
}

impl<'a, T: Element> Pairs<'a, T> {
    fn new(operands: &'a Operands, inp: &Tensor, target: &Tensor) -> Result<Self> {
        let axes = adjacent_axes(&[Some(inp), Some(target)]);
        Ok(Self {
            inp: operands.rows(inp, axes)?,
            target: operands.rows(target, axes)?,
            shape: RowShape::of(inp, axes),
        })
    }
}

pub(super) fn forward<T: Element>(
    criterion: Criterion,
    inp: &Tensor,
    target: &Tensor,
) -> Result<Output> {
    let operands = Operands::default();
    let pairs = &Pairs::<T>::new(&operands, inp, target)?;
    let sums = match (criterion, criterion.delta()) {
        (_, Some(delta)) => elementwise_sum(&(pairs, Huber(delta)), pairs.shape)?,
        (Criterion::KlDiv(options), _) => {
            elementwise_sum(&(pairs, KlDiv(options.log_target)), pairs.shape)?
        }
        _ => elementwise_sum(&(pairs, BinaryCrossEntropy), pairs.shape)?,
    };
    let loss = sums.iter().sum::<f64>() * criterion.scale(inp);
    Ok(Output::from_vec(vec![T::from_f64(loss)], &[]))
}

impl<T: Element, F: Formula> ElementwiseSumKernel for (&Pairs<'_, T>, F) {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>) -> f64 {
        let (pairs, formula) = *self;
        let (inp, target) = (piece.of(&pairs.inp), piece.of(&pairs.target));
        let [sum] = piece.sums(
            #[inline(always)]
            |span, [sum]| {
                span.prefetch_next(inp);
                span.prefetch_next(target);
                *sum = *sum + span.trim(formula.value(span.load(inp), span.load(target)));
            },
        );
        sum
    }
}

pub(super) fn backward<T: Element>(
    criterion: Criterion,
    dy: &Tensor,
    inp: &Tensor,
    target: &Tensor,
    needs_grad: LossInputs<bool>,
) -> Result<LossInputs<Option<Output>>> {
    let (operands, delta) = (Operands::default(), criterion.delta());
    // Two interleaved streams of non-temporal stores are slow too.
    let is_slow = delta.is_none() || (needs_grad.inp && needs_grad.target);
    let [dinp, dtarget] =
        [needs_grad.inp, needs_grad.target].map(|needed| Buffer::when(needed, inp.dims()));
    let kernel = Backward::<T> {
        pairs: Pairs::new(&operands, inp, target)?,
        factor: (operands.flat::<T>(dy)?[0].to_f64() * criterion.scale(inp)) as f32,
        dinp: dinp?.map(|buffer| buffer.written_slowly(is_slow)),
        dtarget: dtarget?.map(|buffer| buffer.written_slowly(is_slow)),
    };
    match (criterion, delta) {
        (_, Some(delta)) => elementwise(&(&kernel, Huber(delta)), kernel.pairs.shape)?,
        (Criterion::KlDiv(options), _) => {
            elementwise(&(&kernel, KlDiv(options.log_target)), kernel.pairs.shape)?
        }
        _ => elementwise(&(&kernel, BinaryCrossEntropy), kernel.pairs.shape)?,
    }
    // SAFETY: every piece has written its part of both.
    let [inp, target] =
        [kernel.dinp, kernel.dtarget].map(|buffer| buffer.map(|buffer| unsafe { buffer.finish() }));
    Ok(LossInputs { inp, target })
}

struct Backward<'a, T> {
    pairs: Pairs<'a, T>,
    factor: f32,
    dinp: Option<Buffer<T>>,
    dtarget: Option<Buffer<T>>,
}

impl<T: Element, F: Formula> ElementwiseKernel for (&Backward<'_, T>, F) {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, _: &mut [f32]) {
        let (kernel, formula) = *self;
        let (inp, target) = (piece.of(&kernel.pairs.inp), piece.of(&kernel.pairs.target));
        let dinp = kernel.dinp.as_ref().map(|buffer| piece.target(buffer));
        let dtarget = kernel.dtarget.as_ref().map(|buffer| piece.target(buffer));
        piece.for_each(
            #[inline(always)]
            |span| {
                span.prefetch_next(inp);
                span.prefetch_next(target);
                let [of_inp, of_target] = formula.slopes(span.load(inp), span.load(target));
                if let Some(dinp) = dinp {
                    span.store(dinp, of_inp * kernel.factor);
                }
                if let Some(dtarget) = dtarget {
                    span.store(dtarget, of_target * kernel.factor);
                }
            },
        );
    }
}
