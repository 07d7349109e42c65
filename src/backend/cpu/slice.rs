//! Passes over a slice on the calling thread, for kernels that arrange their own threads.

use candle_core::Result;
use macerator::{Simd, WithSimd};

use super::{Element, InstructionSet, Row};

pub(crate) trait LineKernel {
    /// Writes only to slices of its own.
    fn line<S: Simd>(self, line: Row<S>);
}

pub(crate) fn on_line<K: LineKernel>(kernel: K, len: usize) -> Result<()> {
    InstructionSet::chosen()?.run::<K, _>(Line(kernel, len));
    Ok(())
}

struct Line<K>(K, usize);

impl<K: LineKernel> WithSimd for Line<K> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self) {
        // SAFETY: this row writes to no buffer.
        self.0.line(unsafe { Row::<S>::new(0, self.1) });
    }
}

/// Widens or rounds `from`.
///
/// # Safety
/// `to` must be writable for as many elements.
pub(crate) unsafe fn convert<A: Element, B: Element>(from: &[A], to: *mut B) -> Result<()> {
    on_line(Convert(from, to), from.len())
}

struct Convert<'a, A, B>(&'a [A], *mut B);

impl<A: Element, B: Element> LineKernel for Convert<'_, A, B> {
    #[inline(always)]
    fn line<S: Simd>(self, line: Row<S>) {
        line.for_each(
            // SAFETY: the caller of `convert` vouches for the line.
            #[inline(always)]
            |span| unsafe { span.write(self.1.add(span.column), span.load(self.0)) },
        );
    }
}
