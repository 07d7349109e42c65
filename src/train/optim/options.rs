//! What any optimizer can be asked for, beyond its own settings.

use candle_core::Result;

use crate::backend::check::fail;

/// The state's precision, and guards on each step, for [`AdamW`](super::AdamW) and every other
/// [`FusedOptimizer`](super::FusedOptimizer). Each guard computes the gradients' norm, and leaves out a step
/// where that is not finite. On a GPU none of them waits for the host.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::{AdamW, AdamWOptions, Optimizer};
/// let weight = Var::new(1f32, &Device::Cpu)?;
/// let options = AdamWOptions::new().with_skip_non_finite(true);
/// let mut optimizer = AdamW::new_with(vec![weight.clone()], Default::default(), options)?;
/// optimizer.backward_step(&weight.affine(f64::NAN, 0.)?)?;
/// assert_eq!(weight.to_vec0::<f32>()?, 1.);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AdamWOptions {
    /// What the norm of all gradients together is clipped to.
    pub max_grad_norm: Option<f64>,
    /// Whether that norm is computed even if no other option needs it.
    pub skip_non_finite: bool,
    /// What the loss is multiplied by.
    pub loss_scale: Option<LossScale>,
    /// How the moments are stored.
    pub state: StatePrecision,
}

impl AdamWOptions {
    /// No guards, and f32 state.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the gradients by `min(1, most / (norm + 1e-6))`. Infinity only measures the norm.
    #[must_use]
    pub fn with_max_grad_norm(mut self, most: f64) -> Self {
        self.max_grad_norm = Some(most);
        self
    }

    /// Leaves out such steps without clipping or scaling. One that is left out changes no variable,
    /// moment or variable's step count.
    #[must_use]
    pub fn with_skip_non_finite(mut self, skip: bool) -> Self {
        self.skip_non_finite = skip;
        self
    }

    /// Keeps f16 gradients from underflowing. Steps that overflow are left out.
    #[must_use]
    pub fn with_loss_scale(mut self, scale: LossScale) -> Self {
        self.loss_scale = Some(scale);
        self
    }

    /// Trades exact arithmetic for memory.
    #[must_use]
    pub fn with_state(mut self, precision: StatePrecision) -> Self {
        self.state = precision;
        self
    }

    pub(super) fn needs_norm(self) -> bool {
        self.skip_non_finite || self.loss_scale.is_some() || self.max_grad_norm.is_some()
    }

    pub(super) fn growth_interval(self) -> Option<u32> {
        self.loss_scale?.growth_interval
    }

    pub(super) fn check(self, optimizer: &str) -> Result<()> {
        if let Some(most) = self
            .max_grad_norm
            .filter(|most| most.is_nan() || *most <= 0.0)
        {
            return fail(optimizer, "max_grad_norm", "be positive", most);
        }
        if let Some(scale) = self
            .loss_scale
            .filter(|scale| !is_loss_scale(scale.initial as f32))
        {
            return fail(
                optimizer,
                "the loss scale",
                "be finite and positive",
                scale.initial,
            );
        }
        // An f32 counts the steps.
        match self.growth_interval() {
            Some(steps @ (0 | 0x100_0001..)) => {
                fail(optimizer, "growth_interval", "be from 1 to 2^24", steps)
            }
            _ => Ok(()),
        }
    }
}

/// How an optimizer stores its moments.
///
/// Below f32 there are no master weights either, and accumulated gradients have their variable's dtype.
/// All are rounded stochastically, so that small updates add up, and with the same bits in every run.
///
/// ```
/// # use candle_core::{DType, Device, Var};
/// # use candle_fused::{AdamW, AdamWOptions, Optimizer, ParamsAdamW, optim::StatePrecision};
/// let weight = Var::ones(4096, DType::BF16, &Device::Cpu)?;
/// let options = AdamWOptions::new().with_state(StatePrecision::Int8);
/// let mut optimizer = AdamW::new_with(vec![weight.clone()], ParamsAdamW::default(), options)?;
/// optimizer.backward_step(&weight.sum_all()?)?;
/// // Each loses 0.001 on average, where its next bf16 value is 0.004 away.
/// assert!((weight.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()? - 0.999).abs() < 1e-4);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StatePrecision {
    /// With f32 master weights for half-precision variables. An f64 variable has f64 moments.
    #[default]
    F32,
    /// Two bytes for each moment.
    BF16,
    /// Block-wise: one byte for each moment, and two more for every 128.
    Int8,
}

