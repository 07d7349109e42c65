//! PReLU: a leaky ReLU whose slopes are learned.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod op;
mod reference;

use candle_core::{Result, Tensor};

use crate::autograd::operator::Operator;
use op::PreluOp;

/// `x` above 0, and `weight * x` elsewhere. `weight` has shape `[1]`, one value for each channel along
/// axis 1, or the shape of `x`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let weight = Tensor::new(&[0.25f32], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::prelu(&x, &weight)?, 3)?, [-0.25, 2.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn prelu(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    PreluOp::new(x, weight)?.apply()
}

/// `[dx, dweight]` of [`ops::prelu`](crate::ops::prelu).
///
/// Above 0, `dx` is `dy`. Elsewhere it is `dy weight`, and `dweight` sums `dy x`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let weight = Tensor::new(&[0.25f32], &Device::Cpu)?;
/// let [dx, dweight] = backward::prelu(&x.ones_like()?, &x, &weight, [true, true])?;
/// assert_eq!(dx.unwrap().to_vec1::<f32>()?, [0.25, 1.]);
/// assert_eq!(dweight.unwrap().to_vec1::<f32>()?, [-1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn prelu_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Ok(PreluOp::new(x, weight)?
        .backward(dy, needs_grad.into())?
        .into())
}
