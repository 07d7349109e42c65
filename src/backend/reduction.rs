//! A tensor seen as reduction groups: the elements that softmax or a norm reduces together.

/// Which elements form a group.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Grouping {
    /// The elements that differ only along this axis.
    Along(usize),
    /// The elements that agree along this axis.
    Channel(usize),
    /// The elements of one sample (axis 0) in one of this many groups of channels (axis 1).
    Groups(usize),
}

/// The tensor as rows of its last `axes` axes, indexed by `[outer, segments, interleaved]`.
#[derive(Clone, Copy)]
pub(crate) struct ReductionShape {
    pub outer: usize,
    /// The rows that a group runs through.
    pub segments: usize,
    pub interleaved: usize,
    pub width: usize,
    pub axes: usize,
    /// Whether each column belongs to a group of its own. Otherwise groups have whole rows.
    pub across: bool,
}

impl ReductionShape {
    pub fn of(dims: &[usize], grouping: Grouping) -> Self {
        let product = |dims: &[usize]| dims.iter().product::<usize>();
        let (indices, leading, across) = match grouping {
            Grouping::Along(axis) if product(&dims[axis + 1..]) == 1 => {
                ([product(&dims[..axis]), 1, 1], axis, false)
            }
            Grouping::Along(axis) => ([product(&dims[..axis]), dims[axis], 1], axis + 1, true),
            Grouping::Channel(axis) if product(&dims[axis + 1..]) == 1 => {
                ([1, product(&dims[..axis]), 1], axis, true)
            }
            Grouping::Channel(axis) => ([1, product(&dims[..axis]), dims[axis]], axis + 1, false),
            Grouping::Groups(num_groups) => {
                ([dims[0] * num_groups, dims[1] / num_groups, 1], 2, false)
            }
        };
        let [outer, segments, interleaved] = indices;
        Self {
            outer,
            segments,
            interleaved,
            width: product(&dims[leading..]),
            axes: dims.len() - leading,
            across,
        }
    }

    pub fn groups(self) -> usize {
        self.outer * self.interleaved * if self.across { self.width } else { 1 }
    }

    /// The elements of one group.
    pub fn group_len(self) -> usize {
        self.segments * if self.across { 1 } else { self.width }
    }
}
