//! What an optimizer must say of itself. [`FusedOptimizer`](super::FusedOptimizer) does the rest.

use std::fmt::Debug;

use candle_core::{Result, Var};
use candle_nn::ParamsAdamW;

use super::saved::Saved;
use super::{ParamGroup, momentum, muon};
use crate::backend::check::fail;

/// The settings of a [`FusedOptimizer`](super::FusedOptimizer), whose type chooses its algorithm:
/// [`ParamsAdamW`], [`ParamsMuon`](super::ParamsMuon) or [`ParamsSGD`](super::ParamsSGD).
#[expect(private_bounds, reason = "each algorithm needs kernels of this crate")]
pub trait Algorithm: Rule + Clone + Debug {}

pub(super) trait Rule: Sized {
    const NAME: &str;
    /// What the error for a stale graph calls a step.
    const STEP: &str;
    /// What its entries in a file begin with.
    const KEY: &str;

    fn learning_rate(&self) -> f64;

    fn set_learning_rate(&mut self, lr: f64);

    /// Fails unless a step can take these settings, as `group` changes them.
    fn check(&self, group: ParamGroup) -> Result<()>;

    /// Which method it is must not depend on the settings, since the variable's state does.
    fn method(&self, group: ParamGroup, variable: &Var) -> Method;

    /// The settings as a file's metadata.
    fn fields(&self) -> Vec<(&'static str, String)>;

    fn from_fields(file: &Saved) -> Result<Self>;
}

/// How one variable is updated.
#[derive(Clone)]
pub(super) enum Method {
    AdamW(ParamsAdamW),
    Sgd(momentum::Step),
    Muon(muon::Step),
}

impl Method {
    /// The tensors of the variable's shape that it keeps, by their names in a file.
    pub fn moments(&self) -> &'static [&'static str] {
        match self {
            Self::AdamW(_) => &["first_moment", "second_moment"],
            Self::Sgd(_) | Self::Muon(_) => &["momentum"],
        }
    }
}

pub(super) fn check_finite(optimizer: &str, name: &str, value: f64) -> Result<()> {
    match value.is_finite() {
        true => Ok(()),
        false => fail(optimizer, name, "be finite", value),
    }
}

/// For the share of a running average that a step keeps.
pub(super) fn check_share(optimizer: &str, name: &str, value: f64) -> Result<()> {
    match (0.0..1.0).contains(&value) {
        true => Ok(()),
        false => fail(optimizer, name, "be at least 0 and below 1", value),
    }
}
