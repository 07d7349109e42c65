//! PolyNorm, the activation of the Motif models.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod grouped;
pub(crate) mod op;
mod reference;

use candle_core::{Result, Tensor};

use crate::autograd::operator::Operator;
use op::{PolyNormInputs, PolyNormOp};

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
    PolyNormOp::new(x, None, weight, bias, eps)?.apply()
}

/// `(y, stats)` of [`ops::poly_norm`](crate::ops::poly_norm). Per row: the `inv_rms` of `x^3`,
/// `x^2` and `x`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::forward;
/// let x = Tensor::new(&[2f32, -2.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32], &Device::Cpu)?;
/// let (_, stats) = forward::poly_norm(&x, &weight, &bias, 0.)?;
/// assert_eq!(to_vec1_round(&stats, 3)?, [0.125, 0.25, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn poly_norm_forward(
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    eps: f32,
) -> Result<(Tensor, Tensor)> {
    PolyNormOp::new(x, None, weight, bias, eps)?.forward()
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
pub fn poly_norm_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    stats: &Tensor,
    eps: f32,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = PolyNormOp::new(x, None, weight, bias, eps)?;
    let [x, weight, bias] = needs_grad;
    let gradients = op.backward(
        dy,
        stats,
        PolyNormInputs {
            x,
            up: false,
            weight,
            bias,
        },
    )?;
    Ok([gradients.x, gradients.weight, gradients.bias])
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
    PolyNormOp::new(gate, Some(up), weight, bias, eps)?.apply()
}

/// `(y, stats)` of [`ops::poly_norm_mul`](crate::ops::poly_norm_mul), as for
/// [`poly_norm`](crate::forward::poly_norm).
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::forward;
/// let x = Tensor::new(&[2f32, -2.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let (_, stats) = forward::poly_norm_mul(&x, &up, &weight, &bias, 0.)?;
/// assert_eq!(to_vec1_round(&stats, 3)?, [0.125, 0.25, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn poly_norm_mul_forward(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    eps: f32,
) -> Result<(Tensor, Tensor)> {
    PolyNormOp::new(gate, Some(up), weight, bias, eps)?.forward()
}

/// `[dgate, dup, dweight, dbias]` of [`ops::poly_norm_mul`](crate::ops::poly_norm_mul).
///
/// `dup = dy poly_norm(gate)`, and the others are those of
/// [`poly_norm`](crate::backward::poly_norm) for `dy up`.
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
pub fn poly_norm_mul_backward(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    stats: &Tensor,
    eps: f32,
    needs_grad: [bool; 4],
) -> Result<[Option<Tensor>; 4]> {
    let op = PolyNormOp::new(gate, Some(up), weight, bias, eps)?;
    Ok(op.backward(dy, stats, needs_grad.into())?.into())
}
