//! Vector functions, each with its method and error. cuda/common/math.cuh mirrors them.

use macerator::Simd;

use super::Lanes;

/// A distribution function and its derivative.
pub(crate) struct Curve<S: Simd> {
    pub value: Lanes<S>,
    pub slope: Lanes<S>,
}

/// Below this, `e^x` is not a normal f32.
const UNDERFLOW: f32 = -87.3;

impl<S: Simd> Lanes<S> {
    /// Horner's rule, highest power first.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut sum = Self::splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, Self::splat(coefficient));
        }
        sum
    }

    /// `(2^n, e^r - 1)` for `self = n ln 2 + r`, between `UNDERFLOW` and 88. The second is a
    /// minimax polynomial with a relative error of 1.4e-8.
    #[inline(always)]
    fn reduced_exp(self) -> (Self, Self) {
        // Adding it rounds to an integer, and leaves that integer's biased exponent in the low bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        // The first has so few bits that its product with n is exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        let rounded = self.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(ROUNDER));
        let n = rounded - ROUNDER;
        let r = n.mul_add(Self::splat(-LN_2[0]), self);
        let r = n.mul_add(Self::splat(-LN_2[1]), r);
        let rest = r.polynomial([
            0.001_388_252_6,
            0.008_366_541,
            0.041_667_2,
            0.166_665_43,
            0.499_999_97,
        ]);
        let [low, high] = rounded.0;
        let power = Self([
            (low.reinterpret::<u32>() << 23u32).reinterpret(),
            (high.reinterpret::<u32>() << 23u32).reinterpret(),
        ]);
        (power, rest.mul_add(r * r, r))
    }

    /// `e^self` for `self <= 88`, to two units in the last place. Subnormal results are 0.
    #[inline(always)]
    pub fn exp(self) -> Self {
        let (power, excess) = self.reduced_exp();
        self.if_at_most(UNDERFLOW, Self::splat(0.0), excess.mul_add(power, power))
    }

    /// From `e^(-2|x|) - 1`, which does not cancel near zero. To three units in the last place.
    #[inline(always)]
    pub fn tanh(self) -> Self {
        let exponent = self.abs() * -2.0;
        let (power, excess) = exponent.reduced_exp();
        let minus_one = excess.mul_add(power, power - 1.0);
        let negative =
            exponent.if_at_most(UNDERFLOW, Self::splat(-1.0), minus_one / (minus_one + 2.0));
        self.if_at_most(0.0, negative, -negative)
    }

    /// `1 / (1 + e^-self)`. Both tails keep their relative accuracy, and nothing overflows.
    #[inline(always)]
    pub fn logistic(self) -> Curve<S> {
        let small = (-self.abs()).exp();
        let upper = Self::splat(1.0) / (small + 1.0);
        let lower = small * upper;
        Curve {
            value: self.if_at_most(0.0, lower, upper),
            slope: lower * upper,
        }
    }

    /// The standard normal distribution. Its tail is `e^(-x^2/2)` times a polynomial in
    /// `1 / (1 + c|x|)`, a minimax fit whose relative error is below `1.1e-7 (1 + x^2/4)`.
    #[inline(always)]
    pub fn normal(self) -> Curve<S> {
        let one = Self::splat(1.0);
        let t = one / self.abs().mul_add(Self::splat(0.23125), one);
        let polynomial = t.polynomial([
            -0.071_640_77,
            0.253_853_38,
            -0.210_544_35,
            0.231_791_45,
            0.010_969_453,
            0.102_956_59,
            0.090_251_99,
            0.092_362_24,
        ]);
        let bell = (self * self * -0.5).exp();
        let tail = polynomial * t * bell;
        Curve {
            value: self.if_at_most(0.0, tail, one - tail),
            slope: bell * 0.398_942_3,
        }
    }
}
