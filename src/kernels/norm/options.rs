//! Options of RMSNorm and LayerNorm.

/// Options for [`rms_norm_with`](crate::ops::rms_norm_with) and its relatives.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, RmsNormOptions};
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let weight = Tensor::new(&[0f32, 0.], &Device::Cpu)?;
/// let options = RmsNormOptions::new(0.).with_unit_offset(true);
/// assert_eq!(to_vec1_round(&ops::rms_norm_with(&x, &weight, options)?, 3)?, [0.849, 1.131]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RmsNormOptions {
    /// Added to the mean square.
    pub eps: f64,
    /// Whether to scale by `1 + weight`, as Gemma does.
    pub unit_offset: bool,
}

impl RmsNormOptions {
    /// Plain RMSNorm.
    pub fn new(eps: f64) -> Self {
        Self {
            eps,
            unit_offset: false,
        }
    }

    /// Scales by `1 + weight`, added in f32, so that a small half-precision weight is not lost.
    #[must_use]
    pub fn with_unit_offset(mut self, unit_offset: bool) -> Self {
        self.unit_offset = unit_offset;
        self
    }
}

/// Options for [`layer_norm_with`](crate::ops::layer_norm_with) and its relatives.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops, LayerNormOptions};
/// let x = Tensor::new(&[[0f32, 0.], [2., 2.]], &Device::Cpu)?;
/// let y = ops::layer_norm_with(&x, None, None, LayerNormOptions::new(0.).with_axes(2))?;
/// assert_eq!(y.to_vec2::<f32>()?, [[-1., -1.], [1., 1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerNormOptions {
    /// Added to the variance.
    pub eps: f64,
    /// How many trailing axes are normalised together.
    pub axes: usize,
}

impl LayerNormOptions {
    /// LayerNorm over the last axis.
    pub fn new(eps: f64) -> Self {
        Self { eps, axes: 1 }
    }

    /// Normalises the last `axes` axes together. Weight and bias have their shape.
    #[must_use]
    pub fn with_axes(mut self, axes: usize) -> Self {
        self.axes = axes;
        self
    }
}
