//! softmax and log_softmax.

use super::{Expected, Given, around, pick, row, sets};
use crate::bounded::{Bounded, sum};

pub fn along(given: &Given, axis: usize, log: bool) -> Expected {
    let [outer, size, inner] = around(given.dims, axis);
    let mut y = vec![Bounded::default(); outer * size * inner];
    let mut dx = y.clone();
    for set in sets(given.dims, outer * inner, |e| {
        e / (size * inner) * inner + e % inner
    }) {
        let (x, dy) = (pick(given.arguments[0], &set), pick(given.dys[0], &set));
        let largest = x.iter().fold(f64::MIN, |largest, x| largest.max(x.value));
        let shifted = row(size, |i| (x[i].value - largest).into());
        let powers = row(size, |i| shifted[i].exp());
        let total = sum(size, |i| powers[i]);
        let (logarithm, inverse) = (total.ln(), total.recip());
        let exact = row(size, |i| {
            if log {
                shifted[i] - logarithm
            } else {
                powers[i] * inverse
            }
        });

        let saved = given.y.map_or_else(|| exact.clone(), |y| pick(y, &set));
        let along = sum(size, |i| if log { dy[i] } else { dy[i] * saved[i] });
        for (i, &element) in set.iter().enumerate() {
            y[element] = exact[i];
            dx[element] = if log {
                dy[i] - saved[i].exp() * along
            } else {
                saved[i] * (dy[i] - along)
            };
        }
    }
    Expected::without_stats(y, vec![dx])
}
