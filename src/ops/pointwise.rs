//! Activations and dropout.

use candle_core::{Context, Result, Tensor};

use crate::activation::operator::GeluOptions;
use crate::activation::operator::{self, Function, Gate};
use crate::dropout::Rate;
use crate::random::RandomKey;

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
    operator::swiglu(xs)
}

/// Zeroes each element with probability `drop_p`, and divides the others by `1 - drop_p`.
/// Each call draws another mask, from the seed of [`set_seed`](crate::set_seed), and stores none.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
///
/// let x = Tensor::ones(64, DType::F32, &Device::Cpu)?;
/// let draw = || candle_fused::ops::dropout(&x, 0.5)?.to_vec1::<f32>();
/// candle_fused::set_seed(7);
/// let (first, second) = (draw()?, draw()?);
/// candle_fused::set_seed(7);
/// assert!(draw()? == first && first != second);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    Ok(Rate::new("x", xs, drop_p)?
        .apply(xs, RandomKey::draw(), false)?
        .0)
}

/// [`dropout`] with the mask that `key` gives. It leaves the process's seed alone.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{ops, RandomKey};
/// let x = Tensor::ones(64, DType::F32, &Device::Cpu)?;
/// let draw = |key| ops::dropout_with_key(&x, 0.5, key)?.to_vec1::<f32>();
/// assert_eq!(draw(RandomKey::new(7, 0))?, draw(RandomKey::new(7, 0))?);
/// assert_ne!(draw(RandomKey::new(7, 0))?, draw(RandomKey::new(7, 1))?);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn dropout_with_key(x: &Tensor, p: f32, key: RandomKey) -> Result<Tensor> {
    Ok(Rate::new("x", x, p)?.apply(x, key, false)?.0)
}

/// [`dropout`], and its mask: u8, 1 where an element is kept.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::ops;
/// let x = Tensor::ones(8, DType::F32, &Device::Cpu)?;
/// let (y, mask) = ops::dropout_with_mask(&x, 0.5)?;
/// assert_eq!(y.to_vec1::<f32>()?, (mask.to_dtype(DType::F32)? * 2.)?.to_vec1::<f32>()?);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn dropout_with_mask(x: &Tensor, p: f32) -> Result<(Tensor, Tensor)> {
    let (y, mask) = Rate::new("x", x, p)?.apply(x, RandomKey::draw(), true)?;
    Ok((y, mask.context("no mask was recorded")?))
}
