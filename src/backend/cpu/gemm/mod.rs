//! Matrix products on one thread, summed in f32.
//!
//! Those of f32 are the `gemm` crate's. No library without a system package is fast in bf16, so AMX and
//! AVX512-BF16 have micro-kernels here. Both take subnormal numbers for zero.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod pack;
#[cfg(target_arch = "x86_64")]
mod packed;

use gemm::Parallelism;
#[cfg(target_arch = "x86_64")]
pub(crate) use packed::Bf16Kernel;

/// A matrix, with its strides down and across. One of them is 1.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a, T = f32>(pub &'a [T], pub [usize; 2]);

impl<T> Strided<'_, T> {
    pub fn t(self) -> Self {
        Self(self.0, [self.1[1], self.1[0]])
    }

    fn holds(&self, [rows, columns]: [usize; 2]) -> bool {
        rows * columns == 0 || (rows - 1) * self.1[0] + (columns - 1) * self.1[1] < self.0.len()
    }
}

fn check<T>([m, n, k]: [usize; 3], [a, b]: &[Strided<T>; 2], result: &[f32], stride: usize) {
    assert!(a.holds([m, k]) && b.holds([k, n]) && Strided(result, [stride, 1]).holds([m, n]));
}

/// Sets or `adds` to a `result` whose rows are `stride` apart. Factors `in_bf16` were widened from
/// that.
pub(crate) fn multiply(
    shape: [usize; 3],
    factors: [Strided; 2],
    (result, stride): (&mut [f32], usize),
    adds: bool,
    in_bf16: bool,
) {
    if in_bf16 && let Some(kernel) = Bf16Kernel::for_shape(shape) {
        return kernel.multiply(shape, factors, (result, stride), adds);
    }
    check(shape, &factors, result, stride);
    let result = (result.as_mut_ptr(), stride);
    // SAFETY: the three have these shapes.
    unsafe { multiply_f32(shape, factors, result, adds, 1.0, Parallelism::None) };
}

/// The same with a `scale` on the product, into memory that other threads may be writing beside.
///
/// # Safety
/// The three must have these shapes, and `result` must hold values if it `adds`.
pub(crate) unsafe fn multiply_f32(
    [m, n, k]: [usize; 3],
    [a, b]: [Strided; 2],
    (result, stride): (*mut f32, usize),
    adds: bool,
    scale: f32,
    parallelism: Parallelism,
) {
    // SAFETY: the caller vouches for the shapes.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            m, n, k,
            result, 1, stride as isize, adds,
            a.0.as_ptr(), a.1[1] as isize, a.1[0] as isize,
            b.0.as_ptr(), b.1[1] as isize, b.1[0] as isize,
            1.0, scale, false, false, false, parallelism,
        );
    };
}

/// Other CPUs widen bf16.
#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy)]
pub(crate) enum Bf16Kernel {}

#[cfg(not(target_arch = "x86_64"))]
impl Bf16Kernel {
    pub fn for_shape(_: [usize; 3]) -> Option<Self> {
        None
    }

    pub fn multiply<T>(self, _: [usize; 3], _: [Strided<T>; 2], _: (&mut [f32], usize), _: bool) {
        match self {}
    }
}
