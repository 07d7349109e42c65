//! Walks the graph from its youngest node to its oldest, without recursion.
//!
//! candle numbers tensors as they are created, so that order is topological, as PyTorch's sequence
//! numbers are.

use std::collections::BTreeMap;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, seams};

use super::accumulate::{Accumulator, Scaled, Term};
use super::{needs_grad, record, rules, writes};
use crate::autograd::custom_op::nested;
use crate::autograd::dispatch::keeps_graph_of_gradients;
use crate::autograd::early_grads;
use crate::autograd::graph::shares_storage;
use crate::autograd::mode::Mode;
use crate::autograd::versions::{check_unchanged, latest_update};
use crate::backend::clock::{Time, created_at};

/// The nodes that still wait for their turn, with the gradients that they have got so far.
#[derive(Default)]
pub(super) struct Pending<'g>(BTreeMap<Time, (&'g Tensor, Accumulator)>);

impl<'g> Pending<'g> {
    /// Adds a term to the gradient of `input`. It is not computed unless `input` needs one.
    pub fn give<T: Into<Term>>(
        &mut self,
        input: &'g Tensor,
        term: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        if !needs_grad(input) {
            return Ok(());
        }
        writes::check_not_cut(input)?;
        let entry = self.0.entry(created_at(input));
        let (_, sum) = entry.or_insert_with(|| (input, Accumulator::default()));
        sum.add(term()?.into(), input)?;
        match input.is_variable() {
            true => early_grads::after_term(input, || sum.settle(input)),
            false => Ok(()),
        }
    }
}

/// The gradients of the variables behind `loss`. Nodes from before `start` are leaves too.
pub(crate) fn gradients_since(loss: &Tensor, start: Time) -> Result<GradStore> {
    let mode = Mode {
        grad_enabled: keeps_graph_of_gradients(),
        ..Mode::DEFAULT
    };
    let run = || {
        let (mut pending, mut gradients) = (Pending::default(), GradStore::default());
        // candle cannot fill an empty tensor on a GPU.
        pending.give(loss, || {
            if loss.elem_count() == 0 {
                loss.zeros_like()
            } else {
                loss.ones_like()
            }
        })?;
        while let Some((time, (node, sum))) = pending.0.pop_last() {
            let dy: Scaled = sum.finish(node)?;
            match seams::op(node).filter(|_| time >= start) {
                Some(op) => {
                    check_current(node)?;
                    rules::apply(op, node, dy, &mut pending)?;
                }
                None => drop(gradients.insert(node, dy.contiguous()?)),
            }
        }
        Ok(gradients)
    };
    nested(|| mode.run(run))
}

/// Fails if a variable that `node` was computed from, or a value that it has kept, has changed since.
fn check_current(node: &Tensor) -> Result<()> {
    let time = created_at(node);
    if time > latest_update() {
        return Ok(());
    }
    // A view changes with its base.
    let mut kept = record::inputs(node)
        .into_iter()
        .filter(|input| !shares_storage(input, node));
    kept.try_for_each(|input| check_unchanged(rules::name(node), input, time))
}

/// The tracked nodes behind `output`, youngest first. Nothing behind one from before `start` is listed.
pub(crate) fn nodes_since(output: &Tensor, start: Time) -> Vec<&Tensor> {
    let (mut pending, mut nodes) = (BTreeMap::from([(created_at(output), output)]), Vec::new());
    while let Some((time, node)) = pending.pop_last() {
        if needs_grad(node) {
            nodes.push(node);
            let inputs = record::inputs(node).into_iter().filter(|_| time >= start);
            pending.extend(inputs.map(|input| (created_at(input), input)));
        }
    }
    nodes
}
