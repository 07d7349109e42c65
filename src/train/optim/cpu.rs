//! The CPU kernels. Threads share each large tensor.

use candle_core::{Context, DType, Result, Tensor};
use half::{bf16, f16};

use super::step::Update;
use crate::backend::cpu::{Element, Lanes, Row, Simd, SliceKernel, on_slice, parallel_consume};
use crate::backend::in_place::update_in_place;
use crate::backend::operands::Operands;

pub(super) const NAME: &str = "an optimizer";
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
pub(super) use by_dtype;

/// Calls a function on an [`Update`], with the types of its variable and of its gradient.
macro_rules! by_both_dtypes {
    ($update:ident, $function:ident::<$moments:ident>($with:expr)) => {
        match ($update.variable.dtype(), $update.gradient.dtype()) {
            (DType::F16, DType::F32) => $function::<f16, f32, $moments>($update, $with),
            (DType::F16, _) => $function::<f16, f16, $moments>($update, $with),
            (DType::BF16, DType::F32) => $function::<bf16, f32, $moments>($update, $with),
            (DType::BF16, _) => $function::<bf16, bf16, $moments>($update, $with),
            _ => $function::<f32, f32, $moments>($update, $with),
        }
    };
}
pub(super) use by_both_dtypes;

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

/// An elementwise step, which keeps so many moments for each value.
pub(super) trait Formula<const MOMENTS: usize>: Copy + Send + Sync {
    /// Updates the moments by the gradient `g`, and returns what `value` loses.
    fn change<S: Simd>(
        &self,
        g: Lanes<S>,
        value: Lanes<S>,
        moments: &mut [Lanes<S>; MOMENTS],
    ) -> Lanes<S>;

    /// The same in plain candle ops.
    fn reference(&self, g: &Tensor, value: &Tensor, moments: &mut [Tensor]) -> Result<Tensor>;
}

pub(super) fn update<const MOMENTS: usize>(
    update: &Update,
    factor: f64,
    formula: impl Formula<MOMENTS>,
) -> Result<()> {
    let with = (factor as f32, formula);
    by_both_dtypes!(update, update_as::<MOMENTS>(with))
}

fn update_as<T: Element, G: Element, const MOMENTS: usize>(
    Update {
        variable,
        gradient,
        state,
        ..
    }: &Update,
    (factor, formula): (f32, impl Formula<MOMENTS>),
) -> Result<()> {
    let operands = Operands::default();
    let gradient = operands.flat::<G>(gradient)?;
    let tensors: Vec<&Tensor> = [*variable]
        .into_iter()
        .chain(state.moments[..MOMENTS].iter().map(|moment| &moment.values))
        .chain(&state.master)
        .collect();
    update_in_place(NAME, &tensors, |held| {
        let mut held = held.into_iter();
        let variable = held.next().context("a tensor is missing")?;
        let variable = variable.into_slice::<T>()?.chunks_mut(PIECE);
        let wide = held.map(|tensor| Ok(tensor.into_slice()?.chunks_mut(PIECE)));
        let mut wide = wide.collect::<Result<Vec<_>>>()?;
        run(gradient
            .chunks(PIECE)
            .zip(variable)
            .map(|(gradient, variable)| {
                let mut pieces = wide.iter_mut().filter_map(Iterator::next);
                let mut next = || pieces.next().unwrap_or_default();
                let step = Step {
                    gradient,
                    variable,
                    moments: std::array::from_fn(|_| next()),
                    master: next(),
                    factor,
                    formula,
                };
                (step, gradient.len())
            }))
    })
}

pub(super) struct Step<'a, T, G, F, const MOMENTS: usize> {
    pub gradient: &'a [G],
    pub variable: &'a mut [T],
    pub moments: [&'a mut [f32]; MOMENTS],
    /// Empty for an f32 variable.
    pub master: &'a mut [f32],
    pub factor: f32,
    pub formula: F,
}

impl<T: Element, G: Element, F: Formula<MOMENTS>, const MOMENTS: usize> SliceKernel
    for Step<'_, T, G, F, MOMENTS>
{
    #[inline(always)]
    fn run<S: Simd>(mut self, row: Row<S>) {
        let (formula, has_master) = (self.formula, T::DTYPE != DType::F32);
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
                let mut moments = [value; MOMENTS];
                for (moment, stored) in moments.iter_mut().zip(&self.moments) {
                    *moment = span.load(stored);
                }
                let g = span.load(self.gradient) * self.factor;
                value = value - formula.change(g, value, &mut moments);
                for (&moment, stored) in moments.iter().zip(&mut self.moments) {
                    span.keep(stored, moment);
                }
                span.keep(self.variable, value);
                if has_master {
                    span.keep(self.master, value);
                }
            },
        );
    }
}
