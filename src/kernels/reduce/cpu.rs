//! A pass of a reduction on the CPU.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::{Pass, Reduction};
use crate::backend::cpu::any::{AnyBuffer, AnyValues};
use crate::backend::cpu::{Row, Simd, SliceKernel, on_slice, try_for_ranges};
use crate::backend::operands::Operands;
use crate::backend::output::Output;

/// The elements that are widened at a time.
const PIECE: usize = 2048;
/// A row has this many running totals, so that its sum vectorises.
const TOTALS: usize = 32;
/// The most terms of one running total, which bounds its rounding error.
const LONGEST_RUN: usize = 256;

pub(super) fn parts_for(pass: Pass) -> usize {
    pass.length
        .div_ceil(LONGEST_RUN * if pass.inner == 1 { TOTALS } else { 1 })
}

impl Reduction {
    fn identity(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
            Self::Min => f32::INFINITY,
        }
    }

    /// Folds each line of `terms` into the `totals`. The last line may be short.
    #[inline(always)]
    fn fold(self, totals: &mut [f32], terms: &[f32]) {
        #[inline(always)]
        fn with(totals: &mut [f32], terms: &[f32], combine: impl Fn(f32, f32) -> f32) {
            let lines = terms.chunks_exact(totals.len());
            let rest = lines.remainder();
            for line in lines {
                (totals.iter_mut().zip(line))
                    .for_each(|(total, &term)| *total = combine(*total, term));
            }
            (totals.iter_mut().zip(rest)).for_each(|(total, &term)| *total = combine(*total, term));
        }
        match self {
            Self::Sum => with(totals, terms, |a, b| a + b),
            Self::Max => with(
                totals,
                terms,
                |a, b| if a > b || a.is_nan() { a } else { b },
            ),
            Self::Min => with(
                totals,
                terms,
                |a, b| if a < b || a.is_nan() { a } else { b },
            ),
        }
    }
}

pub(super) fn run(
    reduction: Reduction,
    x: &Tensor,
    pass: Pass,
    dims: &[usize],
    dtype: DType,
) -> Result<Output> {
    let operands = Operands::default();
    let (x, y) = (AnyValues::of(&operands, x)?, AnyBuffer::new(dims, dtype)?);
    let tasks = pass.outer * pass.parts * pass.inner.div_ceil(PIECE);
    let elements = pass.length.div_ceil(pass.parts) * pass.inner.min(PIECE);
    try_for_ranges(tasks, elements, &|tasks| {
        let mut outcome = Ok(());
        let kernel = Tasks {
            reduction,
            x,
            y: &y,
            pass,
            tasks,
            outcome: &mut outcome,
        };
        on_slice(kernel, 0).and(outcome)
    })?;
    // SAFETY: the tasks have written all of it.
    Ok(unsafe { y.finish() })
}

/// Each task reduces one part, for one piece of the inner axis.
struct Tasks<'a> {
    reduction: Reduction,
    x: AnyValues<'a>,
    y: &'a AnyBuffer,
    pass: Pass,
    tasks: Range<usize>,
    outcome: &'a mut Result<()>,
}

impl SliceKernel for Tasks<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: Row<S>) {
        *self.outcome = self.run_all();
    }
}

impl Tasks<'_> {
    #[inline(always)]
    fn run_all(&self) -> Result<()> {
        let (
            Self {
                reduction, x, y, ..
            },
            Pass {
                length,
                inner,
                parts,
                ..
            },
        ) = (self, self.pass);
        let (mut room, pieces) = (vec![0.0; PIECE.min(length * inner)], inner.div_ceil(PIECE));
        let mut columns = vec![0.0; inner.min(PIECE)];
        for task in self.tasks.clone() {
            let (line, column) = (task / pieces, task % pieces * PIECE);
            let (outer, part) = (line / parts, line % parts);
            let [first, end] = [part, part + 1].map(|part| outer * length + part * length / parts);
            let totals = &mut columns[..PIECE.min(inner - column)];
            totals.fill(reduction.identity());
            if inner == 1 {
                let mut lanes = [reduction.identity(); TOTALS];
                for start in (first..end).step_by(PIECE) {
                    reduction.fold(
                        &mut lanes,
                        x.window(start, &mut room[..PIECE.min(end - start)])?,
                    );
                }
                let mut quarter = [reduction.identity(); TOTALS / 4];
                reduction.fold(&mut quarter, &lanes);
                reduction.fold(totals, &quarter);
            } else {
                let rows = (PIECE / inner).max(1);
                for row in (first..end).step_by(rows) {
                    let room = &mut room[..rows.min(end - row) * totals.len()];
                    reduction.fold(totals, x.window(row * inner + column, room)?);
                }
            }
            // SAFETY: each task has a place of its own.
            unsafe { y.write(line * inner + column, totals)? };
        }
        Ok(())
    }
}
