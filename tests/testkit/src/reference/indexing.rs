//! index_select, with as many indices as slices.

use super::{Expected, Given, around};
use crate::bounded::Bounded;

pub fn index_select(given: &Given, axis: usize) -> Expected {
    let [_, size, inner] = around(given.dims, axis);
    let (x, ids) = (given.arguments[0], given.arguments[1]);
    let mut y = vec![Bounded::default(); x.len()];
    let mut dx = y.clone();
    for (element, y) in y.iter_mut().enumerate() {
        let position = element / inner % size;
        let index = ids[position].value as usize;
        if index < size {
            let source = element - position * inner + index * inner;
            (*y, dx[source]) = (x[source], dx[source] + given.dys[0][element]);
        }
    }
    Expected::without_stats(y, vec![dx])
}
