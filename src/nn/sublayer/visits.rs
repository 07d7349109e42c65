//! What a node's forward pass keeps of each sublayer, and the backward pass through them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use candle_core::{Context, Result, Tensor, TensorId};

use super::balance::Balance;
use super::chunks::Chunks;
use super::kind::Call;
use super::node::{GradientHook, Node};
use super::passes::{Gradients, Incoming, Saved, Sublayer};
use super::sequences::Sequences;
use crate::autograd::autocast::{Fp8Options, fp8_autocast};
use crate::autograd::early_grads;
use crate::autograd::mode::Mode;
use crate::autograd::node::carries_gradient;
use crate::backend::fp8::FusedAmax;
use crate::backend::lock;
use crate::backend::offload::{InFlight, Offloader, Stored};
use crate::backend::output::Output;

/// How a stack keeps less than its sublayers would.
#[derive(Clone, Debug, Default)]
pub(super) struct Keeping {
    pub checkpoints_layers: bool,
    pub offloader: Option<Arc<Offloader>>,
}

/// A sublayer that a gradient passes through, or ends in.
struct Visit {
    sublayer: Sublayer,
    chunks: Option<Chunks>,
    /// `None` inside a checkpointed layer, where it is the recomputed output of the visit before.
    input: Option<Stored>,
    /// The first backward pass frees the activations, and any later one recomputes them.
    saved: Mutex<Option<Saved>>,
}

pub(super) struct Visits {
    all: Vec<Visit>,
    keeping: Keeping,
    /// The latest input on its way to the host. It has until the next one leaves.
    leaving: Option<InFlight>,
    sequences: Option<Sequences>,
    hook: Option<GradientHook>,
    /// The forward pass's scope, which a recompute must repeat.
    fp8: Option<Fp8Options>,
    needs_dx: bool,
    /// The node's inputs after `x`.
    parameters: Vec<TensorId>,
}

impl Visits {
    /// The `inputs` are `x`, and then every sublayer's parameters.
    pub fn new(node: Node, inputs: &[&Tensor]) -> Self {
        Self {
            all: Vec::new(),
            keeping: node.keeping.clone(),
            leaving: None,
            sequences: node.sequences.cloned(),
            hook: node.hook.cloned(),
            fp8: Mode::current().fp8,
            needs_dx: carries_gradient(inputs[0]),
            parameters: inputs[1..].iter().map(|parameter| parameter.id()).collect(),
        }
    }

