//! PolyNorm with a weight and bias for each expert of a mixture.

use candle_core::{Result, Tensor};

use super::op::PolyNormOp;
use crate::autograd::operator::Operator;

/// [`poly_norm_mul`](crate::ops::poly_norm_mul) of `[rows, width]`, with `weight[g]` and `bias[g]` for
/// the rows from `ends[g - 1]` up to `ends[g]`.
///
/// `weight` is `[groups, 3]` and `bias` `[groups, 1]`. `ends` is u32 and stays on its device, as for
/// [`grouped_linear`](crate::ops::grouped_linear). Rows past the last end give zeros.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let gate = Tensor::new(&[[1f32, -1.], [1., -1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[1f32, 2., 4.], [0., 0., 1.]], &Device::Cpu)?;
/// let bias = Tensor::new(&[[10f32], [0.]], &Device::Cpu)?;
/// let ends = Tensor::new(&[1u32, 2], &Device::Cpu)?;
/// let y = ops::grouped_poly_norm_mul(&gate, &gate.ones_like()?, &weight, &bias, &ends, 0.)?;
/// assert_eq!(y.to_vec2::<f32>()?, [[17., 7.], [1., -1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn grouped_poly_norm_mul(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    ends: &Tensor,
    eps: f32,
) -> Result<Tensor> {
    PolyNormOp::grouped([gate, up], weight, bias, ends, eps)?.apply()
}

/// `(y, stats)` of [`ops::grouped_poly_norm_mul`](crate::ops::grouped_poly_norm_mul), as for
/// [`poly_norm`](crate::forward::poly_norm).
pub fn grouped_poly_norm_mul_forward(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    ends: &Tensor,
    eps: f32,
) -> Result<(Tensor, Tensor)> {
    PolyNormOp::grouped([gate, up], weight, bias, ends, eps)?.forward()
}

/// `[dgate, dup, dweight, dbias]` of [`ops::grouped_poly_norm_mul`](crate::ops::grouped_poly_norm_mul).
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{backward, forward};
/// let x = Tensor::ones((3, 2), DType::F32, &Device::Cpu)?;
/// let weight = Tensor::ones((2, 3), DType::F32, &Device::Cpu)?;
/// let bias = Tensor::ones((2, 1), DType::F32, &Device::Cpu)?;
/// let ends = Tensor::new(&[1u32, 3], &Device::Cpu)?;
/// let (_, stats) = forward::grouped_poly_norm_mul(&x, &x, &weight, &bias, &ends, 0.)?;
/// let [.., dbias] =
///     backward::grouped_poly_norm_mul(&x, &x, &x, &weight, &bias, &ends, &stats, 0., [true; 4])?;
/// assert_eq!(dbias.unwrap().to_vec2::<f32>()?, [[2.], [4.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[expect(
    clippy::too_many_arguments,
    reason = "the forward's own, as for every operator"
)]
pub fn grouped_poly_norm_mul_backward(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    ends: &Tensor,
    stats: &Tensor,
    eps: f32,
    needs_grad: [bool; 4],
) -> Result<[Option<Tensor>; 4]> {
    let op = PolyNormOp::grouped([gate, up], weight, bias, ends, eps)?;
    Ok(op.backward(dy, stats, needs_grad.into())?.into())
}
