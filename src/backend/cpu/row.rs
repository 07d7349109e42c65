//! Passes over one row, a span at a time, so that an operator only states formulas.

use std::marker::PhantomData;
use std::ops::Range;

use macerator::Simd;

use super::buffers::{Buffer, Rows};
use super::is_fallback;
use super::lanes::{Element, Lanes, MAX_LANES};
use super::non_temporal::{self, CACHE_LINE, StoreKind};
use super::span::{Span, Target};

/// Sums restart in f32 after this many columns and go on in f64, so that their error does not grow
/// with the width. A tile also stays in the L1 cache.
const TILE: usize = 1024;
/// Inside a tile, short runs are summed first, so that few terms are rounded against a large one.
const SPANS_PER_RUN: usize = 8;
/// An ordinary store waits for its line, so the line that is this many bytes on is asked for early.
const OUTPUT_AHEAD: usize = 2048;

/// One row of a kernel's shape, or some adjacent columns of it. While it exists, its thread alone
/// writes that part of the outputs.
pub(crate) struct Row<S: Simd> {
    index: usize,
    first: usize,
    width: usize,
    whole_width: usize,
    /// Whether the thread's next row is elsewhere in memory.
    scattered: bool,
    /// The raw pointer keeps the row on its thread.
    owner: PhantomData<*const S>,
}

impl<S: Simd> Row<S> {
    /// # Safety
    /// No other thread may write the same row of the same buffers meanwhile.
    #[inline(always)]
    pub(super) unsafe fn new(index: usize, width: usize) -> Self {
        // SAFETY: the caller vouches for the whole row.
        unsafe { Self::part(index, 0..width, width) }
    }

    /// # Safety
    /// No other thread may write the same columns of the same row and buffers meanwhile.
    #[inline(always)]
    pub(super) unsafe fn part(index: usize, columns: Range<usize>, whole_width: usize) -> Self {
        Self {
            index,
            first: columns.start,
            width: columns.len(),
            whole_width,
            scattered: false,
            owner: PhantomData,
        }
    }

    #[inline(always)]
    pub(super) fn scattered(self, scattered: bool) -> Self {
        Self { scattered, ..self }
    }

    /// `width` of its columns, from `first` on.
    #[inline(always)]
    pub fn narrow(self, first: usize, width: usize) -> Self {
        assert!(first + width <= self.width);
        Self {
            first: self.first + first,
            width,
            ..self
        }
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.index
    }

    /// Where it starts in a contiguous tensor of the kernel's shape.
    #[inline(always)]
    pub fn offset(self) -> usize {
        self.index * self.whole_width + self.first
    }

    #[inline(always)]
    pub fn width(self) -> usize {
        self.width
    }

