//! A depthwise convolution as a stencil over tiles that are staged with their padding.

use super::shape::{Axis, ConvShape};

/// Tap `t` of target `i` is at `i * stride + origin + t * dilation`, and source `j` at `j * spacing`.
/// All other positions are zero.
#[derive(Clone, Copy)]
pub(super) struct Stencil {
    pub source: usize,
    pub target: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub spacing: usize,
    pub origin: isize,
}

impl Stencil {
    /// From `x` to `y`.
    pub fn forward(axis: &Axis) -> Self {
        Self {
            source: axis.input,
            target: axis.output,
            taps: axis.kernel,
            stride: axis.stride,
            dilation: axis.dilation,
            spacing: 1,
            origin: -(axis.padding as isize),
        }
    }

    /// From `y` to `x`, with the taps in reverse order.
    pub fn backward(axis: &Axis) -> Self {
        Self {
            source: axis.output,
            target: axis.input,
            stride: 1,
            spacing: axis.stride,
            origin: axis.padding as isize + 1 - axis.reach() as isize,
            ..Self::forward(axis)
        }
    }

    /// The positions that so many adjacent targets read.
    pub fn staged(&self, targets: usize) -> usize {
        (targets - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }
}

/// Whether the stencil kernels serve: the convolution is depthwise, and a strip of a few targets
/// fits a tile in either direction.
pub(super) fn suits(shape: &ConvShape) -> bool {
    const LARGEST_STRIP: usize = 5 << 10;
    let [down, across] = shape.axes.map(|axis| match axis == Axis::pointwise(1) {
        true => 1,
        false => axis.reach() + 7 * axis.stride,
    });
    shape.is_depthwise() && down.saturating_mul(across) <= LARGEST_STRIP
}
