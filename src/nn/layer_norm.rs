//! The LayerNorm and RMSNorm layers: candle-nn's, with gradients and fused kernels.

use candle_core::{Module, Result, Shape, Tensor};
#[doc(no_inline)]
pub use candle_nn::layer_norm::LayerNormConfig;
use candle_nn::{Init, VarBuilder};

use crate::autograd::mode::detach_under_no_grad;
use crate::kernels::norm::add_rms_norm_with;
use crate::kernels::norm::op::Norm;
use crate::kernels::norm::options::{LayerNormOptions, RmsNormOptions};

/// Normalises the trailing axes to zero mean and unit variance, then scales and shifts them.
///
/// That is `(x - mean) / sqrt(variance + eps) * weight + bias`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{LayerNorm, Module};
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let layer = LayerNorm::new(x.ones_like()?, x.zeros_like()?, 0.);
/// assert_eq!(layer.forward(&x)?.to_vec1::<f32>()?, [-1., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Option<Tensor>,
    remove_mean: bool,
    eps: f64,
    axes: usize,
    unit_offset: bool,
}

impl LayerNorm {
    /// A layer over the last axis.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self {
            bias: Some(bias),
            ..Self::new_no_bias(weight, eps)
        }
    }

    /// A layer over the last axis that only scales.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self {
            weight,
            bias: None,
            remove_mean: true,
            eps,
            axes: 1,
            unit_offset: false,
        }
    }

    /// A layer that keeps the mean, which makes it RMSNorm.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self {
            remove_mean: false,
            ..Self::new_no_bias(weight, eps)
        }
    }

    /// Normalises the last `axes` axes together.
    #[must_use]
    pub fn with_axes(self, axes: usize) -> Self {
        Self { axes, ..self }
    }

    /// The scale; constant ones for a layer from [`layer_norm_no_affine`].
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The shift, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.eps
    }

    /// Whether rows are centred.
    pub fn remove_mean(&self) -> bool {
        self.remove_mean
    }

    fn rms_options(&self) -> RmsNormOptions {
        RmsNormOptions::new(self.eps).with_unit_offset(self.unit_offset)
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // candle-nn also takes parameters that merely broadcast; those are applied apart. Any
        // other shape goes to the operator, whose error names it.
        let row = &x.dims()[x.rank().saturating_sub(self.axes)..];
        let broadcasts = |t: &Tensor| {
            t.dims() != row && x.shape().broadcast_shape_binary_op(t.shape(), "").is_ok()
        };
        let weight_apart = broadcasts(&self.weight);
        let bias_apart = self
            .bias
            .as_ref()
            .filter(|bias| weight_apart || !self.remove_mean || broadcasts(bias));

        let weight = Some(&self.weight).filter(|_| !weight_apart);
        let bias = self.bias.as_ref().filter(|_| bias_apart.is_none());
        let norm = if self.remove_mean {
            Norm::layer(LayerNormOptions::new(self.eps).with_axes(self.axes))
        } else {
            let unit_offset = self.unit_offset && !weight_apart;
            Norm::rms(self.rms_options().with_unit_offset(unit_offset)).over(self.axes)
        };
        let mut y = norm.of(x, weight, bias)?.normalise()?;
        if weight_apart {
            let scale = (&self.weight + f64::from(self.unit_offset))?;
            y = y.broadcast_mul(&scale.to_dtype(y.dtype())?)?;
        }
        if let Some(bias) = bias_apart {
            y = y.broadcast_add(&bias.to_dtype(y.dtype())?)?;
        }
        Ok(detach_under_no_grad(y))
    }
}

/// Loads `weight` (initially 1) and, if `config.affine`, `bias` (0). Checkpoints may also call
/// them `gamma` and `beta`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{VarBuilder, VarMap, Module};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::layer_norm(2, 0., vb)?;
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x)?.to_vec1::<f32>()?, [-1., 1.]);
/// assert_eq!(variables.all_vars().len(), 2);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    layer_norm_over(size, config, vb)
}

/// [`layer_norm`] without a bias.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{VarBuilder, VarMap, Module};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::layer_norm_no_bias(2, 0., vb)?;
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x)?.to_vec1::<f32>()?, [-1., 1.]);
/// assert_eq!(variables.all_vars().len(), 1);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    Ok(LayerNorm::new_no_bias(load_weight(size, 1.0, &vb)?, eps))
}

