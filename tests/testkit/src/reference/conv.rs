//! Convolutions and transposed convolutions.

use super::training::cast;
use super::{Expected, Given, Row};
use crate::bounded::Bounded;

/// Pairs are height and width. A 1-D convolution has only the second of each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conv {
    pub axes: usize,
    pub transposed: bool,
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub output_padding: [usize; 2],
    /// 0 stands for one group for each channel.
    pub groups: usize,
}

impl Conv {
    pub const fn new(kernel: [usize; 2], stride: [usize; 2], padding: [usize; 2]) -> Self {
        Self {
            axes: 2,
            transposed: false,
            kernel,
            stride,
            padding,
            dilation: [1, 1],
            output_padding: [0, 0],
            groups: 1,
        }
    }

    pub const fn square(kernel: usize, stride: usize, padding: usize) -> Self {
        Self::new([kernel; 2], [stride; 2], [padding; 2])
    }

    pub const fn line(kernel: usize, stride: usize, padding: usize) -> Self {
        Self {
            axes: 1,
            ..Self::new([1, kernel], [1, stride], [0, padding])
        }
    }

    pub const fn transposed(self) -> Self {
        Self {
            transposed: true,
            ..self
        }
    }

    pub const fn grouped(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    pub const fn depthwise(self) -> Self {
        self.grouped(0)
    }

    pub fn groups_of(&self, channels: usize) -> usize {
        if self.groups == 0 {
            channels
        } else {
            self.groups
        }
    }

    /// The weight's shape, for so many `outputs` in all.
    pub fn weight_dims(&self, channels: usize, outputs: usize) -> Vec<usize> {
        let groups = self.groups_of(channels);
        let leading = match self.transposed {
            true => [channels, outputs / groups],
            false => [outputs, channels / groups],
        };
        [&leading, &self.kernel[2 - self.axes..]].concat()
    }

    /// The output's shape, or `None` if it would have no pixels.
    pub fn output_dims(&self, dims: &[usize], outputs: usize) -> Option<Vec<usize>> {
        let mut result = vec![dims[0], outputs];
        for (i, size) in (2 - self.axes..).zip(&dims[2..]) {
            let (reach, padding) = (
                self.dilation[i] * (self.kernel[i] - 1) + 1,
                2 * self.padding[i],
            );
            result.push(match self.transposed {
                true => {
                    ((size - 1) * self.stride[i] + reach + self.output_padding[i])
                        .checked_sub(padding + 1)?
                        + 1
                }
                false => (size + padding).checked_sub(reach)? / self.stride[i] + 1,
            });
        }
        Some(result)
    }

    /// The arguments are `x`, the weight and any bias.
    pub fn reference(&self, given: &Given) -> Expected {
        let (dims, x, dy) = (given.dims, given.arguments[0], given.dys[0]);
        let (weight, taps) = (
            cast(given, given.arguments[1]),
            self.kernel[0] * self.kernel[1],
        );
        let groups = self.groups_of(dims[1]);
        let outputs = weight.len() / taps / (dims[1] / groups);
        let y_dims = self.output_dims(dims, outputs).unwrap();
        // An ordinary convolution's windows lie in its input, and a transposed one's in its output.
        let [(fine, fine_dims), (coarse, coarse_dims)] = match self.transposed {
            true => [(dy, &y_dims[..]), (x, dims)],
            false => [(x, dims), (dy, &y_dims[..])],
        };
        let plane = |dims: &[usize]| {
            [
                if self.axes == 2 { dims[2] } else { 1 },
                dims[dims.len() - 1],
            ]
        };
        let ([height, width], [rows, columns]) = (plane(fine_dims), plane(coarse_dims));
        let [fine_group, coarse_group] = [fine_dims[1] / groups, coarse_dims[1] / groups];

        let [mut to_fine, mut to_coarse, mut dweight] =
            [fine.len(), coarse.len(), weight.len()].map(|len| vec![Bounded::default(); len]);
        for (at, &value) in coarse.iter().enumerate() {
            let (row, column, plane) = (at / columns % rows, at % columns, at / columns / rows);
            let (sample, channel) = (plane / coarse_dims[1], plane % coarse_dims[1]);
            for tap in 0..taps {
                let place = |i: usize, window: usize, tap: usize| {
                    (window * self.stride[i] + tap * self.dilation[i]).wrapping_sub(self.padding[i])
                };
                let (down, across) = (
                    place(0, row, tap / self.kernel[1]),
                    place(1, column, tap % self.kernel[1]),
                );
                for nth in 0..fine_group {
                    let w = (channel * fine_group + nth) * taps + tap;
                    if down >= height || across >= width {
                        // The padding is zeros, which a NaN outlasts.
                        dweight[w] = dweight[w] + value * 0.0;
                        continue;
                    }
                    let plane = sample * fine_dims[1] + channel / coarse_group * fine_group + nth;
                    let other = (plane * height + down) * width + across;
                    to_coarse[at] = to_coarse[at] + fine[other] * weight[w];
                    to_fine[other] = to_fine[other] + value * weight[w];
                    dweight[w] = dweight[w] + value * fine[other];
                }
            }
        }
        // A product may lose one more rounding for every eight terms, because tensor cores truncate.
        let terms = [
            coarse_group * taps,
            fine_group * taps,
            dims[0] * rows * columns,
        ];
        for (sums, terms) in [&mut to_fine, &mut to_coarse, &mut dweight]
            .into_iter()
            .zip(terms)
        {
            sums.iter_mut()
                .for_each(|sum| sum.scale *= 1.0 + terms as f64 / 64.0);
        }

        let [mut y, dx] = if self.transposed {
            [to_fine, to_coarse]
        } else {
            [to_coarse, to_fine]
        };
        let mut gradients = vec![dx, dweight];
        if let Some(bias) = given.arguments.get(2) {
            let (bias, area) = (cast(given, bias), y_dims[2..].iter().product::<usize>());
            let mut dbias: Row = vec![Bounded::default(); outputs];
            for (plane, (y, dy)) in y.chunks_mut(area).zip(dy.chunks(area)).enumerate() {
                y.iter_mut().for_each(|y| *y = *y + bias[plane % outputs]);
                dbias[plane % outputs] =
                    dbias[plane % outputs] + crate::bounded::sum(area, |i| dy[i]);
            }
            gradients.push(dbias);
        }
        Expected::without_stats(y, gradients)
    }
}
