//! Norms.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::channel_norm::ChannelNorm;
use crate::norm::{Inputs, Norm};
use crate::ops::{BatchNormOptions, GroupNormOptions, LayerNormOptions, RmsNormOptions};
use crate::poly_norm::operator::Poly;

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
pub fn rms_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    stats: &Tensor,
    options: RmsNormOptions,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let (inputs, wanted) = (
        Inputs::new(x, Some(weight), None),
        [wanted[0], wanted[1], false],
    );
    let [dx, dweight, _] = Norm::rms(options).backward(dy, inputs, stats, wanted)?;
    Ok([dx, dweight])
}

/// `[dx, dweight]` of [`ops::add_rms_norm`](crate::ops::add_rms_norm); `dx` is also the residual's
/// gradient. `dy` belongs to the normed output, and `dsum` to `sum`, if that was used.
///
/// `dx` is that of [`rms_norm`] at `sum`, plus `dsum`.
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
pub fn add_rms_norm(
    dy: &Tensor,
    dsum: Option<&Tensor>,
    sum: &Tensor,
    weight: &Tensor,
    stats: &Tensor,
    options: RmsNormOptions,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let inputs = Inputs::new(sum, Some(weight), None).with_residual(dsum);
    let wanted = [wanted[0], wanted[1], false];
    let [dx, dweight, _] = Norm::add_rms(options).backward(dy, inputs, stats, wanted)?;
    Ok([dx, dweight])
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
pub fn layer_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: LayerNormOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    Norm::layer(options).backward(dy, Inputs::new(x, weight, bias), stats, wanted)
}

/// `[dx, dweight, dbias]` of [`ops::poly_norm`](crate::ops::poly_norm).
///
/// Each power `u` of `x` adds `weight inv_rms (dy - N(u) mean(dy N(u))) du/dx` to `dx`, and its
/// weight gets the sum of `dy N(u)`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{forward, backward};
/// let x = Tensor::new(&[2f32, -2.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32], &Device::Cpu)?;
/// let (_, stats) = forward::poly_norm(&x, &weight, &bias, 0.)?;
/// let dy = Tensor::new(&[0f32, 1.], &Device::Cpu)?;
/// let [_, dweight, _] = backward::poly_norm(&dy, &x, &weight, &bias, &stats, 0., [true; 3])?;
/// assert_eq!(dweight.unwrap().to_vec1::<f32>()?, [-1., 1., -1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn poly_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    stats: &Tensor,
    eps: f32,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let wanted = [wanted[0], false, wanted[1], wanted[2]];
    let [dx, _, dweight, dbias] =
        Poly::new(x, None, weight, bias, eps).backward(dy, stats, wanted)?;
    Ok([dx, dweight, dbias])
}

/// `[dgate, dup, dweight, dbias]` of [`ops::poly_norm_mul`](crate::ops::poly_norm_mul).
///
/// `dup = dy poly_norm(gate)`, and the others are those of [`poly_norm`] for `dy up`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{forward, backward};
/// let x = Tensor::new(&[2f32, -2.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let (_, stats) = forward::poly_norm_mul(&x, &up, &weight, &bias, 0.)?;
/// let dy = Tensor::new(&[1f32, 0.], &Device::Cpu)?;
/// let [_, dup, ..] =
///     backward::poly_norm_mul(&dy, &x, &up, &weight, &bias, &stats, 0., [true; 4])?;
/// assert_eq!(dup.unwrap().to_vec1::<f32>()?, [17., 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[expect(
    clippy::too_many_arguments,
    reason = "the forward's own, as for every operator"
)]
pub fn poly_norm_mul(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    stats: &Tensor,
    eps: f32,
    wanted: [bool; 4],
) -> Result<[Option<Tensor>; 4]> {
    Poly::new(gate, Some(up), weight, bias, eps).backward(dy, stats, wanted)
}

/// `[dx, dweight, dbias]` of [`ops::group_norm`](crate::ops::group_norm). An absent parameter has
/// no gradient.
///
/// The formulas are those of [`layer_norm`], with means over each group.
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
pub fn group_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: GroupNormOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    ChannelNorm::group(options).backward(dy, [Some(x), weight, bias], stats, wanted)
}

/// `[dx, dweight, dbias]` of [`ops::batch_norm`](crate::ops::batch_norm), in training or in
/// evaluation as `options` says. An absent parameter has no gradient.
///
/// Training has the formulas of [`layer_norm`], with means over each channel. In evaluation
/// `dx = dy weight inv_std`.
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
pub fn batch_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: BatchNormOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    ChannelNorm::batch(options)?.backward(dy, [Some(x), weight, bias], stats, wanted)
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
pub fn weight_norm(
    dy: &Tensor,
    v: &Tensor,
    g: &Tensor,
    stats: &Tensor,
    dim: impl Dim,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let (inputs, wanted) = ([Some(v), Some(g), None], [wanted[0], wanted[1], false]);
    let [dv, dg, _] = ChannelNorm::weight(v, dim)?.backward(dy, inputs, stats, wanted)?;
    Ok([dv, dg])
}
