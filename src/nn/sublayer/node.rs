//! Any number of sublayers in a row, as one node of the graph.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use candle_core::{Context, Result, Tensor, TensorId};

use super::balance::Balance;
use super::kind::Call;
use super::passes::{Gradients, Incoming, Saved, Sublayer};
use super::sequences::Sequences;
use crate::autograd::autocast::{Fp8Options, fp8_autocast};
use crate::autograd::dispatch::{keeps_graph_of_gradients, lacks_kernel};
use crate::autograd::mode::Mode;
use crate::autograd::node::{attach_many, attach_outputs, carries_gradient};
use crate::backend::check::fail;
use crate::backend::fp8::FusedAmax;
use crate::backend::lock;
use crate::backend::output::Output;

/// Gets each sublayer's tracked parameters with their gradients.
#[derive(Clone)]
pub(super) struct GradientHook(pub Arc<Offer>);

type Offer = dyn Fn(&[(Tensor, Tensor)]) -> Result<()> + Send + Sync;

impl fmt::Debug for GradientHook {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("GradientHook")
    }
}

/// One call of some sublayers.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    pub sublayers: &'a [Sublayer],
    pub sequences: Option<&'a Sequences>,
    pub hook: Option<&'a GradientHook>,
}

/// A sublayer that a gradient passes through, or ends in.
struct Visit {
    sublayer: Sublayer,
    x: Tensor,
    /// The first backward pass frees the activations, and any later one recomputes them.
    saved: Mutex<Option<Saved>>,
}

/// What the backward pass holds.
struct Visits {
    all: Vec<Visit>,
    sequences: Option<Sequences>,
    hook: Option<GradientHook>,
    /// The forward pass's scope, which a recompute must repeat.
    fp8: Option<Fp8Options>,
    needs_dx: bool,
    /// The node's inputs after `x`.
    parameters: Vec<TensorId>,
}

/// A sublayer by itself.
pub(super) fn apply(
    sublayer: Sublayer,
    x: &Tensor,
    sequences: Option<&Sequences>,
) -> Result<Tensor> {
    Node {
        sublayers: &[sublayer],
        sequences,
        hook: None,
    }
    .apply(x, None)
}

impl Node<'_> {
    /// The routers add to `balance`, in the graph.
    pub fn apply(self, x: &Tensor, mut balance: Option<&mut Balance>) -> Result<Tensor> {
        let Some(last) = self.sublayers.last() else {
            return Ok(x.clone());
        };
        self.sublayers
            .iter()
            .try_for_each(|sublayer| sublayer.check(x))?;
        let takes_reference = lacks_kernel(x)
            || keeps_graph_of_gradients()
            || self.sequences.is_some_and(Sequences::is_tracked);
        if takes_reference && x.elem_count() > 0 {
            return self.reference(x, balance);
        }
        let sublayers = self
            .sublayers
            .iter()
            .map(Sublayer::for_call)
            .collect::<Result<Vec<_>>>()?;
        let parameters = sublayers
            .iter()
            .flat_map(Sublayer::parameters)
            .map(|(_, parameter)| parameter);
        let (name, inputs) = (
            last.kind.name(),
            Vec::from_iter([x].into_iter().chain(parameters)),
        );
        let mut visits = Visits {
            all: Vec::new(),
            sequences: self.sequences.cloned(),
            hook: self.hook.cloned(),
            fp8: Mode::current().fp8,
            needs_dx: carries_gradient(x),
            parameters: inputs[1..].iter().map(|parameter| parameter.id()).collect(),
        };
        let mut y = visits.forward(&sublayers[0], x.detach(), balance.as_deref_mut())?;
        for sublayer in &sublayers[1..] {
            y = visits.forward(sublayer, y.into_tensor(), balance.as_deref_mut())?;
        }
        match balance.filter(|balance| balance.probability_sums.is_some() && !visits.all.is_empty())
        {
            Some(balance) => visits.attach_with_balance(name, y, &inputs, balance),
            None => attach_many(name, y, &inputs, move |dy, _| visits.backward(dy, None)),
        }
    }

    fn reference(self, x: &Tensor, balance: Option<&mut Balance>) -> Result<Tensor> {
        let mut call = Call {
            sequences: self.sequences,
            balance,
            ..Call::default()
        };
        let y = (self.sublayers.iter())
            .try_fold(x.clone(), |x, sublayer| sublayer.reference(&x, &mut call))?;
        refuse_hook(self.hook, y)
    }
}

