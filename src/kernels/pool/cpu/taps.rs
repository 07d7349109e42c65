//! Weighted sums of windows, an axis at a time.

use std::array::from_fn;
use std::ops::Range;

use crate::kernels::pool::windows::Axis;

/// A linear map along one axis: each target's sources, and where their weights start.
pub(super) struct Taps {
    targets: Vec<(Range<usize>, usize)>,
    weights: Vec<f32>,
    /// These targets repeat a pattern, and the function takes them in vectors.
    periodic: Option<(Range<usize>, Periodic)>,
}

/// Takes the taps, the first target, a row, and the sums from that target on.
type Periodic = fn(&Taps, usize, &[f32], &mut [f32]);

impl Taps {
    fn new(targets: Vec<(Range<usize>, usize)>, weights: Vec<f32>) -> Self {
        let mut taps = Self {
            targets,
            weights,
            periodic: None,
        };
        taps.periodic = (taps.repeating::<1, 1>())
            .or_else(|| taps.repeating::<1, 2>())
            .or_else(|| taps.repeating::<2, 1>());
        taps
    }

    fn weights_of(&self, target: usize) -> &[f32] {
        let (sources, start) = &self.targets[target];
        &self.weights[*start..][..sources.len()]
    }

    /// The run around the middle in which each `PERIOD` targets move on by `STEP` sources.
    fn repeating<const PERIOD: usize, const STEP: usize>(
        &self,
    ) -> Option<(Range<usize>, Periodic)> {
        let (middle, last) = (self.targets() / 2, self.targets().checked_sub(PERIOD)?);
        let count = self.targets[middle].0.len();
        let repeats = |&target: &usize| {
            self.targets[target].0.len() == count
                && self.targets[target].0.start + STEP == self.targets[target + PERIOD].0.start
                && self.weights_of(target) == self.weights_of(target + PERIOD)
        };
        // The last period is left out, so that a whole step follows each source.
        let end = (middle..last).take_while(repeats).last()? + 1;
        let first = (0..middle).rev().take_while(repeats).last()?;
        let function: Periodic = match count {
            1 => Self::periodic::<PERIOD, STEP, 1>,
            2 => Self::periodic::<PERIOD, STEP, 2>,
            3 => Self::periodic::<PERIOD, STEP, 3>,
            4 => Self::periodic::<PERIOD, STEP, 4>,
            _ => return None,
        };
        let periods = (end - first) / PERIOD;
        (periods >= 8).then_some((first..first + periods * PERIOD, function))
    }

    fn periodic<const PERIOD: usize, const STEP: usize, const TAPS: usize>(
        &self,
        first: usize,
        row: &[f32],
        sums: &mut [f32],
    ) {
        let (periods, _) = sums.as_chunks_mut::<PERIOD>();
        let count = periods.len();
        let weights: [[f32; TAPS]; PERIOD] =
            from_fn(|phase| from_fn(|tap| self.weights_of(first + phase)[tap]));
        let sources: [[&[[f32; STEP]]; TAPS]; PERIOD] = from_fn(|phase| {
            let start = self.targets[first + phase].0.start;
            from_fn(|tap| &row[start + tap..].as_chunks().0[..count])
        });
        for (i, period) in periods.iter_mut().enumerate() {
            for (phase, sum) in period.iter_mut().enumerate() {
                let values: [f32; TAPS] = from_fn(|tap| sources[phase][tap][i][0]);
                *sum = dot(&values, &weights[phase]);
            }
        }
    }

    pub(super) fn forward(axis: &Axis) -> Self {
        let (mut targets, mut weights) = (Vec::<(Range<usize>, usize)>::new(), Vec::new());
        for window in axis.windows() {
            let own = window
                .inputs
                .clone()
                .map(|input| window.weight(input) as f32);
            let start = shared_or_added(&mut weights, own);
            targets.push((window.inputs, start));
        }
        Self::new(targets, weights)
    }

    /// For the gradient: each input gathers the outputs that read it.
    pub(super) fn transposed(axis: &Axis) -> Self {
        let (mut targets, mut weights) = (Vec::new(), Vec::new());
        let (windows, mut outputs) = (Vec::from_iter(axis.windows()), 0..0);
        for input in 0..axis.input {
            let ahead = |from: usize| windows[from..].iter().map(|window| &window.inputs);
            outputs.start += ahead(outputs.start)
                .take_while(|inputs| inputs.end <= input)
                .count();
            outputs.end += ahead(outputs.end)
                .take_while(|inputs| inputs.start <= input)
                .count();
            let own = windows[outputs.clone()]
                .iter()
                .map(|window| window.weight(input) as f32);
            targets.push((outputs.clone(), shared_or_added(&mut weights, own)));
        }
        Self::new(targets, weights)
    }

