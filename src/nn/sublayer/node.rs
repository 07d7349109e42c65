//! Any number of sublayers in a row, as one node of the graph.

use std::fmt;
use std::sync::Arc;

use candle_core::{Context, Result, Tensor};

use super::balance::Balance;
use super::kind::Call;
use super::passes::Sublayer;
use super::sequences::Sequences;
use super::visits::{Keeping, Visits};
use crate::autograd::dispatch::{keeps_graph_of_gradients, lacks_kernel};
use crate::autograd::node::{attach_many, attach_outputs, carries_gradient};
use crate::backend::check::fail;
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
    pub keeping: &'a Keeping,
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
        keeping: &Keeping::default(),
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
        let mut visits = Visits::new(self, &inputs);
        let mut y = visits.forward(&sublayers[0], x.detach(), balance.as_deref_mut())?;
        for sublayer in &sublayers[1..] {
            y = visits.forward(sublayer, y.into_tensor(), balance.as_deref_mut())?;
        }
        visits.end_forward();
        match balance.filter(|balance| balance.probability_sums.is_some() && !visits.is_empty()) {
            Some(balance) => attach_with_balance(visits, name, y, &inputs, balance),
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

/// The routers' probability sums become a second output.
fn attach_with_balance(
    visits: Visits,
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
    let (shape, dtype, device) = (
        inputs[0].shape().clone(),
        inputs[0].dtype(),
        inputs[0].device().clone(),
    );
    let counted = balance.counted.clone();
    let mut outputs = attach_outputs(name, vec![y, sums], &tracked, move |incoming| {
        let dy = incoming[0]
            .clone()
            .map_or_else(|| Tensor::zeros(&shape, dtype, &device), Ok)?;
        let spread = |dsums: &Tensor| counted.broadcast_mul(&dsums.detach().unsqueeze(0)?);
        let dprobabilities = incoming[1].as_ref().map(spread).transpose()?;
        let all = visits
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
