//! Launches the template in cuda/common/elementwise.cuh.

use candle_core::Result;

use super::{Address, Buffer, Gpu, PtxModule, Rows, config, variant};
use crate::backend::rows::RowShape;

#[repr(C)]
pub(crate) struct ElementwiseGeometry {
    count: usize,
    width: usize,
}

impl Gpu<'_> {
    /// `buffer` as rows of `width`.
    pub fn target(&self, buffer: Option<&Buffer>, width: usize) -> Rows {
        buffer.map_or_else(Rows::default, |b| self.target_in_packed(b, width, 0, 1))
    }

    /// The same, where each row of the buffer holds `parts` such rows side by side.
    pub fn target_in_packed(
        &self,
        buffer: &Buffer,
        width: usize,
        part: usize,
        parts: usize,
    ) -> Rows {
        Rows {
            data: buffer.address + (part * width * self.dtype.size_in_bytes()) as Address,
            allocation_end: 0,
            strides: [parts * width, 0, 0],
            sizes: [1, 1],
        }
    }

    /// # Safety
    /// `op` must mirror the kernel's struct, with operands of `shape` from this `Gpu`.
    pub unsafe fn elementwise<Op>(
        &self,
        module: &PtxModule,
        name: &str,
        shape: RowShape,
        op: &Op,
    ) -> Result<()> {
        let (count, width) = (shape.rows * shape.width, shape.width);
        let aligned = self.is_aligned(width);
        // Large blocks keep memory accesses in order, but need enough in flight to hide their ends.
        let threads = match (aligned, self.operands.count()) {
            (false, _) => 128,
            (true, 1) => 512,
            (true, _) => 1024,
        };
        let config = config(count.div_ceil(threads * self.pack()), (threads, 1))?;
        let name = [name, variant(aligned)].concat();
        // SAFETY: the caller vouches for `op`, and the blocks cover the shape.
        unsafe {
            self.launch(
                module,
                &name,
                config,
                (op, &ElementwiseGeometry { count, width }),
            )
        }
    }
}
