//! The formulas on slices of f32. The compiler vectorises these loops for each instruction set.

use std::f32::consts::FRAC_2_SQRT_PI;

use candle_core::cpu::erf::erf_f32;

use crate::backend::cpu::{Row, Simd, SliceKernel};
use crate::kernels::strided::formula::{Formula, Function, outcomes};

pub(super) struct Arithmetic<'a> {
    pub formula: Formula,
    pub inputs: &'a [&'a [f32]],
    pub result: &'a mut [f32],
}

#[inline(always)]
fn of_one(result: &mut [f32], x: &[f32], formula: impl Fn(f32) -> f32) {
    for (result, &x) in result.iter_mut().zip(x) {
        *result = formula(x);
    }
}

#[inline(always)]
fn of_two(result: &mut [f32], inputs: &[&[f32]], formula: impl Fn(f32, f32) -> f32) {
    for ((result, &a), &b) in result.iter_mut().zip(inputs[0]).zip(inputs[1]) {
        *result = formula(a, b);
    }
}

#[inline(always)]
fn sign(x: f32) -> f32 {
    f32::from(x > 0.0) - f32::from(x < 0.0)
}

impl SliceKernel for Arithmetic<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, row: Row<S>) {
        let Self {
            formula,
            inputs,
            result,
        } = self;
        let x = inputs[0];
        match formula {
            Formula::Sum([factor, ..], constant) if inputs.len() == 1 => {
                of_one(result, x, |x| x * factor + constant)
            }
            Formula::Sum(factors, constant) => {
                of_two(result, inputs, |a, b| {
                    a * factors[0] + constant + b * factors[1]
                });
                for (terms, factor) in inputs.iter().zip(factors).skip(2) {
                    for (sum, term) in result.iter_mut().zip(*terms) {
                        *sum += term * factor;
                    }
                }
            }
            Formula::Mul(factor) => of_two(result, inputs, |a, b| a * factor * b),
            Formula::Div => of_two(result, inputs, |a, b| a / b),
            Formula::Maximum => of_two(
                result,
                inputs,
                |a, b| if a > b || a.is_nan() { a } else { b },
            ),
            Formula::Minimum => of_two(
                result,
                inputs,
                |a, b| if a < b || a.is_nan() { a } else { b },
            ),
            Formula::Compare(comparison) => {
                let truth = [0, 1, 2, 3].map(|bit| f32::from(outcomes(comparison) >> bit & 1));
                let [less, equal, greater, unordered] = truth;
                of_two(result, inputs, |a, b| {
                    let (ordered, rest) = (
                        if a < b { less } else { greater },
                        if a == b { equal } else { unordered },
                    );
                    if (a < b) | (a > b) { ordered } else { rest }
                });
            }
            Formula::Select => {
                let choices = inputs[1].iter().zip(inputs[2]);
                for ((result, &mask), (&set, &unset)) in result.iter_mut().zip(x).zip(choices) {
                    *result = if mask != 0.0 { set } else { unset };
                }
            }
            Formula::Unary(Function::Exp, _) => {
                row.for_each(
                    #[inline(always)]
                    |span| span.keep(result, span.load(x).exp()),
                );
                // The vector code neither overflows nor gives subnormal results.
                let is_far = |x: f32| (x > 87.0) | ((x < -87.0) & (x > -104.0));
                if x.iter().fold(false, |any, &x| any | is_far(x)) {
                    scalar(Function::Exp, 0.0, x, result);
                }
            }
            Formula::Unary(Function::Abs, _) => of_one(result, x, f32::abs),
            Formula::Unary(Function::Recip, _) => of_one(result, x, f32::recip),
            Formula::Unary(Function::Sqr, _) | Formula::Unary(Function::Powf, 2.0) => {
                of_one(result, x, |x| x * x)
            }
            Formula::Unary(Function::Sqrt, _) => of_one(result, x, f32::sqrt),
            Formula::Unary(Function::Floor, _) => of_one(result, x, f32::floor),
            Formula::Unary(Function::Ceil, _) => of_one(result, x, f32::ceil),
            Formula::Unary(Function::Round, _) => of_one(result, x, f32::round),
            Formula::Unary(Function::Sign, _) => of_one(result, x, sign),
            Formula::Unary(function, exponent) => scalar(function, exponent, x, result),
            Formula::UnaryGradient(Function::Log, _) => of_two(result, inputs, |dy, x| dy / x),
            Formula::UnaryGradient(Function::Abs, _) => {
                of_two(result, inputs, |dy, x| dy * sign(x))
            }
            Formula::UnaryGradient(Function::Recip, _) => {
                of_two(result, inputs, |dy, y| -dy * (y * y))
            }
            Formula::UnaryGradient(Function::Sqrt, _) => {
                of_two(result, inputs, |dy, y| dy / (2.0 * y))
            }
            Formula::UnaryGradient(function, exponent) => {
                scalar_gradient(function, exponent, inputs, result)
            }
        }
    }
}

/// The functions that call the math library for each element.
#[inline(never)]
fn scalar(function: Function, exponent: f32, x: &[f32], result: &mut [f32]) {
    match function {
        Function::Exp => of_one(result, x, f32::exp),
        Function::Log => of_one(result, x, f32::ln),
        Function::Sin => of_one(result, x, f32::sin),
        Function::Cos => of_one(result, x, f32::cos),
        Function::Erf => of_one(result, x, erf_f32),
        _ => of_one(result, x, |x| x.powf(exponent)),
    }
}

#[inline(never)]
fn scalar_gradient(function: Function, exponent: f32, inputs: &[&[f32]], result: &mut [f32]) {
    match function {
        Function::Sin => of_two(result, inputs, |dy, x| dy * x.cos()),
        Function::Cos => of_two(result, inputs, |dy, x| -dy * x.sin()),
        Function::Erf => of_two(result, inputs, |dy, x| dy * FRAC_2_SQRT_PI * (-x * x).exp()),
        _ => of_two(result, inputs, |dy, x| {
            dy * exponent * x.powf(exponent - 1.0)
        }),
    }
}
