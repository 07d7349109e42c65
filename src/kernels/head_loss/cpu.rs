//! The CPU kernels. A row's later passes read it from the cache.

use candle_core::{Context, Result, Tensor};

use super::divergence::{DivergenceChunk, Kind};
use super::log_probs::LogProbChunk;
use super::options::Scoring;
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{Curve, Element, Lanes, Row, RowReduceKernel, Simd, Span, row_reduce};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;
use crate::kernels::cross_entropy::cpu::{Target, targets};
use crate::kernels::cross_entropy::targets::STATS;

/// The softmax of one row of logits.
#[derive(Clone, Copy)]
struct Distribution<'a, T> {
    logits: &'a [T],
    scoring: Scoring,
    largest: f32,
    log_sum: f32,
    entropy: f32,
}

impl<'a, T: Element> Distribution<'a, T> {
    #[inline(always)]
    fn of<S: Simd>(row: Row<S>, logits: &'a [T], scoring: Scoring) -> Self {
        let mut largest = Lanes::<S>::splat(f32::MIN);
        row.for_each(
            #[inline(always)]
            |span| largest = largest.max(span.pad(span.load(logits), f32::MIN)),
        );
        let mut own = Self {
            logits,
            scoring,
            largest: 0.0,
            log_sum: 0.0,
            entropy: 0.0,
        };
        own.largest = own
            .log_of(Lanes::<S>::splat(largest.largest()))
            .value
            .largest();
        let [sum, moment] = row.sums(
            #[inline(always)]
            |span, [sum, moment]| {
                let shifted = own.at(span).value;
                let power = span.trim(shifted.exp());
                (*sum, *moment) = (*sum + power, power.mul_add(shifted, *moment));
            },
        );
        Self {
            log_sum: sum.ln() as f32,
            entropy: (sum.ln() - moment / sum) as f32,
            ..own
        }
    }

    /// The log-probabilities of these logits, and the derivatives of their scores.
    #[inline(always)]
    fn log_of<S: Simd>(self, logits: Lanes<S>) -> Curve<S> {
        let (scale, one) = (self.scoring.temperature.recip() as f32, Lanes::splat(1.0));
        let (capped, slope) = match self.scoring.soft_cap {
            Some(cap) => {
                let squashed = (logits * cap.recip() as f32).tanh();
                (squashed * cap as f32, squashed.mul_add(-squashed, one))
            }
            None => (logits, one),
        };
        Curve {
            value: capped * scale - self.largest - self.log_sum,
            slope: slope * scale,
        }
    }

    #[inline(always)]
    fn at<S: Simd>(self, span: Span<S>) -> Curve<S> {
        self.log_of(span.load(self.logits))
    }
}

fn gradient_buffer<T: Element>(is_wanted: bool, logits: &Tensor) -> Result<Option<Buffer<T>>> {
    Ok(Buffer::when(is_wanted, logits.dims())?.map(|buffer| buffer.written_slowly(true)))
}

pub(super) fn log_probs<T: Element>(call: LogProbChunk, logits: &Tensor) -> Result<Option<Tensor>> {
    let (operands, shape) = (Operands::default(), RowShape::of(logits, 1));
    let kernel = LogProbs::<T> {
        call,
        logits: operands.rows(logits, 1)?,
        targets: targets(call.objective, call.first_row, shape.rows)?,
        dy: operands.optional_rows(call.dy, 1)?,
        results: Buffer::when(call.results.is_some(), &[shape.rows, 2])?,
        gradient: gradient_buffer(call.writes_gradient, logits)?,
    };
    row_reduce(&kernel, shape, 0)?;
    // SAFETY: every row has written both buffers.
    let (results, gradient) = unsafe {
        (
            kernel.results.map(|all| all.finish()),
            kernel.gradient.map(|all| all.finish()),
        )
    };
    if let Some((all, own)) = call.results.zip(results) {
        let own = own
            .into_tensor()
            .narrow(1, 0, all.dim(0)?)?
            .t()?
            .force_contiguous()?;
        all.slice_set(&own, 1, call.first_row)?;
    }
    Ok(gradient.map(Output::into_tensor))
}

struct LogProbs<'a, T> {
    call: LogProbChunk<'a>,
    logits: Rows<'a, T>,
    targets: Vec<Target>,
    dy: Option<Rows<'a, f32>>,
    results: Option<Buffer<f32>>,
    gradient: Option<Buffer<T>>,
}

impl<T: Element> RowReduceKernel for LogProbs<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, _: &mut [f32]) {
        let Ok(target) = self.targets[row.index()] else {
            if let Some(gradient) = &self.gradient {
                row.copy_or_zero(None, None, gradient);
            }
            return row.save(&self.results, &[0.0; 2]);
        };
        let (call, logits) = (self.call, row.of(&self.logits));
        let p = Distribution::of(row, logits, call.scoring);
        let chosen = p
            .log_of(Lanes::<S>::splat(logits[target].widen()))
            .value
            .largest();
        row.save(&self.results, &[chosen, p.entropy]);

