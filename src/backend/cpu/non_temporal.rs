//! Non-temporal stores, on x86-64. An ordinary store first reads its cache line from memory, which
//! is wasted on an output that will not fit the cache anyway.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{
    __m128i, __m512i, _mm_loadu_si128, _mm_stream_si128, _mm512_loadu_si512, _mm512_stream_si512,
};
use std::mem::MaybeUninit;

use macerator::Simd;

use super::lanes::{Element, Lanes, MAX_LANES};

pub(super) const CACHE_LINE: usize = 64;

/// What a pass does between its stores.
#[derive(Clone, Copy)]
pub(super) enum StoreKind {
    Computes,
    Copies,
}

const CHUNK: usize = 16;

/// Whether a row that starts at `row` should take non-temporal stores. Each span must be aligned
/// chunks. `stream` is how many elements are written between one tail or jump and the next.
#[inline(always)]
pub(super) fn suits<S: Simd, T>(
    row: *mut T,
    output_bytes: usize,
    stream: usize,
    pass: StoreKind,
) -> bool {
    let span_bytes = Lanes::<S>::count() * size_of::<T>();
    // Smaller outputs may still be in the cache for their reader.
    let gains = match pass {
        // With less than a line for each span, lines would go to memory half written.
        StoreKind::Computes => output_bytes >= 32 << 20 && span_bytes >= CACHE_LINE,
        StoreKind::Copies => output_bytes >= 16 << 20,
    };
    cfg!(target_arch = "x86_64")
        && gains
        // The partly filled line at a stream's end costs more than a shorter one saves.
        && stream >= (4 << 10) / size_of::<T>()
        && span_bytes.is_multiple_of(CHUNK)
        && row.addr().is_multiple_of(CHUNK)
}

/// # Safety
/// `target` must be writable for the lanes, a whole number of chunks into a row that `suits`.
/// The thread must `flush` before anything reads it.
#[inline(always)]
pub(super) unsafe fn store<S: Simd, T: Element>(target: *mut T, lanes: Lanes<S>) {
    let mut rounded = MaybeUninit::<[T; MAX_LANES]>::uninit();
    let start = rounded.as_mut_ptr().cast();
    // SAFETY: `rounded` takes any lanes, and the caller vouches for `target`.
    unsafe {
        T::store(start, lanes);
        copy::<S, T>(target, start);
    }
}

/// # Safety
/// As for [`store`], and `values` must have a value for each lane.
#[inline(always)]
pub(super) unsafe fn copy<S: Simd, T>(target: *mut T, values: *const T) {
    #[cfg(target_arch = "x86_64")]
    {
        // This is inlined at every store, where unrolling loops would cost much compile time.
        macro_rules! stream {
    ($vector:ty, $load:ident, $stream:ident: $($i:literal)+) => {$(
        if const { $i < 2 * size_of::<S::Register>() / size_of::<f32>() * size_of::<T>() / size_of::<$vector>() } {
            $stream(target.cast::<$vector>().add($i), $load(values.cast::<$vector>().add($i)));
        }
    )+};
}
        // SAFETY: registers of a line's size are only chosen on a CPU with AVX-512, whose lanes are
        // whole lines in any dtype. The caller vouches for both pointers, and `target` is aligned.
        unsafe {
            if const { size_of::<S::Register>() == CACHE_LINE }
                && target.addr().is_multiple_of(CACHE_LINE)
            {
                stream!(__m512i, _mm512_loadu_si512, _mm512_stream_si512: 0 1);
            } else {
                stream!(__m128i, _mm_loadu_si128, _mm_stream_si128: 0 1 2 3 4 5 6 7);
            }
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller vouches for `target`.
    unsafe {
        target.copy_from_nonoverlapping(values, Lanes::<S>::count());
    }
}

/// Makes this thread's non-temporal stores visible.
#[inline(always)]
pub(super) fn flush() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
