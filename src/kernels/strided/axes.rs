//! The fewest axes that describe all operands of an elementwise call.

use candle_core::Layout;

use super::MOST_INPUTS;

/// The output's place among the operands.
pub(super) const OUTPUT: usize = MOST_INPUTS;

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub size: usize,
    pub strides: [usize; MOST_INPUTS + 1],
}

impl Axis {
    pub const UNIT: Self = Self {
        size: 1,
        strides: [0; MOST_INPUTS + 1],
    };
}

#[derive(Clone)]
pub(super) struct Axes {
    /// Innermost first. There is one at least.
    pub list: Vec<Axis>,
    /// Where each operand starts, counted from its tensor's first element.
    pub offsets: [usize; MOST_INPUTS + 1],
}

impl Axes {
    pub fn merged<'a>(inputs: impl Iterator<Item = &'a Layout> + Clone, output: &Layout) -> Self {
        let mut list: Vec<Axis> = Vec::new();
        for (i, &size) in output
            .dims()
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, size)| **size != 1)
        {
            let mut axis = Axis { size, ..Axis::UNIT };
            axis.strides[OUTPUT] = output.stride()[i];
            for (stride, input) in axis.strides.iter_mut().zip(inputs.clone()) {
                *stride = input.stride()[i];
            }
            match list.last_mut() {
                Some(inner) if inner.strides.map(|s| s * inner.size) == axis.strides => {
                    inner.size *= size
                }
                _ => list.push(axis),
            }
        }
        if list.is_empty() {
            list.push(Axis::UNIT);
        }
        let mut offsets = [0; MOST_INPUTS + 1];
        offsets[OUTPUT] = output.start_offset();
        Self { list, offsets }
    }

    /// If an input's elements are adjacent along another axis than the first, and both are long enough
    /// for tiles, this moves that axis to the second place and returns true.
    pub fn face_transposed_axis(&mut self) -> bool {
        const SHORTEST_SIDE: usize = 16;
        let first = self.list[0];
        let is_runway = |axis: &Axis| {
            axis.size >= SHORTEST_SIDE
                && (0..OUTPUT).any(|k| axis.strides[k] == 1 && first.strides[k] > 1)
        };
        let found = self
            .list
            .iter()
            .position(is_runway)
            .filter(|_| first.size >= SHORTEST_SIDE);
        found
            .inspect(|&place| self.list[1..=place].rotate_right(1))
            .is_some()
    }
}
