//! Options of GroupNorm and BatchNorm.

use candle_core::Result;

use crate::backend::check::{check_eps, fail};

/// Options for [`group_norm`](crate::ops::group_norm).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops, GroupNormOptions};
/// let x = Tensor::new(&[[1f32, 3., 10., 30.]], &Device::Cpu)?;
/// let y = ops::group_norm(&x, None, None, GroupNormOptions::new(2, 0.))?;
/// assert_eq!(y.to_vec2::<f32>()?, [[-1., 1., -1., 1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct GroupNormOptions {
    /// How many groups the channels form. It must divide their number.
    pub groups: usize,
    /// Added to the variance.
    pub eps: f64,
}

impl GroupNormOptions {
    /// Plain GroupNorm.
    pub fn new(groups: usize, eps: f64) -> Self {
        Self { groups, eps }
    }

    pub(crate) fn check(self, channels: usize) -> Result<()> {
        if self.groups == 0 || !channels.is_multiple_of(self.groups) {
            return fail(
                "group_norm",
                "groups",
                format!("divide the {channels} channels"),
                self.groups,
            );
        }
        check_eps("group_norm", self.eps)
    }
}

/// Options for [`batch_norm`](crate::ops::batch_norm).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops, BatchNormOptions};
/// let x = Tensor::new(&[[1f32], [3.]], &Device::Cpu)?;
/// let mean = Tensor::new(&[0f32], &Device::Cpu)?;
/// let variance = Tensor::new(&[1f32], &Device::Cpu)?;
/// let options = BatchNormOptions::new(0., true).with_momentum(0.5);
/// let y = ops::batch_norm(&x, Some((&mean, &variance)), None, None, options)?;
/// assert_eq!(y.to_vec2::<f32>()?, [[-1.], [1.]]);
/// assert_eq!(mean.to_vec1::<f32>()?, [1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchNormOptions {
    /// Added to the variance.
    pub eps: f64,
    /// Whether to use the batch's statistics instead of the running ones.
    pub train: bool,
    /// The share of the batch's statistics in the new running ones.
    pub momentum: f64,
    /// Whether training subtracts the batch's mean.
    pub remove_mean: bool,
}

impl BatchNormOptions {
    /// BatchNorm with a momentum of 0.1.
    pub fn new(eps: f64, train: bool) -> Self {
        Self {
            eps,
            train,
            momentum: 0.1,
            remove_mean: true,
        }
    }

    /// Sets the momentum, between 0 and 1.
    #[must_use]
    pub fn with_momentum(mut self, momentum: f64) -> Self {
        self.momentum = momentum;
        self
    }

    /// Without it, training takes the mean square for the variance and leaves the running mean alone.
    #[must_use]
    pub fn with_remove_mean(mut self, remove_mean: bool) -> Self {
        self.remove_mean = remove_mean;
        self
    }

    pub(crate) fn check(self) -> Result<()> {
        if !(0.0..=1.0).contains(&self.momentum) {
            return fail(
                "batch_norm",
                "momentum",
                "be between 0 and 1",
                self.momentum,
            );
        }
        check_eps("batch_norm", self.eps)
    }
}
