//! Each operator as f64 loops that share nothing with the crate.

pub mod channel_norms;
pub mod conv;
pub mod elementwise;
pub mod indexing;
pub mod moe;
pub mod norms;
pub mod pointwise;
pub mod pool;
pub mod softmax;
pub mod training;

use crate::bounded::Bounded;

pub const EPS: f32 = 1e-5;

pub type Row = Vec<Bounded>;

/// The flattened tensors, or one row of each.
#[derive(Clone, Copy)]
pub struct Given<'a> {
    /// Of an activation.
    pub dims: &'a [usize],
    /// With the constants after them.
    pub arguments: &'a [&'a [Bounded]],
    pub dys: &'a [&'a [Bounded]],
    /// The output as it was rounded, for a backward that starts from it. Otherwise the exact one serves.
    pub y: Option<&'a [Bounded]>,
    /// Rounds to the activations' dtype.
    pub round: fn(f64) -> f64,
    /// Allows for a value being stored in that dtype on the way.
    pub store: &'a dyn Fn(Bounded) -> Bounded,
    /// Whether the operator runs as plain candle ops.
    pub composed: bool,
}

#[derive(Default)]
pub struct Expected {
    pub outputs: Vec<Row>,
    pub stats: Row,
    /// One per argument; for a parameter of one row, that row's share.
    pub gradients: Vec<Row>,
}

impl Expected {
    fn without_stats(y: Row, gradients: Vec<Row>) -> Self {
        Self {
            outputs: vec![y],
            stats: Vec::new(),
            gradients,
        }
    }
}

fn row(len: usize, element: impl Fn(usize) -> Bounded) -> Row {
    (0..len).map(element).collect()
}

/// The elements of each of `count` sets, from the set of each element.
fn sets(dims: &[usize], count: usize, set_of: impl Fn(usize) -> usize) -> Vec<Vec<usize>> {
    let mut sets = vec![Vec::new(); count];
    (0..dims.iter().product()).for_each(|element| sets[set_of(element)].push(element));
    sets
}

fn pick(values: &[Bounded], elements: &[usize]) -> Row {
    elements.iter().map(|&element| values[element]).collect()
}

/// `[outer, size, inner]` around an axis.
fn around(dims: &[usize], axis: usize) -> [usize; 3] {
    [
        dims[..axis].iter().product(),
        dims[axis],
        dims[axis + 1..].iter().product(),
    ]
}
