//! How the kernels of cuda/common/segment.cuh cut a segment into spans.

use super::Gpu;

/// Mirrors `Cut` there.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    length: usize,
    pub spans: usize,
    longer: usize,
    least: i32,
}

impl Gpu<'_> {
    /// `length` must not be zero.
    pub fn cut(&self, length: usize) -> Cut {
        let spans = length.div_ceil(self.pack());
        Cut {
            length,
            spans,
            longer: length % spans,
            least: (length / spans) as i32,
        }
    }

    /// For `ClippedSpan`: enough spans for a segment that starts anywhere in a pack.
    pub(super) fn clipped_cut(&self, length: usize) -> Cut {
        Cut {
            length,
            ..self.cut(length + self.pack() - 1)
        }
    }
}
