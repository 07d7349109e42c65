//! Pooling and resizing, from the formulas in PyTorch's manual.

use super::{Expected, Given};
use crate::bounded::{Bounded, sum};

/// Pairs are height and width. A 1-D operator has only the second of each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sliding {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub ceil_mode: bool,
    pub count_include_pad: bool,
}

impl Sliding {
    pub const fn new(kernel: [usize; 2], stride: [usize; 2], padding: [usize; 2]) -> Self {
        Self {
            kernel,
            stride,
            padding,
            ceil_mode: false,
            count_include_pad: true,
        }
    }

    pub const fn square(kernel: usize, stride: usize, padding: usize) -> Self {
        Self::new([kernel; 2], [stride; 2], [padding; 2])
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Of([usize; 2]),
    Times([f64; 2]),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pool {
    Max(Sliding),
    Average(Sliding),
    Adaptive([usize; 2]),
    Nearest(Size),
    /// With `align_corners`.
    Linear(Size, bool),
}

/// Inputs along one axis, with their weights.
type Taps = Vec<(usize, Bounded)>;

impl Pool {
    fn outputs(&self, axis: usize, inputs: usize) -> Option<usize> {
        let outputs = match *self {
            Self::Max(s) | Self::Average(s) => {
                let room = (inputs + 2 * s.padding[axis]) as f64 - s.kernel[axis] as f64;
                let steps = room / s.stride[axis] as f64;
                let outputs = (if s.ceil_mode {
                    steps.ceil()
                } else {
                    steps.floor()
                } + 1.0) as usize;
                outputs
                    - usize::from(
                        outputs.checked_sub(1)? * s.stride[axis] >= inputs + s.padding[axis],
                    )
            }
            Self::Adaptive(size)
            | Self::Nearest(Size::Of(size))
            | Self::Linear(Size::Of(size), _) => size[axis],
            Self::Nearest(Size::Times(by)) | Self::Linear(Size::Times(by), _) => {
                (inputs as f64 * by[axis]) as usize
            }
        };
        Some(outputs).filter(|&outputs| outputs > 0)
    }

    /// The output's shape, or `None` if it would have no pixels.
    pub fn output_dims(&self, dims: &[usize]) -> Option<Vec<usize>> {
        let sizes = (4 - dims.len()..)
            .zip(&dims[2..])
            .map(|(axis, &size)| self.outputs(axis, size));
        dims[..2]
            .iter()
            .map(|&size| Some(size))
            .chain(sizes)
            .collect()
    }

    /// `slack` is what a position's rounding adds to a weight's scale, for each input before it.
    fn taps(&self, axis: usize, [inputs, outputs]: [usize; 2], index: usize, slack: f64) -> Taps {
        let mean = |range: std::ops::Range<usize>, count: usize| {
            Vec::from_iter(range.map(|input| (input, Bounded::from(1.0 / count as f64))))
        };
        let scale = |size: Size| match size {
            Size::Of(_) => inputs as f64 / outputs as f64,
            Size::Times(by) => 1.0 / by[axis],
        };
        match *self {
            Self::Max(s) | Self::Average(s) => {
                let (start, padding) = (index * s.stride[axis], s.padding[axis]);
                let padded = start..(start + s.kernel[axis]).min(inputs + 2 * padding);
                let inside =
                    padded.start.max(padding) - padding..padded.end.min(inputs + padding) - padding;
                mean(
                    inside.clone(),
                    if s.count_include_pad {
                        padded.len()
                    } else {
                        inside.len()
                    },
                )
            }
            Self::Adaptive(_) => {
                let range = index * inputs / outputs..((index + 1) * inputs).div_ceil(outputs);
                mean(range.clone(), range.len())
            }
            _ if inputs == outputs => mean(index..index + 1, 1),
            Self::Nearest(_) if outputs == 2 * inputs => mean(index / 2..index / 2 + 1, 1),
            Self::Nearest(size) => {
                let input = ((index as f32 * scale(size) as f32) as usize).min(inputs - 1);
                mean(input..input + 1, 1)
            }
            Self::Linear(size, align_corners) => {
                let position = match (align_corners, size) {
                    (true, _) => (index * (inputs - 1)) as f64 / (outputs - 1).max(1) as f64,
                    (false, Size::Of(_)) => {
                        ((2 * index + 1) * inputs) as f64 / (2 * outputs) as f64 - 0.5
                    }
                    (false, Size::Times(by)) => (index as f64 + 0.5) / by[axis] - 0.5,
                };
                let position = position.clamp(0.0, (inputs - 1) as f64);
                let weighed = |input: usize| {
                    let value = 1.0 - (position - input as f64).abs();
                    let scale = value + (position + 1.0) * slack;
                    (value > 1e-12).then_some((input, Bounded { value, scale }))
                };
                (position as usize..position as usize + 2)
                    .filter_map(weighed)
                    .collect()
            }
        }
    }

    pub fn reference(&self, given: &Given) -> Expected {
        let (dims, x, dy) = (given.dims, given.arguments[0], given.dys[0]);
        let y_dims = self.output_dims(dims).unwrap();
        // Positions are f64 in every dtype.
        let slack = if given.composed {
            2f64.powi(-5)
        } else {
            2f64.powi(-29)
        };
        let mut taps: [Vec<Taps>; 2] = [vec![vec![(0, 1.0.into())]], Vec::new()];
        for (axis, i) in (4 - dims.len()..).zip(2..dims.len()) {
            taps[axis] = Vec::from_iter(
                (0..y_dims[i]).map(|index| self.taps(axis, [dims[i], y_dims[i]], index, slack)),
            );
        }
        let (width, area) = (dims[dims.len() - 1], dims[2..].iter().product::<usize>());
        let (mut y, mut dx) = (Vec::new(), vec![Bounded::default(); x.len()]);
        let mut window = Vec::new();
        for plane in 0..dims[0] * dims[1] {
            for (down, across) in taps[0]
                .iter()
                .flat_map(|down| taps[1].iter().map(move |across| (down, across)))
            {
                window.clear();
                for &(row, weight) in down {
                    let first = plane * area + row * width;
                    window.extend(
                        across
                            .iter()
                            .map(|&(column, other)| (first + column, weight * other)),
                    );
                }
                if let Self::Max(_) = self {
                    let places = window.iter().map(|(place, _)| *place);
                    let beats = |a: usize, b: usize| x[a].value > x[b].value || x[a].value.is_nan();
                    let best =
                        places.reduce(|best, next| if beats(next, best) { next } else { best });
                    window = vec![(best.unwrap(), 1.0.into())];
                }
                for &(place, weight) in &window {
                    dx[place] = dx[place] + dy[y.len()] * weight;
                }
                y.push(sum(window.len(), |i| x[window[i].0] * window[i].1));
            }
        }
        Expected::without_stats(y, vec![dx])
    }
}
