//! SGD with momentum: its state, and its step.

use candle_core::{Result, Tensor, Var};

use super::algorithm::{Algorithm, Method, Rule, check_finite, check_share};
use super::cpu::Formula;
use super::saved::Saved;
use super::{FusedOptimizer, ParamGroup};
use crate::backend::check::fail;
use crate::backend::cpu::{Lanes, Simd};

/// `torch.optim.SGD` without dampening. Weight decay is added to the gradient, after any clipping.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_fused::Optimizer;
/// use candle_fused::optim::{MomentumSGD, ParamsSGD};
///
/// let weight = Var::new(4f32, &Device::Cpu)?;
/// let mut optimizer = MomentumSGD::new(vec![weight.clone()], ParamsSGD::new(1.).with_momentum(0.5))?;
/// optimizer.backward_step(&weight.affine(1., 0.)?)?;
/// optimizer.backward_step(&weight.affine(1., 0.)?)?;
/// assert_eq!(weight.to_vec0::<f32>()?, 4. - 1. - 1.5);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub type MomentumSGD = FusedOptimizer<ParamsSGD>;

/// The settings of [`MomentumSGD`], which has an example.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParamsSGD {
    /// The learning rate.
    pub lr: f64,
    /// The share of the momentum that a step keeps.
    pub momentum: f64,
    /// Whether a step looks ahead along the momentum.
    pub nesterov: bool,
    /// The factor of the L2 penalty.
    pub weight_decay: f64,
}

impl ParamsSGD {
    /// Without momentum or weight decay, as in PyTorch.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
        }
    }

    /// 0.9 is usual.
    #[must_use]
    pub fn with_momentum(mut self, momentum: f64) -> Self {
        self.momentum = momentum;
        self
    }

    /// Takes Nesterov's step.
    #[must_use]
    pub fn with_nesterov(mut self, nesterov: bool) -> Self {
        self.nesterov = nesterov;
        self
    }

    /// Adds this times the variable to its gradient.
    #[must_use]
    pub fn with_weight_decay(mut self, decay: f64) -> Self {
        self.weight_decay = decay;
        self
    }

    fn step(&self, group: ParamGroup) -> Step {
        Step {
            lr: self.lr * group.lr_scale,
            weight_decay: group.weight_decay.unwrap_or(self.weight_decay),
            momentum: Momentum {
                kept: self.momentum,
                taken: 1.0,
                nesterov: self.nesterov,
            },
        }
    }
}

impl Algorithm for ParamsSGD {}

impl Rule for ParamsSGD {
    const NAME: &str = "MomentumSGD";
    const STEP: &str = "a step of MomentumSGD";
    const KEY: &str = "sgd";

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.lr = lr;
    }

    fn check(&self, group: ParamGroup) -> Result<()> {
        if group.adamw || group.betas.is_some() || group.eps.is_some() {
            let got = format!("{group:?}");
            return fail(Self::NAME, "a group", "have no setting of AdamW's", got);
        }
        let step = self.step(group);
        check_finite(Self::NAME, "lr", step.lr)?;
        check_finite(Self::NAME, "weight_decay", step.weight_decay)?;
        check_share(Self::NAME, "momentum", self.momentum)
    }

    fn method(&self, group: ParamGroup, _: &Var) -> Method {
        Method::Sgd(self.step(group))
    }

    fn fields(&self) -> Vec<(&'static str, String)> {
        vec![
            ("lr", self.lr.to_string()),
            ("momentum", self.momentum.to_string()),
            ("nesterov", self.nesterov.to_string()),
            ("weight_decay", self.weight_decay.to_string()),
        ]
    }

    fn from_fields(file: &Saved) -> Result<Self> {
        Ok(Self {
            lr: file.field("lr")?,
            momentum: file.field("momentum")?,
            nesterov: file.field("nesterov")?,
            weight_decay: file.field("weight_decay")?,
        })
    }
}

/// A buffer that becomes `kept * buffer + taken * g`. That is the direction of the step, and
/// Nesterov's applies the formula once more.
#[derive(Clone, Copy)]
pub(super) struct Momentum {
    pub kept: f64,
    pub taken: f64,
    pub nesterov: bool,
}

impl Momentum {
    /// What `buffer` becomes.
    pub fn after(self, g: &Tensor, buffer: &Tensor) -> Result<Tensor> {
        (buffer * self.kept)?.add(&(g * self.taken)?)?.contiguous()
    }

    pub fn direction(self, g: &Tensor, updated: &Tensor) -> Result<Tensor> {
        match self.nesterov {
            true => self.after(g, updated),
            false => Ok(updated.clone()),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub lr: f64,
    pub weight_decay: f64,
    pub momentum: Momentum,
}

impl Formula<1> for Step {
    #[inline(always)]
    fn change<S: Simd>(
        &self,
        g: Lanes<S>,
        value: Lanes<S>,
        [buffer]: &mut [Lanes<S>; 1],
    ) -> Lanes<S> {
        let g = value.mul_add(Lanes::splat(self.weight_decay as f32), g);
        let (kept, term) = (
            Lanes::splat(self.momentum.kept as f32),
            g * self.momentum.taken as f32,
        );
        *buffer = buffer.mul_add(kept, term);
        match self.momentum.nesterov {
            true => buffer.mul_add(kept, term) * self.lr as f32,
            false => *buffer * self.lr as f32,
        }
    }

    fn reference(&self, g: &Tensor, value: &Tensor, moments: &mut [Tensor]) -> Result<Tensor> {
        let g = (g + (value * self.weight_decay)?)?;
        moments[0] = self.momentum.after(&g, &moments[0])?;
        self.momentum.direction(&g, &moments[0])? * self.lr
    }
}
