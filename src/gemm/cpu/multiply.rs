//! One tile's products in f32, by the `gemm` crate on the calling thread.

use std::ops::Range;

use candle_core::Result;

use super::even_ranges;
use crate::plumbing::floats::FloatRows;

/// Some `lines` of a matrix: its columns if it is `transposed`, and otherwise its rows.
pub(super) struct Factor<'a> {
    pub matrix: FloatRows<'a>,
    pub lines: Range<usize>,
    pub transposed: bool,
}

/// Values with their strides across and along the depth.
struct Strided<'a>(&'a [f32], isize, isize);

impl Factor<'_> {
    fn part<'a>(&'a self, depth: Range<usize>, scratch: &'a mut Vec<f32>) -> Result<Strided<'a>> {
        Ok(if self.transposed {
            let (values, stride) = self.matrix.window(depth, self.lines.clone(), scratch)?;
            Strided(values, 1, stride as isize)
        } else {
            let (values, stride) = self.matrix.window(self.lines.clone(), depth, scratch)?;
            Strided(values, stride as isize, 1)
        })
    }
}

/// Memory that a thread keeps from tile to tile.
#[derive(Default)]
pub(super) struct Scratch {
    /// Begins with the last tile's, row by row.
    pub products: Vec<f32>,
    a: Vec<f32>,
    b: Vec<f32>,
}

impl Scratch {
    pub fn zero(&mut self, len: usize) {
        self.products.clear();
        self.products.resize(len, 0.0);
    }

    /// Computes `a b^T`.
    pub fn multiply(&mut self, a: &Factor, b: &Factor, depth: usize) -> Result<()> {
        /// Bounds what is widened at once.
        const LONGEST_STEP: usize = 512;

        let (height, width) = (a.lines.len(), b.lines.len());
        if depth == 0 {
            self.zero(height * width);
        }
        self.products
            .resize(self.products.len().max(height * width), 0.0);
        for step in even_ranges(depth, LONGEST_STEP) {
            let Strided(a, a_across, a_along) = a.part(step.clone(), &mut self.a)?;
            let Strided(b, b_across, b_along) = b.part(step.clone(), &mut self.b)?;
            // SAFETY: the parts have these shapes and strides, and the products have room.
            #[rustfmt::skip]
            unsafe {
                gemm::gemm(
                    height, width, step.len(),
                    self.products.as_mut_ptr(), 1, width as isize, step.start > 0,
                    a.as_ptr(), a_along, a_across,
                    b.as_ptr(), b_across, b_along,
                    1.0, 1.0, false, false, false, gemm::Parallelism::None,
                );
            };
        }
        Ok(())
    }
}
