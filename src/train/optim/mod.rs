//! Optimizers: candle-nn's, with a fused AdamW that can be saved and resumed.

mod adamw;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod options;
mod reference;
mod rule;
mod saved;
mod scaling;
mod sgd;

use candle_core::backprop::GradStore;
use candle_nn::VarMap;
#[doc(no_inline)]
pub use candle_nn::optim::*;

use crate::backend::lock;
pub use adamw::{AdamW, DeferredReport, StepReport};
pub use options::{AdamWOptions, LossScale, ParamGroup};
pub use saved::SaveOptions;
pub use sgd::SGD;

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
