//! The less common activations.

use candle_core::{Result, Tensor};

use super::op::Function;

/// `relu(x)^2`, rounded once.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::squared_relu(&x)?, 3)?, [0.0, 4.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn squared_relu(x: &Tensor) -> Result<Tensor> {
    Function::SquaredRelu.apply(x)
}

/// `dx` of [`ops::squared_relu`](crate::ops::squared_relu).
///
/// That is `2 dy relu(x)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::squared_relu(&x.ones_like()?, &x)?, 3)?, [0.0, 4.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn squared_relu_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::SquaredRelu.backward(dy, x)
}

/// Clamps `x` to `[0, 6]`. Its gradient at both ends is 0.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::relu6(&x)?, 3)?, [0.0, 2.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn relu6(x: &Tensor) -> Result<Tensor> {
    Function::Relu6.apply(x)
}

/// `dx` of [`ops::relu6`](crate::ops::relu6).
///
/// That is `dy` where `0 < x < 6`, and 0 elsewhere.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::relu6(&x.ones_like()?, &x)?, 3)?, [0.0, 1.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn relu6_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Relu6.backward(dy, x)
}

/// `relu6(xs + 3) / 6`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::hard_sigmoid(&x)?, 3)?, [0.333, 0.833]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn hard_sigmoid(xs: &Tensor) -> Result<Tensor> {
    Function::HardSigmoid.apply(xs)
}

/// `dx` of [`ops::hard_sigmoid`](crate::ops::hard_sigmoid).
///
/// That is `dy / 6` where `-3 < x < 3`, and 0 elsewhere.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::hard_sigmoid(&x.ones_like()?, &x)?, 3)?, [0.167, 0.167]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn hard_sigmoid_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::HardSigmoid.backward(dy, x)
}

/// `x * hard_sigmoid(x)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::hard_swish(&x)?, 3)?, [-0.333, 1.667]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn hard_swish(x: &Tensor) -> Result<Tensor> {
    Function::HardSwish.apply(x)
}

/// `dx` of [`ops::hard_swish`](crate::ops::hard_swish).
///
/// That is 0 up to -3, `dy` from 3 on, and `dy (x / 3 + 1 / 2)` between.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::hard_swish(&x.ones_like()?, &x)?, 3)?, [0.167, 1.167]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn hard_swish_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::HardSwish.backward(dy, x)
}

/// `xs * tanh(softplus(xs))`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::mish(&x)?, 3)?, [-0.303, 1.944]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn mish(xs: &Tensor) -> Result<Tensor> {
    Function::Mish.apply(xs)
}

/// `dx` of [`ops::mish`](crate::ops::mish).
///
/// That is `dy (t + x (1 - t^2) sigmoid(x))`, with `t = tanh(softplus(x))`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::mish(&x.ones_like()?, &x)?, 3)?, [0.059, 1.069]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn mish_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Mish.backward(dy, x)
}

/// `x` above 0, and `alpha (e^x - 1)` elsewhere.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::elu(&x, 1.)?, 3)?, [-0.632, 2.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn elu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    Function::Elu { alpha }.apply(x)
}

/// `dx` of [`ops::elu`](crate::ops::elu).
///
/// That is `dy` above 0, and `dy alpha e^x` elsewhere.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::elu(&x.ones_like()?, &x, 1.)?, 3)?, [0.368, 1.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn elu_backward(dy: &Tensor, x: &Tensor, alpha: f64) -> Result<Tensor> {
    Function::Elu { alpha }.backward(dy, x)
}

/// `gamma * elu(xs, alpha)`. PyTorch's has an `alpha` of 1.6732632 and a `gamma` of 1.050701.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::selu(&x, 1., 2.)?, 3)?, [-1.264, 4.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn selu(xs: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    Function::Selu { alpha, gamma }.apply(xs)
}

/// `dx` of [`ops::selu`](crate::ops::selu).
///
/// That is `gamma` times that of [`elu`](crate::backward::elu).
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::selu(&x.ones_like()?, &x, 1., 2.)?, 3)?, [0.736, 2.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn selu_backward(dy: &Tensor, x: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    Function::Selu { alpha, gamma }.backward(dy, x)
}

/// `xs` above 0, and `negative_slope * xs` elsewhere.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::leaky_relu(&x, 0.1)?, 3)?, [-0.1, 2.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn leaky_relu(xs: &Tensor, negative_slope: f64) -> Result<Tensor> {
    Function::LeakyRelu { negative_slope }.apply(xs)
}

/// `dx` of [`ops::leaky_relu`](crate::ops::leaky_relu).
///
/// That is `dy` above 0, and `dy negative_slope` elsewhere.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::leaky_relu(&x.ones_like()?, &x, 0.1)?, 3)?, [0.1, 1.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn leaky_relu_backward(dy: &Tensor, x: &Tensor, negative_slope: f64) -> Result<Tensor> {
    Function::LeakyRelu { negative_slope }.backward(dy, x)
}

/// `ln(1 + e^x)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::softplus(&x)?, 3)?, [0.313, 2.127]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn softplus(x: &Tensor) -> Result<Tensor> {
    Function::Softplus.apply(x)
}

/// `dx` of [`ops::softplus`](crate::ops::softplus).
///
/// That is `dy sigmoid(x)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::softplus(&x.ones_like()?, &x)?, 3)?, [0.269, 0.881]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn softplus_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Softplus.backward(dy, x)
}

/// `ln(sigmoid(x))`, which is `-softplus(-x)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::log_sigmoid(&x)?, 3)?, [-1.313, -0.127]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn log_sigmoid(x: &Tensor) -> Result<Tensor> {
    Function::LogSigmoid.apply(x)
}

/// `dx` of [`ops::log_sigmoid`](crate::ops::log_sigmoid).
///
/// That is `dy sigmoid(-x)`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::log_sigmoid(&x.ones_like()?, &x)?, 3)?, [0.731, 0.119]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn log_sigmoid_backward(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::LogSigmoid.backward(dy, x)
}
