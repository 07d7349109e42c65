//! candle-nn's convolutions, with a [`Conv2d`] that absorbs this crate's [`BatchNorm`].

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
#[doc(no_inline)]
pub use candle_nn::conv::*;

use crate::autograd::mode::detach_under_no_grad;
use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::nn::batch_norm::BatchNorm;

/// [`candle_nn::Conv2d`], which does the work.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{BatchNorm, Conv2d, Module};
/// let x = Tensor::ones((1, 1, 2, 2), DType::F32, &Device::Cpu)?;
/// let layer = Conv2d::new(x.clone(), None, Default::default());
/// let bn =
///     BatchNorm::new_no_bias(1, Tensor::new(&[2f32], &Device::Cpu)?, Tensor::new(&[4f32], &Device::Cpu)?, 0.)?;
/// assert_eq!(layer.absorb_bn(&bn)?.forward(&x)?.flatten_all()?.to_vec1::<f32>()?, [1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Conv2d(candle_nn::Conv2d);

impl Conv2d {
    /// A layer from its `[out_channels, in_channels / groups, height, width]` weight.
    pub fn new(weight: Tensor, bias: Option<Tensor>, config: Conv2dConfig) -> Self {
        Self(candle_nn::Conv2d::new(weight, bias, config))
    }

    /// Its padding, stride, dilation and groups.
    pub fn config(&self) -> &Conv2dConfig {
        self.0.config()
    }

    /// The kernels.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// The shift of each output channel, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }

    /// One convolution that gives what this one and then `bn` give in evaluation. It is worked out
    /// in f32 under half precision, and keeps the weight's dtype.
    pub fn absorb_bn(&self, bn: &BatchNorm) -> Result<Self> {
        let Some((mean, variance)) = bn.running() else {
            return fail("absorb_bn", "bn", "have running statistics", "none");
        };
        let (dtype, channels) = (self.weight().dtype(), self.weight().dims4()?.0);
        if mean.elem_count() != channels {
            return fail(
                "absorb_bn",
                "bn",
                format!("have {channels} channels"),
                mean.elem_count(),
            );
        }
        let wide = |tensor: &Tensor| tensor.to_dtype(compute_dtype(dtype));
        let mut scale = (wide(&variance.detach())? + bn.eps())?.sqrt()?.recip()?;
        let mut bias = wide(&mean.detach())?.neg()?;
        if let Some(own) = self.bias() {
            bias = (bias + wide(own)?)?;
        }
        bias = (bias * &scale)?;
        if let Some((factor, shift)) = bn.weight_and_bias() {
            scale = (scale * wide(factor)?)?;
            bias = (bias * wide(factor)? + wide(shift)?)?;
        }
        let weight = wide(self.weight())?.broadcast_mul(&scale.reshape((channels, 1, 1, 1))?)?;
        Ok(Self::new(
            weight.to_dtype(dtype)?,
            Some(bias.to_dtype(dtype)?),
            *self.config(),
        ))
    }
}

impl Module for Conv2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x).map(detach_under_no_grad)
    }
}

/// [`candle_nn::conv2d`].
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::conv2d(3, 8, 5, Default::default(), vb)?;
/// assert_eq!(layer.weight().dims(), [8, 3, 5, 5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv2d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: Conv2dConfig,
    vb: VarBuilder,
) -> Result<Conv2d> {
    candle_nn::conv2d(in_channels, out_channels, kernel_size, cfg, vb).map(Conv2d)
}

/// [`candle_nn::conv2d_no_bias`].
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::conv2d_no_bias(3, 8, 5, Default::default(), vb)?;
/// assert_eq!(layer.weight().dims(), [8, 3, 5, 5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv2d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: Conv2dConfig,
    vb: VarBuilder,
) -> Result<Conv2d> {
    candle_nn::conv2d_no_bias(in_channels, out_channels, kernel_size, cfg, vb).map(Conv2d)
}
