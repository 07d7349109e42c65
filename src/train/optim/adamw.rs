//! AdamW: its state, and its step.

use candle_core::{Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use super::algorithm::{Algorithm, Method, Rule, check_finite, check_share};
use super::cpu::Formula;
use super::saved::Saved;
use super::{FusedOptimizer, ParamGroup};
use crate::backend::check::check_eps;
use crate::backend::cpu::{Lanes, Simd};

/// candle-nn's AdamW, in place, with f32 moments and with f32 master weights for half-precision
/// variables. As in PyTorch, each variable counts its own steps.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_fused::optim::{AdamWOptions, ParamGroup};
/// use candle_fused::{AdamW, Optimizer, ParamsAdamW};
///
/// let (weight, bias) = (Var::new(3f32, &Device::Cpu)?, Var::new(4f32, &Device::Cpu)?);
/// let options = AdamWOptions::new().with_max_grad_norm(1.0);
/// let mut optimizer = AdamW::new_with(vec![weight.clone()], ParamsAdamW::default(), options)?;
/// optimizer.add_group(vec![bias.clone()], ParamGroup::new().with_weight_decay(0.0))?;
/// optimizer.backward_step(&weight.mul(&bias)?)?;
/// assert_eq!(optimizer.last_step()?.and_then(|step| step.grad_norm), Some(5.0));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub type AdamW = FusedOptimizer<ParamsAdamW>;

impl AdamW {
    /// The default settings, but for the learning rate.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> Result<Self> {
        let params = ParamsAdamW {
            lr: learning_rate,
            ..ParamsAdamW::default()
        };
        Self::new(vars, params)
    }
}

impl Algorithm for ParamsAdamW {}

impl Rule for ParamsAdamW {
    const NAME: &str = "AdamW";
    const STEP: &str = "a step of AdamW";
    const KEY: &str = "adamw";

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.lr = lr;
    }

    fn check(&self, group: ParamGroup) -> Result<()> {
        check(Self::NAME, &in_group(self, group))
    }

    fn method(&self, group: ParamGroup, _: &Var) -> Method {
        Method::AdamW(in_group(self, group))
    }

    fn fields(&self) -> Vec<(&'static str, String)> {
        let fields = [
            ("lr", self.lr),
            ("beta1", self.beta1),
            ("beta2", self.beta2),
            ("eps", self.eps),
            ("weight_decay", self.weight_decay),
        ];
        fields.map(|(key, value)| (key, value.to_string())).into()
    }

    fn from_fields(file: &Saved) -> Result<Self> {
        Ok(Self {
            lr: file.field("lr")?,
            beta1: file.field("beta1")?,
            beta2: file.field("beta2")?,
            eps: file.field("eps")?,
            weight_decay: file.field("weight_decay")?,
        })
    }
}

pub(super) fn in_group(base: &ParamsAdamW, group: ParamGroup) -> ParamsAdamW {
    let (beta1, beta2) = group.betas.unwrap_or((base.beta1, base.beta2));
    ParamsAdamW {
        lr: base.lr * group.lr_scale,
        beta1,
        beta2,
        eps: group.eps.unwrap_or(base.eps),
        weight_decay: group.weight_decay.unwrap_or(base.weight_decay),
    }
}

pub(super) fn check(optimizer: &str, params: &ParamsAdamW) -> Result<()> {
    check_finite(optimizer, "lr", params.lr)?;
    check_finite(optimizer, "weight_decay", params.weight_decay)?;
    check_share(optimizer, "beta1", params.beta1)?;
    check_share(optimizer, "beta2", params.beta2)?;
    check_eps(optimizer, params.eps)
}

/// Each moment becomes `kept * moment + (1 - kept) * g^k`, and the value loses
/// `step_size * exp_avg / (correction * sqrt(exp_avg_sq) + eps) + decay * value`.
#[derive(Clone, Copy)]
pub(super) struct Step {
    kept: [f64; 2],
    step_size: f64,
    correction: f64,
    eps: f64,
    decay: f64,
}

impl Step {
    /// `number` counts the variable's own steps, from 1.
    pub fn new(params: &ParamsAdamW, number: u32) -> Self {
        let warmed_up = |beta: f64| 1.0 - beta.powf(number.into());
        Self {
            kept: [params.beta1, params.beta2],
            step_size: params.lr / warmed_up(params.beta1),
            correction: warmed_up(params.beta2).sqrt().recip(),
            eps: params.eps,
            decay: params.lr * params.weight_decay,
        }
    }
}

impl Formula<2> for Step {
    #[inline(always)]
    fn change<S: Simd>(
        &self,
        g: Lanes<S>,
        value: Lanes<S>,
        [exp_avg, exp_avg_sq]: &mut [Lanes<S>; 2],
    ) -> Lanes<S> {
        let [first, second] = self.kept;
        *exp_avg = exp_avg.mul_add(Lanes::splat(first as f32), g * (1.0 - first) as f32);
        *exp_avg_sq =
            exp_avg_sq.mul_add(Lanes::splat(second as f32), g * (1.0 - second) as f32 * g);
        let size = exp_avg_sq.sqrt().mul_add(
            Lanes::splat(self.correction as f32),
            Lanes::splat(self.eps as f32),
        );
        (*exp_avg / size).mul_add(
            Lanes::splat(self.step_size as f32),
            value * self.decay as f32,
        )
    }

    fn reference(&self, g: &Tensor, value: &Tensor, moments: &mut [Tensor]) -> Result<Tensor> {
        for ((moment, term), kept) in moments.iter_mut().zip([g, &g.sqr()?]).zip(self.kept) {
            *moment = ((&*moment * kept)? + (term * (1.0 - kept))?)?.contiguous()?;
        }
        let direction = (&moments[0] / moments[1].sqrt()?.affine(self.correction, self.eps)?)?;
        (direction * self.step_size)? + (value * self.decay)?
    }
}
