//! The norms over trailing axes, on one row.

use super::{EPS, Expected, Given, Row, row};
use crate::bounded::{Bounded, mean, sum};

/// `u / sqrt(mean(u^2) + eps)`, and the factor.
pub(super) fn normalise(u: &[Bounded]) -> (Row, Bounded) {
    let inverse = (mean(u.len(), |i| u[i] * u[i]) + f64::from(EPS)).rsqrt();
    (row(u.len(), |i| u[i] * inverse), inverse)
}

/// The gradient of `u`, from the gradient `g` of `normalise(u)`.
pub(super) fn normalise_back(g: &[Bounded], (normalised, inverse): &(Row, Bounded)) -> Row {
    let along = mean(g.len(), |i| g[i] * normalised[i]);
    row(g.len(), |i| (g[i] - normalised[i] * along) * *inverse)
}

/// Its own transpose, so it serves both passes.
pub(super) fn center(u: &[Bounded]) -> Row {
    let average = mean(u.len(), |i| u[i]);
    row(u.len(), |i| u[i] - average)
}

fn scaled_rms(x: &[Bounded], scale: &[Bounded], dy: &[Bounded]) -> Expected {
    let (n, norm) = (x.len(), normalise(x));
    Expected {
        outputs: vec![row(n, |i| norm.0[i] * scale[i])],
        stats: vec![norm.1],
        gradients: vec![
            normalise_back(&row(n, |i| dy[i] * scale[i]), &norm),
            row(n, |i| dy[i] * norm.0[i]),
        ],
    }
}

pub fn rms_norm(given: &Given, offset: f64) -> Expected {
    let (x, weight) = (given.arguments[0], given.arguments[1]);
    scaled_rms(x, &row(x.len(), |i| weight[i] + offset), given.dys[0])
}

pub fn add_rms_norm(given: &Given, offset: f64) -> Expected {
    let [x, residual, weight] = given.arguments else {
        panic!("three arguments")
    };
    let n = x.len();
    let total = row(n, |i| (given.round)(x[i].value + residual[i].value).into());
    let mut expected = scaled_rms(&total, &row(n, |i| weight[i] + offset), given.dys[0]);
    let dx = row(n, |i| expected.gradients[0][i] + given.dys[1][i]);
    expected.gradients.splice(..1, [dx.clone(), dx]);
    expected.outputs.push(total);
    expected
}

pub fn layer_norm(given: &Given, has_weight: bool, has_bias: bool) -> Expected {
    let (x, dy) = (given.arguments[0], given.dys[0]);
    let n = x.len();
    let scale = row(n, |i| {
        if has_weight {
            given.arguments[1][i]
        } else {
            1.0.into()
        }
    });
    let mut expected = scaled_rms(&center(x), &scale, dy);
    expected.stats.insert(0, mean(n, |i| x[i]));
    expected.gradients[0] = center(&expected.gradients[0]);
    expected.gradients.truncate(1 + usize::from(has_weight));
    if has_bias {
        let bias = given.arguments[given.arguments.len() - 1];
        expected.outputs[0] = row(n, |i| expected.outputs[0][i] + bias[i]);
        expected.gradients.push(dy.to_vec());
    }
    expected
}

pub fn poly_norm(given: &Given) -> Expected {
    let (x, up, weight, bias) = match *given.arguments {
        [x, weight, bias] => (x, None, weight, bias),
        [x, up, weight, bias] => (x, Some(up), weight, bias),
        _ => panic!("three or four arguments"),
    };
    let (n, dy) = (x.len(), given.dys[0]);
    let gate = |i: usize| up.map_or(1.0.into(), |up| up[i]);
    let g = row(n, |i| dy[i] * gate(i));

    let (mut y, mut dx) = (vec![bias[0]; n], vec![Bounded::default(); n]);
    let (mut stats, mut dweight) = (Vec::new(), Vec::new());
    for (&factor, power) in weight.iter().zip([3, 2, 1]) {
        let norm = normalise(&row(n, |i| x[i].value.powi(power).into()));
        let du = normalise_back(&g, &norm);
        for i in 0..n {
            y[i] = y[i] + factor * norm.0[i];
            dx[i] = dx[i] + factor * du[i] * (f64::from(power) * x[i].value.powi(power - 1));
        }
        dweight.push(sum(n, |i| g[i] * norm.0[i]));
        stats.push(norm.1);
    }
    let dup = up.map(|_| row(n, |i| dy[i] * y[i]));
    let gradients = [Some(dx), dup, Some(dweight), Some(vec![sum(n, |i| g[i])])];
    Expected {
        outputs: vec![row(n, |i| y[i] * gate(i))],
        stats,
        gradients: gradients.into_iter().flatten().collect(),
    }
}
