//! Norms.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::channel_norm::ChannelNorm;
use crate::channel_norm::options::{BatchNormOptions, GroupNormOptions};
use crate::norm::options::{LayerNormOptions, RmsNormOptions};
use crate::norm::{Inputs, Norm};
use crate::poly_norm::operator::Poly;

/// `xs / sqrt(mean(xs^2) + eps) * alpha` over the last axis.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
///
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let weight = Var::new(&[1f32, 1.], &Device::Cpu)?;
/// let y = candle_fused::ops::rms_norm(&x, &weight, 1e-5)?;
/// assert!(y.sum_all()?.backward()?.get(&weight).is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    rms_norm_with(xs, alpha, RmsNormOptions::new(eps.into()))
}

/// [`rms_norm`] with options.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, RmsNormOptions};
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let weight = Tensor::new(&[0f32, 0.], &Device::Cpu)?;
/// let options = RmsNormOptions::new(0.).with_unit_offset(true);
/// assert_eq!(to_vec1_round(&ops::rms_norm_with(&x, &weight, options)?, 3)?, [0.849, 1.131]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm_with(x: &Tensor, weight: &Tensor, options: RmsNormOptions) -> Result<Tensor> {
    Ok(Norm::rms(options)
        .apply(Inputs::new(x, Some(weight), None))?
        .y)
}

/// `(rms_norm(x + residual), x + residual)` in one pass. The sum is rounded before it is
/// normalised, so the results are those of the two separate operators.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let residual = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let (normed, sum) = ops::add_rms_norm(&x, &residual, &x.ones_like()?, 0.)?;
/// assert_eq!(to_vec1_round(&normed, 3)?, [0.849, 1.131]);
/// assert_eq!(sum.to_vec1::<f32>()?, [3., 4.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn add_rms_norm(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    eps: f32,
) -> Result<(Tensor, Tensor)> {
    add_rms_norm_with(x, residual, weight, RmsNormOptions::new(eps.into()))
}

/// [`add_rms_norm`] with options.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, RmsNormOptions};
/// let x = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let residual = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let options = RmsNormOptions::new(0.).with_unit_offset(true);
/// let (normed, _) = ops::add_rms_norm_with(&x, &residual, &x.zeros_like()?, options)?;
/// assert_eq!(to_vec1_round(&normed, 3)?, [0.849, 1.131]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn add_rms_norm_with(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    options: RmsNormOptions,
) -> Result<(Tensor, Tensor)> {
    let inputs = Inputs::new(x, Some(weight), None).with_residual(Some(residual));
    let outputs = Norm::add_rms(options).apply(inputs)?;
    let sum = outputs.sum()?;
    Ok((outputs.y, sum))
}

/// `(xs - mean) / sqrt(variance + eps) * alpha + beta` over the last axis.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let weight = Tensor::new(&[2f32, 2.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32, 10.], &Device::Cpu)?;
/// assert_eq!(ops::layer_norm(&x, &weight, &bias, 0.)?.to_vec1::<f32>()?, [8., 12.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    layer_norm_with(
        xs,
        Some(alpha),
        Some(beta),
        LayerNormOptions::new(eps.into()),
    )
}

/// [`layer_norm`] with options, and with a weight and bias only if they are given.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops, LayerNormOptions};
/// let x = Tensor::new(&[[0f32, 0.], [2., 2.]], &Device::Cpu)?;
/// let y = ops::layer_norm_with(&x, None, None, LayerNormOptions::new(0.).with_axes(2))?;
/// assert_eq!(y.to_vec2::<f32>()?, [[-1., -1.], [1., 1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm_with(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: LayerNormOptions,
) -> Result<Tensor> {
    Ok(Norm::layer(options).apply(Inputs::new(x, weight, bias))?.y)
}

/// `weight[0] N(x^3) + weight[1] N(x^2) + weight[2] N(x) + bias[0]`, where
/// `N(u) = u / sqrt(mean(u^2) + eps)` over the last axis.
///
/// A row whose sum of `x^6` overflows f32 gives NaN. No f16 input does.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[1f32, -1.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32], &Device::Cpu)?;
/// assert_eq!(ops::poly_norm(&x, &weight, &bias, 0.)?.to_vec1::<f32>()?, [17., 7.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn poly_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    Poly::new(x, None, weight, bias, eps).apply()
}

/// `poly_norm(gate) * up`, rounded once.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[1f32, -1.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// assert_eq!(ops::poly_norm_mul(&x, &up, &weight, &bias, 0.)?.to_vec1::<f32>()?, [34., 21.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn poly_norm_mul(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    eps: f32,
) -> Result<Tensor> {
    Poly::new(gate, Some(up), weight, bias, eps).apply()
}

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
    ChannelNorm::group(options).apply([Some(x), weight, bias], None)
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
    ChannelNorm::batch(options)?.apply([Some(x), weight, bias], running)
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
    ChannelNorm::weight(v, dim)?.apply([Some(v), Some(g), None], None)
}
