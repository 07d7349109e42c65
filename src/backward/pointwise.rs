//! Activations and dropout.

use candle_core::{Result, Tensor};

use crate::activation::operator::{Function, Gate, swiglu_backward};
use crate::dropout::{Choice, Rate};
use crate::ops::GeluOptions;
use crate::random::RandomKey;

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
pub fn gelu(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Gelu.backward(dy, x)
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
pub fn gelu_erf(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::GeluErf.backward(dy, x)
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
pub fn silu(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Silu.backward(dy, x)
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
pub fn sigmoid(dy: &Tensor, y: &Tensor) -> Result<Tensor> {
    Function::Sigmoid.backward(dy, y)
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
pub fn tanh(dy: &Tensor, y: &Tensor) -> Result<Tensor> {
    Function::Tanh.backward(dy, y)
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
pub fn relu(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Relu.backward(dy, x)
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
pub fn threshold(dy: &Tensor, x: &Tensor, threshold: f64) -> Result<Tensor> {
    let value = 0.0;
    Function::Threshold { threshold, value }.backward(dy, x)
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
pub fn silu_mul(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Gate::SILU.backward(dy, gate, up, wanted)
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
pub fn gelu_mul(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    options: GeluOptions,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Gate::gelu(options).backward(dy, gate, up, wanted)
}

/// `dx` of [`ops::swiglu`](crate::ops::swiglu), packed as `x` is.
///
/// Its halves are the results of [`silu_mul`].
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[-1f32, 2., 2., 3.], &Device::Cpu)?;
/// let dy = Tensor::new(&[1f32, 0.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::swiglu(&dy, &x)?, 3)?, [0.145, 0., -0.269, 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn swiglu(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    swiglu_backward(dy, x)
}

/// `dx` of [`ops::dropout`](crate::ops::dropout), whose mask it draws again from `key`.
///
/// `dx = dy mask / (1 - p)`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{forward, backward};
/// let x = Tensor::ones(8, DType::F32, &Device::Cpu)?;
/// let (y, key) = forward::dropout(&x, 0.5)?;
/// assert_eq!(backward::dropout(&x, key, 0.5)?.to_vec1::<f32>()?, y.to_vec1::<f32>()?);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn dropout(dy: &Tensor, key: RandomKey, p: f32) -> Result<Tensor> {
    Rate::new("dy", dy, p)?.backward(dy, Choice::Key(key))
}

/// `dx` of [`ops::dropout_with_mask`](crate::ops::dropout_with_mask). `mask` is u8, and zero where
/// an element was dropped.
///
/// `dx = dy mask / (1 - p)`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::backward;
/// let dy = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let mask = Tensor::new(&[1u8, 0], &Device::Cpu)?;
/// assert_eq!(backward::dropout_with_mask(&dy, &mask, 0.5)?.to_vec1::<f32>()?, [2., 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn dropout_with_mask(dy: &Tensor, mask: &Tensor, p: f32) -> Result<Tensor> {
    Rate::new("dy", dy, p)?.backward(dy, Choice::Mask(mask))
}
