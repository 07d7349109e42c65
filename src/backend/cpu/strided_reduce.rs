//! The strided-reduction template. A kernel makes its passes over one reduction group whose
//! segments are rows, or over a strip of groups that are columns, with the same formulas. What it
//! knows about each group is an array of `W` values, where `W` is 1 for rows.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{Result, WithDType};
use macerator::{Simd, WithSimd};

use super::buffers::{Buffer, Rows};
use super::lanes::MAX_LANES;
use super::{Element, InstructionSet, Lanes, Row, Span, for_ranges};
use crate::backend::reduction::ReductionShape;

/// The most columns in a strip.
const STRIP: usize = 512;
/// Column sums restart in f32 after this many segments, and go on in f64.
const SEGMENTS_PER_RUN: usize = 16;
const MOST_SCRATCH: usize = 1 << 18;

thread_local! {
    static SCRATCH: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

pub(crate) trait StridedReduceKernel: Sync {
    /// Writes these groups of every output. `scratch` has a place for each column of a segment, or
    /// none if the kernel does not want it or it would not stay in the cache.
    fn groups<S: Simd, const W: usize>(&self, groups: ReductionGroups<S, W>, scratch: &mut [f32]);

    fn wants_scratch(&self) -> bool {
        false
    }
}

/// Runs `kernel` on every group. The shape must not be empty.
pub(crate) fn strided_reduce<K: StridedReduceKernel>(
    kernel: &K,
    shape: ReductionShape,
) -> Result<()> {
    let instructions = InstructionSet::chosen()?;
    if !shape.across {
        for_ranges(shape.groups(), shape.group_len(), &|items| {
            let mut scratch = SCRATCH.take();
            let wanted = kernel.wants_scratch() && shape.width <= MOST_SCRATCH;
            let len = if wanted { shape.width } else { 0 };
            scratch.resize(scratch.len().max(len), 0.0);
            instructions.run::<K, _>(Task::<_, 1> {
                kernel,
                shape,
                strip: shape.width,
                items,
                scratch: &mut scratch[..len],
            });
            SCRATCH.set(scratch);
        });
        return Ok(());
    }
    // Columns are independent, so the strips' width changes no bit.
    let strips = rayon::current_num_threads().div_ceil(shape.outer);
    let strip = shape.width.div_ceil(strips).next_multiple_of(MAX_LANES);
    let strip = strip.min(STRIP).min(shape.width);
    let items = shape.outer * shape.width.div_ceil(strip);
    for_ranges(items, shape.segments * strip, &|items| {
        instructions.run::<K, _>(Task::<_, STRIP> {
            kernel,
            shape,
            strip,
            items,
            scratch: &mut [],
        });
    });
    Ok(())
}

struct Task<'a, K, const W: usize> {
    kernel: &'a K,
    shape: ReductionShape,
    /// The columns of an item.
    strip: usize,
    items: Range<usize>,
    scratch: &'a mut [f32],
}

impl<K: StridedReduceKernel, const W: usize> WithSimd for Task<'_, K, W> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self) {
        let Self {
            kernel,
            shape,
            strip,
            items,
            scratch,
        } = self;
        let strips = shape.width.div_ceil(strip);
        for item in items {
            let (rows, first_column) = (item / strips, item % strips * strip);
            let (outer, inner) = (rows / shape.interleaved, rows % shape.interleaved);
            kernel.groups(
                ReductionGroups::<S, W> {
                    first_group: if W == 1 {
                        item
                    } else {
                        rows * shape.width + first_column
                    },
                    first_row: outer * shape.segments * shape.interleaved + inner,
                    row_step: shape.interleaved,
                    segments: shape.segments,
                    first_column,
                    columns: strip.min(shape.width - first_column),
                    width: shape.width,
                    owner: PhantomData,
                },
                scratch,
            );
        }
        super::non_temporal::flush();
    }
}

/// Up to `W` groups. While it exists, its thread alone writes them in the outputs.
pub(crate) struct ReductionGroups<S: Simd, const W: usize> {
    first_group: usize,
    first_row: usize,
    row_step: usize,
    segments: usize,
    first_column: usize,
    columns: usize,
    width: usize,
    owner: PhantomData<*const S>,
}

impl<S: Simd, const W: usize> ReductionGroups<S, W> {
    /// Their numbers among all groups.
    #[inline(always)]
    pub fn indices(&self) -> Range<usize> {
        self.first_group..self.first_group + if W == 1 { 1 } else { self.columns }
    }

    /// A value for each group, from its place in the arrays.
    #[inline(always)]
    pub fn each<V: Copy + Default>(&self, value: impl Fn(usize) -> V) -> [V; W] {
        let mut values = [V::default(); W];
        for (place, slot) in values[..self.indices().len()].iter_mut().enumerate() {
            *slot = value(place);
        }
        values
    }

    /// The groups' values, as the lanes of `span` belong to them.
    #[inline(always)]
    pub fn spread(&self, span: Span<S>, values: &[f32; W]) -> Lanes<S> {
        if W == 1 {
            Lanes::splat(values[0])
        } else {
            span.load(values)
        }
    }

    #[inline(always)]
    pub fn segment_count(&self) -> usize {
        self.segments
    }

    #[inline(always)]
    pub fn segment(&self, segment: usize) -> Row<S> {
        assert!(segment < self.segments);
        let columns = self.first_column..self.first_column + self.columns;
        // SAFETY: items do not overlap.
        unsafe {
            Row::part(
                self.first_row + segment * self.row_step,
                columns,
                self.width,
            )
        }
        .scattered(self.row_step > 1 || self.columns < self.width)
    }

