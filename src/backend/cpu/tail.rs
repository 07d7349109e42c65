//! Reads the end of a row, which fills only part of the lanes.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use macerator::Simd;

use super::lanes::{Element, MAX_LANES};

/// `values`, which are at most as many as the lanes, and then zeros. Where it can it uses masked
/// loads, because a vector load stalls on the smaller stores of a copy.
#[inline(always)]
pub(super) fn pad_with_zeros<S: Simd, T: Element>(values: &[T]) -> [T; MAX_LANES] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: registers of these sizes are only chosen on a CPU with these instructions.
    unsafe {
        if const { size_of::<S::Register>() == 64 } {
            return masked_avx512(values);
        } else if const { size_of::<S::Register>() == 32 } {
            return masked_avx2(values);
        }
    }
    copied(values)
}

#[inline(never)]
fn copied<T: Element>(values: &[T]) -> [T; MAX_LANES] {
    let mut padded = [T::default(); MAX_LANES];
    padded[..values.len()].copy_from_slice(values);
    padded
}

/// # Safety
/// The CPU must have AVX-512BW.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn masked_avx512<T: Element>(values: &[T]) -> [T; MAX_LANES] {
    const BYTES: usize = size_of::<__m512i>();
    let mut padded = [T::default(); MAX_LANES];
    for register in 0..size_of::<T>() / 2 {
        let bytes = size_of_val(values)
            .saturating_sub(register * BYTES)
            .min(BYTES);
        let source = values.as_ptr().wrapping_byte_add(register * BYTES);
        // SAFETY: only bytes of `values` are unmasked, and `padded` has room for the register.
        unsafe {
            let loaded = _mm512_maskz_loadu_epi8(((1u128 << bytes) - 1) as u64, source.cast());
            _mm512_storeu_si512(padded.as_mut_ptr().cast::<__m512i>().add(register), loaded);
        }
    }
    padded
}

/// # Safety
/// The CPU must have AVX2.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn masked_avx2<T: Element>(values: &[T]) -> [T; MAX_LANES] {
    const WORDS: usize = size_of::<__m256i>() / size_of::<i32>();
    let mut padded = [T::default(); MAX_LANES];
    let (words, source) = (
        size_of_val(values) / size_of::<i32>(),
        values.as_ptr().cast::<i32>(),
    );
    for register in 0..size_of::<T>() / 2 {
        // SAFETY: only whole words of `values` are unmasked, and `padded` has room for the register.
        unsafe {
            let places = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            let left = _mm256_set1_epi32(words as i32 - (register * WORDS) as i32);
            let whole = _mm256_cmpgt_epi32(left, places);
            let mut loaded = _mm256_maskload_epi32(source.wrapping_add(register * WORDS), whole);
            // The mask cannot split a word, so an odd half comes apart.
            if size_of::<T>() == 2 && values.len() % 2 == 1 {
                let last = _mm256_set1_epi32(source.add(words).cast::<u16>().read().into());
                loaded = _mm256_blendv_epi8(loaded, last, _mm256_cmpeq_epi32(left, places));
            }
            _mm256_storeu_si256(padded.as_mut_ptr().cast::<__m256i>().add(register), loaded);
        }
    }
    padded
}
