//! Finds the maximum of each window in a plane.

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
    width: usize,
}

impl Maxima {
    pub(super) fn new(axes: [Axis; 2]) -> Self {
        Self {
            windows: axes.map(|axis| axis.windows().map(|window| window.inputs).collect()),
            width: axes[1].input,
        }
    }

    /// Calls `take(index, maximum, place)` for each window. A first pass finds each column's maximum
    /// among the window's rows, in vectors.
    pub(super) fn for_each(
        &self,
        x: &[f32],
        scratch: &mut Scratch,
        mut take: impl FnMut(usize, f32, usize),
    ) {
        let (width, best, places) = (self.width, &mut scratch.between, &mut scratch.places);
        let mut index = 0;
        for rows in &self.windows[0] {
            best.clear();
            best.extend(&x[rows.start * width..][..width]);
            places.clear();
            places.extend((rows.start * width) as u32..((rows.start + 1) * width) as u32);
            for row in rows.start + 1..rows.end {
                let candidates = x[row * width..][..width].iter().zip((row * width) as u32..);
                for ((best, place), (&value, at)) in
                    best.iter_mut().zip(&mut *places).zip(candidates)
                {
                    let wins = beats(value, *best);
                    (*best, *place) = (
                        if wins { value } else { *best },
                        if wins { at } else { *place },
                    );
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
                take(index, x[place as usize], place as usize);
                index += 1;
            }
        }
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
