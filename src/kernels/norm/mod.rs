//! RMSNorm and LayerNorm.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod op;
pub(crate) mod options;
mod reference;

use candle_core::{Result, Tensor};

use crate::autograd::operator::{AffineInputs, Operator};
use op::Norm;
use options::{LayerNormOptions, RmsNormOptions};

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
    Norm::rms(options).of(x, Some(weight), None)?.normalise()
}

/// `(y, stats)` of [`ops::rms_norm`](crate::ops::rms_norm). Per row: `[inv_rms]`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{forward, RmsNormOptions};
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = RmsNormOptions::new(0.);
/// let (_, stats) = forward::rms_norm(&x, &weight, options)?;
/// assert_eq!(to_vec1_round(&stats, 3)?, [0.283]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm_forward(
    x: &Tensor,
    weight: &Tensor,
    options: RmsNormOptions,
) -> Result<(Tensor, Tensor)> {
    Norm::rms(options).of(x, Some(weight), None)?.forward()
}

/// `[dx, dweight]` of [`ops::rms_norm`](crate::ops::rms_norm).
///
/// With `n = x inv_rms` and `g = dy weight`: `dx = inv_rms (g - n mean(g n))`, and `dweight` sums
/// `dy n` over the rows.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{forward, backward, RmsNormOptions};
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = RmsNormOptions::new(0.);
/// let (_, stats) = forward::rms_norm(&x, &weight, options)?;
/// let dy = Tensor::new(&[1f32, 0.], &Device::Cpu)?;
/// let [dx, _] = backward::rms_norm(&dy, &x, &weight, &stats, options, [true, false])?;
/// assert_eq!(to_vec1_round(&dx.unwrap(), 3)?, [0.181, -0.136]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    stats: &Tensor,
    options: RmsNormOptions,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = Norm::rms(options).of(x, Some(weight), None)?;
    let [x, weight] = needs_grad;
    let gradients = op.backward(
        dy,
        None,
        stats,
        AffineInputs {
            x,
            weight,
            bias: false,
        },
    )?;
    Ok([gradients.x, gradients.weight])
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
    let op = Norm::add_rms(options, "x").of(x, Some(weight), None)?;
    op.apply_with_residual(residual)
}

/// `(normed, sum, stats)` of [`ops::add_rms_norm`](crate::ops::add_rms_norm). Per row: `[inv_rms]`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{forward, RmsNormOptions};
/// let x = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let residual = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = RmsNormOptions::new(0.);
/// let (_, sum, stats) = forward::add_rms_norm(&x, &residual, &weight, options)?;
/// assert_eq!(sum.to_vec1::<f32>()?, [3., 4.]);
/// assert_eq!(to_vec1_round(&stats, 3)?, [0.283]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn add_rms_norm_forward(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    options: RmsNormOptions,
) -> Result<(Tensor, Tensor, Tensor)> {
    let op = Norm::add_rms(options, "x").of(x, Some(weight), None)?;
    op.forward_with_residual(residual)
}

/// `[dx, dweight]` of [`ops::add_rms_norm`](crate::ops::add_rms_norm); `dx` is also the residual's
/// gradient. `dy` belongs to the normed output, and `dsum` to `sum`, if that was used.
///
/// `dx` is that of [`rms_norm`](crate::backward::rms_norm) at `sum`, plus `dsum`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{forward, backward, RmsNormOptions};
/// let x = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let residual = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = RmsNormOptions::new(0.);
/// let (_, sum, stats) = forward::add_rms_norm(&x, &residual, &weight, options)?;
/// let dy = Tensor::new(&[1f32, 0.], &Device::Cpu)?;
/// let [dx, _] =
///     backward::add_rms_norm(&dy, Some(&dy), &sum, &weight, &stats, options, [true; 2])?;
/// assert_eq!(to_vec1_round(&dx.unwrap(), 3)?, [1.181, -0.136]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn add_rms_norm_backward(
    dy: &Tensor,
    dsum: Option<&Tensor>,
    sum: &Tensor,
    weight: &Tensor,
    stats: &Tensor,
    options: RmsNormOptions,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = Norm::add_rms(options, "sum").of(sum, Some(weight), None)?;
    let [x, weight] = needs_grad;
    let gradients = op.backward(
        dy,
        dsum,
        stats,
        AffineInputs {
            x,
            weight,
            bias: false,
        },
    )?;
    Ok([gradients.x, gradients.weight])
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
    Norm::layer(options).of(x, weight, bias)?.normalise()
}

/// `(y, stats)` of [`ops::layer_norm`](crate::ops::layer_norm). Per row: `[mean, inv_std]`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{forward, LayerNormOptions};
/// let x = Tensor::new(&[1f32, 5.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = LayerNormOptions::new(0.);
/// let (_, stats) = forward::layer_norm(&x, Some(&weight), None, options)?;
/// assert_eq!(to_vec1_round(&stats, 3)?, [3.0, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm_forward(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: LayerNormOptions,
) -> Result<(Tensor, Tensor)> {
    Norm::layer(options).of(x, weight, bias)?.forward()
}

/// `[dx, dweight, dbias]` of [`ops::layer_norm`](crate::ops::layer_norm). An absent parameter has
/// no gradient.
///
/// With `n = (x - mean) inv_std` and `g = dy weight`: `dx = inv_std (g - mean(g) - n mean(g n))`.
/// `dweight` sums `dy n`, and `dbias` sums `dy`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{forward, backward, LayerNormOptions};
/// let x = Tensor::new(&[1f32, 5.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = LayerNormOptions::new(0.);
/// let (_, stats) = forward::layer_norm(&x, Some(&weight), None, options)?;
/// let dy = Tensor::new(&[1f32, 0.], &Device::Cpu)?;
/// let [_, dweight, dbias] =
///     backward::layer_norm(&dy, &x, Some(&weight), None, &stats, options, [true; 3])?;
/// assert_eq!(dweight.unwrap().to_vec1::<f32>()?, [-1., 0.]);
/// assert!(dbias.is_none());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: LayerNormOptions,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = Norm::layer(options).of(x, weight, bias)?;
    Ok(op.backward(dy, None, stats, needs_grad.into())?.into())
}
