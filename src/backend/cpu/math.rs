//! Vector functions, each with its method and error. cuda/common/math.cuh mirrors them.

use std::f32::consts::{LN_2, LOG2_E};

use macerator::Simd;

use super::Lanes;

/// A distribution function and its derivative.
pub(crate) struct Curve<S: Simd> {
    pub value: Lanes<S>,
    pub slope: Lanes<S>,
}

/// `e^x` as `power * (1 + excess)`, where `power` is the nearest power of two.
struct Reduced<S: Simd> {
    power: Lanes<S>,
    excess: Lanes<S>,
}

/// Below this, `e^x` is not a normal f32.
const UNDERFLOW: f32 = -87.3;

impl<S: Simd> Lanes<S> {
    /// `self * slope + intercept`. Long polynomials are built from these pairs (Estrin's scheme),
    /// because Horner's chain would leave the CPU waiting.
    #[inline(always)]
    fn linear(self, slope: f32, intercept: f32) -> Self {
        self.mul_add(Self::splat(slope), Self::splat(intercept))
    }

    /// For `self` between `UNDERFLOW` and 88. The polynomial is a minimax fit with a relative error
    /// of 1.4e-8.
    #[inline(always)]
    fn reduced_exp(self) -> Reduced<S> {
        // Adding it rounds to an integer, and leaves that integer's biased exponent in the low bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        let rounded = self.linear(LOG2_E, ROUNDER);
        let r = (rounded - ROUNDER).mul_add(Self::splat(-LN_2), self);
        let square = r * r;
        let high = square.mul_add(
            Self::splat(0.001_388_252_6),
            r.linear(0.008_366_541, 0.041_667_2),
        );
        let rest = high.mul_add(square, r.linear(0.166_665_43, 0.499_999_97));
        let [first, second] = rounded.0;
        let power = Self([
            (first.reinterpret::<u32>() << 23u32).reinterpret(),
            (second.reinterpret::<u32>() << 23u32).reinterpret(),
        ]);
        Reduced {
            power,
            excess: rest.mul_add(square, r),
        }
    }

    /// `e^self` for `self <= 88`, to two units in the last place, plus at most what rounding the
    /// argument would add. Subnormal results are 0.
    #[inline(always)]
    pub fn exp(self) -> Self {
        let Reduced { power, excess } = self.reduced_exp();
        self.if_at_most(UNDERFLOW, Self::splat(0.0), excess.mul_add(power, power))
    }

    /// `e^self - 1` for `self <= 0`, which does not cancel near zero.
    #[inline(always)]
    pub fn exp_m1(self) -> Self {
        let Reduced { power, excess } = self.reduced_exp();
        self.if_at_most(
            UNDERFLOW,
            Self::splat(-1.0),
            excess.mul_add(power, power - 1.0),
        )
    }

    /// `ln(1 + self)` from 0 to 1, as `2 atanh(s)` with `s = self / (2 + self)`. The polynomial is a
    /// minimax fit with a relative error of 6e-9.
    #[inline(always)]
    pub fn ln_1p(self) -> Self {
        let twice = self / self.linear(0.5, 1.0);
        let square = twice * twice;
        let high = square.linear(0.000_547_109_4, 0.002_187_640_9);
        let rest = high.mul_add(square * square, square.linear(0.012_506_727, 0.083_333_02));
        (twice * square).mul_add(rest, twice)
    }

    /// The natural logarithm, from the exponent and the mantissa, with an absolute error near 1e-7.
    #[inline(always)]
    pub fn ln(self) -> Self {
        /// 2^23, whose last bits count ones. It also makes any subnormal number a normal one.
        const COUNTER: f32 = 8_388_608.0;
        let [first, second] = self.if_at_most(f32::MIN_POSITIVE, self * COUNTER, self).0;
        let bits = [first.reinterpret::<u32>(), second.reinterpret::<u32>()];
        let (counter, one) = (
            Self::splat(COUNTER).0[0].reinterpret::<u32>(),
            Self::splat(1.0).0[0].reinterpret::<u32>(),
        );
        let exponent = Self([
            ((bits[0] >> 23u32) | counter).reinterpret(),
            ((bits[1] >> 23u32) | counter).reinterpret(),
        ]);
        let mantissa = Self([
            ((bits[0] << 9u32 >> 9u32) | one).reinterpret(),
            ((bits[1] << 9u32 >> 9u32) | one).reinterpret(),
        ]);
        let bias = self.if_at_most(f32::MIN_POSITIVE, Self::splat(150.0), Self::splat(127.0));
        let of_positive =
            (exponent - COUNTER - bias).mul_add(Self::splat(LN_2), (mantissa - 1.0).ln_1p());
        let of_rest =
            (-self).if_at_most(0.0, Self::splat(f32::NEG_INFINITY), Self::splat(f32::NAN));
        self.if_at_most(0.0, of_rest, self.if_at_most(f32::MAX, of_positive, self))
    }

    /// `tanh(ln(1 + e^self))`, which gates Mish. With `e^self = a / b` it is a ratio of quadratics,
    /// and neither of the two is above 1.
    #[inline(always)]
    pub fn tanh_of_softplus(self) -> Curve<S> {
        let (small, one) = ((-self.abs()).exp(), Self::splat(1.0));
        let (a, b) = (
            self.if_at_most(0.0, small, one),
            self.if_at_most(0.0, one, small),
        );
        let numerator = a * b.mul_add(Self::splat(2.0), a);
        let inverse = one / (b + b).mul_add(b, numerator);
        let share = (b + b) * inverse;
        Curve {
            value: numerator * inverse,
            slope: a * (a + b) * share * share,
        }
    }

    /// From `e^(-2|x|) - 1`, which does not cancel near zero. To three units in the last place.
    #[inline(always)]
    pub fn tanh(self) -> Self {
        let minus_one = (self.abs() * -2.0).exp_m1();
        let negative = minus_one / (minus_one + 2.0);
        self.if_at_most(0.0, negative, -negative)
    }

    /// `1 / (1 + e^-self)`. Both tails keep their relative accuracy, and nothing overflows.
    #[inline(always)]
    pub fn logistic(self) -> Curve<S> {
        let small = (-self.abs()).exp();
        let upper = Self::splat(1.0) / (small + 1.0);
        Curve {
            value: self.if_at_most(0.0, small, Self::splat(1.0)) * upper,
            slope: small * upper * upper,
        }
    }

    /// The standard normal distribution. Its tail is `e^(-x^2/2)` times a rational function of `|x|`,
    /// a minimax fit whose relative error is below `1e-7 (1 + x^2/4)`.
    #[inline(always)]
    pub fn normal(self) -> Curve<S> {
        // The bell is zero by the cap, and carries a NaN that the cap may drop.
        let (one, a) = (Self::splat(1.0), self.abs().min(Self::splat(14.0)));
        let numerator = a
            .linear(0.014_609_406, 0.109_149_16)
            .mul_add(a, Self::splat(0.343_762))
            .mul_add(a, Self::splat(0.5));
        let denominator = a
            .linear(0.036_631_465, 0.273_223_85)
            .mul_add(a, Self::splat(0.903_519_45))
            .mul_add(a, Self::splat(1.485_405_2))
            .mul_add(a, one);
        let bell = (self * self * -0.5).exp();
        let tail = numerator / denominator * bell;
        Curve {
            value: self.if_at_most(0.0, tail, one - tail),
            slope: bell * 0.398_942_3,
        }
    }
}
