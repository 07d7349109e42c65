//! Nearest and linear resizing, as PyTorch's `interpolate`.

use candle_core::{Result, Tensor};

use super::op::PoolOp;
use super::options::ResizeOptions;
use super::windows::Rule;
use crate::autograd::operator::Operator;

/// Resizes `[batch, channels, length]` input, up or down. Output `i` is input
/// `floor(i length / size)`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ResizeOptions, ops};
/// let x = Tensor::new(&[[[1f32, 2.]]], &Device::Cpu)?;
/// let y = ops::upsample_nearest1d(&x, ResizeOptions::new([3]))?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [1., 1., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn upsample_nearest1d(x: &Tensor, options: ResizeOptions<1>) -> Result<Tensor> {
    PoolOp::resize("upsample_nearest1d", x, Rule::Nearest, options)?.apply()
}

/// `dx` of [`ops::upsample_nearest1d`](crate::ops::upsample_nearest1d). It does not read the
/// values of `x`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ResizeOptions, backward, ops};
/// let x = Tensor::new(&[[[1f32, 2.]]], &Device::Cpu)?;
/// let options = ResizeOptions::new([3]);
/// let dy = ops::upsample_nearest1d(&x, options)?.ones_like()?;
/// let dx = backward::upsample_nearest1d(&dy, &x, options)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [2., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn upsample_nearest1d_backward(
    dy: &Tensor,
    x: &Tensor,
    options: ResizeOptions<1>,
) -> Result<Tensor> {
    PoolOp::resize("upsample_nearest1d", x, Rule::Nearest, options)?.backward(dy)
}

/// [`upsample_nearest1d`](crate::ops::upsample_nearest1d) along both axes of
/// `[batch, channels, height, width]` input.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ResizeOptions, ops};
/// let x = Tensor::new(&[[[[1f32, 2.]]]], &Device::Cpu)?;
/// let y = ops::upsample_nearest2d(&x, ResizeOptions::new([2, 2]))?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [1., 2., 1., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn upsample_nearest2d(x: &Tensor, options: ResizeOptions<2>) -> Result<Tensor> {
    PoolOp::resize("upsample_nearest2d", x, Rule::Nearest, options)?.apply()
}

/// `dx` of [`ops::upsample_nearest2d`](crate::ops::upsample_nearest2d). It does not read the
/// values of `x`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ResizeOptions, backward, ops};
/// let x = Tensor::new(&[[[[1f32, 2.]]]], &Device::Cpu)?;
/// let options = ResizeOptions::new([2, 2]);
/// let dy = ops::upsample_nearest2d(&x, options)?.ones_like()?;
/// let dx = backward::upsample_nearest2d(&dy, &x, options)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [2., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn upsample_nearest2d_backward(
    dy: &Tensor,
    x: &Tensor,
    options: ResizeOptions<2>,
) -> Result<Tensor> {
    PoolOp::resize("upsample_nearest2d", x, Rule::Nearest, options)?.backward(dy)
}

/// Resizes `[batch, channels, length]` input, up or down, without antialiasing. Output `i` is
/// interpolated between the two inputs around `(i + 0.5) length / size - 0.5`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ResizeOptions, ops};
/// let x = Tensor::new(&[[[0f32, 4.]]], &Device::Cpu)?;
/// let y = ops::upsample_linear1d(&x, ResizeOptions::new([4]))?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [0., 1., 3., 4.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn upsample_linear1d(x: &Tensor, options: ResizeOptions<1>) -> Result<Tensor> {
    PoolOp::resize("upsample_linear1d", x, Rule::Linear, options)?.apply()
}

/// `dx` of [`ops::upsample_linear1d`](crate::ops::upsample_linear1d). It does not read the
/// values of `x`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ResizeOptions, backward, ops};
/// let x = Tensor::new(&[[[0f32, 4.]]], &Device::Cpu)?;
/// let options = ResizeOptions::new([4]);
/// let dy = ops::upsample_linear1d(&x, options)?.ones_like()?;
/// let dx = backward::upsample_linear1d(&dy, &x, options)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [2., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn upsample_linear1d_backward(
    dy: &Tensor,
    x: &Tensor,
    options: ResizeOptions<1>,
) -> Result<Tensor> {
    PoolOp::resize("upsample_linear1d", x, Rule::Linear, options)?.backward(dy)
}

/// [`upsample_linear1d`](crate::ops::upsample_linear1d) along both axes of
/// `[batch, channels, height, width]` input.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ResizeOptions, ops};
/// let x = Tensor::new(&[[[[0f32, 4.]]]], &Device::Cpu)?;
/// let y = ops::upsample_bilinear2d(&x, ResizeOptions::new([1, 3]).with_align_corners(true))?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [0., 2., 4.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn upsample_bilinear2d(x: &Tensor, options: ResizeOptions<2>) -> Result<Tensor> {
    PoolOp::resize("upsample_bilinear2d", x, Rule::Linear, options)?.apply()
}

/// `dx` of [`ops::upsample_bilinear2d`](crate::ops::upsample_bilinear2d). It does not read the
/// values of `x`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ResizeOptions, backward, ops};
/// let x = Tensor::new(&[[[[0f32, 4.]]]], &Device::Cpu)?;
/// let options = ResizeOptions::new([1, 3]).with_align_corners(true);
/// let dy = ops::upsample_bilinear2d(&x, options)?.ones_like()?;
/// let dx = backward::upsample_bilinear2d(&dy, &x, options)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [1.5, 1.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn upsample_bilinear2d_backward(
    dy: &Tensor,
    x: &Tensor,
    options: ResizeOptions<2>,
) -> Result<Tensor> {
    PoolOp::resize("upsample_bilinear2d", x, Rule::Linear, options)?.backward(dy)
}
