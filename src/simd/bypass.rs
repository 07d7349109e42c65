//! Stores that bypass the cache, on x86-64. An ordinary store first reads its line from memory,
//! which is wasted on an output that will not fit the cache anyway.

use macerator::Simd;

use super::lanes::{Element, Lanes, MAX_LANES};

/// Outputs of this size or more would evict themselves.
pub(super) const BYPASS_BYTES: usize = 32 << 20;

const CHUNK: usize = 16;

/// Whether a row that starts here can bypass the cache.
#[inline(always)]
pub(super) fn takes<T>(start: *mut T) -> bool {
    cfg!(target_arch = "x86_64") && start.addr().is_multiple_of(CHUNK)
}

/// Stores `lanes` if they are whole chunks, and says whether it did.
///
/// # Safety
/// `target` must be writable for the lanes, a whole number of them into a row that `takes` accepts.
/// The thread must `flush` before anything reads it.
#[inline(always)]
pub(super) unsafe fn store<S: Simd, T: Element>(target: *mut T, lanes: Lanes<S>) -> bool {
    let bytes = Lanes::<S>::count() * size_of::<T>();
    if !bytes.is_multiple_of(CHUNK) {
        return false;
    }
    let mut rounded = [T::default(); MAX_LANES];
    // SAFETY: `rounded` takes any lanes, and the caller vouches for `target`.
    unsafe {
        T::store(rounded.as_mut_ptr(), lanes);
        #[cfg(target_arch = "x86_64")]
        for chunk in 0..bytes / CHUNK {
            use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
            let value = _mm_loadu_si128(rounded.as_ptr().cast::<__m128i>().add(chunk));
            _mm_stream_si128(target.cast::<__m128i>().add(chunk), value);
        }
    }
    true
}

/// Makes this thread's bypassing stores visible.
#[inline(always)]
pub(super) fn flush() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
