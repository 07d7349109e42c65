//! Pooling and resizing, in one and two dimensions. Each output is made from a window of inputs.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod op;
pub(crate) mod options;
mod reference;
pub(crate) mod resize;
mod windows;

use candle_core::{Result, Tensor};

use crate::autograd::operator::Operator;
use op::{PoolOp, Reduction};
use options::PoolOptions;

/// The maximum of each window along `[batch, channels, length]` input, or NaN if it has one.
///
/// The output's length is `(length + 2 padding - kernel) / stride + 1`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{PoolOptions, ops};
/// let x = Tensor::new(&[[[1f32, 3., 3., 2.]]], &Device::Cpu)?;
/// let y = ops::max_pool1d(&x, PoolOptions::new([2]).with_stride([1]))?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [3., 3., 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn max_pool1d(x: &Tensor, options: PoolOptions<1>) -> Result<Tensor> {
    PoolOp::sliding("max_pool1d", x, Reduction::Max, options)?.apply()
}

/// `dx` of [`ops::max_pool1d`](crate::ops::max_pool1d). A window's gradient goes to the first of its
/// largest inputs.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{PoolOptions, backward, ops};
/// let x = Tensor::new(&[[[1f32, 3., 3., 2.]]], &Device::Cpu)?;
/// let options = PoolOptions::new([2]).with_stride([1]);
/// let dy = ops::max_pool1d(&x, options)?.ones_like()?;
/// let dx = backward::max_pool1d(&dy, &x, options)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [0., 2., 1., 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn max_pool1d_backward(dy: &Tensor, x: &Tensor, options: PoolOptions<1>) -> Result<Tensor> {
    PoolOp::sliding("max_pool1d", x, Reduction::Max, options)?.backward(dy)
}

/// [`max_pool1d`](crate::ops::max_pool1d) along both axes of `[batch, channels, height, width]` input.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{PoolOptions, ops};
/// let x = Tensor::new(&[[[[1f32, 2.], [3., 4.]]]], &Device::Cpu)?;
/// let y = ops::max_pool2d(&x, PoolOptions::new([2, 2]))?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [4.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn max_pool2d(x: &Tensor, options: PoolOptions<2>) -> Result<Tensor> {
    PoolOp::sliding("max_pool2d", x, Reduction::Max, options)?.apply()
}

/// `dx` of [`ops::max_pool2d`](crate::ops::max_pool2d). A window's gradient goes to the first of its
/// largest inputs, row by row.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{PoolOptions, backward, ops};
/// let x = Tensor::new(&[[[[1f32, 2.], [3., 4.]]]], &Device::Cpu)?;
/// let options = PoolOptions::new([2, 2]);
/// let dy = ops::max_pool2d(&x, options)?.ones_like()?;
/// let dx = backward::max_pool2d(&dy, &x, options)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [0., 0., 0., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn max_pool2d_backward(dy: &Tensor, x: &Tensor, options: PoolOptions<2>) -> Result<Tensor> {
    PoolOp::sliding("max_pool2d", x, Reduction::Max, options)?.backward(dy)
}

/// The mean of each window along `[batch, channels, length]` input.
///
/// The output's length is `(length + 2 padding - kernel) / stride + 1`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{PoolOptions, ops};
/// let x = Tensor::new(&[[[1f32, 2., 3.]]], &Device::Cpu)?;
/// let y = ops::avg_pool1d(&x, PoolOptions::new([2]))?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [1.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn avg_pool1d(x: &Tensor, options: PoolOptions<1>) -> Result<Tensor> {
    PoolOp::sliding("avg_pool1d", x, Reduction::WeightedSum, options)?.apply()
}

/// `dx` of [`ops::avg_pool1d`](crate::ops::avg_pool1d). It does not read the values of `x`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{PoolOptions, backward, ops};
/// let x = Tensor::new(&[[[1f32, 2., 3.]]], &Device::Cpu)?;
/// let options = PoolOptions::new([2]);
/// let dy = ops::avg_pool1d(&x, options)?.ones_like()?;
/// let dx = backward::avg_pool1d(&dy, &x, options)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [0.5, 0.5, 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn avg_pool1d_backward(dy: &Tensor, x: &Tensor, options: PoolOptions<1>) -> Result<Tensor> {
    PoolOp::sliding("avg_pool1d", x, Reduction::WeightedSum, options)?.backward(dy)
}

