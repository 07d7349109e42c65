//! GroupNorm, BatchNorm and weight norm.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod op;
pub(crate) mod options;
mod reference;

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::autograd::operator::{AffineInputs, Operator};
use op::ChannelNorm;
use options::{BatchNormOptions, GroupNormOptions};

/// Normalises each group of channels of each sample in `x`, `[batch, channels, ...]`, then applies
/// a weight and bias for each channel. With a group for each channel it is instance norm.
///
/// That is `(x - mean) / sqrt(variance + eps) * weight + bias`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops, GroupNormOptions};
/// let x = Tensor::new(&[[1f32, 3., 10., 30.]], &Device::Cpu)?;
/// let y = ops::group_norm(&x, None, None, GroupNormOptions::new(2, 0.))?;
/// assert_eq!(y.to_vec2::<f32>()?, [[-1., 1., -1., 1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn group_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: GroupNormOptions,
) -> Result<Tensor> {
    ChannelNorm::group(options).of(x, weight, bias)?.apply()
}

/// `(y, stats)` of [`ops::group_norm`](crate::ops::group_norm). Per sample and group:
/// `[mean, inv_std]`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec3_round};
/// # use candle_fused::{forward, GroupNormOptions};
/// let x = Tensor::new(&[[1f32, 5.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = GroupNormOptions::new(1, 0.);
/// let (_, stats) = forward::group_norm(&x, Some(&weight), None, options)?;
/// assert_eq!(to_vec3_round(&stats, 3)?, [[[3.0, 0.5]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn group_norm_forward(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: GroupNormOptions,
) -> Result<(Tensor, Tensor)> {
    ChannelNorm::group(options).of(x, weight, bias)?.forward()
}

/// `[dx, dweight, dbias]` of [`ops::group_norm`](crate::ops::group_norm). An absent parameter has
/// no gradient.
///
/// The formulas are those of [`layer_norm`](crate::backward::layer_norm), with means over each group.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{forward, backward, GroupNormOptions};
/// let x = Tensor::new(&[[1f32, 5.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = GroupNormOptions::new(1, 0.);
/// let (_, stats) = forward::group_norm(&x, Some(&weight), None, options)?;
/// let dy = x.ones_like()?;
/// let [_, dweight, _] =
///     backward::group_norm(&dy, &x, Some(&weight), None, &stats, options, [true; 3])?;
/// assert_eq!(dweight.unwrap().to_vec1::<f32>()?, [-1., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn group_norm_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: GroupNormOptions,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = ChannelNorm::group(options).of(x, weight, bias)?;
    Ok(op.backward(dy, stats, needs_grad.into())?.into())
}

/// Normalises each channel of `x`, `[batch, channels, ...]`, then applies its weight and bias.
///
/// `running` is the running mean and variance, which get no gradient. Training uses the batch's
/// statistics, and blends them into `running` in place if it is given. Evaluation uses `running`.
///
/// The result is `(x - mean) / sqrt(variance + eps) * weight + bias`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops, BatchNormOptions};
/// let x = Tensor::new(&[[1f32], [3.]], &Device::Cpu)?;
/// let mean = Tensor::new(&[0f32], &Device::Cpu)?;
/// let variance = Tensor::new(&[1f32], &Device::Cpu)?;
/// let options = BatchNormOptions::new(0., true).with_momentum(0.5);
/// let y = ops::batch_norm(&x, Some((&mean, &variance)), None, None, options)?;
/// assert_eq!(y.to_vec2::<f32>()?, [[-1.], [1.]]);
/// assert_eq!(mean.to_vec1::<f32>()?, [1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn batch_norm(
    x: &Tensor,
    running: Option<(&Tensor, &Tensor)>,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: BatchNormOptions,
) -> Result<Tensor> {
    let op = ChannelNorm::batch(options)?.of(x, weight, bias)?;
    op.with_running(running)?.apply()
}

