//! Hands on a variable's gradient while the backward pass goes on, so that it can be sent to other ranks.
//!
//! candle's graph does not show which nodes use a variable, so the listener predicts which term is the last.
//! It must check that against the gradients that the pass returns.

use std::sync::{Arc, Mutex};

use candle_core::{Result, Tensor, TensorId};

use crate::backend::lock;
use crate::backend::task_local::task_local;

pub(crate) trait Listener {
    /// Counts a term of this variable's gradient, and says whether it expects no more.
    fn is_last_term(&mut self, variable: TensorId) -> bool;

    /// Whether it expects one term in all, which has not been counted yet.
    fn expects_one_term(&self, variable: TensorId) -> bool;

    /// The gradient is contiguous, and has the variable's dtype.
    fn take(&mut self, variable: TensorId, gradient: Tensor) -> Result<()>;
}

task_local!(static LISTENER: Option<Arc<Mutex<dyn Listener>>>);

pub(crate) fn listening<R>(listener: Arc<Mutex<dyn Listener>>, backward: impl FnOnce() -> R) -> R {
    LISTENER.scoped(Some(listener), backward)
}

/// Call it after a term has been added to the gradient of `variable`. `settle` gives the sum so far, as the
/// very tensor that the pass returns if no term follows.
pub(crate) fn after_term(variable: &Tensor, settle: impl FnOnce() -> Result<Tensor>) -> Result<()> {
    match LISTENER.with(|listener| listener.clone()) {
        Some(listener) if lock(&listener).is_last_term(variable.id()) => {
            let gradient = settle()?;
            lock(&listener).take(variable.id(), gradient)
        }
        _ => Ok(()),
    }
}

/// For a node that has a `term` of this parameter's gradient long before it returns it.
pub(crate) fn preview(parameter: &Tensor, term: &mut Tensor) -> Result<()> {
    match LISTENER.with(|listener| listener.clone()) {
        Some(listener) if lock(&listener).expects_one_term(parameter.id()) => {
            *term = term.to_dtype(parameter.dtype())?.contiguous()?;
            lock(&listener).take(parameter.id(), term.clone())
        }
        _ => Ok(()),
    }
}
