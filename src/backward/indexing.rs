//! Selection by index.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::index_select::Select;
use crate::ops::EmbeddingOptions;

/// `dx` of [`ops::index_select`](crate::ops::index_select). It does not read the values of `x`.
///
/// Slice `i` sums the slices of `dy` whose index is `i`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[10f32, 20., 30.], &Device::Cpu)?;
/// let ids = Tensor::new(&[2u32, 0, 2], &Device::Cpu)?;
/// let dy = x.ones_like()?;
/// assert_eq!(backward::index_select(&dy, &x, &ids, 0)?.to_vec1::<f32>()?, [1., 0., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn index_select(dy: &Tensor, x: &Tensor, ids: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Select::along(x, ids, dim)?.backward(dy)
}

/// `dweight` of [`ops::embedding`](crate::ops::embedding). It does not read the values of `weight`.
///
/// Row `i` sums the rows of `dy` whose index is `i`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{backward, EmbeddingOptions};
/// let table = Tensor::zeros((2, 1), DType::F32, &Device::Cpu)?;
/// let ids = Tensor::new(&[1u32, 1], &Device::Cpu)?;
/// let dy = Tensor::new(&[[2f32], [4.]], &Device::Cpu)?;
/// let options = EmbeddingOptions::new().with_scale_grad_by_freq(true);
/// assert_eq!(backward::embedding(&dy, &table, &ids, options)?.to_vec2::<f32>()?, [[0.], [3.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn embedding(
    dy: &Tensor,
    weight: &Tensor,
    ids: &Tensor,
    options: EmbeddingOptions,
) -> Result<Tensor> {
    Select::embedding(weight, ids, options)?.backward(dy)
}
