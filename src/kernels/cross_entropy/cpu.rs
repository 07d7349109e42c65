//! The CPU kernels. A row's second pass reads it from the cache.

use candle_core::{Context, DType, IntDType, Result, Tensor};

use super::options::Reduction;
use super::targets::{Incoming, Objective, Role, STATS};
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::floats::FloatBuffer;
use crate::backend::cpu::{
    Curve, Element, ElementwiseKernel, Lanes, Row, RowReduceKernel, Simd, elementwise, row_reduce,
};
use crate::backend::index_error::IndexError;
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

/// A class, or why there is none.
pub(crate) type Target = std::result::Result<usize, Role>;

pub(crate) fn targets(objective: Objective, first: usize, rows: usize) -> Result<Vec<Target>> {
    fn read<I: IntDType + Into<i64>>(
        objective: Objective,
        first: usize,
        rows: usize,
    ) -> Result<Vec<Target>> {
        let check = |(position, &target): (usize, &I)| {
            let (index, is_maximum) = (target.into(), target == I::max_value());
            if index == objective.options.ignore_index || (is_maximum && I::DTYPE == DType::U32) {
                return Ok(Err(Role::Ignored));
            }
            match usize::try_from(index) {
                Ok(class) if class < objective.classes => Ok(Ok(class)),
                _ if is_maximum => Ok(Err(Role::Nothing)),
                _ => Err(IndexError {
                    operator: objective.name,
                    argument: "targets",
                    index,
                    position,
                    allowed: 0..objective.classes,
                }
                .into()),
            }
        };
        let operands = Operands::default();
        (first..)
            .zip(&operands.flat::<I>(objective.targets)?[first..][..rows])
            .map(check)
            .collect()
    }
    match objective.targets.dtype() {
        DType::U8 => read::<u8>(objective, first, rows),
        DType::U32 => read::<u32>(objective, first, rows),
        _ => read::<i64>(objective, first, rows),
    }
}

pub(super) fn roles(objective: Objective) -> Result<Output> {
    let code = |target: Target| f32::from(target.err().unwrap_or(Role::Class) as i8);
    let codes = targets(objective, 0, objective.rows())?
        .into_iter()
        .map(code);
    Ok(Output::from_vec(codes.collect(), &[objective.rows()]))
}

fn to_f32(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor
        .detach()
        .flatten_all()?
        .to_dtype(DType::F32)?
        .to_vec1()
}

/// The logits, and all that says what their loss is.
struct Loss<'a, T> {
    logits: Rows<'a, T>,
    targets: Vec<Target>,
    /// Empty if nothing needs them.
    class_weights: Vec<f32>,
    hard: f64,
    smooth: f64,
    cap: Option<f32>,
}

impl<'a, T: Element> Loss<'a, T> {
    fn new(
        objective: Objective,
        operands: &'a Operands,
        logits: &Tensor,
        first: usize,
    ) -> Result<Self> {
        let [hard, smooth] = objective.target_weights();
        Ok(Self {
            logits: operands.rows(logits, 1)?,
            targets: targets(objective, first, logits.dim(0)?)?,
            class_weights: match &objective.options.class_weights {
                Some(weights) => to_f32(weights)?,
                None => vec![1.0; if smooth > 0.0 { objective.classes } else { 0 }],
            },
            hard,
            smooth,
            cap: objective.options.soft_cap.map(|cap| cap as f32),
        })
    }

    /// The capped logits, and their derivative.
    #[inline(always)]
    fn capped<S: Simd>(&self, x: Lanes<S>) -> Curve<S> {
        let one = Lanes::splat(1.0);
        let Some(cap) = self.cap else {
            return Curve {
                value: x,
                slope: one,
            };
        };
        let squashed = (x * cap.recip()).tanh();
        Curve {
            value: squashed * cap,
            slope: squashed.mul_add(-squashed, one),
        }
    }
}

