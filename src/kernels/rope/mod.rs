//! Rotary position embeddings (RoPE).

mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod op;
mod reference;

use candle_core::{Result, Tensor};

use op::Rotation;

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

/// `dx` of [`rotary_emb::rope`](crate::rotary_emb::rope).
///
/// That is `dy`, rotated by the opposite angles.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::backward;
/// // A quarter turn.
/// let dy = Tensor::new(&[1f32, 2., 3., 4.], &Device::Cpu)?.reshape((1, 1, 1, 4))?;
/// let cos = Tensor::new(&[[0f32, 0.]], &Device::Cpu)?;
/// let sin = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// assert_eq!(backward::rope(&dy, &cos, &sin)?.flatten_all()?.to_vec1::<f32>()?, [3., 4., -1., -2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rope_backward(dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HALVES.backward(dy, cos, sin)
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

/// `dx` of [`rotary_emb::rope_i`](crate::rotary_emb::rope_i).
///
/// That is `dy`, rotated by the opposite angles.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::backward;
/// // A quarter turn.
/// let dy = Tensor::new(&[1f32, 2., 3., 4.], &Device::Cpu)?.reshape((1, 1, 1, 4))?;
/// let cos = Tensor::new(&[[0f32, 0.]], &Device::Cpu)?;
/// let sin = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// assert_eq!(backward::rope_i(&dy, &cos, &sin)?.flatten_all()?.to_vec1::<f32>()?, [2., -1., 4., -3.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rope_i_backward(dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::INTERLEAVED.backward(dy, cos, sin)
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

/// `dx` of [`rotary_emb::rope_thd`](crate::rotary_emb::rope_thd).
///
/// That is `dy`, rotated by the opposite angles.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::backward;
/// // A quarter turn.
/// let dy = Tensor::new(&[1f32, 2., 3., 4.], &Device::Cpu)?.reshape((1, 1, 1, 4))?;
/// let cos = Tensor::new(&[[0f32, 0.]], &Device::Cpu)?;
/// let sin = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// assert_eq!(backward::rope_thd(&dy, &cos, &sin)?.flatten_all()?.to_vec1::<f32>()?, [3., 4., -1., -2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rope_thd_backward(dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HEADS_LAST.backward(dy, cos, sin)
}
