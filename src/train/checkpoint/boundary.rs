//! What a checkpointed function's graph depends on, and how each of those gets its gradient.
//!
//! Inputs, and activations that this crate's operators capture, are replaced by stand-ins, where the
//! graph ends. One that candle's own op captures cannot be, so the inner backward pass goes on into
//! the enclosing graph. This crate's nodes there do not run, and put their gradient aside. This
//! crate's own engine stops at such an activation instead, and returns its gradient.

use std::collections::{HashMap, HashSet};
use std::sync::{LazyLock, Mutex};

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, TensorId};

use crate::autograd::captures::Capture;
use crate::autograd::custom_op::Gradients;
use crate::autograd::deferred;
use crate::backend::clock::{Time, created_at};
use crate::backend::index_error::not_repeatable;
use crate::backend::lock;
use crate::backend::output::Output;

/// The variables that each [`Anchor`]'s checkpoint has edges to.
static ANCHORS: LazyLock<Mutex<HashMap<TensorId, Vec<TensorId>>>> = LazyLock::new(Mutex::default);

/// A variable of a checkpoint that captures. Its gradient keeps alive what was put aside, and later
/// checkpoints that reach it need no edges of their own to this one's variables.
struct Anchor(Tensor);

impl Drop for Anchor {
    fn drop(&mut self) {
        lock(&ANCHORS).remove(&self.0.id());
    }
}

enum Edge {
    /// Counted among the tracked inputs.
    Input(usize),
    Captured,
    Variable,
    /// The start of a part of the enclosing graph, which the enclosing pass must visit.
    Outside,
}

pub(super) struct Boundary {
    edges: Vec<(Tensor, Edge)>,
    anchor: Option<Anchor>,
    /// Variables whose gradient an earlier checkpoint hands on.
    relayed: HashSet<TensorId>,
    /// All variables, captured activations and nodes of the enclosing graph that were reached.
    known: HashSet<TensorId>,
    start: Time,
}

/// The nodes that an inner backward pass from `output` visits, for a function that began at `_start`.
fn visited(output: &Tensor, _start: Time) -> Vec<&Tensor> {
    #[cfg(patched)]
    return crate::engine::nodes_since(output, _start);
    #[cfg(not(patched))]
    output.sorted_nodes()
}

/// The nodes behind `outputs`, each once, with the last of the graph first.
fn nodes_of<'a>(outputs: &[&'a Tensor], start: Time) -> Vec<&'a Tensor> {
    let (nodes, mut seen) = (
        outputs.iter().flat_map(|y| visited(y, start)),
        HashSet::new(),
    );
    nodes.filter(|node| seen.insert(node.id())).collect()
}

impl Boundary {
    /// From the first run. Tensors from before `start` are outside the function.
    pub fn find(
        outputs: &[&Tensor],
        inputs: Vec<Capture>,
        captures: Vec<Capture>,
        start: Time,
    ) -> Result<Self> {
        let nodes = nodes_of(outputs, start);
        let reached: HashSet<_> = nodes.iter().map(|node| node.id()).collect();
        let (mut edges, mut known) = (Vec::new(), HashSet::new());
        // Nodes that need no edge of their own.
        let mut covered = HashSet::new();
        let inputs = inputs
            .iter()
            .enumerate()
            .map(|(i, input)| (input, Edge::Input(i)));
        for (capture, edge) in inputs.chain(captures.iter().map(|c| (c, Edge::Captured))) {
            covered.extend(capture.stand_in.sorted_nodes().into_iter().map(Tensor::id));
            if reached.contains(&capture.stand_in.id()) {
                edges.push((capture.activation.clone(), edge));
            }
        }
        let mut relayed = HashSet::new();
        let anchors = lock(&ANCHORS);
        for node in nodes.iter().filter(|node| node.is_variable()) {
            let Some(variables) = anchors.get(&node.id()) else {
                continue;
            };
            covered.insert(node.id());
            if created_at(node) < start {
                relayed.extend(variables);
            }
        }
        drop(anchors);
        for &node in &nodes {
            let is_outside = created_at(node) < start;
            if is_outside || node.is_variable() {
                known.insert(node.id());
            }
            if covered.contains(&node.id()) || relayed.contains(&node.id()) {
                continue;
            }
            if node.is_variable() && node.dtype().is_float() {
                edges.push((node.clone(), Edge::Variable));
            } else if is_outside && !node.is_variable() {
                let earlier = visited(node, start).into_iter();
                covered.extend(earlier.filter(|n| !n.is_variable()).map(Tensor::id));
                edges.push((node.clone(), Edge::Outside));
            }
        }
        let mut boundary = Self {
            edges,
            anchor: None,
            relayed,
            known,
            start,
        };
        boundary.anchor = boundary.new_anchor()?;
        Ok(boundary)
    }

