//! Selection by index.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::index_select::EmbeddingOptions;
use crate::index_select::Select;

/// The slices of `x` along `dim` that `ids` names. The axes of `ids` take the place of `dim`.
///
/// `ids` is u8, u32 or i64, and its type's maximum selects zeros. Any other index out of range is
/// an error, which on CUDA comes from [`check_indices`](crate::check_indices).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[10f32, 20., 30.], &Device::Cpu)?;
/// let ids = Tensor::new(&[2u32, 0, 2], &Device::Cpu)?;
/// assert_eq!(ops::index_select(&x, &ids, 0)?.to_vec1::<f32>()?, [30., 10., 30.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn index_select(x: &Tensor, ids: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Select::along(x, ids, dim)?.apply()
}

/// [`index_select`] of the rows of a `[words, width]` table, with options for its gradient.
///
/// ```
/// # use candle_core::{Device, Tensor, Var};
/// # use candle_fused::{ops, EmbeddingOptions};
/// let table = Var::new(&[[10f32], [20.]], &Device::Cpu)?;
/// let ids = Tensor::new(&[0u32, 1, 1], &Device::Cpu)?;
/// let y = ops::embedding(&table, &ids, EmbeddingOptions::new().with_padding_idx(0))?;
/// assert_eq!(y.to_vec2::<f32>()?, [[10.], [20.], [20.]]);
/// assert_eq!(y.backward()?.get(&table).unwrap().to_vec2::<f32>()?, [[0.], [2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn embedding(weight: &Tensor, ids: &Tensor, options: EmbeddingOptions) -> Result<Tensor> {
    Select::embedding(weight, ids, options)?.apply()
}