/// [`layer_norm`] over several trailing axes, which have `shape`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{VarBuilder, VarMap, Module};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::layer_norm_over((2, 2), 0., vb)?;
/// let x = Tensor::new(&[[0f32, 0.], [2., 2.]], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x)?.to_vec2::<f32>()?, [[-1., -1.], [1., 1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm_over(
    shape: impl Into<Shape>,
    config: impl Into<LayerNormConfig>,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    let (shape, config) = (shape.into(), config.into());
    let weight = load_weight(&shape, 1.0, &vb)?;
    let bias = config
        .affine
        .then(|| load(&shape, ["bias", "beta"], 0.0, &vb));
    Ok(LayerNorm {
        bias: bias.transpose()?,
        remove_mean: config.remove_mean,
        ..LayerNorm::new_no_bias(weight, config.eps).with_axes(shape.rank())
    })
}

/// A layer with neither weight nor bias, over trailing axes of `shape`. It takes only its dtype
/// and device from `vb`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{VarBuilder, VarMap, Module};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::layer_norm_no_affine(2, 0., vb)?;
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x)?.to_vec1::<f32>()?, [-1., 1.]);
/// assert_eq!(variables.all_vars().len(), 0);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm_no_affine(
    shape: impl Into<Shape>,
    eps: f64,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    let ones = Tensor::ones(shape, vb.dtype(), vb.device())?;
    let axes = ones.rank();
    Ok(LayerNorm::new_no_bias(ones, eps).with_axes(axes))
}

/// Divides the last axis by its root mean square, then scales it.
///
/// That is `x / sqrt(mean(x^2) + eps) * weight`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{RmsNorm, Module};
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let layer = RmsNorm::new(x.ones_like()?, 0.);
/// assert_eq!(to_vec1_round(&layer.forward(&x)?, 3)?, [0.849, 1.131]);
/// let (_, sum) = layer.forward_add(&x, &x)?;
/// assert_eq!(sum.to_vec1::<f32>()?, [6., 8.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// A layer from its weight.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// A layer from its weight and options.
    pub fn new_with(weight: Tensor, options: RmsNormOptions) -> Self {
        Self(LayerNorm {
            unit_offset: options.unit_offset,
            ..LayerNorm::rms_norm(weight, options.eps)
        })
    }

    /// The same function as a [`LayerNorm`] that keeps the mean.
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// The weight as it is stored, without any unit offset.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    pub(crate) fn options(&self) -> RmsNormOptions {
        self.0.rms_options()
    }

    /// The same as `forward`, which is differentiable here.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward(xs)
    }

    /// `(self.forward(x + residual), x + residual)` in one pass; see
    /// [`ops::add_rms_norm`](crate::ops::add_rms_norm).
    pub fn forward_add(&self, x: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        add_rms_norm_with(x, residual, self.weight(), self.0.rms_options())
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.0.forward(xs)
    }
}

/// Loads `weight` (initially 1), which checkpoints may also call `gamma`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{VarBuilder, VarMap, Module};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::rms_norm(2, 0., vb)?;
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&layer.forward(&x)?, 3)?, [0.849, 1.131]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    rms_norm_with(size, RmsNormOptions::new(eps), vb)
}

/// [`rms_norm`] with options. With a unit offset the weight starts at 0.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{RmsNormOptions, VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer =
///     candle_fused::rms_norm_with(2, RmsNormOptions::new(1e-6).with_unit_offset(true), vb)?;
/// assert_eq!(layer.weight().to_vec1::<f32>()?, [0., 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm_with(size: usize, options: RmsNormOptions, vb: VarBuilder) -> Result<RmsNorm> {
    let weight = load_weight(size, if options.unit_offset { 0.0 } else { 1.0 }, &vb)?;
    Ok(RmsNorm::new_with(weight, options))
}

fn load_weight(shape: impl Into<Shape>, initial: f64, vb: &VarBuilder) -> Result<Tensor> {
    load(&shape.into(), ["weight", "gamma"], initial, vb)
}

fn load(shape: &Shape, [name, alias]: [&str; 2], initial: f64, vb: &VarBuilder) -> Result<Tensor> {
    let only_alias = !vb.contains_tensor(name) && vb.contains_tensor(alias);
    vb.get_with_hints(
        shape,
        if only_alias { alias } else { name },
        Init::Const(initial),
    )
}
