//! Gated activations: SwiGLU and GeGLU.

use candle_core::{Result, Tensor};

use super::op::{Gate, SwigluOp};
use super::options::GeluOptions;
use crate::autograd::operator::Operator;

/// `silu(gate) * up`, rounded once.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let gate = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::silu_mul(&gate, &up)?, 3)?, [-0.538, 5.285]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    Gate::SILU.apply(gate, up)
}

/// `[dgate, dup]` of [`ops::silu_mul`](crate::ops::silu_mul).
///
/// `dgate = dy up silu'(gate)` and `dup = dy silu(gate)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let gate = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let [_, dup] = backward::silu_mul(&up.ones_like()?, &gate, &up, [false, true])?;
/// assert_eq!(to_vec1_round(&dup.unwrap(), 3)?, [-0.269, 1.762]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn silu_mul_backward(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Ok(Gate::SILU.backward(dy, gate, up, needs_grad.into())?.into())
}

/// `gelu(gate) * up`, rounded once.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let gate = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::gelu_mul(&gate, &up)?, 3)?, [-0.318, 5.864]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gelu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    gelu_mul_with(gate, up, GeluOptions::new())
}

/// [`gelu_mul`] with options.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, GeluOptions};
/// let gate = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let y = ops::gelu_mul_with(&gate, &up, GeluOptions::new().with_erf(true))?;
/// assert_eq!(to_vec1_round(&y, 3)?, [-0.317, 5.863]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gelu_mul_with(gate: &Tensor, up: &Tensor, options: GeluOptions) -> Result<Tensor> {
    Gate::gelu(options).apply(gate, up)
}

/// `[dgate, dup]` of [`ops::gelu_mul`](crate::ops::gelu_mul).
///
/// `dgate = dy up gelu'(gate)` and `dup = dy gelu(gate)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{backward, GeluOptions};
/// let gate = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let [_, dup] =
///     backward::gelu_mul(&up.ones_like()?, &gate, &up, GeluOptions::new(), [false, true])?;
/// assert_eq!(to_vec1_round(&dup.unwrap(), 3)?, [-0.159, 1.955]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gelu_mul_backward(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    options: GeluOptions,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Ok(Gate::gelu(options)
        .backward(dy, gate, up, needs_grad.into())?
        .into())
}

/// [`silu_mul`] of the first and second half of the last axis.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2., 2., 3.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::swiglu(&x)?, 3)?, [-0.538, 5.285]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    SwigluOp(xs.clone()).apply()
}

/// `dx` of [`ops::swiglu`](crate::ops::swiglu), packed as `x` is.
///
/// Its halves are the results of [`silu_mul`](crate::backward::silu_mul).
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2., 2., 3.], &Device::Cpu)?;
/// let dy = Tensor::new(&[1f32, 0.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::swiglu(&dy, &x)?, 3)?, [0.145, 0., -0.269, 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn swiglu_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    SwigluOp(x.clone()).backward(dy)
}
