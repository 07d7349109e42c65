//! Each activation's value and gradient on the CPU. cuda/activation/formulas.cuh has the same.

use crate::backend::cpu::{Curve, Lanes, Simd};

pub(super) trait Formula: Copy + Sync {
    /// Whether it is also compiled as a gate.
    const GATES: bool;

    fn value<S: Simd>(self, x: Lanes<S>) -> Lanes<S>;

    /// `saved` is the input, or the output if the function [saves that](super::operator::Function).
    fn gradient<S: Simd>(self, dy: Lanes<S>, saved: Lanes<S>) -> Lanes<S>;
}

/// Implements [`Formula`] from its two expressions.
macro_rules! formula {
    ($type:ty, |$this:ident, $x:ident| $value:expr, |$dy:ident, $saved:ident| $gradient:expr) => {
        formula!($type, gates: false, |$this, $x| $value, |$dy, $saved| $gradient);
    };
    (
        $type:ty, gates: $gates:literal,
        |$this:ident, $x:ident| $value:expr, |$dy:ident, $saved:ident| $gradient:expr
    ) => {
        impl Formula for $type {
            const GATES: bool = $gates;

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
formula!(GeluTanh, gates: true, |self, x| x * Self::gate(x).value, |dy, x| {
    let gate = Self::gate(x);
    dy * (x * gate.slope).mul_add(Self::growth(x, 3.0), gate.value)
});

#[derive(Clone, Copy)]
pub(super) struct GeluErf;
formula!(GeluErf, gates: true, |self, x| x * x.normal().value, |dy, x| {
    let gate = x.normal();
    dy * x.mul_add(gate.slope, gate.value)
});

#[derive(Clone, Copy)]
pub(super) struct Silu;
formula!(Silu, gates: true, |self, x| x * x.logistic().value, |dy, x| {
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

#[inline(always)]
fn zero<S: Simd>() -> Lanes<S> {
    Lanes::splat(0.0)
}

/// Clamps to `[0, 6]`, and keeps NaN.
#[inline(always)]
fn relu6<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    x.if_at_most(0.0, zero(), x.if_above(6.0, Lanes::splat(6.0), x))
}

/// `dy` strictly between the bounds, and 0 elsewhere.
#[inline(always)]
fn if_between<S: Simd>(x: Lanes<S>, [low, high]: [f32; 2], dy: Lanes<S>) -> Lanes<S> {
    x.if_above(low, (-x).if_above(-high, dy, zero()), zero())
}

#[derive(Clone, Copy)]
pub(super) struct SquaredRelu;
formula!(
    SquaredRelu,
    |self, x| x.if_at_most(0.0, zero(), x * x),
    |dy, x| x.if_at_most(0.0, zero(), dy * x * 2.0)
);

#[derive(Clone, Copy)]
pub(super) struct Relu6;
formula!(Relu6, |self, x| relu6(x), |dy, x| if_between(
    x,
    [0.0, 6.0],
    dy
));

#[derive(Clone, Copy)]
pub(super) struct HardSigmoid;
formula!(
    HardSigmoid,
    |self, x| relu6(x + 3.0) * (1.0 / 6.0),
    |dy, x| if_between(x, [-3.0, 3.0], dy * (1.0 / 6.0))
);

#[derive(Clone, Copy)]
pub(super) struct HardSwish;
formula!(HardSwish, |self, x| x * HardSigmoid.value(x), |dy, x| {
    let curved = dy * x.mul_add(Lanes::splat(1.0 / 3.0), Lanes::splat(0.5));
    x.if_at_most(-3.0, zero(), (-x).if_at_most(-3.0, dy, curved))
});

#[derive(Clone, Copy)]
pub(super) struct Mish;
formula!(Mish, |self, x| x * x.tanh_of_softplus().value, |dy, x| {
    let gate = x.tanh_of_softplus();
    dy * x.mul_add(gate.slope, gate.value)
});

/// ELU and SELU: a factor for `e^x - 1` up to zero, and one for `x` above.
#[derive(Clone, Copy)]
pub(super) struct Elu {
    pub below: f32,
    pub above: f32,
}
formula!(
    Elu,
    |self, x| x.if_above(0.0, x * self.above, x.exp_m1() * self.below),
    |dy, x| dy * x.if_above(0.0, Lanes::splat(self.above), x.exp() * self.below)
);

#[derive(Clone, Copy)]
pub(super) struct LeakyRelu(pub f32);
formula!(
    LeakyRelu,
    |self, x| x.if_above(0.0, x, x * self.0),
    |dy, x| x.if_above(0.0, dy, dy * self.0)
);

/// Softplus with a sign of 1. With -1 it is mirrored in both axes, which gives log-sigmoid.
#[derive(Clone, Copy)]
pub(super) struct Softplus(pub f32);
formula!(
    Softplus,
    |self, x| {
        let z = x * self.0;
        (z.if_at_most(0.0, zero(), z) + (-x.abs()).exp().ln_1p()) * self.0
    },
    |dy, x| dy * (x * self.0).logistic().value
);
