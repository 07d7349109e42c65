//! Spreads rows over rayon's threads. Groups of rows depend on the shape alone, so results have
//! the same bits with any number of threads.

use std::ops::Range;

use candle_core::Result;
use macerator::{Simd, WithSimd};
use rayon::prelude::*;

use super::{InstructionSet, Row};
use crate::backend::rows::RowShape;

/// Waking another thread costs about as much as this many elements.
const ELEMENTS_PER_TASK: usize = 1 << 16;

/// Calls `run` on ranges that cover `0..items`, on several threads if the items are worth it.
pub(crate) fn for_ranges(items: usize, item_elements: usize, run: &(dyn Fn(Range<usize>) + Sync)) {
    if items * item_elements < 2 * ELEMENTS_PER_TASK {
        return run(0..items);
    }
    let step = ELEMENTS_PER_TASK.div_ceil(item_elements);
    let tasks = (0..items.div_ceil(step)).into_par_iter();
    tasks.for_each(|task| run(task * step..items.min((task + 1) * step)));
}

pub(crate) trait RowKernel: Sync {
    /// Writes one row of every output, and adds its terms to `partials`, the sums over its group.
    fn row<S: Simd>(&self, row: Row<S>, partials: &mut [f32]);
}

/// Runs `kernel` on every row, and returns the totals of its `sums` sums over the rows.
pub(crate) fn reduce_rows<K: RowKernel>(
    kernel: &K,
    shape: RowShape,
    sums: usize,
) -> Result<Vec<f64>> {
    let instructions = InstructionSet::chosen()?;
    let RowShape { rows, width } = shape;
    let group_rows = match sums {
        0 => ELEMENTS_PER_TASK.div_ceil(width),
        // Long enough to keep the partials small, short enough to keep them accurate in f32.
        _ => (rows / 32).clamp(16, 128),
    };
    let run = |group: usize| {
        let mut partials = vec![0.0; sums];
        instructions.run::<K, _>(Group {
            kernel,
            rows: group * group_rows..rows.min((group + 1) * group_rows),
            width,
            partials: &mut partials,
        });
        partials
    };
    let groups = 0..rows.div_ceil(group_rows);
    let partials: Vec<Vec<f32>> = if groups.len() == 1 || rows * width < 2 * ELEMENTS_PER_TASK {
        groups.map(run).collect()
    } else {
        let groups_per_task = ELEMENTS_PER_TASK.div_ceil(group_rows * width);
        groups
            .into_par_iter()
            .with_min_len(groups_per_task)
            .map(run)
            .collect()
    };

    let mut totals = vec![0.0; sums];
    for partials in partials {
        for (total, partial) in totals.iter_mut().zip(partials) {
            *total += f64::from(partial);
        }
    }
    Ok(totals)
}

struct Group<'a, K> {
    kernel: &'a K,
    rows: Range<usize>,
    width: usize,
    partials: &'a mut [f32],
}

impl<K: RowKernel> WithSimd for Group<'_, K> {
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