/// `(y, stats)` of [`ops::batch_norm`](crate::ops::batch_norm), which updates `running` as that
/// does. Per channel: the `[mean, inv_std]` that were used.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::{forward, BatchNormOptions};
/// let x = Tensor::new(&[[1f32], [5.]], &Device::Cpu)?;
/// let bias = Tensor::new(&[0f32], &Device::Cpu)?;
/// let options = BatchNormOptions::new(0., true);
/// let (_, stats) = forward::batch_norm(&x, None, None, Some(&bias), options)?;
/// assert_eq!(to_vec2_round(&stats, 3)?, [[3.0, 0.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn batch_norm_forward(
    x: &Tensor,
    running: Option<(&Tensor, &Tensor)>,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: BatchNormOptions,
) -> Result<(Tensor, Tensor)> {
    let op = ChannelNorm::batch(options)?.of(x, weight, bias)?;
    op.with_running(running)?.forward()
}

/// `[dx, dweight, dbias]` of [`ops::batch_norm`](crate::ops::batch_norm), in training or in
/// evaluation as `options` says. An absent parameter has no gradient.
///
/// Training has the formulas of [`layer_norm`](crate::backward::layer_norm), with means over each
/// channel. In evaluation `dx = dy weight inv_std`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{forward, backward, BatchNormOptions};
/// let x = Tensor::new(&[[1f32], [5.]], &Device::Cpu)?;
/// let bias = Tensor::new(&[0f32], &Device::Cpu)?;
/// let options = BatchNormOptions::new(0., true);
/// let (_, stats) = forward::batch_norm(&x, None, None, Some(&bias), options)?;
/// let dy = x.ones_like()?;
/// let [.., dbias] = backward::batch_norm(&dy, &x, None, Some(&bias), &stats, options, [true; 3])?;
/// assert_eq!(dbias.unwrap().to_vec1::<f32>()?, [2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn batch_norm_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: BatchNormOptions,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = ChannelNorm::batch(options)?.of(x, weight, bias)?;
    Ok(op.backward(dy, stats, needs_grad.into())?.into())
}

/// `g * v / |v|`, with a norm for each index along `dim`. `g` has size 1 along every other axis.
/// A slice of zeros gives NaN.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::ops;
/// let v = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let g = Tensor::new(&[[10f32]], &Device::Cpu)?;
/// assert_eq!(to_vec2_round(&ops::weight_norm(&v, &g, 0)?, 3)?, [[6.0, 8.0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn weight_norm(v: &Tensor, g: &Tensor, dim: impl Dim) -> Result<Tensor> {
    ChannelNorm::weight(v, dim)?.of(v, Some(g), None)?.apply()
}

/// `(y, stats)` of [`ops::weight_norm`](crate::ops::weight_norm). Per index along `dim`:
/// `[inv_norm]`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::forward;
/// let v = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let g = Tensor::new(&[[10f32]], &Device::Cpu)?;
/// let (_, stats) = forward::weight_norm(&v, &g, 0)?;
/// assert_eq!(to_vec2_round(&stats, 3)?, [[0.2]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn weight_norm_forward(v: &Tensor, g: &Tensor, dim: impl Dim) -> Result<(Tensor, Tensor)> {
    ChannelNorm::weight(v, dim)?.of(v, Some(g), None)?.forward()
}

/// `[dv, dg]` of [`ops::weight_norm`](crate::ops::weight_norm).
///
/// With `n = v / |v|`: `dg = sum(dy n)` and `dv = g (dy - n dg) / |v|`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::{forward, backward};
/// let v = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let g = Tensor::new(&[[10f32]], &Device::Cpu)?;
/// let (_, stats) = forward::weight_norm(&v, &g, 0)?;
/// let [_, dg] = backward::weight_norm(&v.ones_like()?, &v, &g, &stats, 0, [true; 2])?;
/// assert_eq!(to_vec2_round(&dg.unwrap(), 3)?, [[1.4]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn weight_norm_backward(
    dy: &Tensor,
    v: &Tensor,
    g: &Tensor,
    stats: &Tensor,
    dim: impl Dim,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = ChannelNorm::weight(v, dim)?.of(v, Some(g), None)?;
    let [x, weight] = needs_grad;
    let gradients = op.backward(
        dy,
        stats,
        AffineInputs {
            x,
            weight,
            bias: false,
        },
    )?;
    Ok([gradients.x, gradients.weight])
}
