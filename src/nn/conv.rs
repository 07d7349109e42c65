//! candle-nn's convolution layers, on this crate's operators.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
#[doc(no_inline)]
pub use candle_nn::conv::*;

use crate::autograd::dispatch::any_tracked;
use crate::autograd::mode::detach_under_no_grad;
use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::kernels::conv::{self as ops, options::ConvOptions};
use crate::nn::batch_norm::BatchNorm;

fn options<const AXES: usize>([stride, padding, dilation]: [usize; 3]) -> ConvOptions<AXES> {
    ConvOptions::new()
        .with_stride([stride; AXES])
        .with_padding([padding; AXES])
        .with_dilation([dilation; AXES])
}

/// candle-nn divides by it.
fn check_groups(layer: &str, groups: usize) -> Result<()> {
    match groups {
        0 => fail(layer, "groups", "be at least 1", groups),
        _ => Ok(()),
    }
}

/// Defines a layer around candle-nn's, which holds its parameters, and its two constructors.
macro_rules! layer {
    (
        $(#[$doc:meta])*
        $layer:ident($config:ident), $with_bias:ident, $no_bias:ident,
        |$c:ident| $options:expr,
        |$rows:pat_param, $columns:pat_param| $outputs:expr
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $layer(candle_nn::$layer);

        impl $layer {
            /// A layer from its parameters.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self(candle_nn::$layer::new(weight, bias, config))
            }

            /// Its padding, stride and so on.
            pub fn config(&self) -> &$config {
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
        }

        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let (weight, $c) = (self.weight(), self.config());
                // Inference on Metal or on integers keeps candle's kernels, since this crate has none.
                let is_candles = x.device().is_metal() || !x.dtype().is_float();
                if is_candles && !any_tracked(&[Some(x), Some(weight), self.bias()]) {
                    return self.0.forward(x).map(detach_under_no_grad);
                }
                let options = $options;
                // candle-nn also takes one bias for all channels.
                let bias = match (self.bias(), weight.dims()) {
                    (Some(bias), &[$rows, $columns, ..]) if bias.dims() == [1] && $outputs > 1 => {
                        Some(bias.broadcast_as($outputs)?)
                    }
                    (bias, _) => bias.cloned(),
                };
                ops::$with_bias(x, weight, bias.as_ref(), options)
            }
        }

        layer!(@constructor $layer($config), $with_bias, |$c| $options);
        layer!(@constructor $layer($config), $no_bias, |$c| $options);
    };
    (@constructor $layer:ident($config:ident), $name:ident, |$c:ident| $options:expr) => {
        #[doc = concat!("A [`", stringify!($layer), "`], with the names and initial values of [`candle_nn::", stringify!($name), "`].")]
        pub fn $name(
            in_channels: usize,
            out_channels: usize,
            kernel_size: usize,
            cfg: $config,
            vb: VarBuilder,
        ) -> Result<$layer> {
            let $c = &cfg;
            check_groups(stringify!($name), $options.groups)?;
            candle_nn::$name(in_channels, out_channels, kernel_size, cfg, vb).map($layer)
        }
    };
}

layer! {
    /// [`ops::conv1d`](crate::ops::conv1d) with its weight,
    /// `[out_channels, in_channels / groups, kernel]`.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_fused::{Module, VarBuilder};
    /// let vb = VarBuilder::zeros(DType::F32, &Device::Cpu);
    /// let layer = candle_fused::conv1d(3, 8, 5, Default::default(), vb)?;
    /// let x = Tensor::zeros((2, 3, 10), DType::F32, &Device::Cpu)?;
    /// assert_eq!(layer.forward(&x)?.dims(), [2, 8, 6]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    Conv1d(Conv1dConfig), conv1d, conv1d_no_bias,
    |c| options::<1>([c.stride, c.padding, c.dilation]).with_groups(c.groups),
    |rows, _| rows
}

layer! {
    /// [`ops::conv2d`](crate::ops::conv2d) with its weight,
    /// `[out_channels, in_channels / groups, height, width]`.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_fused::{Module, VarBuilder};
    /// let vb = VarBuilder::zeros(DType::F32, &Device::Cpu);
    /// let layer = candle_fused::conv2d(3, 8, 5, Default::default(), vb)?;
    /// let x = Tensor::zeros((2, 3, 10, 7), DType::F32, &Device::Cpu)?;
    /// assert_eq!(layer.forward(&x)?.dims(), [2, 8, 6, 3]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    Conv2d(Conv2dConfig), conv2d, conv2d_no_bias,
    |c| options::<2>([c.stride, c.padding, c.dilation]).with_groups(c.groups),
    |rows, _| rows
}

layer! {
    /// [`ops::conv_transpose1d`](crate::ops::conv_transpose1d) with its weight,
    /// `[in_channels, out_channels / groups, kernel]`.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_fused::{Module, VarBuilder};
    /// let vb = VarBuilder::zeros(DType::F32, &Device::Cpu);
    /// let layer = candle_fused::conv_transpose1d(3, 8, 5, Default::default(), vb)?;
    /// let x = Tensor::zeros((2, 3, 10), DType::F32, &Device::Cpu)?;
    /// assert_eq!(layer.forward(&x)?.dims(), [2, 8, 14]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    ConvTranspose1d(ConvTranspose1dConfig), conv_transpose1d, conv_transpose1d_no_bias,
    |c| options::<1>([c.stride, c.padding, c.dilation])
        .with_output_padding([c.output_padding; 1])
        .with_groups(c.groups),
    |_, columns| columns * c.groups
}

layer! {
    /// [`ops::conv_transpose2d`](crate::ops::conv_transpose2d) with its weight,
    /// `[in_channels, out_channels, height, width]`.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_fused::{Module, VarBuilder};
    /// let vb = VarBuilder::zeros(DType::F32, &Device::Cpu);
    /// let layer = candle_fused::conv_transpose2d(3, 8, 5, Default::default(), vb)?;
    /// let x = Tensor::zeros((2, 3, 10, 7), DType::F32, &Device::Cpu)?;
    /// assert_eq!(layer.forward(&x)?.dims(), [2, 8, 14, 11]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    ConvTranspose2d(ConvTranspose2dConfig), conv_transpose2d, conv_transpose2d_no_bias,
    |c| options::<2>([c.stride, c.padding, c.dilation])
        .with_output_padding([c.output_padding; 2]),
    |_, columns| columns
}

impl Conv2d {
    /// One convolution that gives what this one and then `bn` give in evaluation. It is worked out
    /// in f32 under half precision, and keeps the weight's dtype.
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
