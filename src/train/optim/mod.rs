//! Optimizers: candle-nn's, and fused ones that can be saved and resumed. And learning-rate schedules.

mod adamw;
mod algorithm;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod momentum;
mod muon;
mod newton_schulz;
mod options;
mod reference;
mod report;
mod rounding;
mod saved;
pub(crate) mod scaling;
mod schedule;
mod sgd;
mod sharding;
mod shell;
mod small_state;
mod state;
mod step;

use candle_core::backprop::GradStore;
use candle_nn::VarMap;
#[doc(no_inline)]
pub use candle_nn::optim::*;

use crate::backend::lock;
pub use adamw::AdamW;
pub use algorithm::Algorithm;
pub use momentum::{MomentumSGD, ParamsSGD};
pub use muon::{LrAdjustment, Muon, ParamsMuon};
pub use options::{AdamWOptions, LossScale, ParamGroup, StatePrecision};
pub use report::{DeferredReport, StepReport};
pub use saved::SaveOptions;
pub use schedule::LrSchedule;
pub use sgd::SGD;
pub use shell::FusedOptimizer;

/// The names of the `variables` that got no gradient, in order. An optimizer leaves those alone, so
/// check this once after the first `backward()`. BatchNorm's running statistics never get one.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let (used, _unused) = (vb.get(2, "used")?, vb.get(2, "unused")?);
/// let gradients = used.sum_all()?.backward()?;
/// assert_eq!(candle_fused::without_gradient(&variables, &gradients), ["unused"]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn without_gradient(variables: &VarMap, gradients: &GradStore) -> Vec<String> {
    let variables = lock(variables.data());
    let missing = variables
        .iter()
        .filter(|(_, variable)| gradients.get(variable).is_none());
    let mut names: Vec<String> = missing.map(|(name, _)| name.clone()).collect();
    names.sort_unstable();
    names
}
