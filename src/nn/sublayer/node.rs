//! Any number of sublayers in a row, as one node of the graph.

use std::sync::Mutex;

use candle_core::{Context, Result, Tensor};

use super::block::Block;
use super::passes::{Pass, Saved};
use super::sequences::Sequences;
use crate::autograd::dispatch::{keeps_graph_of_gradients, lacks_kernel};
use crate::autograd::node::{attach_many, carries_gradient};
use crate::backend::lock;
use crate::backend::output::Output;

/// A sublayer that a gradient passes through, or ends in.
struct Visit {
    block: Block,
    x: Tensor,
    /// The first backward pass frees it, and any later one computes it again.
    saved: Mutex<Option<Saved>>,
}

pub(super) fn apply(blocks: &[Block], x: &Tensor, sequences: Option<&Sequences>) -> Result<Tensor> {
    let Some(last) = blocks.last() else {
        return Ok(x.clone());
    };
    blocks.iter().try_for_each(|block| block.check(x))?;
    let name = last.core.name();
    let is_composed = lacks_kernel(x)
        || keeps_graph_of_gradients()
        || sequences.is_some_and(Sequences::is_tracked);
    if is_composed && x.elem_count() > 0 {
        let apply = |x: Tensor, block: &Block| block.composed(&x, sequences, None);
        return blocks.iter().try_fold(x.clone(), apply);
    }
    let blocks = blocks
        .iter()
        .map(Block::for_call)
        .collect::<Result<Vec<_>>>()?;
    let parameters = blocks.iter().flat_map(Block::parameters);
    let inputs: Vec<&Tensor> = std::iter::once(x).chain(parameters).collect();
    if x.elem_count() == 0 {
        let shapes: Vec<Tensor> = inputs.iter().map(|input| input.detach()).collect();
        return attach_many(name, Output::zeros_like(x)?, &inputs, move |_, _, _| {
            let zeros = shapes.iter().map(|input| input.zeros_like().map(Some));
            zeros.collect()
        });
    }

    let (mut visits, mut is_tracked) = (Vec::new(), carries_gradient(x));
    let mut run = |block: &Block, x: Tensor| -> Result<Output> {
        let (y, saved) = Pass {
            block,
            x: &x,
            sequences,
        }
        .forward()?;
        is_tracked = is_tracked || block.parameters().any(carries_gradient);
        if is_tracked {
            visits.push(Visit {
                block: block.clone(),
                x,
                saved: Mutex::new((!block.checkpointing).then_some(saved)),
            });
        }
        Ok(y)
    };
    let mut y = run(&blocks[0], x.detach())?;
    for block in &blocks[1..] {
        y = run(block, y.into_tensor())?;
    }
    let sequences = sequences.cloned();
    attach_many(name, y, &inputs, move |dy, _, wanted| {
        backward(&visits, sequences.as_ref(), dy, wanted)
    })
}

/// `wanted` is for the input, then for every sublayer's parameters.
fn backward(
    visits: &[Visit],
    sequences: Option<&Sequences>,
    dy: &Tensor,
    wanted: &[bool],
) -> Result<Vec<Option<Tensor>>> {
    let (&needs_dx, of_parameters) = wanted.split_first().context("there is no input")?;
    let (mut dx, mut reversed) = (Some(dy.detach().contiguous()?), Vec::new());
    for (index, Visit { block, x, saved }) in visits.iter().enumerate().rev() {
        let (dy, saved) = (dx.context("a gradient is missing")?, lock(saved).take());
        let pass = Pass {
            block,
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
