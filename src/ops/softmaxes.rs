//! Softmax and its logarithm.

use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};

use crate::softmax::Form;
use crate::softmax::SoftmaxOptions;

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
    Form::Plain.apply(x, dim, options)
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
    Form::Log.apply(x, dim, options)
}
