//! Activations, alone and as the gate of a GLU.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod formulas;
mod function;
mod gated;
pub(crate) mod op;
pub(crate) mod options;
mod rare;
pub(crate) mod reference;

use candle_core::{Result, Tensor};

pub use gated::*;
use op::Function;
pub use rare::*;

/// `x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2`, as [`Tensor::gelu`].
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::gelu(&x)?, 3)?, [-0.159, 1.955]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    Function::Gelu.apply(x)
}

/// `dx` of [`ops::gelu`](crate::ops::gelu).
///
/// With `gelu(x) = x p(x)`, that is `dy (p(x) + x p'(x))`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let dy = x.ones_like()?;
/// assert_eq!(to_vec1_round(&backward::gelu(&dy, &x)?, 3)?, [-0.083, 1.086]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gelu_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Gelu.backward(dy, x)
}

/// `x (1 + erf(x / sqrt(2))) / 2`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::gelu_erf(&x)?, 3)?, [-0.159, 1.954]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gelu_erf(x: &Tensor) -> Result<Tensor> {
    Function::GeluErf.apply(x)
}

/// `dx` of [`ops::gelu_erf`](crate::ops::gelu_erf).
///
/// That is `dy (cdf(x) + x pdf(x))`, of the standard normal distribution.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let dy = x.ones_like()?;
/// assert_eq!(to_vec1_round(&backward::gelu_erf(&dy, &x)?, 3)?, [-0.083, 1.085]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gelu_erf_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::GeluErf.backward(dy, x)
}

/// `xs * sigmoid(xs)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::silu(&x)?, 3)?, [-0.269, 1.762]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    Function::Silu.apply(xs)
}

/// `dx` of [`ops::silu`](crate::ops::silu).
///
/// With `s = sigmoid(x)`, that is `dy s (1 + x (1 - s))`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let dy = x.ones_like()?;
/// assert_eq!(to_vec1_round(&backward::silu(&dy, &x)?, 3)?, [0.072, 1.091]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn silu_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Silu.backward(dy, x)
}

/// `1 / (1 + e^-xs)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::sigmoid(&x)?, 3)?, [0.269, 0.881]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sigmoid(xs: &Tensor) -> Result<Tensor> {
    Function::Sigmoid.apply(xs)
}

/// `dx` of [`ops::sigmoid`](crate::ops::sigmoid), from its output `y`.
///
/// That is `dy y (1 - y)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, backward};
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let dy = x.ones_like()?;
/// assert_eq!(to_vec1_round(&backward::sigmoid(&dy, &ops::sigmoid(&x)?)?, 3)?, [0.197, 0.105]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sigmoid_backward(dy: &Tensor, y: &Tensor) -> Result<Tensor> {
    Function::Sigmoid.backward(dy, y)
}

/// The hyperbolic tangent.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::tanh(&x)?, 3)?, [-0.762, 0.964]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn tanh(x: &Tensor) -> Result<Tensor> {
    Function::Tanh.apply(x)
}

/// `dx` of [`ops::tanh`](crate::ops::tanh), from its output `y`.
///
/// That is `dy (1 - y^2)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, backward};
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let dy = x.ones_like()?;
/// assert_eq!(to_vec1_round(&backward::tanh(&dy, &ops::tanh(&x)?)?, 3)?, [0.42, 0.071]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn tanh_backward(dy: &Tensor, y: &Tensor) -> Result<Tensor> {
    Function::Tanh.backward(dy, y)
}

/// `max(x, 0)`. Its gradient at 0 is 0.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(ops::relu(&x)?.to_vec1::<f32>()?, [0., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn relu(x: &Tensor) -> Result<Tensor> {
    Function::Relu.apply(x)
}

/// `dx` of [`ops::relu`](crate::ops::relu). Its output serves as `x` too.
///
/// That is `dy` where `x > 0`, and 0 elsewhere.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let dy = x.ones_like()?;
/// assert_eq!(backward::relu(&dy, &x)?.to_vec1::<f32>()?, [0., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn relu_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Relu.backward(dy, x)
}

/// `value` where `x <= threshold`, and `x` elsewhere.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(ops::threshold(&x, 0.5, 9.)?.to_vec1::<f32>()?, [9., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn threshold(x: &Tensor, threshold: f64, value: f64) -> Result<Tensor> {
    Function::Threshold { threshold, value }.apply(x)
}

/// `dx` of [`ops::threshold`](crate::ops::threshold).
///
/// That is 0 where `x <= threshold`, and `dy` elsewhere.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let dy = x.ones_like()?;
/// assert_eq!(backward::threshold(&dy, &x, 0.5)?.to_vec1::<f32>()?, [0., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn threshold_backward(dy: &Tensor, x: &Tensor, threshold: f64) -> Result<Tensor> {
    let value = 0.0;
    Function::Threshold { threshold, value }.backward(dy, x)
}
