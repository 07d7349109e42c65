//! im2col and its transpose, col2im, for one channel and a range of output pixels.

use std::ops::Range;

use crate::kernels::conv::shape::ConvShape;

/// Adjacent pixels of `y` whose `tap` is inside `x`.
struct Run {
    tap: usize,
    /// Where it starts in the range of pixels, and in the plane of `x`.
    column: usize,
    source: usize,
    len: usize,
}

/// The copies that unfold a plane of `x`, which are the same for every channel and sample.
#[derive(Default)]
pub(super) struct Im2col {
    runs: Vec<Run>,
    step: usize,
    pixels: Range<usize>,
    /// The part of a plane that the runs read.
    pub sources: Range<usize>,
    /// Whether some columns are padding, which no run writes.
    pub has_padding: bool,
}

impl Im2col {
    /// Makes it serve these pixels of `y`. It must always get the same `shape`.
    pub fn aim(&mut self, shape: &ConvShape, pixels: &Range<usize>) {
        if self.pixels == *pixels {
            return;
        }
        let [down, across] = shape.axes;
        (self.pixels, self.step) = (pixels.clone(), across.stride);
        self.runs.clear();
        for tap in 0..shape.taps() {
            let (i, j) = (tap / across.kernel, tap % across.kernel);
            let (rows, columns) = (down.outputs_with(i), across.outputs_with(j));
            let first_row = rows.start.max(pixels.start / across.output);
            for y in first_row..rows.end.min(pixels.end.div_ceil(across.output)) {
                let row = y * across.output;
                let start = pixels.start.max(row + columns.start);
                let end = pixels.end.min(row + columns.end);
                if start < end {
                    let source =
                        down.input_of(y, i) * across.input + across.input_of(start - row, j);
                    self.push(tap, start - pixels.start, source, end - start);
                }
            }
        }
        let ends = self
            .runs
            .iter()
            .map(|run| run.source + (run.len - 1) * self.step + 1);
        let start = self.runs.iter().map(|run| run.source).min();
        self.sources = start.unwrap_or(0)..ends.max().unwrap_or(0);
        let copied: usize = self.runs.iter().map(|run| run.len).sum();
        self.has_padding = copied < shape.taps() * pixels.len();
    }

    fn push(&mut self, tap: usize, column: usize, source: usize, len: usize) {
        match self.runs.last_mut() {
            Some(last)
                if (last.tap, last.column + last.len) == (tap, column)
                    && last.source + last.len * self.step == source =>
            {
                last.len += len;
            }
            _ => self.runs.push(Run {
                tap,
                column,
                source,
                len,
            }),
        }
    }

    /// Writes a row of `columns` for each tap, from the `sources` of a plane. Padding is left alone.
    pub fn unfold(&self, sources: &[f32], columns: &mut [f32], stride: usize) {
        for run in &self.runs {
            let from = &sources[run.source - self.sources.start..];
            let to = &mut columns[run.tap * stride + run.column..][..run.len];
            match self.step {
                1 => to.copy_from_slice(&from[..run.len]),
                // A constant stride becomes shuffles.
                2 => {
                    let (pairs, _) = from[..2 * run.len - 2].as_chunks::<2>();
                    to.iter_mut()
                        .zip(pairs)
                        .for_each(|(to, pair)| *to = pair[0]);
                    to[run.len - 1] = from[2 * run.len - 2];
                }
                step => (to.iter_mut().zip(from.chunks(step))).for_each(|(to, from)| *to = from[0]),
            }
        }
    }

    /// Adds each of the `columns` to its pixel of a whole `plane`.
    pub fn fold(&self, columns: &[f32], stride: usize, plane: &mut [f32]) {
        for run in &self.runs {
            let from = &columns[run.tap * stride + run.column..][..run.len];
            let to = &mut plane[run.source..];
            match self.step {
                1 => to.iter_mut().zip(from).for_each(|(to, from)| *to += from),
                step => (to.chunks_mut(step).zip(from)).for_each(|(to, from)| to[0] += from),
            }
        }
    }
}