    fn new_anchor(&self) -> Result<Option<Anchor>> {
        let captures = |(_, edge): &&(_, Edge)| matches!(edge, Edge::Captured | Edge::Outside);
        let Some((activation, _)) = self.edges.iter().find(captures).filter(|_| !cfg!(patched))
        else {
            return Ok(None);
        };
        let anchor = Output::zeros(&[], DType::F32, activation.device())?.into_variable();
        let variables = (self.edges.iter()).filter(|(_, edge)| matches!(edge, Edge::Variable));
        let variables = variables.map(|(variable, _)| variable.id()).collect();
        lock(&ANCHORS).insert(anchor.id(), variables);
        Ok(Some(Anchor(anchor)))
    }

    pub fn edges(&self) -> Vec<Tensor> {
        let edges = self.edges.iter().map(|(tensor, _)| tensor);
        edges
            .chain(self.anchor.iter().map(|anchor| &anchor.0))
            .cloned()
            .collect()
    }

    /// Fails if the second run's `outputs` depend on anything that the first one's did not.
    pub fn check(
        &self,
        outputs: &[&Tensor],
        inputs: &[Tensor],
        captures: &[Capture],
    ) -> Result<()> {
        let stand_ins = self
            .edges
            .iter()
            .filter_map(|edge| stand_in(edge, inputs, captures));
        let stand_ins: HashSet<_> = stand_ins.map(Tensor::id).collect();
        let (nodes, anchors) = (nodes_of(outputs, self.start), lock(&ANCHORS));
        let is_new = |node: &&Tensor| {
            let id = node.id();
            let is_source = node.is_variable() || created_at(node) < self.start;
            is_source
                && node.dtype().is_float()
                && !(self.known.contains(&id)
                    || stand_ins.contains(&id)
                    || anchors.contains_key(&id))
        };
        match nodes.iter().any(is_new) {
            true => not_repeatable("other variables"),
            false => Ok(()),
        }
    }

    /// Those of [`Self::edges`], from what the second run's backward pass has `found`.
    pub fn gradients(
        &self,
        found: &GradStore,
        inputs: &[Tensor],
        captures: &[Capture],
    ) -> Result<Gradients> {
        let mut gradients = Vec::new();
        for edge @ (tensor, kind) in &self.edges {
            let gradient_of = |source| found.get(source).map(Tensor::detach);
            gradients.push(match kind {
                Edge::Variable => deferred::collect(tensor, gradient_of(tensor))?,
                Edge::Outside => gradient_of(tensor),
                _ => stand_in(edge, inputs, captures).and_then(gradient_of),
            });
        }
        let Some(Anchor(anchor)) = &self.anchor else {
            return Ok(gradients);
        };
        let mut sums = deferred::open_sums();
        for &variable in &self.relayed {
            if let Some(gradient) = found.get_id(variable) {
                sums.extend(deferred::add(variable, Some(gradient.clone()))?);
            }
        }
        gradients.push(Some(deferred::keeper(anchor, sums)?));
        Ok(gradients)
    }
}

/// What took the place of an edge's activation in the second run.
fn stand_in<'a>(
    (activation, edge): &(Tensor, Edge),
    inputs: &'a [Tensor],
    captures: &'a [Capture],
) -> Option<&'a Tensor> {
    match edge {
        Edge::Input(i) => inputs.get(*i),
        Edge::Captured => (captures.iter())
            .find(|capture| capture.activation.id() == activation.id())
            .map(|capture| &capture.stand_in),
        Edge::Variable | Edge::Outside => None,
    }
}
