//! f64 arithmetic that also tracks how much cancellation a result has been through.

use std::ops::{Add, Mul, Sub};

#[derive(Clone, Copy, Debug, Default)]
pub struct Bounded {
    pub value: f64,
    /// What one rounding on the way is relative to: `|value|`, unless terms cancelled.
    pub scale: f64,
}

impl From<f64> for Bounded {
    fn from(value: f64) -> Self {
        Self {
            value,
            scale: value.abs(),
        }
    }
}

impl Bounded {
    pub fn rsqrt(self) -> Self {
        let value = self.value.sqrt().recip();
        let scale = value * self.scale / self.value;
        Self { value, scale }
    }

    pub fn recip(self) -> Self {
        let value = self.value.recip();
        let scale = value * self.scale / self.value;
        Self { value, scale }
    }

    /// Near f32's smallest normal number the kernels may lose it whole, as the manual says.
    pub fn exp(self) -> Self {
        let value = self.value.exp();
        let sensitivity = if value < 1e-35 {
            2f64.powi(24)
        } else {
            1.0 + self.scale
        };
        Self {
            value,
            scale: value * sensitivity,
        }
    }

    pub fn ln(self) -> Self {
        let value = self.value.ln();
        Self {
            value,
            scale: value.abs() + self.scale / self.value,
        }
    }
}

impl<T: Into<Bounded>> Add<T> for Bounded {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        Self {
            value: self.value + other.value,
            scale: self.scale + other.scale,
        }
    }
}

impl<T: Into<Bounded>> Sub<T> for Bounded {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self + other.into() * -1.0
    }
}

impl<T: Into<Bounded>> Mul<T> for Bounded {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        Self {
            value: self.value * other.value,
            scale: (self.scale * other.value.abs()).max(self.value.abs() * other.scale),
        }
    }
}

/// In short runs, so that its own error stays far below what it measures.
pub fn sum(len: usize, term: impl Fn(usize) -> Bounded) -> Bounded {
    let add = |total: Bounded, term: Bounded| total + term;
    let run = |start: usize| {
        (start..len.min(start + 64))
            .map(&term)
            .fold(Bounded::default(), add)
    };
    (0..len).step_by(64).map(run).fold(Bounded::default(), add)
}

pub fn mean(len: usize, term: impl Fn(usize) -> Bounded) -> Bounded {
    sum(len, term) * (1.0 / len as f64)
}
