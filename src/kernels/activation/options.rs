//! Options of GELU.

/// Options for [`gelu_mul_with`](crate::ops::gelu_mul_with).
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, GeluOptions};
/// let gate = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let y = ops::gelu_mul_with(&gate, &up, GeluOptions::new().with_erf(true))?;
/// assert_eq!(to_vec1_round(&y, 3)?, [-0.317, 5.863]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GeluOptions {
    /// Whether to use the exact form, with erf, instead of the one with tanh.
    pub erf: bool,
}

impl GeluOptions {
    /// The tanh form.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the erf form.
    #[must_use]
    pub fn with_erf(mut self, erf: bool) -> Self {
        self.erf = erf;
        self
    }
}
