//! Rotary position embeddings that keep their gradients, the tables' too.
//!
//! `cos` and `sin` are `[positions, head_dim / 2]`, or `[batch, positions, head_dim / 2]`, and may
//! have more positions than the sequence. They have the input's dtype, or f32 under half precision.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod operator;

use candle_core::{Result, Tensor};
#[doc(no_inline)]
pub use candle_nn::rotary_emb::*;

use operator::Rotation;

/// Rotates the pairs `(i, i + head_dim / 2)` of `[batch, heads, sequence, head_dim]`.
///
/// A pair `(a, b)` becomes `(a cos - b sin, a sin + b cos)`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::rotary_emb;
/// // A quarter turn.
/// let x = Tensor::new(&[1f32, 2., 3., 4.], &Device::Cpu)?.reshape((1, 1, 1, 4))?;
/// let cos = Tensor::new(&[[0f32, 0.]], &Device::Cpu)?;
/// let sin = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// assert_eq!(rotary_emb::rope(&x, &cos, &sin)?.flatten_all()?.to_vec1::<f32>()?, [-3., -4., 1., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HALVES.apply(xs, cos, sin)
}

/// Rotates the pairs `(2i, 2i + 1)` of `[batch, heads, sequence, head_dim]`.
///
/// A pair `(a, b)` becomes `(a cos - b sin, a sin + b cos)`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::rotary_emb;
/// // A quarter turn.
/// let x = Tensor::new(&[1f32, 2., 3., 4.], &Device::Cpu)?.reshape((1, 1, 1, 4))?;
/// let cos = Tensor::new(&[[0f32, 0.]], &Device::Cpu)?;
/// let sin = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// assert_eq!(rotary_emb::rope_i(&x, &cos, &sin)?.flatten_all()?.to_vec1::<f32>()?, [-2., 1., -4., 3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::INTERLEAVED.apply(xs, cos, sin)
}

/// [`rope`] for `[batch, sequence, heads, head_dim]`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::rotary_emb;
/// // A quarter turn.
/// let x = Tensor::new(&[1f32, 2., 3., 4.], &Device::Cpu)?.reshape((1, 1, 1, 4))?;
/// let cos = Tensor::new(&[[0f32, 0.]], &Device::Cpu)?;
/// let sin = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// assert_eq!(rotary_emb::rope_thd(&x, &cos, &sin)?.flatten_all()?.to_vec1::<f32>()?, [-3., -4., 1., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HEADS_LAST.apply(xs, cos, sin)
}