/// [`avg_pool1d`](crate::ops::avg_pool1d) along both axes of `[batch, channels, height, width]` input.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{PoolOptions, ops};
/// let x = Tensor::new(&[[[[1f32, 2.], [3., 4.]]]], &Device::Cpu)?;
/// let y = ops::avg_pool2d(&x, PoolOptions::new([2, 1]))?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [2., 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn avg_pool2d(x: &Tensor, options: PoolOptions<2>) -> Result<Tensor> {
    PoolOp::sliding("avg_pool2d", x, Reduction::WeightedSum, options)?.apply()
}

/// `dx` of [`ops::avg_pool2d`](crate::ops::avg_pool2d). It does not read the values of `x`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{PoolOptions, backward, ops};
/// let x = Tensor::new(&[[[[1f32, 2.], [3., 4.]]]], &Device::Cpu)?;
/// let options = PoolOptions::new([2, 1]);
/// let dy = ops::avg_pool2d(&x, options)?.ones_like()?;
/// let dx = backward::avg_pool2d(&dy, &x, options)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [0.5; 4]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn avg_pool2d_backward(dy: &Tensor, x: &Tensor, options: PoolOptions<2>) -> Result<Tensor> {
    PoolOp::sliding("avg_pool2d", x, Reduction::WeightedSum, options)?.backward(dy)
}

/// The means of `size` windows that cover `[batch, channels, length]` input. Window `i` runs from
/// `floor(i length / size)` up to `ceil((i + 1) length / size)`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops};
/// let x = Tensor::new(&[[[1f32, 2., 3.]]], &Device::Cpu)?;
/// let y = ops::adaptive_avg_pool1d(&x, [2])?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [1.5, 2.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn adaptive_avg_pool1d(x: &Tensor, size: [usize; 1]) -> Result<Tensor> {
    PoolOp::adaptive("adaptive_avg_pool1d", x, size)?.apply()
}

/// `dx` of [`ops::adaptive_avg_pool1d`](crate::ops::adaptive_avg_pool1d). It does not read the
/// values of `x`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{backward, ops};
/// let x = Tensor::new(&[[[1f32, 2., 3.]]], &Device::Cpu)?;
/// let size = [2];
/// let dy = ops::adaptive_avg_pool1d(&x, size)?.ones_like()?;
/// let dx = backward::adaptive_avg_pool1d(&dy, &x, size)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [0.5, 1., 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn adaptive_avg_pool1d_backward(dy: &Tensor, x: &Tensor, size: [usize; 1]) -> Result<Tensor> {
    PoolOp::adaptive("adaptive_avg_pool1d", x, size)?.backward(dy)
}

/// [`adaptive_avg_pool1d`](crate::ops::adaptive_avg_pool1d) along both axes of
/// `[batch, channels, height, width]` input. A size of `[1, 1]` is global average pooling.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops};
/// let x = Tensor::new(&[[[[1f32, 2.], [3., 4.]]]], &Device::Cpu)?;
/// let y = ops::adaptive_avg_pool2d(&x, [1, 1])?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [2.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn adaptive_avg_pool2d(x: &Tensor, size: [usize; 2]) -> Result<Tensor> {
    PoolOp::adaptive("adaptive_avg_pool2d", x, size)?.apply()
}

/// `dx` of [`ops::adaptive_avg_pool2d`](crate::ops::adaptive_avg_pool2d). It does not read the
/// values of `x`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{backward, ops};
/// let x = Tensor::new(&[[[[1f32, 2.], [3., 4.]]]], &Device::Cpu)?;
/// let size = [1, 1];
/// let dy = ops::adaptive_avg_pool2d(&x, size)?.ones_like()?;
/// let dx = backward::adaptive_avg_pool2d(&dy, &x, size)?;
/// assert_eq!(dx.flatten_all()?.to_vec1::<f32>()?, [0.25; 4]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn adaptive_avg_pool2d_backward(dy: &Tensor, x: &Tensor, size: [usize; 2]) -> Result<Tensor> {
    PoolOp::adaptive("adaptive_avg_pool2d", x, size)?.backward(dy)
}
