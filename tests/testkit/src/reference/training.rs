//! Linear maps, rotations and cross entropies.

use super::{Expected, Given, Row, row};
use crate::bounded::{Bounded, sum};

pub const LORA_SCALE: f64 = 0.75;

/// A row-major matrix, or its transpose.
#[derive(Clone, Copy)]
struct Matrix<'a> {
    values: &'a [Bounded],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    fn new(values: &'a [Bounded], rows: usize, columns: usize) -> Self {
        Self {
            values,
            shape: [rows, columns],
            strides: [columns, 1],
        }
    }

    fn t(self) -> Self {
        let ([rows, columns], [down, across]) = (self.shape, self.strides);
        Self {
            shape: [columns, rows],
            strides: [across, down],
            ..self
        }
    }

    fn at(self, i: usize, j: usize) -> Bounded {
        self.values[i * self.strides[0] + j * self.strides[1]]
    }

    /// It may lose one more rounding for every eight terms, because tensor cores truncate.
    fn times(self, other: Self) -> Row {
        let ([rows, depth], columns) = (self.shape, other.shape[1]);
        row(rows * columns, |i| {
            let mut total = sum(depth, |k| {
                self.at(i / columns, k) * other.at(k, i % columns)
            });
            total.scale *= 1.0 + depth as f64 / 64.0;
            total
        })
    }
}

/// Parameters as the products see them.
pub(super) fn cast(given: &Given, values: &[Bounded]) -> Row {
    values
        .iter()
        .map(|v| (given.round)(v.value).into())
        .collect()
}

/// Values that are stored in the activations' dtype on the way.
fn stored(given: &Given, values: Row, factor: f64) -> Row {
    values
        .into_iter()
        .map(|value| (given.store)(value * factor))
        .collect()
}

fn plus(a: &[Bounded], b: &[Bounded]) -> Row {
    row(a.len(), |i| a[i] + b[i % b.len()])
}

/// The arguments are `x` and the weight, then any bias, then any adapter.
pub fn linear(given: &Given) -> Expected {
    let (arguments, inputs) = (given.arguments, given.dims[given.dims.len() - 1]);
    let (rows, outputs) = (arguments[0].len() / inputs, arguments[1].len() / inputs);
    let parameters: Vec<Row> = arguments[1..]
        .iter()
        .map(|values| cast(given, values))
        .collect();
    let (x, dy) = (
        Matrix::new(arguments[0], rows, inputs),
        Matrix::new(given.dys[0], rows, outputs),
    );
    let weight = Matrix::new(&parameters[0], outputs, inputs);
    let (mut y, mut gradients) = (x.times(weight.t()), vec![dy.times(weight), dy.t().times(x)]);
    if let Some(bias) = parameters.get(1) {
        y = plus(&y, bias);
        gradients.push(row(outputs, |j| sum(rows, |i| dy.at(i, j))));
    }
    if let [_, _, a, b] = &parameters[..] {
        let rank = a.len() / inputs;
        let (a, b) = (Matrix::new(a, rank, inputs), Matrix::new(b, outputs, rank));
        let (reduced, dreduced) = (
            stored(given, x.times(a.t()), 1.0),
            stored(given, dy.times(b), LORA_SCALE),
        );
        let [reduced, dreduced] =
            [&reduced, &dreduced].map(|values| Matrix::new(values, rows, rank));
        // A GPU rounds each of the two terms before it adds them.
        y = plus(
            &stored(given, y, 1.0),
            &stored(given, reduced.times(b.t()), LORA_SCALE),
        );
        gradients[0] = plus(
            &stored(given, gradients[0].clone(), 1.0),
            &stored(given, dreduced.times(a), 1.0),
        );
        gradients.push(dreduced.t().times(x));
        gradients.push(
            dy.t()
                .times(reduced)
                .into_iter()
                .map(|v| v * LORA_SCALE)
                .collect(),
        );
    }
    Expected::without_stats(y, gradients)
}

/// The tables have one position more than the sequence, for each of the batch or for all.
pub fn rope(given: &Given, sequence_axis: usize, interleaved: bool) -> Expected {
    let (&[x, cos, sin], dims) = (given.arguments, given.dims) else {
        unreachable!()
    };
    let (pairs, positions) = (dims[3] / 2, dims[sequence_axis] + 1);
    let turn = |values: &[Bounded], sign: f64| {
        row(values.len(), |i| {
            let (line, column) = (i / dims[3], i % dims[3]);
            let index = [
                line / dims[2] / dims[1],
                line / dims[2] % dims[1],
                line % dims[2],
            ];
            let (pair, is_second, apart) = match interleaved {
                true => (column / 2, column % 2 == 1, 1),
                false => (column % pairs, column >= pairs, pairs),
            };
            let angle = ((index[0] * positions + index[sequence_axis]) * pairs + pair) % cos.len();
            let partner = if is_second {
                values[i - apart]
            } else {
                values[i + apart] * -1.0
            };
            values[i] * cos[angle] + partner * sin[angle] * sign
        })
    };
    Expected::without_stats(turn(x, 1.0), vec![turn(given.dys[0], -1.0)])
}