    /// What to prefetch while the last pass is at `segment` of `x`, if that is contiguous: the same
    /// segment of the next group, or for a strip, which may not fit the cache, a later segment.
    #[inline(always)]
    pub fn ahead<T>(&self, segment: &[T]) -> *const T {
        let rows = match (W, self.row_step) {
            (1, 1) => self.segments,
            (1, _) => 1,
            _ => 2,
        };
        segment.as_ptr().wrapping_add(rows * self.width)
    }

    /// The groups' parts in `segments`.
    #[inline(always)]
    pub fn within(&self, segments: Range<usize>) -> Self {
        assert!(segments.end <= self.segments);
        Self {
            first_row: self.first_row + segments.start * self.row_step,
            segments: segments.len(),
            ..*self
        }
    }

    /// Writes column `k` of a buffer that has a row of `len` for each group.
    #[inline(always)]
    pub fn save<V: WithDType>(
        &self,
        buffer: &Option<Buffer<V>>,
        (k, len): (usize, usize),
        values: &[V; W],
    ) {
        let Some(buffer) = buffer else { return };
        assert!(k < len);
        for (group, &value) in self.indices().zip(values) {
            // SAFETY: `part` checks the bounds, and the group is this thread's.
            unsafe { buffer.part(group * len + k, 1).write(value) };
        }
    }

    /// `N` sums over each group. `body` adds the terms of a span of `inputs` to the running lanes.
    #[inline(always)]
    pub fn sums<T: Element, const I: usize, const N: usize>(
        &self,
        inputs: [&Rows<T>; I],
        mut body: impl FnMut(Span<S>, [&[T]; I], &mut [Lanes<S>; N]),
    ) -> [[f64; W]; N] {
        let mut totals = [[0.0; W]; N];
        let mut runs = [[0.0; W]; N];
        for index in 0..self.segments {
            let segment = self.segment(index);
            let mut slices = [&[][..]; I];
            for (slice, input) in slices.iter_mut().zip(inputs) {
                *slice = segment.of(input);
            }
            if W == 1 {
                let sums = segment.sums(
                    #[inline(always)]
                    |span, running| body(span, slices, running),
                );
                (0..N).for_each(|k| totals[k][0] += sums[k]);
                continue;
            }
            segment.for_each(
                #[inline(always)]
                |span| {
                    let mut terms = [Lanes::splat(0.0); N];
                    body(span, slices, &mut terms);
                    for (run, terms) in runs.iter_mut().zip(terms) {
                        span.add_to(run, terms);
                    }
                    for slice in slices {
                        span.prefetch(self.ahead(slice));
                    }
                },
            );
            if (index + 1) % SEGMENTS_PER_RUN == 0 || index + 1 == self.segments {
                for (totals, run) in totals.iter_mut().zip(&mut runs) {
                    for (total, run) in totals.iter_mut().zip(&mut run[..self.columns]) {
                        *total += f64::from(std::mem::take(run));
                    }
                }
            }
        }
        totals
    }

    /// Each group's largest element, but at least the lowest finite f32. Unspecified with a NaN.
    #[inline(always)]
    pub fn largest<T: Element>(&self, x: &Rows<T>) -> [f32; W] {
        let (mut largest, mut running) = ([f32::MIN; W], Lanes::<S>::splat(f32::MIN));
        for index in 0..self.segments {
            let segment = self.segment(index);
            let x = segment.of(x);
            segment.for_each(
                #[inline(always)]
                |span| {
                    if W == 1 {
                        running = running.max(span.pad(span.load(x), f32::MIN));
                    } else {
                        span.prefetch(self.ahead(x));
                        let larger = span.load(&largest).max(span.load(x));
                        span.keep(&mut largest, larger);
                    }
                },
            );
        }
        if W == 1 {
            [running.largest(); W]
        } else {
            largest
        }
    }

    /// Each group's mean and variance, from its deviations from the mean of a few elements. If that
    /// proves so far off that the variance cancels, they are measured again from the true mean.
    #[inline(always)]
    pub fn moments<T: Element>(&self, x: &Rows<T>) -> [[f64; W]; 2] {
        const SAMPLE: usize = 64;
        // Offsets from the first element are exactly zero in a constant group.
        let first = self.segment(0).of(x);
        let mut center = self.each(|place| first[place].widen());
        let columns = if W == 1 {
            self.columns.min(SAMPLE)
        } else {
            self.columns
        };
        let segments = self
            .segments
            .min(if W == 1 { SAMPLE / columns } else { SAMPLE / 2 });
        let mut groups = &Self {
            segments,
            columns,
            ..*self
        };
        let mut moments = [[0.0; W]; 2];
        for attempt in 0..3 {
            let [offsets, squares] = groups.sums(
                [x],
                #[inline(always)]
                |span, [x], [sum, squares]| {
                    let offset = span.trim(span.load(x) - self.spread(span, &center));
                    *sum = *sum + offset;
                    *squares = offset.mul_add(offset, *squares);
                },
            );
            let count = (groups.segments * if W == 1 { groups.columns } else { 1 }) as f64;
            let mut cancels = attempt == 0;
            for place in 0..self.indices().len() {
                let (shift, mean_square) = (offsets[place] / count, squares[place] / count);
                moments[0][place] = f64::from(center[place]) + shift;
                moments[1][place] = mean_square - shift * shift;
                // A group that is good keeps its centre, so its neighbours change none of its bits.
                if attempt == 0 || 4.0 * shift * shift > mean_square {
                    (center[place], cancels) = (moments[0][place] as f32, true);
                }
            }
            if !cancels {
                break;
            }
            groups = self;
        }
        moments
    }
}
