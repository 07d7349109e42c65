//! The row-reduction template. Threads take groups of rows, which depend on the shape alone, so
//! results have the same bits with any number of threads.

use std::ops::Range;

use candle_core::Result;
use macerator::{Simd, WithSimd};

use super::threads::{ELEMENTS_PER_TASK, Grain, parallel_map};
use super::{InstructionSet, Row};
use crate::backend::rows::RowShape;

pub(crate) trait RowReduceKernel: Sync {
    /// Writes one row of every output, and adds its terms to `partials`, the sums over its group.
    fn row<S: Simd>(&self, row: Row<S>, partials: &mut [f32]);
}

/// Runs `kernel` on every row, and returns the totals of its `sums` sums over the rows.
pub(crate) fn row_reduce<K: RowReduceKernel>(
    kernel: &K,
    shape: RowShape,
    sums: usize,
) -> Result<Vec<f64>> {
    let instructions = InstructionSet::chosen()?;
    let width = shape.width;
    Ok(sum_over_groups(shape, sums, &|rows, partials| {
        instructions.run::<K, _>(Group {
            kernel,
            rows,
            width,
            partials,
        })
    }))
}

/// Has `run` add each group of rows to its `sums` partials, and adds those up in order.
fn sum_over_groups(
    RowShape { rows, width }: RowShape,
    sums: usize,
    run: &(dyn Fn(Range<usize>, &mut [f32]) + Sync),
) -> Vec<f64> {
    let group_rows = match sums {
        0 => ELEMENTS_PER_TASK.div_ceil(width),
        // Long enough to keep the partials small, short enough to keep them accurate in f32.
        _ => (rows / 32).clamp(16, 128),
    };
    let groups = rows.div_ceil(group_rows);
    let grain = match groups == 1 || rows * width < 2 * ELEMENTS_PER_TASK {
        true => Grain::Serial,
        false => Grain::AtLeast(ELEMENTS_PER_TASK.div_ceil(group_rows * width)),
    };
    let partials = parallel_map(groups, grain, &|group| {
        let mut partials = vec![0.0; sums];
        run(
            group * group_rows..rows.min((group + 1) * group_rows),
            &mut partials,
        );
        partials
    });
    let mut totals = vec![0.0; sums];
    for partials in partials {
        for (total, partial) in totals.iter_mut().zip(partials) {
            *total += f64::from(partial);
        }
    }
    totals
}

struct Group<'a, K> {
    kernel: &'a K,
    rows: Range<usize>,
    width: usize,
    partials: &'a mut [f32],
}

impl<K: RowReduceKernel> WithSimd for Group<'_, K> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self) {
        for index in self.rows {
            // SAFETY: groups do not overlap.
            let row = unsafe { Row::<S>::new(index, self.width) };
            self.kernel.row(row, self.partials);
        }
        super::non_temporal::flush();
    }
}