    pub(super) fn targets(&self) -> usize {
        self.targets.len()
    }

    /// Maps the rows of `from`, each of `width`, to those of `to`.
    pub(super) fn down(&self, from: &[f32], to: &mut [f32], width: usize) {
        for ((sources, start), sums) in self.targets.iter().zip(to.chunks_exact_mut(width)) {
            let rows = from[sources.start * width..sources.end * width].chunks_exact(width);
            let mut terms = rows.zip(&self.weights[*start..]);
            if sources.len() > 8 {
                // A long sum is taken in f64, so that its error does not grow.
                let mut totals = vec![0.0; width];
                for (row, weight) in terms {
                    totals
                        .iter_mut()
                        .zip(row)
                        .for_each(|(total, value)| *total += f64::from(weight * value));
                }
                sums.iter_mut()
                    .zip(totals)
                    .for_each(|(sum, total)| *sum = total as f32);
                continue;
            }
            match terms.next() {
                Some((row, weight)) => sums
                    .iter_mut()
                    .zip(row)
                    .for_each(|(sum, value)| *sum = weight * value),
                None => sums.fill(0.0),
            }
            for (row, weight) in terms {
                sums.iter_mut()
                    .zip(row)
                    .for_each(|(sum, value)| *sum += weight * value);
            }
        }
    }

    /// Maps each row of `from`, of `width`, to one of `to`.
    pub(super) fn across(&self, from: &[f32], to: &mut [f32], width: usize) {
        // The gradient of a global mean only repeats a value.
        if let ([value], [weight], Some((last, _))) = (from, &self.weights[..], self.targets.last())
            && !last.is_empty()
        {
            return to.fill(value * weight);
        }
        for (row, sums) in from
            .chunks_exact(width)
            .zip(to.chunks_exact_mut(self.targets.len()))
        {
            let done = self.periodic.as_ref().map_or(0..0, |(targets, function)| {
                function(self, targets.start, row, &mut sums[targets.clone()]);
                targets.clone()
            });
            for others in [0..done.start, done.end..sums.len()] {
                for ((sources, start), sum) in
                    self.targets[others.clone()].iter().zip(&mut sums[others])
                {
                    *sum = dot(&row[sources.clone()], &self.weights[*start..]);
                }
            }
        }
    }
}

/// Where `own` starts among the `weights`. Most targets have those of the one before them.
fn shared_or_added(
    weights: &mut Vec<f32>,
    own: impl ExactSizeIterator<Item = f32> + Clone,
) -> usize {
    let last = weights.len().saturating_sub(own.len());
    if !weights[last..].iter().copied().eq(own.clone()) {
        weights.extend(own.clone());
    }
    weights.len() - own.len()
}

#[inline(always)]
fn dot(values: &[f32], weights: &[f32]) -> f32 {
    match (values, weights) {
        ([], _) => 0.0,
        ([a], [p, ..]) => a * p,
        ([a, b], [p, q, ..]) => a * p + b * q,
        ([a, b, c], [p, q, r, ..]) => a * p + b * q + c * r,
        ([a, b, c, d], [p, q, r, s, ..]) => (a * p + b * q) + (c * r + d * s),
        _ => long_dot(values, &weights[..values.len()]),
    }
}

/// Short runs are summed in vectors, and their sums in f64.
fn long_dot(values: &[f32], weights: &[f32]) -> f32 {
    let run = |(values, weights): (&[f32], &[f32])| {
        let mut sums = [0.0; 8];
        let ((values, last_values), (weights, last_weights)) =
            (values.as_chunks::<8>(), weights.as_chunks::<8>());
        for (values, weights) in values.iter().zip(weights) {
            sums = from_fn(|i| sums[i] + values[i] * weights[i]);
        }
        let rest = last_values
            .iter()
            .zip(last_weights)
            .map(|(value, weight)| value * weight);
        f64::from(sums.into_iter().sum::<f32>() + rest.sum::<f32>())
    };
    values
        .chunks(64)
        .zip(weights.chunks(64))
        .map(run)
        .sum::<f64>() as f32
}
