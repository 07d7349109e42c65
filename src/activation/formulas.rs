//! Each activation's value and gradient on the CPU. cuda/common/activations.cuh has the same.

use crate::simd::{Curve, Lanes, Simd};

pub(super) trait Formula: Copy + Sync {
    fn value<S: Simd>(self, x: Lanes<S>) -> Lanes<S>;

    /// `saved` is the input, or the output if the function [saves that](super::operator::Function).
    fn gradient<S: Simd>(self, dy: Lanes<S>, saved: Lanes<S>) -> Lanes<S>;
}

/// Implements [`Formula`] from its two expressions.
macro_rules! formula {
    ($type:ty, |$this:ident, $x:ident| $value:expr, |$dy:ident, $saved:ident| $gradient:expr) => {
        impl Formula for $type {
            #[inline(always)]
            fn value<S: Simd>($this, $x: Lanes<S>) -> Lanes<S> {
                $value
            }

            #[inline(always)]
            fn gradient<S: Simd>($this, $dy: Lanes<S>, $saved: Lanes<S>) -> Lanes<S> {
                $gradient
            }
        }
    };
}

/// `x (1 + tanh(u)) / 2` is `x logistic(2u)`, with `2u = x (LINEAR + CUBIC x^2)`.
#[derive(Clone, Copy)]
pub(super) struct GeluTanh;

impl GeluTanh {
    pub const LINEAR: f64 = 1.595_769_121_605_730_7;
    pub const CUBIC: f64 = Self::LINEAR * 0.044_715;

    /// `LINEAR + factor * CUBIC * x^2`. Far past saturation, the cap only keeps infinity from
    /// meeting zero.
    #[inline(always)]
    fn growth<S: Simd>(x: Lanes<S>, factor: f64) -> Lanes<S> {
        let square = (x * x).if_at_most(1e4, x * x, Lanes::splat(1e4));
        let [cubic, linear] = [(factor * Self::CUBIC) as f32, Self::LINEAR as f32];
        square.mul_add(Lanes::splat(cubic), Lanes::splat(linear))
    }

    #[inline(always)]
    fn gate<S: Simd>(x: Lanes<S>) -> Curve<S> {
        (x * Self::growth(x, 1.0)).logistic()
    }
}
formula!(GeluTanh, |self, x| x * Self::gate(x).value, |dy, x| {
    let gate = Self::gate(x);
    dy * (x * gate.slope).mul_add(Self::growth(x, 3.0), gate.value)
});

#[derive(Clone, Copy)]
pub(super) struct GeluErf;
formula!(GeluErf, |self, x| x * x.normal().value, |dy, x| {
    let gate = x.normal();
    dy * x.mul_add(gate.slope, gate.value)
});

#[derive(Clone, Copy)]
pub(super) struct Silu;
formula!(Silu, |self, x| x * x.logistic().value, |dy, x| {
    let gate = x.logistic();
    dy * x.mul_add(gate.slope, gate.value)
});

#[derive(Clone, Copy)]
pub(super) struct Sigmoid;
formula!(Sigmoid, |self, x| x.logistic().value, |dy, y| dy
    * (-y).mul_add(y, y));

#[derive(Clone, Copy)]
pub(super) struct Tanh;
formula!(Tanh, |self, x| x.tanh(), |dy, y| dy
    * (-y).mul_add(y, Lanes::splat(1.0)));

#[derive(Clone, Copy)]
pub(super) struct Threshold {
    pub threshold: f32,
    pub replacement: f32,
}
formula!(
    Threshold,
    |self, x| x.if_at_most(self.threshold, Lanes::splat(self.replacement), x),
    |dy, x| x.if_at_most(self.threshold, Lanes::splat(0.0), dy)
);
