//! Dropout from a counter-based RNG, which stores no mask.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod op;

use candle_core::{Result, Tensor};

use crate::backend::rng::RandomKey;
use op::{Choice, Rate};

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
    Rate::new("x", xs, drop_p)?.apply(xs, RandomKey::draw())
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
    Rate::new("x", x, p)?.apply(x, key)
}

/// `(y, key)` of [`ops::dropout`](crate::ops::dropout).
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{ops, forward};
/// let x = Tensor::ones(8, DType::F32, &Device::Cpu)?;
/// let (y, key) = forward::dropout(&x, 0.5)?;
/// assert_eq!(ops::dropout_with_key(&x, 0.5, key)?.to_vec1::<f32>()?, y.to_vec1::<f32>()?);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn dropout_forward(x: &Tensor, p: f32) -> Result<(Tensor, RandomKey)> {
    let (rate, key) = (Rate::new("x", x, p)?, RandomKey::draw());
    Ok((rate.apply(&x.detach(), key)?, key))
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
pub fn dropout_backward(dy: &Tensor, key: RandomKey, p: f32) -> Result<Tensor> {
    Rate::new("dy", dy, p)?.backward(dy, Choice::Key(key))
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
    Rate::new("x", x, p)?.apply_with_mask(x, RandomKey::draw())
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
pub fn dropout_with_mask_backward(dy: &Tensor, mask: &Tensor, p: f32) -> Result<Tensor> {
    Rate::new("dy", dy, p)?.backward(dy, Choice::Mask(mask))
}
