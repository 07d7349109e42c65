//! The optimizer that the flags describe.

use anyhow::Result;
use candle_core::{DType, Var};
use candle_fused::ParamsAdamW;
use candle_fused::optim::{
    AdamWOptions, Algorithm, FusedOptimizer, LossScale, LrAdjustment, ParamGroup, ParamsMuon,
};

use crate::options::Options;
use crate::weights::Weights;

/// The schedule sets the learning rate of both.
pub fn adamw(options: &Options) -> ParamsAdamW {
    ParamsAdamW {
        weight_decay: options.weight_decay,
        ..Default::default()
    }
}

pub fn muon(options: &Options) -> ParamsMuon {
    ParamsMuon::new(0.0)
        .with_weight_decay(options.weight_decay)
        .with_adjust_lr(LrAdjustment::MatchRmsAdamW)
}

pub fn new<P: Algorithm>(
    params: P,
    options: &Options,
    weights: &Weights,
) -> Result<FusedOptimizer<P>> {
    let mut guards = AdamWOptions::new().with_state(options.state_precision());
    guards.max_grad_norm = Some(options.clip).filter(|&most| most > 0.0);
    // This takes the norm for the metrics file, where no clipping does.
    guards.skip_non_finite = options.output.is_some() && guards.max_grad_norm.is_none();
    guards.loss_scale = (weights.dtype == DType::F16).then(LossScale::dynamic);

    let (mut matrices, vectors): (Vec<Var>, _) =
        (weights.variables.all_vars().into_iter()).partition(|variable| variable.rank() == 2);
    let of_tokens = weights.embedding_and_head();
    matrices.retain(|matrix| of_tokens.iter().all(|other| other.id() != matrix.id()));
    let mut optimizer = FusedOptimizer::new_with(matrices, params, guards)?;
    optimizer.add_group(of_tokens, ParamGroup::new().with_adamw(true))?;
    optimizer.add_group(vectors, ParamGroup::new().with_weight_decay(0.0))?;
    Ok(optimizer)
}
