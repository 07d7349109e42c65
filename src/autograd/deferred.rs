//! Gradients that a node leaves for a later one of the same backward pass, summed in f32.
//!
//! candle does not say when a pass fails, but it then drops its gradients. So a sum is owned by one
//! of those, a [`keeper`], and no later pass finds what a failed one left.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Result, Tensor, TensorId};

use super::custom_op::link;
use crate::backend::dtype::compute_dtype;
use crate::backend::lock;
use crate::backend::output::Output;

/// A lone term keeps its dtype.
#[derive(Default)]
pub(crate) struct Sum(Mutex<Option<Tensor>>);

thread_local!(static OPEN: RefCell<HashMap<TensorId, Weak<Sum>>> = RefCell::default());

/// Adds `term` to the sum for `recipient`. A new sum is returned, and lasts only while it is held.
pub(crate) fn add(recipient: TensorId, term: Option<Tensor>) -> Result<Option<Arc<Sum>>> {
    let open = OPEN.with_borrow(|open| open.get(&recipient).and_then(Weak::upgrade));
    let Some(sum) = open else {
        let sum = Arc::new(Sum(Mutex::new(term.as_ref().map(Tensor::detach))));
        OPEN.with_borrow_mut(|open| insert_weak(open, recipient, &sum));
        return Ok(Some(sum));
    };
    let mut total = lock(&sum.0);
    *total = match (total.take(), term) {
        (Some(total), Some(term)) => Some(add_wide(&total, &term)?),
        (total, term) => total.or(term).as_ref().map(Tensor::detach),
    };
    Ok(None)
}

/// Closes the sum for `recipient`, if one is open.
pub(crate) fn take(recipient: TensorId) -> Option<Option<Tensor>> {
    let sum = OPEN.with_borrow_mut(|open| open.remove(&recipient))?;
    Some(lock(&sum.upgrade()?.0).take())
}

/// `gradient`, plus what was left for `recipient`.
pub(crate) fn collect(recipient: &Tensor, gradient: Option<Tensor>) -> Result<Option<Tensor>> {
    let total = match (take(recipient.id()).flatten(), gradient) {
        (Some(sum), Some(gradient)) => add_wide(&sum, &gradient)?,
        (Some(sum), None) => sum,
        (None, gradient) => return Ok(gradient),
    };
    total.to_dtype(recipient.dtype()).map(Some)
}

pub(crate) fn open_sums() -> Vec<Arc<Sum>> {
    OPEN.with_borrow(|open| open.values().filter_map(Weak::upgrade).collect())
}

/// A gradient for `anchor`, a tracked f32 scalar, that holds `sums` for as long as the engine holds it.
pub(crate) fn keeper(anchor: &Tensor, sums: Vec<Arc<Sum>>) -> Result<Tensor> {
    let zero = Output::zeros(&[], DType::F32, anchor.device())?;
    let hold = move |_: &Tensor, _: &Tensor| {
        let _ = &sums;
        Ok(vec![None])
    };
    link("deferred gradients", zero, &[anchor], Box::new(hold))
}

pub(crate) fn add_wide(first: &Tensor, second: &Tensor) -> Result<Tensor> {
    let wide = |term: &Tensor| term.detach().to_dtype(compute_dtype(term.dtype()));
    wide(first)? + wide(second)?
}

/// Clears out what failed passes have left, in place of growing the map.
fn insert_weak(open: &mut HashMap<TensorId, Weak<Sum>>, recipient: TensorId, sum: &Arc<Sum>) {
    if open.len() == open.capacity() {
        open.retain(|_, entry| entry.strong_count() > 0);
        open.reserve(open.len());
    }
    open.insert(recipient, Arc::downgrade(sum));
}
