//! A convolution's geometry, and the three passes that every device has for it.
//!
//! Both describe an ordinary convolution from `x` to `y`. A transposed one is the same map read
//! backwards: its forward pass is dgrad, and its input's gradient is fprop.

use std::ops::Range;

use candle_core::{DType, Tensor};

use crate::autograd::operator::per_input;

/// Tap `t` of output `o` reads the input at `o * stride + t * dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Axis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Axis {
    /// Leaves `size` positions where they are.
    pub fn pointwise(size: usize) -> Self {
        Self {
            input: size,
            output: size,
            kernel: 1,
            stride: 1,
            padding: 0,
            dilation: 1,
        }
    }

    /// From a window's first tap to its last, inclusive.
    pub fn reach(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// The outputs whose `tap` is not in the padding.
    pub fn outputs_with(&self, tap: usize) -> Range<usize> {
        let before = |position: usize| {
            let distance = position.saturating_sub(tap * self.dilation);
            distance.div_ceil(self.stride).min(self.output)
        };
        before(self.padding)..before(self.padding + self.input)
    }

    /// `output` must be among those with this `tap`.
    pub fn input_of(&self, output: usize, tap: usize) -> usize {
        output * self.stride + tap * self.dilation - self.padding
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ConvShape {
    pub batch: usize,
    pub groups: usize,
    /// The channels of `x` in one group.
    pub inputs: usize,
    /// The channels of `y` in one group.
    pub outputs: usize,
    /// Height and width. A 1-D convolution has a height of 1.
    pub axes: [Axis; 2],
    /// The rank of `x`, `y` and the weight.
    pub rank: usize,
}

impl ConvShape {
    pub fn taps(&self) -> usize {
        self.axes[0].kernel * self.axes[1].kernel
    }

    pub fn x_plane(&self) -> usize {
        self.axes[0].input * self.axes[1].input
    }

    pub fn y_plane(&self) -> usize {
        self.axes[0].output * self.axes[1].output
    }

    pub fn x_dims(&self) -> Vec<usize> {
        self.dims(self.inputs, |axis| axis.input)
    }

    pub fn y_dims(&self) -> Vec<usize> {
        self.dims(self.outputs, |axis| axis.output)
    }

    fn dims(&self, channels: usize, size: fn(&Axis) -> usize) -> Vec<usize> {
        let sizes = self.axes[4 - self.rank..].iter().map(size);
        [self.batch, self.groups * channels]
            .into_iter()
            .chain(sizes)
            .collect()
    }

    pub fn is_depthwise(&self) -> bool {
        self.inputs == 1 && self.outputs == 1
    }

    /// Whether it is one matrix product on each sample as that is stored.
    pub fn is_pointwise(&self) -> bool {
        self.axes
            .iter()
            .all(|axis| *axis == Axis::pointwise(axis.input))
    }
}

per_input!(
    /// A value for each pass, in cuDNN's names: fprop makes `y`, dgrad `x`, and wgrad the weight.
    PerPass { fprop, dgrad, wgrad }
);

/// The passes of one call, none of whose tensors is empty or tracked.
pub(super) struct Passes {
    pub shape: ConvShape,
    pub wanted: PerPass<bool>,
    /// What fprop and wgrad read.
    pub x: Option<Tensor>,
    /// What dgrad and wgrad read.
    pub y: Option<Tensor>,
    /// It has the activations' dtype, and so has the bias.
    pub weight: Tensor,
    /// What a forward call adds to the result of its one pass.
    pub bias: Option<Tensor>,
    pub wgrad_dtype: DType,
}
