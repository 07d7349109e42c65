//! The GroupNorm layer: candle-nn's, with fused kernels.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use crate::kernels::channel_norm;
use crate::kernels::channel_norm::op::check_channels;
use crate::kernels::channel_norm::options::GroupNormOptions;

/// Normalises groups of channels; see [`ops::group_norm`](crate::ops::group_norm).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{GroupNorm, Module};
/// let layer = GroupNorm::new_no_affine(4, 2, 0.)?;
/// let x = Tensor::new(&[[1f32, 3., 10., 30.]], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x)?.to_vec2::<f32>()?, [[-1., 1., -1., 1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight_and_bias: Option<(Tensor, Tensor)>,
    channels: usize,
    options: GroupNormOptions,
}

impl GroupNorm {
    /// A layer from its parameters, which have a value for each channel.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        Ok(Self {
            // candle-nn takes them in any shape.
            weight_and_bias: Some((weight.flatten_all()?, bias.flatten_all()?)),
            ..Self::new_no_affine(num_channels, num_groups, eps)?
        })
    }

    /// A layer with neither weight nor bias. With a group for each channel it is instance norm.
    pub fn new_no_affine(num_channels: usize, num_groups: usize, eps: f64) -> Result<Self> {
        let options = GroupNormOptions::new(num_groups, eps);
        options.check(num_channels)?;
        Ok(Self {
            weight_and_bias: None,
            channels: num_channels,
            options,
        })
    }

    /// The parameters, if there are any.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.weight_and_bias
            .as_ref()
            .map(|(weight, bias)| (weight, bias))
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        check_channels("group_norm", x, self.channels)?;
        let (weight, bias) = self.weight_and_bias().unzip();
        channel_norm::group_norm(x, weight, bias, self.options)
    }
}

/// Loads `weight` (initially 1) and `bias` (0).
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{VarBuilder, VarMap, Module};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::group_norm(2, 4, 0., vb)?;
/// let x = Tensor::new(&[[1f32, 3., 10., 30.]], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x)?.to_vec2::<f32>()?, [[-1., 1., -1., 1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    GroupNormOptions::new(num_groups, eps).check(num_channels)?;
    let load = |name, initial| vb.get_with_hints(num_channels, name, Init::Const(initial));
    GroupNorm::new(
        load("weight", 1.0)?,
        load("bias", 0.0)?,
        num_channels,
        num_groups,
        eps,
    )
}
