//! The references, in plain candle ops on all logits at once.

use candle_core::{Result, Tensor};

use super::divergence::Kind;
use super::options::{DivergenceOptions, Scoring};
use crate::backend::dtype::compute_dtype;
use crate::kernels::activation::reference::softplus;
use crate::kernels::cross_entropy::reference::{Resolved, reduce};
use crate::kernels::cross_entropy::targets::{Objective, Role};
use crate::kernels::softmax::log_softmax;

fn log_distribution(logits: &Tensor, scoring: Scoring) -> Result<Tensor> {
    let mut scores = logits.to_dtype(compute_dtype(logits.dtype()))?;
    if let Some(cap) = scoring.soft_cap {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    log_softmax(&(scores / scoring.temperature)?, 1)
}

/// Each row's mean of `values` under the distribution, as a column.
fn expectation(log_p: &Tensor, values: &Tensor) -> Result<Tensor> {
    (log_p.exp()? * values)?.sum_keepdim(1)
}

pub(super) fn log_probs(
    objective: Objective,
    scoring: Scoring,
    logits: &Tensor,
    has_entropy: bool,
) -> Result<Tensor> {
    let resolved = Resolved::new(objective)?;
    let log_p = log_distribution(&resolved.masked(logits)?, scoring)?;
    // candle's gather has no second derivative.
    let classes = Tensor::arange(0, objective.classes as i64, logits.device())?;
    let is_target = classes.broadcast_eq(&resolved.classes)?;
    let mut columns = vec![
        is_target
            .where_cond(&log_p, &log_p.zeros_like()?)?
            .sum_keepdim(1)?,
    ];
    if has_entropy {
        columns.push(expectation(&log_p, &log_p.neg()?)?);
    }
    let row = |column: &Tensor| {
        resolved
            .filled(column, Role::Bad, f64::NAN)?
            .reshape((1, ()))
    };
    Tensor::cat(&columns.iter().map(row).collect::<Result<Vec<_>>>()?, 0)
}

pub(super) fn divergence(
    kind: Kind,
    scorings: [Scoring; 2],
    logits: &[Tensor; 2],
    options: &DivergenceOptions,
) -> Result<Tensor> {
    let masked = |values: &Tensor| match &options.mask {
        Some(mask) => mask
            .unsqueeze(1)?
            .broadcast_as(values.shape())?
            .where_cond(values, &values.zeros_like()?),
        None => Ok(values.clone()),
    };
    let student = log_distribution(&masked(&logits[0])?, scorings[0])?;
    let teacher = log_distribution(&masked(&logits[1])?, scorings[1])?;
    let kl = |from: &Tensor, to: &Tensor| expectation(from, &(from - to)?);
    let losses = match kind {
        Kind::ForwardKl => kl(&teacher, &student)?,
        Kind::ReverseKl => kl(&student, &teacher)?,
        Kind::JensenShannon(beta) => {
            let odds = ((&teacher - &student)? + (beta / (1.0 - beta)).ln())?;
            let mixture = ((&student + softplus(&odds)?)? + (1.0 - beta).ln())?;
            ((kl(&teacher, &mixture)? * beta)? + (kl(&student, &mixture)? * (1.0 - beta))?)?
        }
    };
    reduce(
        &[masked(&losses)?, masked(&losses.ones_like()?)?],
        options.reduction,
    )
}
