//! Loads and stores of one step along a row.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use macerator::Simd;

use super::buffers::Buffer;
use super::lanes::{Element, Lanes, MAX_LANES};
use super::non_temporal::{self, CACHE_LINE};
use super::tail::pad_with_zeros;
use super::{Row, is_fallback, is_scalar, primitive};

/// Where one row of an output goes.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a, T> {
    pub(super) start: *mut T,
    pub(super) width: usize,
    pub(super) is_non_temporal: bool,
    pub(super) output: PhantomData<&'a Buffer<T>>,
}

/// Up to `Lanes::count()` adjacent columns of a row. Lanes past its end load as zero.
pub(crate) struct Span<S: Simd> {
    pub(super) row: Row<S>,
    pub(super) column: usize,
    pub(super) len: usize,
}

impl<S: Simd> Span<S> {
    #[inline(always)]
    pub(super) fn is_full(self) -> bool {
        self.len == Lanes::<S>::count()
    }

    #[inline(always)]
    pub fn load<T: Element>(self, row: &[T]) -> Lanes<S> {
        // Unlike a check of the span, this one leaves the loop.
        assert!(row.len() >= self.row.width());
        // SAFETY: a span lies inside its row.
        let values = unsafe { row.get_unchecked(self.column..self.column + self.len) };
        if const { !is_scalar::<S>() } && self.is_full() {
            // SAFETY: a full span has an element for each lane.
            return unsafe { T::load(values.as_ptr()) };
        }
        primitive::<S, _>(
            #[inline(always)]
            || {
                let padded;
                let source = if const { is_scalar::<S>() } && self.is_full() {
                    values
                } else {
                    padded = pad_with_zeros::<S, T>(values);
                    &padded
                };
                // SAFETY: a full span has an element for each lane, and so has `padded`.
                unsafe { T::load(source.as_ptr()) }
            },
        )
    }

    /// Asks for these columns of the row after `row` in memory, so that this row's arithmetic hides
    /// the next one's latency.
    #[inline(always)]
    pub fn prefetch_next<T>(self, row: &[T]) {
        self.prefetch(row.as_ptr().wrapping_add(self.row.width()));
    }

    /// Asks for these columns of the row at `row`, which need not exist.
    #[inline(always)]
    pub fn prefetch<T>(self, row: *const T) {
        primitive::<S, _>(
            #[inline(always)]
            move || {
                for line in 0..(Lanes::<S>::count() * size_of::<T>()).div_ceil(CACHE_LINE) {
                    let _address = row
                        .wrapping_add(self.column)
                        .wrapping_byte_add(line * CACHE_LINE);
                    #[cfg(target_arch = "x86_64")]
                    // SAFETY: a prefetch cannot fault, and every x86-64 has it.
                    unsafe {
                        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
                        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
                    }
                }
            },
        )
    }

    /// Zeroes the lanes past the end.
    #[inline(always)]
    pub fn trim(self, lanes: Lanes<S>) -> Lanes<S> {
        self.pad(lanes, 0.0)
    }

    /// Puts `padding` in the lanes past the end.
    #[inline(always)]
    pub fn pad(self, lanes: Lanes<S>, padding: f32) -> Lanes<S> {
        const ORDINALS: [f32; MAX_LANES] = {
            let (mut ordinals, mut i) = ([0.0; MAX_LANES], 0);
            while i < MAX_LANES {
                ordinals[i] = i as f32 + 1.0;
                i += 1;
            }
            ordinals
        };
        if self.is_full() {
            return lanes;
        }
        // SAFETY: no instruction set has more lanes.
        let ordinals = unsafe { f32::load::<S>(ORDINALS.as_ptr()) };
        ordinals.if_at_most(self.len as f32, lanes, Lanes::splat(padding))
    }

    #[inline(always)]
    pub fn store<T: Element>(self, target: Target<T>, lanes: Lanes<S>) {
        assert!(target.width >= self.row.width());
        // SAFETY: a span lies inside its row, and a target's row is this thread's, which
        // flushes at the end of its group.
        unsafe {
            let at = target.start.add(self.column);
            if const { !is_fallback::<S>() } && target.is_non_temporal && self.is_full() {
                non_temporal::store(at, lanes);
            } else {
                self.write(at, lanes);
            }
        }
    }

    /// Adds to one running sum per column.
    #[inline(always)]
    pub fn add_to(self, sums: &mut [f32], lanes: Lanes<S>) {
        self.keep(sums, self.load(sums) + lanes);
    }

    /// Writes one value per column to memory that the thread has borrowed.
    #[inline(always)]
    pub fn keep<T: Element>(self, scratch: &mut [T], lanes: Lanes<S>) {
        assert!(scratch.len() >= self.row.width());
        // SAFETY: a span lies inside its row.
        unsafe { self.write(scratch.as_mut_ptr().add(self.column), lanes) }
    }

    /// # Safety
    /// `target` must be writable for the span's length.
    #[inline(always)]
    pub(super) unsafe fn write<T: Element>(self, target: *mut T, lanes: Lanes<S>) {
        if const { !is_scalar::<S>() } && self.is_full() {
            // SAFETY: `target` takes whole lanes from a full span.
            return unsafe { T::store(target, lanes) };
        }
        primitive::<S, _>(
            // SAFETY: as above, and `padded` takes any lanes.
            #[inline(always)]
            || unsafe {
                if const { is_scalar::<S>() } && self.is_full() {
                    return T::store(target, lanes);
                }
                let mut padded = MaybeUninit::<[T; MAX_LANES]>::uninit();
                T::store(padded.as_mut_ptr().cast(), lanes);
                target.copy_from_nonoverlapping(padded.as_ptr().cast(), self.len);
            },
        );
    }
}
