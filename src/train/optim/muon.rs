//! Muon: its state, and its step.

use std::str::FromStr;

use candle_core::{Result, Tensor, Var};
use candle_nn::ParamsAdamW;

use super::algorithm::{Algorithm, Method, Rule, check_finite, check_share};
use super::cpu::Formula;
use super::momentum::Momentum;
use super::newton_schulz::NewtonSchulz;
use super::rounding::Noise;
use super::saved::Saved;
use super::state::Moment;
use super::step::Update;
use super::{FusedOptimizer, ParamGroup, adamw};
use crate::backend::check::fail;
use crate::backend::cpu::{Lanes, Simd};

/// `torch.optim.Muon` for matrices, and AdamW for all other variables. Put embeddings and the LM head
/// in a group [with AdamW](ParamGroup::with_adamw) too.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_fused::optim::{ParamGroup, ParamsMuon};
/// use candle_fused::{Muon, Optimizer};
///
/// let weight = Var::new(&[[1f32, 0.], [0., 9.]], &Device::Cpu)?;
/// let embedding = Var::new(&[[1f32, 2.]], &Device::Cpu)?;
/// let mut optimizer = Muon::new(vec![weight.clone()], ParamsMuon::new(0.1).with_weight_decay(0.))?;
/// optimizer.add_group(vec![embedding.clone()], ParamGroup::new().with_adamw(true))?;
/// optimizer.backward_step(&embedding.matmul(&weight)?.sum_all()?)?;
/// assert!(weight.to_vec2::<f32>()?[1][1] < 9.);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub type Muon = FusedOptimizer<ParamsMuon>;

/// The settings of [`Muon`], which has an example.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParamsMuon {
    /// The learning rate of both Muon and AdamW.
    pub lr: f64,
    /// The decoupled weight decay of both.
    pub weight_decay: f64,
    /// The share of the momentum that a step keeps.
    pub momentum: f64,
    /// Whether a step looks ahead along the momentum.
    pub nesterov: bool,
    /// Each Newton-Schulz step takes a singular value `s` to `a s + b s^3 + c s^5`.
    pub ns_coefficients: [f64; 3],
    /// The number of those steps, below 100.
    pub ns_steps: usize,
    /// The least that the momentum is divided by, in place of its norm.
    pub eps: f64,
    /// How the learning rate depends on a matrix's shape.
    pub adjust_lr: LrAdjustment,
    /// AdamW's `beta1` and `beta2`.
    pub adamw_betas: (f64, f64),
    /// AdamW's `eps`.
    pub adamw_eps: f64,
}

/// What Muon multiplies its learning rate by, as PyTorch's `adjust_lr_fn`.
///
/// ```
/// # use candle_fused::optim::{LrAdjustment, ParamsMuon};
/// assert_eq!(ParamsMuon::new(0.02).adjust_lr, LrAdjustment::Original);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum LrAdjustment {
    /// `sqrt(max(1, rows / columns))`.
    Original,
    /// `0.2 sqrt(max(rows, columns))`, with which AdamW's learning rate and weight decay suit Muon too.
    MatchRmsAdamW,
}

impl LrAdjustment {
    fn name(self) -> &'static str {
        match self {
            Self::Original => "original",
            Self::MatchRmsAdamW => "match_rms_adamw",
        }
    }

    fn factor(self, [rows, columns]: [f64; 2]) -> f64 {
        match self {
            Self::Original => (rows / columns).max(1.0).sqrt(),
            Self::MatchRmsAdamW => 0.2 * rows.max(columns).sqrt(),
        }
    }
}

/// Reads PyTorch's names, `original` and `match_rms_adamw`.
impl FromStr for LrAdjustment {
    type Err = candle_core::Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut all = [Self::Original, Self::MatchRmsAdamW].into_iter();
        match all.find(|adjustment| adjustment.name() == name) {
            Some(adjustment) => Ok(adjustment),
            None => fail(
                ParamsMuon::NAME,
                "adjust_lr",
                "be original or match_rms_adamw",
                name,
            ),
        }
    }
}

impl ParamsMuon {
    /// PyTorch's defaults, for Muon and for AdamW's betas and `eps`. The weight decay is 0.1.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            weight_decay: 0.1,
            momentum: 0.95,
            nesterov: true,
            ns_coefficients: NewtonSchulz::USUAL_COEFFICIENTS,
            ns_steps: 5,
            eps: 1e-7,
            adjust_lr: LrAdjustment::Original,
            adamw_betas: (0.9, 0.999),
            adamw_eps: 1e-8,
        }
    }

    /// Replaces the weight decay.
    #[must_use]
    pub fn with_weight_decay(mut self, decay: f64) -> Self {
        self.weight_decay = decay;
        self
    }

    /// Replaces the momentum.
    #[must_use]
    pub fn with_momentum(mut self, momentum: f64) -> Self {
        self.momentum = momentum;
        self
    }

    /// Replaces the adjustment of the learning rate.
    #[must_use]
    pub fn with_adjust_lr(mut self, adjustment: LrAdjustment) -> Self {
        self.adjust_lr = adjustment;
        self
    }

    fn adamw(&self, group: ParamGroup) -> ParamsAdamW {
        let base = ParamsAdamW {
            lr: self.lr,
            beta1: self.adamw_betas.0,
            beta2: self.adamw_betas.1,
            eps: self.adamw_eps,
            weight_decay: self.weight_decay,
        };
        adamw::in_group(&base, group)
    }
}

