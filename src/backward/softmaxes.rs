//! Softmax and its logarithm.

use candle_core::shape::Dim;
use candle_core::{DType, Result, Tensor};

use crate::softmax::Form;

/// `dx` of [`ops::softmax`](crate::ops::softmax), from its output `y`. `dtype` is the input's.
///
/// `dx = y (dy - sum(dy y))`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let y = Tensor::new(&[0.5f32, 0.5], &Device::Cpu)?;
/// let dy = Tensor::new(&[1f32, 0.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::softmax(&dy, &y, 0, DType::F32)?, 3)?, [0.25, -0.25]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn softmax(dy: &Tensor, y: &Tensor, dim: impl Dim, dtype: DType) -> Result<Tensor> {
    Form::Plain.backward(dy, y, dim, dtype)
}

/// `dx` of [`ops::log_softmax`](crate::ops::log_softmax), from its output `y`. `dtype` is the
/// input's.
///
/// `dx = dy - e^y sum(dy)`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let y = Tensor::new(&[0.5f32, 0.5], &Device::Cpu)?.log()?;
/// let dy = Tensor::new(&[1f32, 0.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&backward::log_softmax(&dy, &y, 0, DType::F32)?, 3)?, [0.5, -0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn log_softmax(dy: &Tensor, y: &Tensor, dim: impl Dim, dtype: DType) -> Result<Tensor> {
    Form::Log.backward(dy, y, dim, dtype)
}
