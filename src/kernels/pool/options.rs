//! Options of pooling and resizing.

/// Options for max and average pooling over `AXES` spatial axes, with a value for each: height, then
/// width.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{PoolOptions, ops};
/// let x = Tensor::zeros((1, 1, 112, 112), DType::F32, &Device::Cpu)?;
/// let options = PoolOptions::new([3, 3]).with_stride([2, 2]).with_padding([1, 1]);
/// assert_eq!(ops::max_pool2d(&x, options)?.dims(), [1, 1, 56, 56]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolOptions<const AXES: usize> {
    /// The size of a window.
    pub kernel: [usize; AXES],
    /// The step from one window to the next.
    pub stride: [usize; AXES],
    /// The positions added on each side, fewer than the kernel's. None is ever a maximum.
    pub padding: [usize; AXES],
    /// Whether a last window may hang over the padded input's end.
    pub ceil_mode: bool,
    /// Whether an average counts the padding, as zeros.
    pub count_include_pad: bool,
}

impl<const AXES: usize> PoolOptions<AXES> {
    /// Windows side by side, without padding.
    pub fn new(kernel: [usize; AXES]) -> Self {
        Self {
            kernel,
            stride: kernel,
            padding: [0; AXES],
            ceil_mode: false,
            count_include_pad: true,
        }
    }

    /// Sets the step from one window to the next.
    #[must_use]
    pub fn with_stride(self, stride: [usize; AXES]) -> Self {
        Self { stride, ..self }
    }

    /// Sets the positions added on each side.
    #[must_use]
    pub fn with_padding(self, padding: [usize; AXES]) -> Self {
        Self { padding, ..self }
    }

    /// Rounds the output's size up, unless the last window would then have no input.
    #[must_use]
    pub fn with_ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// With `false`, an average is that of the inputs alone.
    #[must_use]
    pub fn with_count_include_pad(self, count_include_pad: bool) -> Self {
        Self {
            count_include_pad,
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Target<const AXES: usize> {
    Size([usize; AXES]),
    ScaleFactor([f64; AXES]),
}

/// Options for resizing `AXES` spatial axes, with a value for each: height, then width.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{ResizeOptions, ops};
/// let x = Tensor::zeros((1, 1, 4, 5), DType::F32, &Device::Cpu)?;
/// let options = ResizeOptions::from_scale_factor([2., 1.5]).with_align_corners(true);
/// assert_eq!(ops::upsample_bilinear2d(&x, options)?.dims(), [1, 1, 8, 7]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ResizeOptions<const AXES: usize> {
    pub(super) target: Target<AXES>,
    /// Whether the centres of the corner pixels stay in place, and not their outer edges.
    pub align_corners: bool,
}

impl<const AXES: usize> ResizeOptions<AXES> {
    /// Resizes to `size`, which may be smaller than the input's.
    pub fn new(size: [usize; AXES]) -> Self {
        Self {
            target: Target::Size(size),
            align_corners: false,
        }
    }

    /// Multiplies each size by its `factor`, and rounds it down. As in PyTorch, positions are then
    /// scaled by the factor, and not by the ratio of the sizes.
    pub fn from_scale_factor(factor: [f64; AXES]) -> Self {
        Self {
            target: Target::ScaleFactor(factor),
            align_corners: false,
        }
    }

    /// Keeps the corner pixels' values. Nearest resizing refuses it.
    #[must_use]
    pub fn with_align_corners(self, align_corners: bool) -> Self {
        Self {
            align_corners,
            ..self
        }
    }
}
