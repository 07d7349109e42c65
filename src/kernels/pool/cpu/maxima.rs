//! Finds the maximum of each window in a plane.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::Scratch;
use crate::kernels::pool::windows::Axis;

/// As in PyTorch, the first of the largest values wins, or else the last NaN.
#[inline]
fn beats(value: f32, maximum: f32) -> bool {
    (value > maximum) | value.is_nan()
}

/// The windows of max pooling, down and across.
pub(super) struct Maxima {
    windows: [Vec<Range<usize>>; 2],
    across: Axis,
}

impl Maxima {
    pub(super) fn new(axes: [Axis; 2]) -> Self {
        Self {
            windows: axes.map(|axis| axis.windows().map(|window| window.inputs).collect()),
            across: axes[1],
        }
    }

    /// Calls `take(row, maxima, places)` for each row of windows. Only `PLACES` makes the places right.
    pub(super) fn for_rows<const PLACES: bool>(
        &self,
        x: &[f32],
        scratch: &mut Scratch,
        mut take: impl FnMut(usize, &[f32], &[u32]),
    ) {
        let is_wide = self.across.output >= self.across.kernel.max(8);
        for (index, rows) in self.windows[0].iter().cloned().enumerate() {
            match self.across.stride {
                1 if is_wide => self.by_taps::<1, PLACES>(x, rows, scratch),
                2 if is_wide => self.by_taps::<2, PLACES>(x, rows, scratch),
                _ => self.by_columns(x, rows, scratch),
            }
            take(index, &scratch.between, &scratch.places);
        }
    }

    /// A vector holds adjacent windows, which meet their taps in order.
    fn by_taps<const STRIDE: usize, const PLACES: bool>(
        &self,
        x: &[f32],
        rows: Range<usize>,
        Scratch {
            between: best,
            places,
        }: &mut Scratch,
    ) {
        let Axis {
            input: width,
            output,
            kernel,
            padding,
            ..
        } = self.across;
        best.clear();
        best.resize(output, f32::NEG_INFINITY);
        places.resize(output, 0);
        if PLACES {
            for (place, columns) in places.iter_mut().zip(&self.windows[1]) {
                *place = (rows.start * width + columns.start) as u32;
            }
        }
        let meet = |best: &mut f32, place: &mut u32, value: f32, at: u32| {
            let wins = beats(value, *best);
            *best = select_unpredictable(wins, value, *best);
            if PLACES {
                *place = select_unpredictable(wins, at, *place);
            }
        };
        for row in rows {
            for tap in 0..kernel.min(width + padding) {
                // These windows have the tap inside the row.
                let first = padding.saturating_sub(tap).div_ceil(STRIDE);
                let end = output.min((width + padding - tap).div_ceil(STRIDE));
                if first >= end {
                    continue;
                }
                let start = row * width + first * STRIDE + tap - padding;
                let (steps, rest) = x[start..].as_chunks::<STRIDE>();
                let windows = best[first..end].iter_mut().zip(&mut places[first..end]);
                for (i, ((best, place), step)) in windows.zip(steps).enumerate() {
                    meet(best, place, step[0], start as u32 + (i * STRIDE) as u32);
                }
                if steps.len() < end - first {
                    meet(
                        &mut best[end - 1],
                        &mut places[end - 1],
                        rest[0],
                        (x.len() - rest.len()) as u32,
                    );
                }
            }
        }
    }

    /// A first pass finds each column's maximum among the `rows`, in vectors.
    fn by_columns(
        &self,
        x: &[f32],
        rows: Range<usize>,
        Scratch {
            between: best,
            places,
        }: &mut Scratch,
    ) {
        let width = self.across.input;
        best.clear();
        best.extend(&x[rows.start * width..][..width]);
        places.clear();
        places.extend((rows.start * width) as u32..((rows.start + 1) * width) as u32);
        for row in rows.start + 1..rows.end {
            let candidates = x[row * width..][..width].iter().zip((row * width) as u32..);
            for ((best, place), (&value, at)) in best.iter_mut().zip(&mut *places).zip(candidates) {
                let wins = beats(value, *best);
                *best = select_unpredictable(wins, value, *best);
                *place = select_unpredictable(wins, at, *place);
            }
        }
        for columns in &self.windows[1] {
            // Ordered keys keep this free of branches, which random data would mispredict.
            let key = |column: usize| rank(best[column], places[column]);
            let winner = columns.clone().map(key).max().unwrap_or(0);
            let place = if winner >> 32 == u64::from(u32::MAX) {
                winner as u32
            } else {
                !(winner as u32)
            };
            best.push(x[place as usize]);
            places.push(place);
        }
        best.drain(..width);
        places.drain(..width);
    }
}

/// A number that is larger for the value that [`beats`] the other. Its low half tells the place.
#[inline]
fn rank(value: f32, place: u32) -> u64 {
    // Adding zero makes both zeros equal.
    let bits = (value + 0.0).to_bits();
    let ordered = bits ^ ((bits as i32 >> 31) as u32 | 1 << 31);
    let (high, low) = if value.is_nan() {
        (u32::MAX, place)
    } else {
        (ordered, !place)
    };
    u64::from(high) << 32 | u64::from(low)
}