pub(super) fn stats<T: Element>(
    objective: Objective,
    logits: &Tensor,
    first: usize,
) -> Result<Output> {
    let (operands, shape) = (Operands::default(), RowShape::of(logits, 1));
    let loss = Loss::<T>::new(objective, &operands, logits, first)?;
    let kernel = Forward {
        total_weight: loss.class_weights.iter().copied().map(f64::from).sum(),
        loss,
        z_loss: objective.options.z_loss,
        stats: Buffer::when(true, &[shape.rows, STATS])?,
    };
    row_reduce(&kernel, shape, 0)?;
    // SAFETY: every row has been written.
    let stats = kernel.stats.map(|stats| unsafe { stats.finish() });
    stats.context("no statistics were saved")
}

struct Forward<'a, T> {
    loss: Loss<'a, T>,
    total_weight: f64,
    z_loss: f64,
    stats: Option<Buffer<f32>>,
}

impl<T: Element> RowReduceKernel for Forward<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, _: &mut [f32]) {
        let (loss, x) = (&self.loss, row.of(&self.loss.logits));
        let target = match loss.targets[row.index()] {
            Ok(target) => target,
            Err(role) => {
                return row.save(
                    &self.stats,
                    &[0.0, f32::from(role == Role::Nothing), 0.0, 0.0, 0.0],
                );
            }
        };
        let mut largest = Lanes::<S>::splat(f32::MIN);
        row.for_each(
            #[inline(always)]
            |span| largest = largest.max(span.pad(span.load(x), f32::MIN)),
        );
        let largest = loss
            .capped(Lanes::<S>::splat(largest.largest()))
            .value
            .largest();
        let chosen = loss
            .capped(Lanes::<S>::splat(x[target].widen()))
            .value
            .largest();
        let [sum, deficit] = row.sums(
            #[inline(always)]
            |span, [sum, deficit]| {
                span.prefetch_next(x);
                let x = loss.capped(span.load(x)).value;
                *sum = *sum + span.trim((x - largest).exp());
                if loss.smooth > 0.0 {
                    let shortfall = span.trim(Lanes::splat(chosen) - x);
                    *deficit = span.load(&loss.class_weights).mul_add(shortfall, *deficit);
                }
            },
        );
        let weight = loss
            .class_weights
            .get(target)
            .map_or(1.0, |&weight| f64::from(weight));
        let (largest, log_sum) = (f64::from(largest), sum.ln());
        let mut mass = loss.hard * weight + loss.smooth * self.total_weight;
        let mut value = mass * (largest - f64::from(chosen) + log_sum) + loss.smooth * deficit;
        if self.z_loss > 0.0 {
            let pull = self.z_loss * weight * (largest + log_sum);
            (value, mass) = (value + pull * (largest + log_sum), mass + 2.0 * pull);
        }
        row.save(
            &self.stats,
            &[value, weight, largest, log_sum, mass].map(|stat| stat as f32),
        );
    }
}

/// The sum of one column of the statistics.
fn total(stats: &Tensor, column: usize) -> Result<f64> {
    let operands = Operands::default();
    let values = operands
        .flat::<f32>(stats)?
        .iter()
        .skip(column)
        .step_by(STATS);
    Ok(values.copied().map(f64::from).sum())
}

/// The incoming gradient's factor for each row, or one for all.
fn factors(incoming: Incoming) -> Result<Vec<f32>> {
    let scale = match incoming.mean_of.map(|stats| total(stats, 1)).transpose()? {
        Some(0.0) => 0.0,
        weight => f64::from(incoming.scale) / weight.unwrap_or(1.0),
    };
    let dy = incoming.dy.map_or(Ok(vec![1.0]), to_f32)?;
    Ok(dy
        .into_iter()
        .map(|dy| (f64::from(dy) * scale) as f32)
        .collect())
}

pub(super) fn loss(reduction: Reduction, stats: &Tensor, dtype: DType) -> Result<Output> {
    let losses = match reduction {
        Reduction::None => to_f32(&stats.narrow(1, 0, 1)?)?,
        _ => vec![total(stats, 0)? as f32 * factors(Incoming::of(reduction, None, stats))?[0]],
    };
    let loss = FloatBuffer::new(&reduction.dims(stats.dim(0)?), dtype)?;
    // SAFETY: this thread writes all of it.
    unsafe {
        loss.write(0, &losses)?;
        Ok(loss.finish())
    }
}