/// Single operators would leave the hook out.
pub(super) fn refuse_hook(hook: Option<&GradientHook>, y: Tensor) -> Result<Tensor> {
    if hook.is_some() && carries_gradient(&y) {
        let got = "one in single operators: f64, Metal, second-order gradients, trained tables or a cache";
        return fail(
            "Stack",
            "a pass with a gradient hook",
            "be the fused one",
            got,
        );
    }
    Ok(y)
}

impl Visits {
    fn forward(
        &mut self,
        sublayer: &Sublayer,
        x: Tensor,
        balance: Option<&mut Balance>,
    ) -> Result<Output> {
        let is_tracked = self.needs_dx
            || !self.all.is_empty()
            || sublayer
                .parameters()
                .any(|(_, parameter)| carries_gradient(parameter));
        let saves = is_tracked && !sublayer.checkpointing;
        let mut call = Call {
            sequences: self.sequences.as_ref(),
            balance,
            saves,
            ..Call::default()
        };
        let (y, saved) = match x.elem_count() {
            0 => (Output::zeros_like(&x)?, None),
            _ => sublayer
                .forward(&x, &mut call)
                .map(|(y, saved)| (y, saves.then_some(saved)))?,
        };
        if is_tracked {
            self.all.push(Visit {
                sublayer: sublayer.clone(),
                x,
                saved: Mutex::new(saved),
            });
        }
        Ok(y)
    }

    /// The routers' probability sums become a second output.
    fn attach_with_balance(
        self,
        name: &'static str,
        y: Output,
        inputs: &[&Tensor],
        balance: &mut Balance,
    ) -> Result<Tensor> {
        let sums = Output::copy_of(
            balance
                .probability_sums
                .as_ref()
                .context("there is no router")?,
        )?;
        let is_tracked: Vec<bool> = inputs.iter().map(|input| carries_gradient(input)).collect();
        let tracked: Vec<Tensor> = inputs
            .iter()
            .copied()
            .filter(|input| carries_gradient(input))
            .cloned()
            .collect();
        let counted = balance.counted.clone();
        let mut outputs = attach_outputs(name, vec![y, sums], &tracked, move |incoming| {
            let dy = incoming[0]
                .clone()
                .map_or_else(|| self.all[0].x.zeros_like(), Ok)?;
            let spread = |dsums: &Tensor| counted.broadcast_mul(&dsums.detach().unsqueeze(0)?);
            let dprobabilities = incoming[1].as_ref().map(spread).transpose()?;
            let all = self
                .backward(&dy, dprobabilities.as_ref())?
                .into_iter()
                .zip(&is_tracked);
            Ok(all
                .filter_map(|(gradient, &is_tracked)| is_tracked.then_some(gradient))
                .collect())
        })?;
        balance.probability_sums = outputs.pop();
        outputs.pop().context("there is no output")
    }

    /// The gradients of the input, then of every sublayer's parameters.
    fn backward(
        &self,
        dy: &Tensor,
        dprobabilities: Option<&Tensor>,
    ) -> Result<Vec<Option<Tensor>>> {
        let (mut dx, mut found) = (Some(dy.detach().contiguous()?), HashMap::<_, Vec<_>>::new());
        let mut scale = None;
        for (index, visit) in self.all.iter().enumerate().rev() {
            let dy = &dx.context("a gradient is missing")?;
            let format = self.fp8.map(|options| options.gradient_format);
            let amax = FusedAmax::new(format.filter(|_| index > 0));
            let gradients;
            (dx, gradients) = self.through(
                visit,
                Incoming {
                    dy,
                    dy_scale: scale.as_ref(),
                    dprobabilities,
                },
                (index > 0 || self.needs_dx, amax.clone()),
            )?;
            scale = amax.scale();
            if let Some(GradientHook(offer)) =
                self.hook.as_ref().filter(|_| !gradients.0.is_empty())
            {
                offer(&gradients.0)?;
            }
            for (parameter, gradient) in gradients.0 {
                found.entry(parameter.id()).or_default().push(gradient);
            }
        }
        let of_parameters = self.parameters.iter().map(|id| found.get_mut(id)?.pop());
        Ok([dx].into_iter().chain(of_parameters).collect())
    }

    fn through(
        &self,
        visit: &Visit,
        incoming: Incoming,
        of_dx: (bool, FusedAmax),
    ) -> Result<(Option<Tensor>, Gradients)> {
        let (Visit { sublayer, x, .. }, saved) = (visit, lock(&visit.saved).take());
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
        let mut call = Call {
            sequences: self.sequences.as_ref(),
            saves: true,
            ..Call::default()
        };
        let recompute = || fp8_autocast(self.fp8, || sublayer.recompute(x, &mut call));
        let saved = saved.map_or_else(recompute, Ok)?;
        sublayer.backward(x, saved, incoming, of_dx)
    }
}