impl Algorithm for ParamsMuon {}

impl Rule for ParamsMuon {
    const NAME: &str = "Muon";
    const STEP: &str = "a step of Muon";
    const KEY: &str = "muon";

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.lr = lr;
    }

    fn check(&self, group: ParamGroup) -> Result<()> {
        adamw::check(Self::NAME, &self.adamw(group))?;
        check_share(Self::NAME, "momentum", self.momentum)?;
        for coefficient in self.ns_coefficients {
            check_finite(Self::NAME, "ns_coefficients", coefficient)?;
        }
        if self.ns_steps >= 100 {
            return fail(Self::NAME, "ns_steps", "be below 100", self.ns_steps);
        }
        // A matrix of zeros is divided by it.
        if !(self.eps > 0.0 && (self.eps as f32).is_normal()) {
            return fail(Self::NAME, "eps", "be finite and positive", self.eps);
        }
        Ok(())
    }

    fn method(&self, group: ParamGroup, variable: &Var) -> Method {
        let params = self.adamw(group);
        let (&[rows, columns], false) = (variable.dims(), group.adamw) else {
            return Method::AdamW(params);
        };
        Method::Muon(Step {
            momentum: Momentum {
                kept: self.momentum,
                taken: 1.0 - self.momentum,
                nesterov: self.nesterov,
            },
            eps: self.eps,
            iteration: NewtonSchulz {
                coefficients: self.ns_coefficients,
                steps: self.ns_steps,
            },
            descent: Descent {
                step_size: params.lr * self.adjust_lr.factor([rows as f64, columns as f64]),
                decay: params.lr * params.weight_decay,
            },
        })
    }

    fn fields(&self) -> Vec<(&'static str, String)> {
        let [a, b, c] = self.ns_coefficients;
        let numbers = [
            ("lr", self.lr),
            ("weight_decay", self.weight_decay),
            ("momentum", self.momentum),
            ("ns_a", a),
            ("ns_b", b),
            ("ns_c", c),
            ("eps", self.eps),
            ("adamw_beta1", self.adamw_betas.0),
            ("adamw_beta2", self.adamw_betas.1),
            ("adamw_eps", self.adamw_eps),
        ];
        let mut fields = Vec::from(numbers.map(|(key, value)| (key, value.to_string())));
        fields.extend([
            ("nesterov", self.nesterov.to_string()),
            ("ns_steps", self.ns_steps.to_string()),
            ("adjust_lr", self.adjust_lr.name().into()),
        ]);
        fields
    }

    fn from_fields(file: &Saved) -> Result<Self> {
        Ok(Self {
            lr: file.field("lr")?,
            weight_decay: file.field("weight_decay")?,
            momentum: file.field("momentum")?,
            nesterov: file.field("nesterov")?,
            ns_coefficients: [
                file.field("ns_a")?,
                file.field("ns_b")?,
                file.field("ns_c")?,
            ],
            ns_steps: file.field("ns_steps")?,
            eps: file.field("eps")?,
            adjust_lr: file.field("adjust_lr")?,
            adamw_betas: (file.field("adamw_beta1")?, file.field("adamw_beta2")?),
            adamw_eps: file.field("adamw_eps")?,
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub momentum: Momentum,
    pub eps: f64,
    pub iteration: NewtonSchulz,
    pub descent: Descent,
}

impl Step {
    /// Updates the momentum by `factor` times the gradient, and returns its direction, orthogonalised.
    pub fn direction(&self, update: &mut Update, factor: f64, noise: Noise) -> Result<Tensor> {
        let (buffer, state) = (update.state.moments[0].widened(0)?, &mut *update.state);
        let g = (update.gradient.to_dtype(buffer.dtype())? * factor)?;
        state.moments[0] = Moment::rounded(
            &self.momentum.after(&g, &buffer)?,
            0,
            state.precision,
            noise,
        )?;
        let direction = self.momentum.direction(&g, &state.moments[0].widened(0)?)?;
        // By rows first, which keeps the rounding error of a large matrix's sum small.
        let norm = direction.sqr()?.sum(1)?.sum_all()?.sqrt()?;
        self.iteration
            .run(direction.broadcast_div(&norm.maximum(self.eps)?)?)
    }
}

/// The value loses `step_size * direction + decay * value`.
#[derive(Clone, Copy)]
pub(super) struct Descent {
    pub step_size: f64,
    pub decay: f64,
}

impl Formula<0> for Descent {
    #[inline(always)]
    fn change<S: Simd>(
        &self,
        direction: Lanes<S>,
        value: Lanes<S>,
        _: &mut [Lanes<S>; 0],
    ) -> Lanes<S> {
        direction.mul_add(
            Lanes::splat(self.step_size as f32),
            value * self.decay as f32,
        )
    }

    fn reference(&self, direction: &Tensor, value: &Tensor, _: &mut [Tensor]) -> Result<Tensor> {
        (direction * self.step_size)? + (value * self.decay)?
    }
}
