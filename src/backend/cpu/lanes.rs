//! The unit of CPU arithmetic, and how each dtype is widened to it and rounded from it.

use std::ops::{Add, Div, Mul, Neg, Sub};

use candle_core::WithDType;
use half::{bf16, f16};
use macerator::{Scalar, Simd, Vector, vload_unaligned, vstore_unaligned};

use super::primitive;

/// Two registers of f32: what one register of a half type widens to.
pub(crate) struct Lanes<S: Simd>(pub(super) [Vector<S, f32>; 2]);

/// The most lanes of any instruction set.
pub(super) const MAX_LANES: usize = 32;

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    pub fn count() -> usize {
        2 * f32::lanes::<S>()
    }

    #[inline(always)]
    pub fn splat(value: f32) -> Self {
        primitive::<S, _>(
            #[inline(always)]
            move || Self([value.splat(); 2]),
        )
    }

    /// `self * factor + addend`, fused where the instruction set can.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        primitive::<S, _>(
            #[inline(always)]
            || {
                Self([
                    self.0[0].mul_add(factor.0[0], addend.0[0]),
                    self.0[1].mul_add(factor.0[1], addend.0[1]),
                ])
            },
        )
    }

    #[inline(always)]
    fn zip(
        self,
        other: Self,
        op: impl Fn(Vector<S, f32>, Vector<S, f32>) -> Vector<S, f32>,
    ) -> Self {
        primitive::<S, _>(
            #[inline(always)]
            || Self([op(self.0[0], other.0[0]), op(self.0[1], other.0[1])]),
        )
    }

    #[inline(always)]
    pub fn total(self) -> f32 {
        primitive::<S, _>(
            #[inline(always)]
            move || (self.0[0] + self.0[1]).reduce_add(),
        )
    }

    /// Unspecified where either is NaN.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        primitive::<S, _>(
            #[inline(always)]
            move || Self([self.0[0].max(other.0[0]), self.0[1].max(other.0[1])]),
        )
    }

    /// Unspecified where either is NaN.
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        primitive::<S, _>(
            #[inline(always)]
            move || Self([self.0[0].min(other.0[0]), self.0[1].min(other.0[1])]),
        )
    }

    #[inline(always)]
    pub fn largest(self) -> f32 {
        primitive::<S, _>(
            #[inline(always)]
            move || self.0[0].max(self.0[1]).reduce_max(),
        )
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        primitive::<S, _>(
            #[inline(always)]
            move || Self([self.0[0].abs(), self.0[1].abs()]),
        )
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        primitive::<S, _>(
            #[inline(always)]
            move || Self([self.0[0].sqrt(), self.0[1].sqrt()]),
        )
    }

    /// `then` where `self <= bound`, and `otherwise` elsewhere, NaN included.
    #[inline(always)]
    pub fn if_at_most(self, bound: f32, then: Self, otherwise: Self) -> Self {
        primitive::<S, _>(
            #[inline(always)]
            || {
                let bound = bound.splat();
                Self([
                    self.0[0].le(bound).select(then.0[0], otherwise.0[0]),
                    self.0[1].le(bound).select(then.0[1], otherwise.0[1]),
                ])
            },
        )
    }

    /// `then` where `self > bound`, and `otherwise` elsewhere, NaN included.
    #[inline(always)]
    pub fn if_above(self, bound: f32, then: Self, otherwise: Self) -> Self {
        (-self).if_at_most(-bound.next_up(), then, otherwise)
    }
}

macro_rules! lanewise {
    ($trait:ident, $method:ident) => {
        impl<S: Simd> $trait for Lanes<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(
                    other,
                    #[inline(always)]
                    |a, b| a.$method(b),
                )
            }
        }

        impl<S: Simd> $trait<f32> for Lanes<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(Self::splat(other))
            }
        }
    };
}
lanewise!(Add, add);
lanewise!(Sub, sub);
lanewise!(Mul, mul);
lanewise!(Div, div);

impl<S: Simd> Neg for Lanes<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        primitive::<S, _>(
            #[inline(always)]
            move || Self([-self.0[0], -self.0[1]]),
        )
    }
}

/// A dtype with kernels. Widening is exact; rounding is to nearest, ties to even.
pub(crate) trait Element: WithDType + Default {
    /// # Safety
    /// `source` must be readable for `Lanes::count()` elements.
    unsafe fn load<S: Simd>(source: *const Self) -> Lanes<S>;

    /// # Safety
    /// `target` must be writable for `Lanes::count()` elements.
    unsafe fn store<S: Simd>(target: *mut Self, lanes: Lanes<S>);

    /// The values that storing and loading again would give.
    fn round<S: Simd>(lanes: Lanes<S>) -> Lanes<S>;

    fn widen(self) -> f32;
}

impl Element for f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(source: *const Self) -> Lanes<S> {
        // SAFETY: the caller vouches for both registers.
        unsafe {
            let second = source.add(Self::lanes::<S>());
            Lanes([vload_unaligned(source), vload_unaligned(second)])
        }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(target: *mut Self, lanes: Lanes<S>) {
        // SAFETY: the caller vouches for both registers.
        unsafe {
            vstore_unaligned(target, lanes.0[0]);
            vstore_unaligned(target.add(Self::lanes::<S>()), lanes.0[1]);
        }
    }

    #[inline(always)]
    fn round<S: Simd>(lanes: Lanes<S>) -> Lanes<S> {
        lanes
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

macro_rules! half_element {
    ($type:ty) => {
        impl Element for $type {
            #[inline(always)]
            unsafe fn load<S: Simd>(source: *const Self) -> Lanes<S> {
                // SAFETY: the caller vouches for one register.
                Lanes(unsafe { vload_unaligned::<S, Self>(source) }.widen())
            }

            #[inline(always)]
            unsafe fn store<S: Simd>(target: *mut Self, Lanes([low, high]): Lanes<S>) {
                // SAFETY: the caller vouches for one register.
                unsafe { vstore_unaligned(target, Vector::<S, Self>::narrow(low, high)) }
            }

            #[inline(always)]
            fn round<S: Simd>(Lanes([low, high]): Lanes<S>) -> Lanes<S> {
                Lanes(Vector::<S, Self>::narrow(low, high).widen())
            }

            #[inline(always)]
            fn widen(self) -> f32 {
                self.to_f32()
            }
        }
    };
}
half_element!(f16);
half_element!(bf16);
