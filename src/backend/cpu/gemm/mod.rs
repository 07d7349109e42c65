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
    shape @ [m, n, k]: [usize; 3],
    factors @ [a, b]: [Strided; 2],
    (result, stride): (&mut [f32], usize),
    adds: bool,
    in_bf16: bool,
) {
    if let Some(kernel) = Bf16Kernel::for_shape(shape).filter(|_| in_bf16) {
        return kernel.multiply(shape, factors, (result, stride), adds);
    }
    check(shape, &factors, result, stride);
    // SAFETY: the three have these shapes.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            m, n, k,
            result.as_mut_ptr(), 1, stride as isize, adds,
            a.0.as_ptr(), a.1[1] as isize, a.1[0] as isize,
            b.0.as_ptr(), b.1[1] as isize, b.1[0] as isize,
            1.0, 1.0, false, false, false, gemm::Parallelism::None,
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