impl StatePrecision {
    pub(super) const ALL: [Self; 3] = [Self::F32, Self::BF16, Self::Int8];

    /// What files and kernels call it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::Int8 => "8bit",
        }
    }

    pub(super) fn is_small(self) -> bool {
        self != Self::F32
    }
}

pub(super) fn is_loss_scale(scale: f32) -> bool {
    scale > 0.0 && scale.is_normal()
}

/// What the loss is multiplied by, and the gradients divided by again.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::{AdamW, AdamWOptions, optim::LossScale, Optimizer};
/// let weight = Var::new(1f32, &Device::Cpu)?;
/// let options = AdamWOptions::new().with_loss_scale(LossScale::fixed(8.).with_growth_interval(1));
/// let mut optimizer = AdamW::new_with(vec![weight.clone()], Default::default(), options)?;
/// optimizer.backward_step(&weight.sqr()?)?;
/// assert_eq!(optimizer.last_step()?.unwrap().loss_scale, 16.);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LossScale {
    /// The scale of the first step.
    pub initial: f64,
    /// After this many good steps in a row the scale doubles, up to 2^64. After a bad one it halves,
    /// down to 1. `None` keeps it fixed.
    pub growth_interval: Option<u32>,
}

impl LossScale {
    /// Starts at 65536, and grows every 2000 steps.
    pub fn dynamic() -> Self {
        Self::fixed(65536.0).with_growth_interval(2000)
    }

    /// Stays at `scale`.
    pub fn fixed(scale: f64) -> Self {
        Self {
            initial: scale,
            growth_interval: None,
        }
    }

    /// Makes the scale dynamic.
    #[must_use]
    pub fn with_growth_interval(mut self, steps: u32) -> Self {
        self.growth_interval = Some(steps);
        self
    }
}

/// How some variables' settings differ from the optimizer's, so that one schedule moves them all.
///
/// ```
/// # use candle_core::{Device, Var, test_utils::to_vec0_round};
/// # use candle_fused::{AdamW, optim::ParamGroup, Optimizer};
/// let weight = Var::new(1f32, &Device::Cpu)?;
/// let mut optimizer = AdamW::new_lr(Vec::new(), 0.1)?;
/// let group = ParamGroup::new().with_lr_scale(2.).with_weight_decay(0.);
/// optimizer.add_group(vec![weight.clone()], group)?;
/// optimizer.backward_step(&weight.sqr()?)?;
/// assert_eq!(to_vec0_round(&weight, 3)?, 0.8);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParamGroup {
    /// What the optimizer's learning rate is multiplied by.
    pub lr_scale: f64,
    /// In place of the optimizer's.
    pub weight_decay: Option<f64>,
    /// In place of AdamW's `beta1` and `beta2`.
    pub betas: Option<(f64, f64)>,
    /// In place of AdamW's.
    pub eps: Option<f64>,
    /// Whether Muon leaves even the matrices to AdamW.
    pub adamw: bool,
}

impl Default for ParamGroup {
    fn default() -> Self {
        Self {
            lr_scale: 1.0,
            weight_decay: None,
            betas: None,
            eps: None,
            adamw: false,
        }
    }
}

impl ParamGroup {
    /// The optimizer's own settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the learning rate.
    #[must_use]
    pub fn with_lr_scale(mut self, scale: f64) -> Self {
        self.lr_scale = scale;
        self
    }

    /// Replaces the weight decay.
    #[must_use]
    pub fn with_weight_decay(mut self, decay: f64) -> Self {
        self.weight_decay = Some(decay);
        self
    }

    /// Replaces `beta1` and `beta2`.
    #[must_use]
    pub fn with_betas(mut self, beta1: f64, beta2: f64) -> Self {
        self.betas = Some((beta1, beta2));
        self
    }

    /// Replaces `eps`.
    #[must_use]
    pub fn with_eps(mut self, eps: f64) -> Self {
        self.eps = Some(eps);
        self
    }

    /// Has [`Muon`](super::Muon) update these variables with AdamW although they are matrices, as
    /// embeddings and the LM head should be.
    #[must_use]
    pub fn with_adamw(mut self, adamw: bool) -> Self {
        self.adamw = adamw;
        self
    }
}
