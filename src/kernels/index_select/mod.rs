//! index_select, and embedding, which is index_select on a table with options for its gradient.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod op;
pub(crate) mod options;
mod reference;

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::autograd::operator::Operator;
#[cfg(patched)]
pub(crate) use cpu::checked_ids;
use op::IndexSelectOp;
use options::EmbeddingOptions;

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
    IndexSelectOp::along(x, ids, dim)?.apply()
}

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
pub fn index_select_backward(
    dy: &Tensor,
    x: &Tensor,
    ids: &Tensor,
    dim: impl Dim,
) -> Result<Tensor> {
    IndexSelectOp::along(x, ids, dim)?.backward(dy)
}

/// [`index_select`] of the rows of a `[vocab_size, width]` table, with options for its gradient.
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
    IndexSelectOp::embedding(weight, ids, options)?.apply()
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
pub fn embedding_backward(
    dy: &Tensor,
    weight: &Tensor,
    ids: &Tensor,
    options: EmbeddingOptions,
) -> Result<Tensor> {
    IndexSelectOp::embedding(weight, ids, options)?.backward(dy)
}
