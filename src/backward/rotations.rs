//! Rotary embeddings.

use candle_core::{Result, Tensor};

use crate::rotary_emb::operator::Rotation;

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
pub fn rope(dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HALVES.backward(dy, cos, sin)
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
pub fn rope_i(dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::INTERLEAVED.backward(dy, cos, sin)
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
pub fn rope_thd(dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HEADS_LAST.backward(dy, cos, sin)
}
