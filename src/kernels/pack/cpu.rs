//! The CPU kernel.

use candle_core::Result;

use super::Placed;
use crate::backend::cpu::buffers::Buffer;
use crate::backend::cpu::{Element, Grain, parallel_for};
use crate::backend::operands::Operands;
use crate::backend::output::Output;

pub(super) fn pack<T: Element>(placed: &[Placed], [rows, columns]: [usize; 2]) -> Result<Output> {
    const ELEMENTS_PER_TASK: usize = 1 << 16;

    let (operands, packed) = (Operands::default(), Buffer::<T>::new(&[rows, columns])?);
    let parts = placed.iter().map(|Placed { matrix, corner }| {
        let covered = corner[0]..corner[0] + matrix.dim(0)?;
        Ok((operands.rows::<T>(matrix, 1)?, covered, corner[1]))
    });
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let least_rows = ELEMENTS_PER_TASK.div_ceil(columns);
    parallel_for(rows, Grain::AtLeast(least_rows), &|row| {
        let mut sources = parts.iter().filter(|part| part.1.contains(&row)).peekable();
        let is_whole = |values: &[T]| values.len() == columns;
        if !sources.peek().is_some_and(|part| is_whole(part.0.get(0))) {
            // SAFETY: the row is this thread's, and zero bytes are the value zero.
            unsafe { packed.part(row * columns, columns).write_bytes(0, columns) };
        }
        for (matrix, covered, first) in sources {
            let values = matrix.get(row - covered.start);
            let to = packed.part(row * columns + first, values.len());
            // SAFETY: each part lies inside the whole, so this is in the same row.
            unsafe { to.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        }
    });
    // SAFETY: every row has been written.
    Ok(unsafe { packed.finish() })
}
