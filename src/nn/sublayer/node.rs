//! Any number of sublayers in a row, as one node of the graph.

use std::sync::Mutex;

use candle_core::{Context, Result, Tensor};

use super::common::Sublayer;
use super::passes::{Saved, SublayerPass};
use super::sequences::Sequences;
use crate::autograd::dispatch::{keeps_graph_of_gradients, lacks_kernel};
use crate::autograd::node::{attach_many, carries_gradient};
use crate::backend::lock;
use crate::backend::output::Output;

/// A sublayer that a gradient passes through, or ends in.
struct Visit {
    sublayer: Sublayer,
    x: Tensor,
    /// The first backward pass frees the activations, and any later one recomputes them.
    saved: Mutex<Option<Saved>>,
}

pub(super) fn apply(
    sublayers: &[Sublayer],
    x: &Tensor,
    sequences: Option<&Sequences>,
) -> Result<Tensor> {
    let Some(last) = sublayers.last() else {
        return Ok(x.clone());
    };
    sublayers
        .iter()
        .try_for_each(|sublayer| sublayer.check(x))?;
    let name = last.kind.name();
    let takes_reference = lacks_kernel(x)
        || keeps_graph_of_gradients()
        || sequences.is_some_and(Sequences::is_tracked);
    if takes_reference && x.elem_count() > 0 {
        let apply = |x: Tensor, sublayer: &Sublayer| sublayer.reference(&x, sequences, None);
        return sublayers.iter().try_fold(x.clone(), apply);
    }
    let sublayers = sublayers
        .iter()
        .map(Sublayer::for_call)
        .collect::<Result<Vec<_>>>()?;
    let parameters = sublayers.iter().flat_map(Sublayer::parameters);
    let inputs: Vec<&Tensor> = std::iter::once(x).chain(parameters).collect();
    if x.elem_count() == 0 {
        let shapes: Vec<Tensor> = inputs.iter().map(|input| input.detach()).collect();
        return attach_many(name, Output::zeros_like(x)?, &inputs, move |_, _| {
            let zeros = shapes.iter().map(|input| input.zeros_like().map(Some));
            zeros.collect()
        });
    }

    let (mut visits, mut is_tracked) = (Vec::new(), carries_gradient(x));
    let mut run = |sublayer: &Sublayer, x: Tensor| -> Result<Output> {
        let (y, saved) = SublayerPass {
            sublayer,
            x: &x,
            sequences,
        }
        .forward()?;
        is_tracked = is_tracked || sublayer.parameters().any(carries_gradient);
        if is_tracked {
            visits.push(Visit {
                sublayer: sublayer.clone(),
                x,
                saved: Mutex::new((!sublayer.checkpointing).then_some(saved)),
            });
        }
        Ok(y)
    };
    let mut y = run(&sublayers[0], x.detach())?;
    for sublayer in &sublayers[1..] {
        y = run(sublayer, y.into_tensor())?;
    }
    let sequences = sequences.cloned();
    attach_many(name, y, &inputs, move |dy, needs_grad| {
        backward(&visits, sequences.as_ref(), dy, needs_grad)
    })
}

/// `needs_grad` is for the input, then for every sublayer's parameters.
fn backward(
    visits: &[Visit],
    sequences: Option<&Sequences>,
    dy: &Tensor,
    needs_grad: &[bool],
) -> Result<Vec<Option<Tensor>>> {
    let (&needs_dx, of_parameters) = needs_grad.split_first().context("there is no input")?;
    let (mut dx, mut reversed) = (Some(dy.detach().contiguous()?), Vec::new());
    for (index, Visit { sublayer, x, saved }) in visits.iter().enumerate().rev() {
        let (dy, saved) = (dx.context("a gradient is missing")?, lock(saved).take());
        let pass = SublayerPass {
            sublayer,
            x,
            sequences,
        };
        let gradients;
        (dx, gradients) = pass.backward(&dy, saved, index > 0 || needs_dx)?;
        reversed.extend(gradients.into_iter().rev());
    }
    reversed.resize(of_parameters.len(), None);
    Ok(std::iter::once(dx)
        .chain(reversed.into_iter().rev())
        .collect())
}
