//! Convolutions and transposed convolutions, in one and two dimensions.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod op;
pub(crate) mod options;
mod reference;
mod shape;
mod stencil;

use candle_core::{Result, Tensor};

use crate::autograd::operator::Operator;
use op::ConvOp;
use options::ConvOptions;

/// The cross-correlation of `[batch, in_channels, length]` input with an
/// `[out_channels, in_channels / groups, kernel]` weight, plus a bias for each output channel.
///
/// The output's length is `(length + 2 padding - dilation (kernel - 1) - 1) / stride + 1`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ConvOptions, ops};
/// let x = Tensor::new(&[[[1f32, 2., 3.]]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[1f32, 10.]]], &Device::Cpu)?;
/// let options = ConvOptions::new();
/// let y = ops::conv1d(&x, &weight, None, options)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [21., 32.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv1d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvOptions<1>,
) -> Result<Tensor> {
    ConvOp::new(x, weight, bias, options, false)?.apply()
}

/// `[dx, dweight, dbias]` of [`ops::conv1d`](crate::ops::conv1d).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ConvOptions, backward, ops};
/// let x = Tensor::new(&[[[1f32, 2., 3.]]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[1f32, 10.]]], &Device::Cpu)?;
/// let options = ConvOptions::new();
/// let dy = ops::conv1d(&x, &weight, None, options)?.ones_like()?;
/// let [dx, dweight, _] = backward::conv1d(&dy, &x, &weight, None, options, [true; 3])?;
/// assert_eq!(dx.unwrap().flatten_all()?.to_vec1::<f32>()?, [1., 11., 10.]);
/// assert_eq!(dweight.unwrap().flatten_all()?.to_vec1::<f32>()?, [3., 5.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv1d_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvOptions<1>,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = ConvOp::new(x, weight, bias, options, false)?;
    Ok(op.backward(dy, needs_grad.into())?.into())
}

/// [`conv1d`](crate::ops::conv1d) along both axes of `[batch, in_channels, height, width]` input.
/// The weight is `[out_channels, in_channels / groups, kernel_height, kernel_width]`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ConvOptions, ops};
/// let x = Tensor::new(&[[[[1f32, 2.], [3., 4.]]]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[[1f32], [10.]]]], &Device::Cpu)?;
/// let options = ConvOptions::new();
/// let y = ops::conv2d(&x, &weight, None, options)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [31., 42.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvOptions<2>,
) -> Result<Tensor> {
    ConvOp::new(x, weight, bias, options, false)?.apply()
}

/// `[dx, dweight, dbias]` of [`ops::conv2d`](crate::ops::conv2d).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ConvOptions, backward, ops};
/// let x = Tensor::new(&[[[[1f32, 2.], [3., 4.]]]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[[1f32], [10.]]]], &Device::Cpu)?;
/// let options = ConvOptions::new();
/// let dy = ops::conv2d(&x, &weight, None, options)?.ones_like()?;
/// let [dx, dweight, _] = backward::conv2d(&dy, &x, &weight, None, options, [true; 3])?;
/// assert_eq!(dx.unwrap().flatten_all()?.to_vec1::<f32>()?, [1., 1., 10., 10.]);
/// assert_eq!(dweight.unwrap().flatten_all()?.to_vec1::<f32>()?, [3., 7.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv2d_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvOptions<2>,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = ConvOp::new(x, weight, bias, options, false)?;
    Ok(op.backward(dy, needs_grad.into())?.into())
}

/// The transpose of [`conv1d`](crate::ops::conv1d), plus a bias: each input adds a multiple of the
/// kernel to the output. The weight is `[in_channels, out_channels / groups, kernel]`.
///
/// The output's length is `(length - 1) stride + dilation (kernel - 1) + 1 + output_padding - 2 padding`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ConvOptions, ops};
/// let x = Tensor::new(&[[[1f32, 2.]]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[1f32, 10.]]], &Device::Cpu)?;
/// let options = ConvOptions::new().with_stride([2]);
/// let y = ops::conv_transpose1d(&x, &weight, None, options)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [1., 10., 2., 20.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv_transpose1d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvOptions<1>,
) -> Result<Tensor> {
    ConvOp::new(x, weight, bias, options, true)?.apply()
}

/// `[dx, dweight, dbias]` of [`ops::conv_transpose1d`](crate::ops::conv_transpose1d).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ConvOptions, backward, ops};
/// let x = Tensor::new(&[[[1f32, 2.]]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[1f32, 10.]]], &Device::Cpu)?;
/// let options = ConvOptions::new().with_stride([2]);
/// let dy = ops::conv_transpose1d(&x, &weight, None, options)?.ones_like()?;
/// let [dx, dweight, _] = backward::conv_transpose1d(&dy, &x, &weight, None, options, [true; 3])?;
/// assert_eq!(dx.unwrap().flatten_all()?.to_vec1::<f32>()?, [11., 11.]);
/// assert_eq!(dweight.unwrap().flatten_all()?.to_vec1::<f32>()?, [3., 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv_transpose1d_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvOptions<1>,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = ConvOp::new(x, weight, bias, options, true)?;
    Ok(op.backward(dy, needs_grad.into())?.into())
}

/// [`conv_transpose1d`](crate::ops::conv_transpose1d) along both axes of
/// `[batch, in_channels, height, width]` input. The weight is
/// `[in_channels, out_channels / groups, kernel_height, kernel_width]`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ConvOptions, ops};
/// let x = Tensor::new(&[[[[1f32, 2.]]]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[[1f32], [10.]]]], &Device::Cpu)?;
/// let options = ConvOptions::new();
/// let y = ops::conv_transpose2d(&x, &weight, None, options)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [1., 2., 10., 20.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv_transpose2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvOptions<2>,
) -> Result<Tensor> {
    ConvOp::new(x, weight, bias, options, true)?.apply()
}

/// `[dx, dweight, dbias]` of [`ops::conv_transpose2d`](crate::ops::conv_transpose2d).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ConvOptions, backward, ops};
/// let x = Tensor::new(&[[[[1f32, 2.]]]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[[1f32], [10.]]]], &Device::Cpu)?;
/// let options = ConvOptions::new();
/// let dy = ops::conv_transpose2d(&x, &weight, None, options)?.ones_like()?;
/// let [dx, dweight, _] = backward::conv_transpose2d(&dy, &x, &weight, None, options, [true; 3])?;
/// assert_eq!(dx.unwrap().flatten_all()?.to_vec1::<f32>()?, [11., 11.]);
/// assert_eq!(dweight.unwrap().flatten_all()?.to_vec1::<f32>()?, [3., 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv_transpose2d_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvOptions<2>,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = ConvOp::new(x, weight, bias, options, true)?;
    Ok(op.backward(dy, needs_grad.into())?.into())
}
