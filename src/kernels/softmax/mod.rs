//! softmax and log_softmax along any axis.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod op;
pub(crate) mod options;
mod reference;

use candle_core::shape::Dim;
use candle_core::{D, DType, Result, Tensor};

use op::SoftmaxKind;
use options::SoftmaxOptions;

/// `e^xs / sum(e^xs)` along `dim`. A row of only `-inf` gives NaN.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::softmax(&x, 0)?, 3)?, [0.269, 0.731]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    softmax_with(xs, dim, SoftmaxOptions::new())
}

/// [`softmax`] along the last axis.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[[0f32, f32::NEG_INFINITY]], &Device::Cpu)?;
/// assert_eq!(ops::softmax_last_dim(&x)?.to_vec2::<f32>()?, [[1., 0.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    softmax(xs, D::Minus1)
}

/// [`softmax`] with options.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, SoftmaxOptions};
/// let x = Tensor::zeros(2, DType::BF16, &Device::Cpu)?;
/// let y = ops::softmax_with(&x, 0, SoftmaxOptions::new().with_f32_output(true))?;
/// assert_eq!(to_vec1_round(&y, 3)?, [0.5, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn softmax_with(x: &Tensor, dim: impl Dim, options: SoftmaxOptions) -> Result<Tensor> {
    SoftmaxKind::Plain.apply(x, dim, options)
}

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
pub fn softmax_backward(dy: &Tensor, y: &Tensor, dim: impl Dim, dtype: DType) -> Result<Tensor> {
    SoftmaxKind::Plain.backward(dy, y, dim, dtype)
}

/// `xs - ln(sum(e^xs))` along `dim`. A row of only `-inf` gives NaN.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&ops::log_softmax(&x, 0)?, 3)?, [-1.313, -0.313]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn log_softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    log_softmax_with(xs, dim, SoftmaxOptions::new())
}

/// [`log_softmax`] with options.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, SoftmaxOptions};
/// let x = Tensor::zeros(2, DType::BF16, &Device::Cpu)?;
/// let y = ops::log_softmax_with(&x, 0, SoftmaxOptions::new().with_f32_output(true))?;
/// assert_eq!(to_vec1_round(&y, 3)?, [-0.693, -0.693]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn log_softmax_with(x: &Tensor, dim: impl Dim, options: SoftmaxOptions) -> Result<Tensor> {
    SoftmaxKind::Log.apply(x, dim, options)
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
pub fn log_softmax_backward(
    dy: &Tensor,
    y: &Tensor,
    dim: impl Dim,
    dtype: DType,
) -> Result<Tensor> {
    SoftmaxKind::Log.backward(dy, y, dim, dtype)
}
