//! GroupNorm, BatchNorm and weight_norm.

use super::norms::{center, normalise, normalise_back};
use super::{EPS, Expected, Given, Row, around, pick, row, sets};
use crate::bounded::{Bounded, mean, sum};

#[derive(Clone, Copy, PartialEq)]
pub enum Statistics {
    Centered,
    Uncentered,
    Running,
}

/// A normalised set, its statistics, and its gradient from that of the normalised set.
type Normalised = (Row, Row, Row);

fn by_own_moments(x: &[Bounded], g: &[Bounded], centered: bool) -> Normalised {
    if !centered {
        let norm = normalise(x);
        return (
            norm.0.clone(),
            vec![0.0.into(), norm.1],
            normalise_back(g, &norm),
        );
    }
    let norm = normalise(&center(x));
    let dx = center(&normalise_back(g, &norm));
    (norm.0, vec![mean(x.len(), |i| x[i]), norm.1], dx)
}

/// Normalises each set, with its number, and applies the parameters of each element's channel.
fn affine(
    given: &Given,
    sets: &[Vec<usize>],
    axis: usize,
    [has_weight, has_bias]: [bool; 2],
    normalise: impl Fn(usize, &[Bounded], &[Bounded]) -> Normalised,
) -> Expected {
    let [_, channels, inner] = around(given.dims, axis);
    let (x, dy, channel) = (given.arguments[0], given.dys[0], |e: usize| {
        e / inner % channels
    });
    let weight = |e| {
        if has_weight {
            given.arguments[1][channel(e)]
        } else {
            1.0.into()
        }
    };
    let bias = |e| {
        if has_bias {
            given.arguments[1 + usize::from(has_weight)][channel(e)]
        } else {
            0.0.into()
        }
    };
    let zeros = |len| vec![Bounded::default(); len];
    let (mut y, mut dx, mut stats) = (zeros(x.len()), zeros(x.len()), Vec::new());
    let (mut dweight, mut dbias) = (zeros(channels), zeros(channels));
    for (number, set) in sets.iter().enumerate() {
        let g = row(set.len(), |i| dy[set[i]] * weight(set[i]));
        let (normalised, of_set, gradient) = normalise(number, &pick(x, set), &g);
        stats.extend(of_set);
        for (i, &e) in set.iter().enumerate() {
            (y[e], dx[e]) = (normalised[i] * weight(e) + bias(e), gradient[i]);
            dweight[channel(e)] = dweight[channel(e)] + dy[e] * normalised[i];
            dbias[channel(e)] = dbias[channel(e)] + dy[e];
        }
    }
    let gradients = [
        Some(dx),
        has_weight.then_some(dweight),
        has_bias.then_some(dbias),
    ];
    Expected {
        outputs: vec![y],
        stats,
        gradients: gradients.into_iter().flatten().collect(),
    }
}

fn channels(dims: &[usize], axis: usize) -> Vec<Vec<usize>> {
    let [_, size, inner] = around(dims, axis);
    sets(dims, size, |e| e / inner % size)
}

pub fn group_norm(given: &Given, groups: usize, has_weight: bool, has_bias: bool) -> Expected {
    let len = given.dims[1..].iter().product::<usize>() / groups;
    let sets = sets(given.dims, given.dims[0] * groups, |e| e / len);
    affine(given, &sets, 1, [has_weight, has_bias], |_, x, g| {
        by_own_moments(x, g, true)
    })
}

pub fn batch_norm(given: &Given, statistics: Statistics, has_parameters: bool) -> Expected {
    affine(
        given,
        &channels(given.dims, 1),
        1,
        [has_parameters; 2],
        |channel, x, g| {
            if statistics != Statistics::Running {
                return by_own_moments(x, g, statistics == Statistics::Centered);
            }
            let [mean, variance] = given
                .arguments
                .last_chunk()
                .unwrap()
                .map(|stat| stat[channel]);
            let inv_std = (variance + f64::from(EPS)).rsqrt();
            (
                row(x.len(), |i| (x[i] - mean) * inv_std),
                vec![mean, inv_std],
                row(x.len(), |i| g[i] * inv_std),
            )
        },
    )
}

pub fn weight_norm(given: &Given, axis: usize) -> Expected {
    affine(
        given,
        &channels(given.dims, axis),
        axis,
        [true, false],
        |_, v, g| {
            let inverse = sum(v.len(), |i| v[i] * v[i]).rsqrt();
            let unit = row(v.len(), |i| v[i] * inverse);
            let along = sum(v.len(), |i| g[i] * unit[i]);
            let dv = row(v.len(), |i| (g[i] - unit[i] * along) * inverse);
            (unit, vec![inverse], dv)
        },
    )
}
