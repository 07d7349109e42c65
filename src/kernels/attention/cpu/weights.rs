//! From a tile's scores, `q . k`, to its weights and their gradients.

use std::ops::Range;

use super::matrix::Matrix;
use crate::backend::cpu::{Curve, Lanes, Row, Simd, SliceKernel};
use crate::kernels::attention::call::AttentionOp;

#[derive(Clone, Copy)]
pub(super) struct Logits {
    scale: f32,
    cap: Option<f32>,
}

impl Logits {
    pub fn of(call: &AttentionOp) -> Self {
        Self {
            scale: call.options.scale,
            cap: call.options.soft_cap.map(|cap| cap as f32),
        }
    }

    #[inline(always)]
    fn at<S: Simd>(self, scores: Lanes<S>) -> Curve<S> {
        let (scaled, scale) = (scores * self.scale, Lanes::splat(self.scale));
        let Some(cap) = self.cap else {
            return Curve {
                value: scaled,
                slope: scale,
            };
        };
        let squashed = (scaled * cap.recip()).tanh();
        Curve {
            value: squashed * cap,
            slope: (Lanes::splat(1.0) - squashed * squashed) * scale,
        }
    }
}

/// Zeroes what a query does not see of `row`, which starts at `first_key`, and returns the rest.
#[inline(always)]
fn keep_seen<'a>(row: &'a mut [f32], seen: &Range<usize>, first_key: usize) -> &'a mut [f32] {
    let column = |key: usize| key.saturating_sub(first_key).min(row.len());
    let (from, to) = (column(seen.start), column(seen.end.max(seen.start)));
    row[..from].fill(0.0);
    row[to..].fill(0.0);
    &mut row[from..to]
}

/// One query's online softmax over the tiles so far.
#[derive(Clone, Copy)]
pub(super) struct OnlineSoftmax {
    largest: f32,
    sum: f32,
}

impl Default for OnlineSoftmax {
    fn default() -> Self {
        Self {
            largest: f32::NEG_INFINITY,
            sum: 0.0,
        }
    }
}

impl OnlineSoftmax {
    pub fn normaliser(self) -> f32 {
        if self.sum == 0.0 {
            0.0
        } else {
            self.sum.recip()
        }
    }

    pub fn lse(self) -> f32 {
        self.largest + self.sum.ln()
    }
}

/// What is subtracted from logits that may all be `-inf`.
#[inline(always)]
fn shift(largest: f32) -> f32 {
    if largest == f32::NEG_INFINITY {
        0.0
    } else {
        largest
    }
}

/// Replaces the scores with `e^(logit - largest)`, and rescales the `sums` if `largest` has grown.
pub(super) struct Weights<'a> {
    pub logits: Logits,
    pub scores: &'a mut Matrix,
    pub seen: &'a [Range<usize>],
    pub first_key: usize,
    pub rows: &'a mut [OnlineSoftmax],
    pub sums: &'a mut Matrix,
}

impl SliceKernel for Weights<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, tile: Row<S>) {
        for (i, (seen, running)) in self.seen.iter().zip(self.rows).enumerate() {
            let scores = keep_seen(self.scores.row_mut(i), seen, self.first_key);
            let (line, mut top) = (tile.narrow(0, scores.len()), Lanes::splat(running.largest));
            line.for_each(
                #[inline(always)]
                |span| {
                    let logits = self.logits.at(span.load(scores)).value;
                    top = top.max(span.pad(logits, f32::NEG_INFINITY));
                    span.keep(scores, logits);
                },
            );
            let largest = top.largest();
            let (shift, mut added) = (shift(largest), Lanes::splat(0.0));
            line.for_each(
                #[inline(always)]
                |span| {
                    let weights = span.trim((span.load(scores) - shift).exp());
                    added = added + weights;
                    span.keep(scores, weights);
                },
            );
            if largest != running.largest {
                let decay = (running.largest - shift).exp();
                for sum in self.sums.row_mut(i) {
                    *sum *= decay;
                }
                running.sum *= decay;
            }
            *running = OnlineSoftmax {
                largest,
                sum: running.sum + added.total(),
            };
        }
    }
}

/// Replaces the scores with the weights, and the weights' gradients, `dy . v`, with the scores'.
pub(super) struct Gradients<'a> {
    pub logits: Logits,
    pub scores: &'a mut Matrix,
    pub gradients: &'a mut Matrix,
    pub seen: &'a [Range<usize>],
    pub first_key: usize,
    pub lse: &'a [f32],
    /// `y . dy`, which is the mean of the weights' gradients under the weights.
    pub delta: &'a [f32],
}

impl SliceKernel for Gradients<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, tile: Row<S>) {
        for (i, seen) in self.seen.iter().enumerate() {
            let scores = keep_seen(self.scores.row_mut(i), seen, self.first_key);
            let gradients = keep_seen(self.gradients.row_mut(i), seen, self.first_key);
            let (lse, delta) = (shift(self.lse[i]), self.delta[i]);
            tile.narrow(0, scores.len()).for_each(
                #[inline(always)]
                |span| {
                    let logits = self.logits.at(span.load(scores));
                    let weights = (logits.value - lse).exp();
                    span.keep(scores, weights);
                    span.keep(
                        gradients,
                        weights * logits.slope * (span.load(gradients) - delta),
                    );
                },
            );
        }
    }
}