    #[inline(always)]
    pub fn of<'a, T>(self, rows: &Rows<'a, T>) -> &'a [T] {
        self.columns_of(rows.get(self.index))
    }

    /// The same columns of another row.
    #[inline(always)]
    pub fn columns_of<T>(self, row: &[T]) -> &[T] {
        &row[self.first..][..self.width]
    }

    /// This row of an output of the kernel's shape.
    #[inline(always)]
    pub fn target<T: Element>(self, output: &Buffer<T>) -> Target<'_, T> {
        self.target_in_packed(output, 0, 1)
    }

    /// The same, where each row of the output holds `parts` such rows side by side.
    #[inline(always)]
    pub fn target_in_packed<T: Element>(
        self,
        output: &Buffer<T>,
        part: usize,
        parts: usize,
    ) -> Target<'_, T> {
        let offset = (self.index * parts + part) * self.whole_width + self.first;
        self.target_at(output, offset, StoreKind::Computes)
    }

    #[inline(always)]
    fn target_at<T: Element>(
        self,
        output: &Buffer<T>,
        offset: usize,
        pass: StoreKind,
    ) -> Target<'_, T> {
        let start = output.part(offset, self.width);
        let is_one_stream = !self.scattered && self.width.is_multiple_of(Lanes::<S>::count());
        let stream = if is_one_stream {
            usize::MAX
        } else {
            self.whole_width
        };
        Target {
            start,
            is_non_temporal: non_temporal::suits::<S, T>(
                start,
                output.non_temporal_bytes(),
                stream,
                pass,
            ),
            width: self.width,
            output: PhantomData,
        }
    }

    #[inline(always)]
    pub fn for_each(self, body: impl FnMut(Span<S>)) {
        self.for_each_in(0..self.width, body);
    }

    /// `for_each` for a pass that mostly waits to write `target`. Past the cache, its full spans are
    /// whole lines.
    #[inline(always)]
    pub fn for_each_onto<T: Element>(self, target: Target<T>, mut body: impl FnMut(Span<S>)) {
        let lead = match target.is_non_temporal {
            true => target.start.align_offset(CACHE_LINE).min(self.width),
            false => 0,
        };
        let mut columns = 0..if lead == 0 { self.width } else { lead };
        while !columns.is_empty() {
            self.for_each_in(
                columns.clone(),
                #[inline(always)]
                |span| {
                    if !target.is_non_temporal {
                        span.prefetch(target.start.wrapping_byte_add(OUTPUT_AHEAD));
                    }
                    body(span)
                },
            );
            columns = columns.end..self.width;
        }
    }

    #[inline(always)]
    fn for_each_in(self, columns: Range<usize>, mut body: impl FnMut(Span<S>)) {
        let (row, len) = (self, Lanes::<S>::count());
        let mut column = columns.start;
        if const { is_fallback::<S>() } {
            while column < columns.end {
                let len = len.min(columns.end - column);
                body(Span { row, column, len });
                column += len;
            }
            return;
        }
        // `body` is inlined twice, so this loop's copy knows that its spans are full.
        while column + len <= columns.end {
            body(Span { row, column, len });
            column += len;
        }
        if column < columns.end {
            let len = columns.end - column;
            body(Span { row, column, len });
        }
    }

    /// Writes these columns of the whole row `source` as they are, or zeros. `next` is the row that
    /// will be copied after it.
    #[inline(always)]
    pub fn copy_or_zero<T: Element>(
        self,
        source: Option<&[T]>,
        next: Option<&[T]>,
        output: &Buffer<T>,
    ) {
        let target = self.target_at(output, self.offset(), StoreKind::Copies);
        let values = source.map(|row| self.columns_of(row));
        if !target.is_non_temporal {
            // SAFETY: the target has the row's width and is this thread's, and zero bits are zero.
            return unsafe {
                match values {
                    Some(values) => target
                        .start
                        .copy_from_nonoverlapping(values.as_ptr(), self.width),
                    None => target.start.write_bytes(0, self.width),
                }
            };
        }
        let rest = source
            .map(|row| &row[self.first + self.width..])
            .filter(|rest| !rest.is_empty());
        let (ahead, zeros) = (rest.or(next), [T::default(); MAX_LANES]);
        self.for_each_onto(
            target,
            #[inline(always)]
            |span| {
                if let Some(ahead) = ahead {
                    span.prefetch(ahead.as_ptr());
                }
                let values =
                    &values.map_or(&zeros[..], |values| &values[span.column..])[..span.len];
                // SAFETY: as in `Span::store`.
                unsafe {
                    let at = target.start.add(span.column);
                    if span.is_full() {
                        non_temporal::copy::<S, T>(at, values.as_ptr());
                    } else {
                        at.copy_from_nonoverlapping(values.as_ptr(), span.len);
                    }
                }
            },
        );
    }

    /// `N` sums over the row. `body` adds a span's terms to the running lanes.
    #[inline(always)]
    pub fn sums<const N: usize>(
        self,
        mut body: impl FnMut(Span<S>, &mut [Lanes<S>; N]),
    ) -> [f64; N] {
        let mut totals = [0.0; N];
        for tile in self.tiles() {
            let sums = self.sums_in(
                tile,
                #[inline(always)]
                |span, running| body(span, running),
            );
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total += f64::from(sum);
            }
        }
        totals
    }

    #[inline(always)]
    fn sums_in<const N: usize>(
        self,
        columns: Range<usize>,
        mut body: impl FnMut(Span<S>, &mut [Lanes<S>; N]),
    ) -> [f32; N] {
        let run_len = SPANS_PER_RUN * Lanes::<S>::count();
        let mut running = [Lanes::splat(0.0); N];
        let mut start = columns.start;
        while start < columns.end {
            let mut run = [Lanes::splat(0.0); N];
            self.for_each_in(
                start..columns.end.min(start + run_len),
                #[inline(always)]
                |span| body(span, &mut run),
            );
            for k in 0..N {
                running[k] = running[k] + run[k];
            }
            start += run_len;
        }
        let mut sums = [0.0; N];
        for (sum, lanes) in sums.iter_mut().zip(running) {
            *sum = lanes.total();
        }
        sums
    }

    /// The mean and variance of `x` in one pass over memory: Welford's update, a tile at a time.
    #[inline(always)]
    pub fn moments<T: Element>(self, x: &[T]) -> (f64, f64) {
        // Each tile is measured from the mean so far, and the first from a rough mean of its own,
        // whose offsets from the first element are exactly zero on a constant row.
        let (first, lead) = (x[0].widen(), self.width.min(TILE));
        let [offsets] = self.sums_in(
            0..lead,
            #[inline(always)]
            |span, [sum]| *sum = *sum + span.trim(span.load(x) - first),
        );
        let (mut mean, mut squares) = (f64::from(first + offsets / lead as f32), 0.0);
        for tile in self.tiles() {
            let center = mean as f32;
            let [deviations, squared] = self.sums_in(
                tile.clone(),
                #[inline(always)]
                |span, [sum, squared]| {
                    span.prefetch_next(x);
                    let deviation = span.trim(span.load(x) - center);
                    *sum = *sum + deviation;
                    *squared = deviation.mul_add(deviation, *squared);
                },
            );
            let correction = f64::from(deviations) / tile.len() as f64;
            let tile_squares = f64::from(squared) - correction * f64::from(deviations);
            let delta = f64::from(center) + correction - mean;
            let step = delta * (tile.len() as f64 / tile.end as f64);
            mean += step;
            squares += tile_squares + tile.start as f64 * step * delta;
        }
        (mean, squares / self.width as f64)
    }

    #[inline(always)]
    fn tiles(self) -> impl Iterator<Item = Range<usize>> {
        let width = self.width;
        (0..width)
            .step_by(TILE)
            .map(move |start| start..width.min(start + TILE))
    }

    /// The statistics that an earlier pass saved for this row.
    #[inline(always)]
    pub fn saved<'a>(self, stats: &Rows<'a, f32>) -> &'a [f32] {
        stats.get(self.index)
    }

    /// Writes this row's statistics.
    #[inline(always)]
    pub fn save(self, stats: &Option<Buffer<f32>>, values: &[f32]) {
        if let Some(stats) = stats {
            let target = stats.part(self.index * values.len(), values.len());
            // SAFETY: `part` checked the bounds, and the row is this thread's.
            unsafe { target.copy_from_nonoverlapping(values.as_ptr(), values.len()) }
        }
    }
}

/// `1 / sqrt(mean_square + eps)`; NaN if the sum overflowed, which 0 would hide.
#[inline(always)]
pub(crate) fn inverse_sqrt(mean_square: f64, eps: f64) -> f32 {
    if mean_square.is_infinite() {
        return f32::NAN;
    }
    (mean_square + eps).sqrt().recip() as f32
}