        let Some(gradient) = &self.gradient else {
            return;
        };
        let incoming = |output| {
            self.dy
                .map(|dy| dy.get(output)[call.first_row + row.index()])
        };
        let dlog_prob = call.boost * incoming(0).unwrap_or(1.0);
        let dentropy = call.boost
            * call
                .has_entropy
                .then(|| incoming(1))
                .flatten()
                .unwrap_or(0.0);
        // The target is written again, alone.
        for (first, width, hit) in [(0, row.width(), 0.0), (target, 1, 1.0)] {
            let part = row.narrow(first, width);
            let (logits, gradient) = (&logits[first..], part.target(gradient));
            part.for_each(
                #[inline(always)]
                |span| {
                    let log_p = p.log_of(span.load(logits));
                    let share = log_p.value.exp();
                    let of_entropy = share * (log_p.value + p.entropy) * dentropy;
                    span.store(
                        gradient,
                        ((-share + hit) * dlog_prob - of_entropy) * log_p.slope,
                    );
                },
            );
        }
    }
}

pub(super) fn divergence<T: Element>(
    call: DivergenceChunk,
    logits: &[Tensor; 2],
) -> Result<(Output, Option<Tensor>)> {
    let (operands, shape) = (Operands::default(), RowShape::of(&logits[0], 1));
    let kernel = Divergence::<T> {
        call,
        logits: [operands.rows(&logits[0], 1)?, operands.rows(&logits[1], 1)?],
        mask: call.mask.map(|mask| operands.flat(mask)).transpose()?,
        dy: call.dy.map(|dy| operands.flat(dy)).transpose()?,
        stats: Buffer::when(true, &[shape.rows, STATS])?,
        gradient: gradient_buffer(call.writes_gradient, &logits[0])?,
    };
    row_reduce(&kernel, shape, 0)?;
    // SAFETY: every row has written both buffers.
    let (stats, gradient) = unsafe {
        (
            kernel.stats.map(|all| all.finish()),
            kernel.gradient.map(|all| all.finish()),
        )
    };
    Ok((
        stats.context("no statistics were saved")?,
        gradient.map(Output::into_tensor),
    ))
}

struct Divergence<'a, T> {
    call: DivergenceChunk<'a>,
    logits: [Rows<'a, T>; 2],
    mask: Option<&'a [u8]>,
    dy: Option<&'a [f32]>,
    stats: Option<Buffer<f32>>,
    gradient: Option<Buffer<T>>,
}

/// The logarithms of the student's and the teacher's probabilities over what each is compared with.
/// A `mixture` is given by `ln(beta / (1 - beta))` and `ln(1 - beta)`.
#[inline(always)]
fn log_ratios<S: Simd>(
    log_s: Lanes<S>,
    log_t: Lanes<S>,
    mixture: Option<[f32; 2]>,
) -> [Lanes<S>; 2] {
    let gap = log_t - log_s;
    let Some([log_odds, log_rest]) = mixture else {
        return [-gap, gap];
    };
    let odds = gap + log_odds;
    let of_student = -(odds.max(Lanes::splat(0.0)) + (-odds.abs()).exp().ln_1p()) - log_rest;
    [of_student, of_student + gap]
}

impl<T: Element> RowReduceKernel for Divergence<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, _: &mut [f32]) {
        if self.mask.is_some_and(|mask| mask[row.index()] == 0) {
            if let Some(gradient) = &self.gradient {
                row.copy_or_zero(None, None, gradient);
            }
            return row.save(&self.stats, &[0.0; STATS]);
        }
        let call = self.call;
        let student = Distribution::of(row, row.of(&self.logits[0]), call.scorings[0]);
        let teacher = Distribution::of(row, row.of(&self.logits[1]), call.scorings[1]);
        let (of_student, mixture) = match call.kind {
            Kind::ForwardKl => (0.0, None),
            Kind::ReverseKl => (1.0, None),
            Kind::JensenShannon(beta) => (
                1.0 - beta,
                Some([beta / (1.0 - beta), 1.0 - beta].map(|x| x.ln() as f32)),
            ),
        };
        let kl = row.sums(
            #[inline(always)]
            |span, [from_student, from_teacher]| {
                let (log_s, log_t) = (student.at(span).value, teacher.at(span).value);
                let [student_ratio, teacher_ratio] = log_ratios(log_s, log_t, mixture);
                *from_student = *from_student + span.trim(log_s.exp() * student_ratio);
                *from_teacher = *from_teacher + span.trim(log_t.exp() * teacher_ratio);
            },
        );
        let loss = of_student * kl[0] + (1.0 - of_student) * kl[1];
        row.save(&self.stats, &[loss as f32, 1.0, 0.0, 0.0, 0.0]);

        let Some(gradient) = &self.gradient else {
            return;
        };
        let (gradient, factor) = (
            row.target(gradient),
            call.boost * self.dy.map_or(1.0, |dy| dy[row.index()]),
        );
        row.for_each(
            #[inline(always)]
            |span| {
                let (log_s, log_t) = (student.at(span), teacher.at(span).value);
                let s = log_s.value.exp();
                let dscore = match call.kind {
                    Kind::ForwardKl => s - log_t.exp(),
                    _ => {
                        s * (log_ratios(log_s.value, log_t, mixture)[0] - kl[0] as f32)
                            * of_student as f32
                    }
                };
                span.store(gradient, dscore * log_s.slope * factor);
            },
        );
    }
}
