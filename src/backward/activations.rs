//! The less common activations.

use candle_core::{Result, Tensor};

use crate::activation::operator::Function;
use crate::activation::prelu::Prelu;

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
pub fn squared_relu(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::SquaredRelu.backward(dy, x)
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
pub fn relu6(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Relu6.backward(dy, x)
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
pub fn hard_sigmoid(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::HardSigmoid.backward(dy, x)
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
pub fn hard_swish(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::HardSwish.backward(dy, x)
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
pub fn mish(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Mish.backward(dy, x)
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
pub fn elu(dy: &Tensor, x: &Tensor, alpha: f64) -> Result<Tensor> {
    Function::Elu { alpha }.backward(dy, x)
}

/// `dx` of [`ops::selu`](crate::ops::selu).
///
/// That is `gamma` times that of [`elu`].
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::selu(&x.ones_like()?, &x, 1., 2.)?, 3)?, [0.736, 2.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn selu(dy: &Tensor, x: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    Function::Selu { alpha, gamma }.backward(dy, x)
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
pub fn leaky_relu(dy: &Tensor, x: &Tensor, negative_slope: f64) -> Result<Tensor> {
    Function::LeakyRelu { negative_slope }.backward(dy, x)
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
pub fn softplus(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Softplus.backward(dy, x)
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
pub fn log_sigmoid(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::LogSigmoid.backward(dy, x)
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
pub fn prelu(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Prelu::new(x, weight)?.backward(dy, wanted)
}