    /// Whether no gradient passes through any sublayer.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn forward(
        &mut self,
        sublayer: &Sublayer,
        x: Tensor,
        balance: Option<&mut Balance>,
    ) -> Result<Output> {
        let is_tracked = self.needs_dx
            || !self.is_empty()
            || sublayer
                .parameters()
                .any(|(_, parameter)| carries_gradient(parameter));
        let checkpoints = sublayer.checkpointing || self.keeping.checkpoints_layers;
        let follows_attention = self
            .all
            .last()
            .is_some_and(|last| last.sublayer.kind.attends());
        let keeps_input =
            !self.keeping.checkpoints_layers || !follows_attention || sublayer.kind.attends();
        // The graph holds the node's own input anyway.
        let offloader = self
            .keeping
            .offloader
            .as_ref()
            .filter(|_| checkpoints && keeps_input && !self.is_empty());
        let (stored, leaving) = offloader
            .map(|offloader| offloader.store(&x))
            .transpose()?
            .unzip();
        self.leaving = leaving.or(self.leaving.take());

        let saves = is_tracked && !checkpoints;
        let chunks = checkpoints
            .then(|| Chunks::new(sublayer, &x))
            .transpose()?
            .flatten();
        let (y, saved) = match &chunks {
            Some(chunks) => (chunks.forward(&x)?, None),
            None => self.run(sublayer, &x, saves, balance)?,
        };
        if is_tracked {
            self.all.push(Visit {
                sublayer: sublayer.clone(),
                chunks,
                input: stored.or(keeps_input.then_some(Stored::InPlace(x))),
                saved: Mutex::new(saved),
            });
        }
        Ok(y)
    }

    /// Call it after the last sublayer.
    pub fn end_forward(&mut self) {
        self.leaving = None;
    }

    fn run(
        &self,
        sublayer: &Sublayer,
        x: &Tensor,
        saves: bool,
        balance: Option<&mut Balance>,
    ) -> Result<(Output, Option<Saved>)> {
        if x.elem_count() == 0 {
            return Ok((Output::zeros_like(x)?, None));
        }
        let (y, saved) = sublayer.forward(
            x,
            &mut Call {
                balance,
                ..self.call(saves)
            },
        )?;
        Ok((y, saves.then_some(saved)))
    }

    fn call(&self, saves: bool) -> Call<'_> {
        Call {
            sequences: self.sequences.as_ref(),
            saves,
            ..Call::default()
        }
    }

    /// The gradients of the input, then of every sublayer's parameters.
    pub fn backward(
        &self,
        dy: &Tensor,
        dprobabilities: Option<&Tensor>,
    ) -> Result<Vec<Option<Tensor>>> {
        let (mut dx, mut found) = (Some(dy.detach().contiguous()?), HashMap::<_, Vec<_>>::new());
        let layers = Vec::from_iter(self.all.chunk_by(|_, next| next.input.is_none()));
        let fetch = |layer: &[Visit]| {
            layer[0]
                .input
                .as_ref()
                .context("an input is missing")?
                .fetch()
        };
        let mut upcoming = layers.last().copied().map(fetch).transpose()?;
        let (mut left, mut scale) = (self.all.len(), None);
        for (number, layer) in layers.iter().enumerate().rev() {
            let x = upcoming.take().context("an input is missing")?.arrived();
            // An offloaded input travels back while the layer after it runs.
            upcoming = layers[..number].last().copied().map(fetch).transpose()?;
            let states = fp8_autocast(self.fp8, || self.inputs_and_saved(layer, x))?;
            for (visit, state) in layer.iter().zip(states).rev() {
                left -= 1;
                let format = self.fp8.map(|options| options.gradient_format);
                let (dy, amax) = (
                    &dx.context("a gradient is missing")?,
                    FusedAmax::new(format.filter(|_| left > 0)),
                );
                let incoming = Incoming {
                    dy,
                    dy_scale: scale.as_ref(),
                    dprobabilities,
                };
                let of_dx = (left > 0 || self.needs_dx, amax.clone());
                let gradients;
                (dx, gradients) =
                    fp8_autocast(self.fp8, || self.through(visit, state, incoming, of_dx))?;
                scale = amax.scale();
                if let Some(GradientHook(offer)) =
                    self.hook.as_ref().filter(|_| !gradients.0.is_empty())
                {
                    offer(&gradients.0)?;
                }
                for (parameter, mut gradient) in gradients.0 {
                    early_grads::preview(&parameter, &mut gradient)?;
                    found.entry(parameter.id()).or_default().push(gradient);
                }
            }
        }
        let of_parameters = self.parameters.iter().map(|id| found.get_mut(id)?.pop());
        Ok([dx].into_iter().chain(of_parameters).collect())
    }

    /// For each visit of a layer whose input is `x`. All but the last run again.
    fn inputs_and_saved(
        &self,
        layer: &[Visit],
        mut x: Tensor,
    ) -> Result<Vec<(Tensor, Option<Saved>)>> {
        let (last, earlier) = layer.split_last().context("a layer is empty")?;
        let mut states = Vec::new();
        for visit in earlier {
            let (y, saved) = self.run(&visit.sublayer, &x, true, None)?;
            states.push((std::mem::replace(&mut x, y.into_tensor()), saved));
        }
        states.push((x, lock(&last.saved).take()));
        Ok(states)
    }

    fn through(
        &self,
        Visit {
            sublayer, chunks, ..
        }: &Visit,
        (x, saved): (Tensor, Option<Saved>),
        incoming: Incoming,
        of_dx: (bool, FusedAmax),
    ) -> Result<(Option<Tensor>, Gradients)> {
        if x.elem_count() == 0 {
            let mut gradients = Gradients::default();
            for (_, parameter) in sublayer
                .parameters()
                .filter(|(_, parameter)| carries_gradient(parameter))
            {
                gradients.give(parameter, Some(parameter.zeros_like()?));
            }
            return Ok((Some(x.zeros_like()?), gradients));
        }
        if let Some(chunks) = chunks {
            return chunks.backward(&x, incoming, of_dx.0);
        }
        let saved = saved.map_or_else(|| sublayer.recompute(&x, &mut self.call(true)), Ok)?;
        sublayer.backward(&x, saved, incoming, of_dx)
    }
}
