//! Ops that would cut a gradient: those without a backward pass, and writes in place.
//!
//! Their result counts as tracked and is marked, so that `backward()` through it is an error.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Result, Tensor, bail, seams};

use crate::autograd::graph::is_view_of_variable;
use crate::autograd::mode::Mode;
use crate::autograd::node::carries_gradient;
use crate::autograd::versions;
use crate::backend::clock::now;
use crate::backend::in_place;

fn cut(name: &'static str, tensor: &Tensor) {
    if tensor.dtype().is_float() {
        let notes = seams::notes(tensor);
        notes.cut_by.get_or_init(|| name);
        notes.cut_at.store(now(), Relaxed);
    }
}

pub(super) fn check_not_cut(tensor: &Tensor) -> Result<()> {
    match seams::notes(tensor)
        .cut_by
        .get()
        .filter(|_| seams::is_cut(tensor))
    {
        Some(name) => bail!(
            "backward: the loss depends on a tensor of shape {:?} from `{name}`, which has no \
             backward pass. Use a differentiable op, or detach its inputs",
            tensor.dims()
        ),
        None => Ok(()),
    }
}

pub(super) fn without_backward(
    name: &'static str,
    inputs: &[&Tensor],
    repeat_call: &dyn Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Option<Tensor>> {
    if !inputs.iter().any(|input| carries_gradient(input)) {
        return Ok(None);
    }
    let result = repeat_call(&Vec::from_iter(inputs.iter().map(|input| input.detach())))?;
    cut(name, &result);
    Ok(Some(result))
}

pub(super) fn written(writer: &'static str, destination: &Tensor, sources: &[&Tensor]) {
    // This crate's own writers say themselves what they have changed.
    if writer == in_place::NAME || Mode::current().is_appending {
        return;
    }
    versions::mark_updated(writer, [destination]);
    let is_tracked = sources
        .iter()
        .chain([&destination])
        .any(|t| carries_gradient(t));
    // A variable is a leaf, whatever it was given.
    if is_tracked && !is_view_of_variable(destination) {
        cut(writer, destination);
    }
}
