//! The BatchNorm layer: candle-nn's, with fused kernels, and training in half precision.

use candle_core::{DType, ModuleT, Result, Tensor, Var};
#[doc(no_inline)]
pub use candle_nn::batch_norm::BatchNormConfig;
use candle_nn::{Init, VarBuilder};

use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::kernels::channel_norm;
use crate::kernels::channel_norm::op::check_channels;
use crate::kernels::channel_norm::options::BatchNormOptions;
use crate::nn::builder::really_contains;

const NAME: &str = "batch_norm";
/// After a frozen running statistic's name, this asks a builder for the variable that will be saved.
pub(crate) const VARIABLE_SUFFIX: &str = "__variable__";

pub(crate) fn is_running_statistic(name: &str) -> bool {
    matches!(
        name.rsplit('.').next(),
        Some("running_mean" | "running_var")
    )
}

#[derive(Clone, Debug)]
struct Statistic {
    /// What training updates.
    state: Var,
    /// What the layer shows. Models that fold it into a convolution expect the dtype of their weights.
    shown: Tensor,
}

impl Statistic {
    /// A variable is updated in place. Anything else is copied, and widened, since half precision
    /// would lose small updates.
    fn new(given: Tensor) -> Result<Self> {
        if given.is_variable() {
            let state = Var::from_tensor(&given)?;
            return Ok(Self {
                state,
                shown: given,
            });
        }
        let wide = given.detach().to_dtype(compute_dtype(given.dtype()))?;
        Self::shown_as(given.dtype(), &wide)
    }

    fn shown_as(dtype: DType, state: &Tensor) -> Result<Self> {
        let state = Var::from_tensor(state)?;
        let shown = state.as_detached_tensor().to_dtype(dtype)?;
        Ok(Self { state, shown })
    }

    /// In one dtype, the two share their storage.
    fn show_update(&self) -> Result<()> {
        if self.shown.dtype() == self.state.dtype() || self.shown.elem_count() == 0 {
            return Ok(());
        }
        let rounded = self
            .state
            .as_detached_tensor()
            .to_dtype(self.shown.dtype())?;
        self.shown.slice_set(&rounded, 0, 0)
    }
}

/// Normalises each channel over the batch; see [`ops::batch_norm`](crate::ops::batch_norm). Clones share their running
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
    running_mean: Statistic,
    running_var: Statistic,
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
        let running = [Statistic::new(running_mean)?, Statistic::new(running_var)?];
        let affine = Some((weight, bias));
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
            [Statistic::new(running_mean)?, Statistic::new(running_var)?],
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
        [mean, variance]: [Statistic; 2],
        weight_and_bias: Option<(Tensor, Tensor)>,
        options: BatchNormOptions,
    ) -> Result<Self> {
        options.check()?;
        let running = [
            ("running_mean", &mean.shown),
            ("running_var", &variance.shown),
        ];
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
            running_mean: mean,
            running_var: variance,
            tracks_stats: true,
            weight_and_bias,
            options,
        })
    }

    /// The running mean; constant zeros for a layer from [`batch_norm_no_running_stats`].
    pub fn running_mean(&self) -> &Tensor {
        &self.running_mean.shown
    }

    /// The running variance; constant ones for a layer from [`batch_norm_no_running_stats`].
    pub fn running_var(&self) -> &Tensor {
        &self.running_var.shown
    }

    pub(crate) fn running(&self) -> Option<(&Tensor, &Tensor)> {
        self.tracks_stats
            .then(|| (&*self.running_mean.state, &*self.running_var.state))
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
        check_channels(NAME, x, self.running_mean.state.elem_count())?;
        let (weight, bias) = self.weight_and_bias().unzip();
        let options = BatchNormOptions {
            train: train || !self.tracks_stats,
            ..self.options
        };
        let y = channel_norm::batch_norm(x, self.running(), weight, bias, options)?;
        if train && self.tracks_stats {
            self.running_mean.show_update()?;
            self.running_var.show_update()?;
        }
        Ok(y)
    }
}

/// Loads `running_mean` (initially 0), `running_var` (1) and, if `config.affine`, `weight` (1) and
/// `bias` (0). Running statistics are kept in f32 under half precision, which would lose small updates.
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
        let saved = format!("{name}{VARIABLE_SUFFIX}");
        if stat.is_variable() {
            Statistic::new(stat)
        } else if really_contains(&vb, &saved) {
            Statistic::shown_as(vb.dtype(), &vb.get_unchecked_dtype(&saved, dtype)?)
        } else {
            Statistic::shown_as(vb.dtype(), &stat)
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
    let constant = |_: &str, value| {
        Statistic::new((Tensor::zeros(num_features, vb.dtype(), vb.device())? + value)?)
    };
    Ok(BatchNorm {
        tracks_stats: false,
        ..load(num_features, config.into(), &vb, constant)?
    })
}

fn load(
    channels: usize,
    config: BatchNormConfig,
    vb: &VarBuilder,
    stat: impl Fn(&str, f64) -> Result<Statistic>,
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
