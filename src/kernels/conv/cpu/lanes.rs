//! The vector loops of a depthwise convolution, on a staged tile with a plane in each lane.

use crate::backend::cpu::{Element, Lanes, Row, Simd, SliceKernel};

/// The targets or taps that are summed side by side, to hide the latency of an FMA.
pub(super) const CHAINS: usize = 4;

/// How a tile's targets read its staged source. Everything counts floats.
pub(super) struct Walk<'a> {
    pub source: &'a [f32],
    pub offsets: &'a [usize],
    pub sizes: [usize; 2],
    pub steps: [usize; 2],
}

impl Walk<'_> {
    /// Panics unless every tap of every target, in rows of whole chains, has a vector to read.
    #[inline(always)]
    fn check<S: Simd>(&self) {
        let [rows, columns] = [self.sizes[0], self.sizes[1].next_multiple_of(CHAINS)];
        let last = (rows - 1) * self.steps[0] + (columns - 1) * self.steps[1];
        let farthest = self.offsets.iter().max().map_or(0, |offset| last + offset);
        assert!(farthest + Lanes::<S>::count() <= self.source.len());
    }

    /// # Safety
    /// `at` must be a place that [`Self::check`] has covered.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, at: usize) -> Lanes<S> {
        // SAFETY: the caller vouches for the place.
        unsafe { f32::load(self.source.as_ptr().add(at)) }
    }
}

/// The `nth` vector of `values`.
#[inline(always)]
fn vector<S: Simd>(values: &[f32], nth: usize) -> Lanes<S> {
    let lanes = Lanes::<S>::count();
    // SAFETY: the slice has a value for each lane.
    unsafe { f32::load(values[nth * lanes..][..lanes].as_ptr()) }
}

#[inline(always)]
fn set_vector<S: Simd>(values: &mut [f32], nth: usize, vector: Lanes<S>) {
    let lanes = Lanes::<S>::count();
    // SAFETY: the slice has a place for each lane.
    unsafe { f32::store(values[nth * lanes..][..lanes].as_mut_ptr(), vector) }
}

/// From the taps and the bias, it writes the targets. A row's last chain runs over into the next.
pub(super) struct Convolve<'a>(pub Walk<'a>, pub &'a [f32], pub &'a mut [f32]);

impl SliceKernel for Convolve<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: Row<S>) {
        let Self(walk, weights, targets) = self;
        walk.check::<S>();
        let ([rows, columns], [down, across]) = (walk.sizes, walk.steps);
        let bias = vector::<S>(weights, walk.offsets.len());
        for row in 0..rows {
            for column in (0..columns).step_by(CHAINS) {
                let (first, mut sums) = (row * down + column * across, [bias; CHAINS]);
                for (weight, offset) in weights.chunks_exact(Lanes::<S>::count()).zip(walk.offsets)
                {
                    let weight = vector::<S>(weight, 0);
                    for (i, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: it is a tap of a target.
                        *sum =
                            weight.mul_add(unsafe { walk.load(first + offset + i * across) }, *sum);
                    }
                }
                for (i, sum) in sums.into_iter().enumerate() {
                    set_vector(targets, row * columns + column + i, sum);
                }
            }
        }
    }
}

/// From the targets' gradients and the length of their rows, it adds to each tap's sum.
pub(super) struct Correlate<'a>(pub Walk<'a>, pub (&'a [f32], usize), pub &'a mut [f32]);

impl SliceKernel for Correlate<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: Row<S>) {
        /// Short runs are summed first, so that few terms are rounded against a large one.
        const RUN: usize = 64;
        let Self(walk, (slopes, pitch), totals) = self;
        walk.check::<S>();
        let ([rows, columns], [down, across], lanes) =
            (walk.sizes, walk.steps, Lanes::<S>::count());
        for row in 0..rows {
            let runs = slopes[row * pitch * lanes..][..columns * lanes].chunks(RUN * lanes);
            for (nth, slopes) in runs.enumerate() {
                for (chain, offsets) in walk.offsets.chunks(CHAINS).enumerate() {
                    // A last chain that is short repeats a tap, into sums that nothing reads.
                    let offsets: [usize; CHAINS] =
                        std::array::from_fn(|i| offsets[i.min(offsets.len() - 1)]);
                    let (mut first, mut sums) = (
                        row * down + nth * RUN * across,
                        [Lanes::<S>::splat(0.0); CHAINS],
                    );
                    for slope in slopes.chunks_exact(lanes) {
                        let slope = vector::<S>(slope, 0);
                        for (sum, offset) in sums.iter_mut().zip(offsets) {
                            // SAFETY: it is a tap of a target.
                            *sum = slope.mul_add(unsafe { walk.load(first + offset) }, *sum);
                        }
                        first += across;
                    }
                    for (tap, sum) in (chain * CHAINS..).zip(sums) {
                        set_vector(totals, tap, vector::<S>(totals, tap) + sum);
                    }
                }
            }
        }
    }
}
