//! Passes over a slice on the calling thread, for kernels that arrange their own threads.

use candle_core::Result;
use macerator::{Simd, WithSimd};

use super::{Element, InstructionSet, Lanes, Row};

pub(crate) trait SliceKernel {
    /// Writes only to slices of its own.
    fn run<S: Simd>(self, row: Row<S>);
}

pub(crate) fn on_slice<K: SliceKernel>(kernel: K, len: usize) -> Result<()> {
    InstructionSet::chosen()?.run::<K, _>(Slice(kernel, len));
    Ok(())
}

struct Slice<K>(K, usize);

impl<K: SliceKernel> WithSimd for Slice<K> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self) {
        // SAFETY: this row writes to no buffer.
        self.0.run(unsafe { Row::<S>::new(0, self.1) });
    }
}

/// `Lanes::count()` of the instruction set that kernels run with.
pub(crate) fn lane_count() -> Result<usize> {
    struct Count<'a>(&'a mut usize);

    impl SliceKernel for Count<'_> {
        #[inline(always)]
        fn run<S: Simd>(self, _: Row<S>) {
            *self.0 = Lanes::<S>::count();
        }
    }

    let mut count = 0;
    on_slice(Count(&mut count), 0)?;
    Ok(count)
}

/// Widens or rounds `from`.
///
/// # Safety
/// `to` must be writable for as many elements.
pub(crate) unsafe fn convert<A: Element, B: Element>(from: &[A], to: *mut B) -> Result<()> {
    on_slice(Convert(from, to), from.len())
}

/// [`convert`] between slices of one length.
pub(crate) fn convert_slice<A: Element, B: Element>(from: &[A], to: &mut [B]) -> Result<()> {
    assert_eq!(from.len(), to.len());
    // SAFETY: `to` has as many elements.
    unsafe { convert(from, to.as_mut_ptr()) }
}

struct Convert<'a, A, B>(&'a [A], *mut B);

impl<A: Element, B: Element> SliceKernel for Convert<'_, A, B> {
    #[inline(always)]
    fn run<S: Simd>(self, row: Row<S>) {
        row.for_each(
            // SAFETY: the caller of `convert` vouches for the line.
            #[inline(always)]
            |span| unsafe { span.write(self.1.add(span.column), span.load(self.0)) },
        );
    }
}