/// What a cross entropy is asked for. Class weights follow the targets, if there are any.
#[derive(Clone, Copy)]
pub struct Objective {
    pub smoothing: f64,
    pub z_loss: f64,
    pub cap: Option<f64>,
    /// `None` is unreduced.
    pub is_mean: Option<bool>,
}

/// With the gradient of the logits before it is multiplied by the rows' factors, which come last.
fn classes(
    given: &Given,
    logits: &[Bounded],
    constants: &[&[Bounded]],
    objective: Objective,
) -> (Expected, Row) {
    let (targets, rows) = (constants[0], constants[0].len());
    let width = logits.len() / rows;
    let class_weight = |j: usize| constants.get(1).map_or(1.0, |weights| weights[j].value);
    let (mut stats, mut gradient) = (Row::new(), Row::new());
    for (logits, target) in logits.chunks(width).zip(targets) {
        if !(0.0..width as f64).contains(&target.value) {
            stats.extend([Bounded::default(); 5]);
            gradient.extend(vec![Bounded::default(); width]);
            continue;
        }
        let squashed = |j: usize, cap: f64| {
            let value = (logits[j].value / cap).tanh();
            Bounded {
                value,
                scale: value.abs() + logits[j].scale / cap,
            }
        };
        let x = row(width, |j| {
            objective
                .cap
                .map_or(logits[j], |cap| squashed(j, cap) * cap)
        });
        let slope = |j| {
            objective.cap.map_or(1.0.into(), |cap| {
                Bounded::from(1.0) - squashed(j, cap) * squashed(j, cap)
            })
        };
        let largest = x
            .iter()
            .copied()
            .max_by(|a, b| a.value.total_cmp(&b.value))
            .unwrap();
        let log_sum = sum(width, |j| (x[j] - largest).exp()).ln();
        let (target, normaliser) = (target.value as usize, largest + log_sum);
        let share = |j: usize| {
            let hard = if j == target {
                1.0 - objective.smoothing
            } else {
                0.0
            };
            class_weight(j) * (hard + objective.smoothing / width as f64)
        };
        let pull = normaliser * (objective.z_loss * class_weight(target));
        let loss = sum(width, |j| (normaliser - x[j]) * share(j)) + pull * normaliser;
        let mass = sum(width, |j| share(j).into()) + pull * 2.0;
        stats.extend([loss, class_weight(target).into(), largest, log_sum, mass]);
        gradient.extend(row(width, |j| {
            ((x[j] - normaliser).exp() * mass - share(j)) * slope(j)
        }));
    }
    let total = |column: usize| sum(rows, |i| stats[5 * i + column]);
    let per_row = if objective.is_mean == Some(true) {
        total(1).recip()
    } else {
        1.0.into()
    };
    let loss = match objective.is_mean {
        None => row(rows, |i| stats[5 * i]),
        Some(_) => vec![total(0) * per_row],
    };
    let factors = row(rows, |i| given.dys[0][i % loss.len()] * per_row);
    (
        Expected {
            outputs: vec![loss],
            stats,
            gradients: vec![gradient],
        },
        factors,
    )
}

fn by_rows(values: &[Bounded], factors: &[Bounded]) -> Row {
    row(values.len(), |i| {
        values[i] * factors[i * factors.len() / values.len()]
    })
}

pub fn cross_entropy(given: &Given, objective: Objective) -> Expected {
    let (expected, factors) = classes(given, given.arguments[0], &given.arguments[1..], objective);
    Expected {
        gradients: vec![by_rows(&expected.gradients[0], &factors)],
        ..expected
    }
}

pub fn linear_cross_entropy(given: &Given, objective: Objective) -> Expected {
    let (&[rows, width], weight) = (given.dims, cast(given, given.arguments[1])) else {
        unreachable!()
    };
    let words = weight.len() / width;
    let (hidden, weight) = (
        Matrix::new(given.arguments[0], rows, width),
        Matrix::new(&weight, words, width),
    );
    let logits = stored(given, hidden.times(weight.t()), 1.0);
    let (mut expected, factors) = classes(given, &logits, &given.arguments[2..], objective);
    let dlogits = match objective.is_mean {
        None => stored(given, by_rows(&expected.gradients[0], &factors), 1.0),
        Some(_) => by_rows(&stored(given, expected.gradients.remove(0), 1.0), &factors),
    };
    // For the weight, Hopper moves each row's normaliser to the hidden states, which rounds each term again.
    let rounded_again = stored(given, dlogits.clone(), 1.0);
    let [dlogits, rounded_again] =
        [&dlogits, &rounded_again].map(|values| Matrix::new(values, rows, words));
    Expected::without_stats(
        expected.outputs.remove(0),
        vec![dlogits.times(weight), rounded_again.t().times(hidden)],
    )
}
