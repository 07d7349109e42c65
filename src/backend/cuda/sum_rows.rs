//! Turns partial sums into parameter gradients, with cuda/common/sum_rows.cu.

use candle_core::{DType, Result, Tensor};

use super::{Address, Buffer, Gpu, Parameter, PtxModule, config, ptx_module};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("sum_rows", { "sum_rows" => (Partials, Totals) });

const BLOCK_THREADS: usize = 1024;
/// The rows that a thread loads at once.
const BATCH: usize = 8;
/// Beyond this many rows for a thread, the rows are first spread over several blocks.
const ROWS_PER_THREAD: usize = 32;

#[repr(C)]
struct Partials {
    data: Address,
    rows: usize,
    width: usize,
}

#[repr(C)]
struct Totals {
    split: usize,
    head: Parameter,
    tail: Parameter,
}

impl Gpu<'_> {
    /// Sums the rows of `partials`. The first `split` columns are the gradient of `parameters[0]`
    /// and the rest that of `parameters[1]`, where those are given.
    pub fn parameter_gradients(
        &self,
        partials: Buffer,
        split: usize,
        parameters: [Option<&Tensor>; 2],
    ) -> Result<[Option<Output>; 2]> {
        let head = self.buffer_like(parameters[0])?;
        let tail = self.buffer_like(parameters[1])?;
        let shape = partials.shape.dims2()?.into();
        self.add_up(
            partials.address,
            shape,
            split,
            [head.as_ref(), tail.as_ref()],
        )?;
        Ok([
            Buffer::finish_optional(head)?,
            Buffer::finish_optional(tail)?,
        ])
    }

    /// The sums of the rows of `partials`, with shape `dims`.
    pub fn totals(&self, partials: &Buffer, dims: &[usize], dtype: DType) -> Result<Output> {
        let (totals, (rows, width)) = (self.buffer(dims, dtype)?, partials.shape.dims2()?);
        self.add_up(
            partials.address,
            [rows, width],
            width,
            [Some(&totals), None],
        )?;
        totals.finish()
    }

    /// The sum of the rows of an f32 matrix.
    pub fn total_of_rows(&self, matrix: &Tensor) -> Result<Buffer> {
        let (rows, width) = matrix.dims2()?;
        let total = self.buffer(&[width], DType::F32)?;
        self.add_up(
            self.contiguous(matrix)?,
            [rows, width],
            width,
            [Some(&total), None],
        )?;
        Ok(total)
    }

    fn add_up(
        &self,
        data: Address,
        [rows, width]: [usize; 2],
        split: usize,
        destinations: [Option<&Buffer>; 2],
    ) -> Result<()> {
        let columns = width.next_power_of_two().min(32);
        let row_threads = rows.div_ceil(BATCH).next_power_of_two();
        let block = (columns, row_threads.min(BLOCK_THREADS / columns));
        let partials = Partials { data, rows, width };
        if rows <= block.1 * ROWS_PER_THREAD {
            return self.sum_rows(&partials, block, 1, split, destinations);
        }
        let rows = rows.div_ceil(block.1 * BATCH).min(1024);
        let fewer = self.buffer(&[rows, width], DType::F32)?;
        self.sum_rows(&partials, block, rows, width, [Some(&fewer), None])?;
        let data = fewer.address;
        self.sum_rows(
            &Partials { data, rows, width },
            block,
            1,
            split,
            destinations,
        )
    }

    fn sum_rows(
        &self,
        partials: &Partials,
        block: (usize, usize),
        groups: usize,
        split: usize,
        destinations: [Option<&Buffer>; 2],
    ) -> Result<()> {
        let [head, tail] = destinations.map(Parameter::to_buffer);
        let mut config = config(partials.width.div_ceil(block.0), block)?;
        config.grid_dim.1 = groups as u32;
        let arguments = (partials, &Totals { split, head, tail });
        // SAFETY: the structs mirror the kernel's, and each destination holds its columns.
        unsafe { self.launch(&MODULE, "sum_rows", config, arguments) }
    }
}
