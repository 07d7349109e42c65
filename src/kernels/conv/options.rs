//! Options of the convolutions.

/// Options for a convolution over `AXES` spatial axes, with a value for each: height, then width.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{ConvOptions, ops};
/// let x = Tensor::zeros((1, 4, 8, 8), DType::F32, &Device::Cpu)?;
/// let weight = Tensor::zeros((6, 2, 3, 1), DType::F32, &Device::Cpu)?;
/// let options = ConvOptions::new().with_stride([2, 1]).with_padding([1, 0]).with_groups(2);
/// assert_eq!(ops::conv2d(&x, &weight, None, options)?.dims(), [1, 6, 4, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvOptions<const AXES: usize> {
    /// The step from one window to the next.
    pub stride: [usize; AXES],
    /// The zeros on each side of the input. A transposed convolution crops its output by as many.
    pub padding: [usize; AXES],
    /// The step from one tap of the kernel to the next.
    pub dilation: [usize; AXES],
    /// What a transposed convolution adds to the end of its output.
    pub output_padding: [usize; AXES],
    /// How many independent groups the channels form.
    pub groups: usize,
}

impl<const AXES: usize> Default for ConvOptions<AXES> {
    fn default() -> Self {
        Self {
            stride: [1; AXES],
            padding: [0; AXES],
            dilation: [1; AXES],
            output_padding: [0; AXES],
            groups: 1,
        }
    }
}

impl<const AXES: usize> ConvOptions<AXES> {
    /// A stride and a dilation of 1, no padding, and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the step from one window to the next.
    #[must_use]
    pub fn with_stride(self, stride: [usize; AXES]) -> Self {
        Self { stride, ..self }
    }

    /// Sets the zeros on each side.
    #[must_use]
    pub fn with_padding(self, padding: [usize; AXES]) -> Self {
        Self { padding, ..self }
    }

    /// Sets the step from one tap to the next.
    #[must_use]
    pub fn with_dilation(self, dilation: [usize; AXES]) -> Self {
        Self { dilation, ..self }
    }

    /// Lengthens a transposed convolution's output. Other convolutions refuse it.
    #[must_use]
    pub fn with_output_padding(self, output_padding: [usize; AXES]) -> Self {
        Self {
            output_padding,
            ..self
        }
    }

    /// Sets the groups. With one for each channel the convolution is depthwise.
    #[must_use]
    pub fn with_groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}