pub(super) fn gradient<T: Element>(
    objective: Objective,
    logits: &Tensor,
    first: usize,
    stats: &Tensor,
    incoming: Incoming,
) -> Result<Output> {
    let operands = Operands::default();
    let kernel = Backward::<T> {
        loss: Loss::new(objective, &operands, logits, first)?,
        stats: operands.rows(stats, 1)?,
        factors: factors(incoming)?,
        gradient: Buffer::new(logits.dims())?.written_slowly(true),
    };
    elementwise(&kernel, RowShape::of(logits, 1))?;
    // SAFETY: every piece has been written.
    Ok(unsafe { kernel.gradient.finish() })
}

struct Backward<'a, T> {
    loss: Loss<'a, T>,
    stats: Rows<'a, f32>,
    factors: Vec<f32>,
    gradient: Buffer<T>,
}

impl<T: Element> ElementwiseKernel for Backward<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, _: &mut [f32]) {
        let (loss, index) = (&self.loss, piece.index());
        let (Ok(target), &[_, weight, largest, log_sum, mass]) =
            (loss.targets[index], piece.saved(&self.stats))
        else {
            return piece.copy_or_zero(None, None, &self.gradient);
        };
        let dy = self.factors[index.min(self.factors.len() - 1)];
        let (per_power, per_weight) = (dy * mass * (-log_sum).exp(), dy * loss.smooth as f32);
        let place = (index * loss.logits.get(index).len() + target).checked_sub(piece.offset());
        // The target is written again, alone.
        let alone = place
            .filter(|&place| place < piece.width())
            .map(|place| piece.narrow(place, 1));
        for (part, of_target) in [(Some(piece), 0.0), (alone, dy * loss.hard as f32 * weight)] {
            let Some(part) = part else { continue };
            let (x, gradient) = (part.of(&loss.logits), part.target(&self.gradient));
            let class_weights = if loss.smooth > 0.0 {
                part.columns_of(&loss.class_weights)
            } else {
                &[]
            };
            part.for_each(
                #[inline(always)]
                |span| {
                    span.prefetch_next(x);
                    let x = loss.capped(span.load(x));
                    let mut value = (x.value - largest)
                        .exp()
                        .mul_add(Lanes::splat(per_power), Lanes::splat(-of_target));
                    if loss.smooth > 0.0 {
                        value = span
                            .load(class_weights)
                            .mul_add(Lanes::splat(-per_weight), value);
                    }
                    span.store(
                        gradient,
                        if loss.cap.is_some() {
                            value * x.slope
                        } else {
                            value
                        },
                    );
                },
            );
        }
    }
}

pub(super) fn stats_and_gradient<T: Element>(
    objective: Objective,
    logits: Output,
    first: usize,
    incoming: Incoming,
) -> Result<[Tensor; 2]> {
    let logits = &logits.into_tensor();
    let stats = stats::<T>(objective, logits, first)?.into_tensor();
    let gradient = gradient::<T>(objective, logits, first, &stats, incoming)?;
    Ok([stats, gradient.into_tensor()])
}

/// The f32 `parts`, one after another, times their factor, as a gradient of `input`.
pub(super) fn rescale<T: Element>(
    parts: &[Tensor],
    input: &Tensor,
    incoming: Incoming,
) -> Result<Output> {
    let operands = Operands::default();
    let (rows, width) = input.dims2()?;
    let mut kernel = Rescale::<T> {
        rows: Vec::new(),
        factor: factors(incoming)?[0],
        gradient: Buffer::new(input.dims())?,
    };
    for part in parts {
        kernel
            .rows
            .extend(operands.flat::<f32>(part)?.chunks_exact(width));
    }
    elementwise(&kernel, RowShape { rows, width })?;
    // SAFETY: every piece has been written.
    Ok(unsafe { kernel.gradient.finish() })
}

struct Rescale<'a, T> {
    rows: Vec<&'a [f32]>,
    factor: f32,
    gradient: Buffer<T>,
}

impl<T: Element> ElementwiseKernel for Rescale<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, _: &mut [f32]) {
        let row = self.rows[piece.index()];
        let (values, gradient) = (piece.columns_of(row), piece.target(&self.gradient));
        piece.for_each(
            #[inline(always)]
            |span| span.store(gradient, span.load(values) * self.factor),
        );
    }
}
