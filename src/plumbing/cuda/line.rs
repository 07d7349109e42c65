//! How the kernels of cuda/common/line.cuh cut a line into spans.

use super::Gpu;

/// Mirrors `Cut` there.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub spans: usize,
    longer: usize,
    least: i32,
}

impl Gpu<'_> {
    /// `length` must not be zero.
    pub fn cut(&self, length: usize) -> Cut {
        let spans = length.div_ceil(self.pack());
        Cut {
            spans,
            longer: length % spans,
            least: (length / spans) as i32,
        }
    }
}
