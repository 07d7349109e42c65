//! The BatchNorm layer: candle-nn's, with fused kernels, and training in half precision.

use candle_core::{ModuleT, Result, Tensor, Var};
#[doc(no_inline)]
pub use candle_nn::batch_norm::BatchNormConfig;
use candle_nn::{Init, VarBuilder};

use crate::channel_norm::check_channels;
use crate::ops::{self, BatchNormOptions};
use crate::plumbing::check::fail;
use crate::plumbing::route::compute_dtype;

const NAME: &str = "batch_norm";

/// Normalises each channel over the batch; see [`ops::batch_norm`]. Clones share their running
/// statistics.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{BatchNorm, ModuleT};
/// let mean = Tensor::new(&[1f32], &Device::Cpu)?;
/// let variance = Tensor::new(&[4f32], &Device::Cpu)?;
/// let layer = BatchNorm::new_no_bias(1, mean, variance, 0.)?;
/// let x = Tensor::new(&[[1f32], [3.]], &Device::Cpu)?;
/// assert_eq!(layer.forward_t(&x, false)?.to_vec2::<f32>()?, [[0.], [1.]]);
/// assert_eq!(layer.forward_t(&x, true)?.to_vec2::<f32>()?, [[-1.], [1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BatchNorm {
    running_mean: Var,
    running_var: Var,
    /// Otherwise those two are constant, and every batch is normalised by its own statistics.
    tracks_stats: bool,
    weight_and_bias: Option<(Tensor, Tensor)>,
    /// For training.
    options: BatchNormOptions,
}

impl BatchNorm {
    /// A layer from its tensors, with a momentum of 0.1. Running statistics that are variables are
    /// updated in place; others are copied first.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        let (running, affine) = ([running_mean, running_var], Some((weight, bias)));
        Self::checked(
            num_features,
            running,
            affine,
            BatchNormOptions::new(eps, true),
        )
    }

    /// [`Self::new`] with neither weight nor bias.
    pub fn new_no_bias(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
    ) -> Result<Self> {
        Self::checked(
            num_features,
            [running_mean, running_var],
            None,
            BatchNormOptions::new(eps, true),
        )
    }

    /// [`Self::new`] with another momentum.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        Self::new(num_features, running_mean, running_var, weight, bias, eps)?
            .with_momentum(momentum)
    }

    /// [`Self::new_no_bias`] with another momentum.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        Self::new_no_bias(num_features, running_mean, running_var, eps)?.with_momentum(momentum)
    }

    fn with_momentum(mut self, momentum: f64) -> Result<Self> {
        self.options.momentum = momentum;
        self.options.check()?;
        Ok(self)
    }

    fn checked(
        channels: usize,
        [mean, variance]: [Tensor; 2],
        weight_and_bias: Option<(Tensor, Tensor)>,
        options: BatchNormOptions,
    ) -> Result<Self> {
        options.check()?;
        let running = [("running_mean", &mean), ("running_var", &variance)];
        let affine = weight_and_bias
            .iter()
            .flat_map(|(weight, bias)| [("weight", weight), ("bias", bias)]);
        if let Some((name, wrong)) = running
            .into_iter()
            .chain(affine)
            .find(|(_, t)| t.dims() != [channels])
        {
            return fail(
                NAME,
                name,
                format!("have shape [{channels}]"),
                format!("{:?}", wrong.dims()),
            );
        }
        Ok(Self {
            running_mean: Var::from_tensor(&mean)?,
            running_var: Var::from_tensor(&variance)?,
            tracks_stats: true,
            weight_and_bias,
            options,
        })
    }

    /// The running mean; constant zeros for a layer from [`batch_norm_no_running_stats`].
    pub fn running_mean(&self) -> &Tensor {
        &self.running_mean
    }

    /// The running variance; constant ones for a layer from [`batch_norm_no_running_stats`].
    pub fn running_var(&self) -> &Tensor {
        &self.running_var
    }

    pub(crate) fn running(&self) -> Option<(&Tensor, &Tensor)> {
        self.tracks_stats
            .then(|| (self.running_mean(), self.running_var()))
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.options.eps
    }

    /// The parameters, if there are any.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.weight_and_bias
            .as_ref()
            .map(|(weight, bias)| (weight, bias))
    }

    /// The share of a batch's statistics in the new running ones.
    pub fn momentum(&self) -> f64 {
        self.options.momentum
    }

    /// Normalises by the batch's statistics, and blends them into the running ones.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        check_channels(NAME, x, self.running_mean.elem_count())?;
        let (weight, bias) = self.weight_and_bias().unzip();
        let options = BatchNormOptions {
            train: train || !self.tracks_stats,
            ..self.options
        };
        ops::batch_norm(x, self.running(), weight, bias, options)
    }
}

/// Loads `running_mean` (initially 0), `running_var` (1) and, if `config.affine`, `weight` (1) and
/// `bias` (0). Running statistics that `vb` makes variables are f32 under half precision, which
/// would lose small updates.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::batch_norm(1, 1e-5, vb)?;
/// layer.forward_train(&Tensor::new(&[[1f32], [3.]], &Device::Cpu)?)?;
/// assert_eq!(to_vec1_round(&layer.running_mean(), 3)?, [0.2]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    load(num_features, config.into(), &vb, |name, initial| {
        let dtype = compute_dtype(vb.dtype());
        let stat = vb.get_with_hints_dtype(num_features, name, Init::Const(initial), dtype)?;
        // Models that fold a loaded layer into their convolutions expect the dtype of its weights.
        if stat.is_variable() {
            Ok(stat)
        } else {
            stat.to_dtype(vb.dtype())
        }
    })
}

/// [`batch_norm`] without running statistics: evaluation uses the batch's too.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{VarBuilder, VarMap, ModuleT};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::batch_norm_no_running_stats(1, 0., vb)?;
/// let x = Tensor::new(&[[1f32], [3.]], &Device::Cpu)?;
/// assert_eq!(layer.forward_t(&x, false)?.to_vec2::<f32>()?, [[-1.], [1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn batch_norm_no_running_stats(
    num_features: usize,
    config: impl Into<BatchNormConfig>,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let constant = |_: &str, value| Tensor::zeros(num_features, vb.dtype(), vb.device())? + value;
    Ok(BatchNorm {
        tracks_stats: false,
        ..load(num_features, config.into(), &vb, constant)?
    })
}

fn load(
    channels: usize,
    config: BatchNormConfig,
    vb: &VarBuilder,
    stat: impl Fn(&str, f64) -> Result<Tensor>,
) -> Result<BatchNorm> {
    let options = BatchNormOptions::new(config.eps, true)
        .with_momentum(config.momentum)
        .with_remove_mean(config.remove_mean);
    options.check()?;
    let running = [stat("running_mean", 0.0)?, stat("running_var", 1.0)?];
    let parameter = |name, initial| vb.get_with_hints(channels, name, Init::Const(initial));
    let affine = match config.affine {
        true => Some((parameter("weight", 1.0)?, parameter("bias", 0.0)?)),
        false => None,
    };
    BatchNorm::checked(channels, running, affine, options)
}
