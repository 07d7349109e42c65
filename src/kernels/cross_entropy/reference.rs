//! The reference, in plain candle ops. They only ever see targets in range.

use candle_core::{D, DType, Result, Tensor};

use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use super::options::Reduction;
use super::targets::{Objective, Role};
use crate::autograd::dispatch::kernel_device;
use crate::backend::dtype::compute_dtype;

/// The targets as columns of `[rows, 1]`.
pub(crate) struct Resolved {
    roles: Tensor,
    /// 0 where there is none.
    pub classes: Tensor,
}

impl Resolved {
    /// By a kernel, so that bad targets are reported as they always are.
    pub fn new(objective: Objective) -> Result<Self> {
        let given = objective.targets.detach().contiguous()?;
        let targets = &given.to_device(kernel_device(&given))?;
        let roles = match targets.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => cuda::roles(Objective {
                targets,
                ..objective
            })?,
            _ => cpu::roles(Objective {
                targets,
                ..objective
            })?,
        };
        let roles = roles
            .into_tensor()
            .to_device(given.device())?
            .unsqueeze(1)?;
        let given = given.to_dtype(DType::I64)?.unsqueeze(1)?;
        let classes = roles.eq(0f32)?.where_cond(&given, &given.zeros_like()?)?;
        Ok(Self { roles, classes })
    }

    /// `values` for rows with a class, and zeros for the others, whatever they hold.
    pub fn masked(&self, values: &Tensor) -> Result<Tensor> {
        let has_class = self.roles.eq(0f32)?.broadcast_as(values.shape())?;
        has_class.where_cond(values, &values.zeros_like()?)
    }

    /// The same, but `value` for rows of `role`.
    pub fn filled(&self, values: &Tensor, role: Role, value: f64) -> Result<Tensor> {
        let has_role = self.roles.eq(f32::from(role as i8))?;
        has_role.where_cond(&(values.zeros_like()? + value)?, &self.masked(values)?)
    }

    /// The rows' losses and weights, from those of the rows with a class.
    fn terms(&self, losses: &Tensor, weights: &Tensor) -> Result<[Tensor; 2]> {
        Ok([
            self.filled(losses, Role::Bad, f64::NAN)?,
            self.filled(weights, Role::Nothing, 1.0)?,
        ])
    }
}

pub(crate) fn reduce([losses, weights]: &[Tensor; 2], reduction: Reduction) -> Result<Tensor> {
    match reduction {
        Reduction::None => losses.squeeze(1),
        Reduction::Sum => losses.sum_all(),
        Reduction::Mean => {
            let total = weights.sum_all()?;
            losses.sum_all()? * total.eq(0.0)?.where_cond(&total, &total.recip()?)?
        }
    }
}

/// The loss, as `dtype`, and the statistics.
pub(super) fn forward(
    objective: Objective,
    logits: &Tensor,
    dtype: DType,
) -> Result<(Tensor, Tensor)> {
    let (options, wide, device) = (
        objective.options,
        compute_dtype(logits.dtype()),
        logits.device(),
    );
    let (resolved, [hard, smooth]) = (Resolved::new(objective)?, objective.target_weights());
    let mut x = resolved.masked(&logits.to_dtype(wide)?)?;
    if let Some(cap) = options.soft_cap {
        x = ((x / cap)?.tanh()? * cap)?;
    }
    let largest = x.detach().max_keepdim(D::Minus1)?;
    let shifted = x.broadcast_sub(&largest)?;
    let log_sum = shifted.exp()?.sum_keepdim(D::Minus1)?.log()?;

    let is_target =
        Tensor::arange(0, objective.classes as i64, device)?.broadcast_eq(&resolved.classes)?;
    let of_target = |values: &Tensor| {
        is_target
            .where_cond(values, &values.zeros_like()?)?
            .sum_keepdim(D::Minus1)
    };
    let class_weights = match &options.class_weights {
        Some(weights) => weights.to_dtype(wide)?,
        None => Tensor::ones(objective.classes, wide, device)?,
    };
    let class_weights = class_weights.broadcast_as(x.shape())?;
    let weights = of_target(&class_weights)?;
    let mut mass = ((&weights * hard)? + (class_weights.sum_keepdim(D::Minus1)? * smooth)?)?;
    let mut losses = ((&log_sum * &mass)? - ((of_target(&shifted)? * &weights)? * hard)?)?;
    if smooth > 0.0 {
        losses = (losses - ((shifted * class_weights)?.sum_keepdim(D::Minus1)? * smooth)?)?;
    }
    if options.z_loss > 0.0 {
        let normaliser = (&largest + &log_sum)?;
        let pull = ((&normaliser * &weights)? * options.z_loss)?;
        (losses, mass) = ((losses + (&pull * normaliser)?)?, (mass + (pull * 2.0)?)?);
    }
    let terms = resolved.terms(&losses, &weights)?;
    let rest = resolved.masked(&Tensor::cat(&[largest, log_sum, mass], 1)?.detach())?;
    let stats = Tensor::cat(&[terms[0].detach(), terms[1].clone(), rest], 1)?;
    Ok((reduce(&terms, options.reduction)?.to_dtype(dtype)?, stats))
}

pub(super) fn nll(objective: Objective, log_probabilities: &Tensor) -> Result<Tensor> {
    let (resolved, dtype) = (Resolved::new(objective)?, log_probabilities.dtype());
    let chosen = log_probabilities
        .contiguous()?
        .gather(&resolved.classes, 1)?;
    let losses = chosen.to_dtype(compute_dtype(dtype))?.neg()?;
    reduce(
        &resolved.terms(&losses, &losses.ones_like()?)?,
        Reduction::Mean,
    )?
    .to_dtype(dtype)
}
