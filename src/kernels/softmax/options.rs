//! Options of softmax and log_softmax.

/// Options for [`softmax_with`](crate::ops::softmax_with) and
/// [`log_softmax_with`](crate::ops::log_softmax_with).
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, SoftmaxOptions};
/// let x = Tensor::zeros(2, DType::BF16, &Device::Cpu)?;
/// let y = ops::softmax_with(&x, 0, SoftmaxOptions::new().with_f32_output(true))?;
/// assert_eq!(to_vec1_round(&y, 3)?, [0.5, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SoftmaxOptions {
    /// Whether half-precision input gives f32 output.
    pub f32_output: bool,
}

impl SoftmaxOptions {
    /// The output has the input's dtype.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the result of half-precision input in f32. Its gradient has the input's dtype.
    #[must_use]
    pub fn with_f32_output(mut self, f32_output: bool) -> Self {
        self.f32_output = f32_output;
        self
    }
}
