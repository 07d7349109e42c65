//! Options of grouped_linear.

use crate::kernels::activation::options::GeluOptions;

/// Options for [`grouped_linear_with`](crate::ops::grouped_linear_with).
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::{ops, GeluOptions, GroupedLinearOptions};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[-1f32]], [[2.]]], &Device::Cpu)?;
/// let ends = Tensor::new(&[1u32, 2], &Device::Cpu)?;
/// let options = GroupedLinearOptions::new().with_gelu(GeluOptions::new());
/// let y = ops::grouped_linear_with(&x, &weight, None, &ends, options)?;
/// assert_eq!(to_vec2_round(&y, 3)?, [[-0.159], [1.955]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GroupedLinearOptions {
    /// The form of GELU that follows the bias, if any.
    pub gelu: Option<GeluOptions>,
}

impl GroupedLinearOptions {
    /// No activation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Applies GELU to the rounded result, in the same kernel.
    #[must_use]
    pub fn with_gelu(mut self, form: GeluOptions) -> Self {
        self.gelu = Some(form);
        self
    }
}
