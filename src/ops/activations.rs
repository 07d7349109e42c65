//! The less common activations.

use candle_core::{Result, Tensor};

use crate::activation::operator::Function;
use crate::activation::prelu::Prelu;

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
    Prelu::new(x, weight)?.apply()
}
