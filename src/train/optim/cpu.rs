//! The CPU kernels. Threads share each large tensor.

use candle_core::{Context, DType, Result, Tensor};
use half::{bf16, f16};

use super::adamw::NAME;
use super::rule::{Coefficients, Update};
use crate::backend::cpu::{Element, Lanes, Row, Simd, SliceKernel, on_slice, parallel_consume};
use crate::backend::in_place::update_in_place;
use crate::backend::operands::Operands;

/// The elements of one task.
const PIECE: usize = 1 << 16;

/// Runs each kernel on its number of elements.
fn run<K: SliceKernel + Send>(pieces: impl Iterator<Item = (K, usize)>) -> Result<()> {
    parallel_consume(pieces, |(kernel, len)| on_slice(kernel, len))
}

macro_rules! by_dtype {
    ($tensor:expr, $function:ident($($argument:expr),*)) => {
        match $tensor.dtype() {
            DType::F16 => $function::<f16>($($argument),*),
            DType::BF16 => $function::<bf16>($($argument),*),
            _ => $function::<f32>($($argument),*),
        }
    };
}

pub(super) fn sum_of_squares(gradient: &Tensor, scale: f64) -> Result<f64> {
    fn typed<T: Element>(gradient: &Tensor, scale: f32) -> Result<f64> {
        let operands = Operands::default();
        let pieces = operands.flat::<T>(gradient)?.chunks(PIECE);
        let mut sums = vec![0.0; pieces.len()];
        run(pieces
            .zip(&mut sums)
            .map(|(values, sum)| (Squares { values, scale, sum }, values.len())))?;
        Ok(sums.iter().sum())
    }
    by_dtype!(gradient, typed(gradient, scale as f32))
}

struct Squares<'a, T> {
    values: &'a [T],
    scale: f32,
    sum: &'a mut f64,
}

impl<T: Element> SliceKernel for Squares<'_, T> {
    #[inline(always)]
    fn run<S: Simd>(self, row: Row<S>) {
        [*self.sum] = row.sums(
            #[inline(always)]
            |span, [sum]| {
                let value = span.load(self.values) * self.scale;
                *sum = value.mul_add(value, *sum);
            },
        );
    }
}

pub(super) fn accumulate(gradient: &Tensor, total: &Tensor, weight: f64) -> Result<()> {
    fn typed<T: Element>(gradient: &Tensor, totals: &mut [f32], weight: f32) -> Result<()> {
        let operands = Operands::default();
        let pieces = operands
            .flat::<T>(gradient)?
            .chunks(PIECE)
            .zip(totals.chunks_mut(PIECE));
        run(pieces.map(|(values, totals)| {
            (
                Accumulate {
                    values,
                    totals,
                    weight,
                },
                values.len(),
            )
        }))
    }
    update_in_place(NAME, &[total], |mut held| {
        by_dtype!(
            gradient,
            typed(gradient, held.remove(0).into_slice()?, weight as f32)
        )
    })
}

struct Accumulate<'a, T> {
    values: &'a [T],
    totals: &'a mut [f32],
    weight: f32,
}

impl<T: Element> SliceKernel for Accumulate<'_, T> {
    #[inline(always)]
    fn run<S: Simd>(self, row: Row<S>) {
        row.for_each(
            #[inline(always)]
            |span| {
                let total = span
                    .load(self.values)
                    .mul_add(Lanes::splat(self.weight), span.load(self.totals));
                span.keep(self.totals, total);
            },
        );
    }
}

pub(super) fn update(update: &Update, with: Coefficients) -> Result<()> {
    fn typed<T: Element>(update: &Update, with: Coefficients) -> Result<()> {
        match update.gradient.dtype() {
            DType::F32 => update_as::<T, f32>(update, with),
            _ => update_as::<T, T>(update, with),
        }
    }
    by_dtype!(update.variable, typed(update, with))
}

fn update_as<T: Element, G: Element>(
    Update {
        variable,
        gradient,
        state,
        ..
    }: &Update,
    with: Coefficients,
) -> Result<()> {
    let operands = Operands::default();
    let gradient = operands.flat::<G>(gradient)?;
    let tensors: Vec<&Tensor> = [variable, &state.exp_avg, &state.exp_avg_sq]
        .into_iter()
        .chain(&state.master)
        .collect();
    update_in_place(NAME, &tensors, |held| {
        let mut held = held.into_iter();
        let mut next = || held.next().context("a tensor is missing");
        let variable = next()?.into_slice::<T>()?.chunks_mut(PIECE);
        let exp_avg = next()?.into_slice()?.chunks_mut(PIECE);
        let exp_avg_sq = next()?.into_slice()?.chunks_mut(PIECE);
        let master = held.next().map(|master| master.into_slice()).transpose()?;
        let mut master = master.unwrap_or_default().chunks_mut(PIECE);
        let pieces = gradient
            .chunks(PIECE)
            .zip(variable)
            .zip(exp_avg.zip(exp_avg_sq));
        run(pieces.map(|((gradient, variable), (exp_avg, exp_avg_sq))| {
            let master = master.next().unwrap_or_default();
            (
                Step {
                    gradient,
                    variable,
                    exp_avg,
                    exp_avg_sq,
                    master,
                    with,
                },
                gradient.len(),
            )
        }))
    })
}

struct Step<'a, T, G> {
    gradient: &'a [G],
    variable: &'a mut [T],
    exp_avg: &'a mut [f32],
    exp_avg_sq: &'a mut [f32],
    /// Empty for an f32 variable.
    master: &'a mut [f32],
    with: Coefficients,
}

impl<T: Element, G: Element> SliceKernel for Step<'_, T, G> {
    #[inline(always)]
    fn run<S: Simd>(self, row: Row<S>) {
        let (with, has_master) = (self.with, T::DTYPE != DType::F32);
        let [kept, taken] =
            [with.kept, with.kept.map(|kept| 1.0 - kept)].map(|both| both.map(|v| v as f32));
        let [factor, step_size, correction, eps, decay] = [
            with.factor,
            with.step_size,
            with.correction,
            with.eps,
            with.decay,
        ]
        .map(|v| v as f32);
        row.for_each(
            #[inline(always)]
            |span| {
                let mut value = span.load(self.variable);
                if has_master {
                    let master = span.load(self.master);
                    value = (T::round(master) - value)
                        .abs()
                        .if_at_most(0.0, master, value);
                }
                let g = span.load(self.gradient) * factor;
                let exp_avg = span
                    .load(self.exp_avg)
                    .mul_add(Lanes::splat(kept[0]), g * taken[0]);
                let exp_avg_sq = span
                    .load(self.exp_avg_sq)
                    .mul_add(Lanes::splat(kept[1]), g * taken[1] * g);
                let direction = exp_avg
                    / exp_avg_sq
                        .sqrt()
                        .mul_add(Lanes::splat(correction), Lanes::splat(eps));
                value = value - direction.mul_add(Lanes::splat(step_size), value * decay);
                span.keep(self.exp_avg, exp_avg);
                span.keep(self.exp_avg_sq, exp_avg_sq);
                span.keep(self.variable, value);
                if has_master {
                    span.keep(self.master, value);
                }
            },
        );
    }
}
