//! A sublayer's two passes outside the graph.
//!
//! The backward pass makes the normed input, and a gate's product, again. On a GPU they come from the
//! kernels of their own gradients, which have their inputs at hand.

use candle_core::{Context, Result, Tensor};

use super::block::{Block, Core};
use super::packed::{Packed, PerParameter};
use super::sequences::Sequences;
use crate::autograd::node::carries_gradient;
use crate::backend::output::Output;
#[cfg(hopper)]
use crate::kernels::gated_gemm;
use crate::kernels::linear::gemms::Passed;
use crate::kernels::matmul::Factor;
use crate::kernels::norm::op::{Inputs, Norm};

/// What the backward pass needs beside the input.
pub(super) struct Saved {
    stats: Tensor,
    /// The first projections' outputs side by side, after any rotation.
    wide: Tensor,
    /// Attention's output and log-sum-exp.
    attended: Option<(Tensor, Tensor)>,
    /// `x a^T` of the first projections' adapters, and of the last one's.
    reduced: [Option<Tensor>; 2],
}

pub(super) struct Pass<'a> {
    pub block: &'a Block,
    pub x: &'a Tensor,
    pub sequences: Option<&'a Sequences>,
}

impl Pass<'_> {
    pub fn forward(&self) -> Result<(Output, Saved)> {
        let (inner, saved) = self.up_to_output(None)?;
        let output = self.block.output().map();
        let y = output.forward(&inner, saved.reduced[1].as_ref(), Some(self.x))?;
        Ok((y, saved))
    }

    fn norm(&self) -> (Norm, Inputs<'_>) {
        let norm = &self.block.norm;
        let inputs = Inputs::new(self.x, Some(norm.weight()), None);
        (Norm::rms(norm.options()), inputs)
    }

    /// With what the last projection reads. It packs the first ones unless it gets them.
    fn up_to_output(&self, packed: Option<&Packed>) -> Result<(Tensor, Saved)> {
        let (norm, inputs) = self.norm();
        let normed = norm.forward(inputs)?;
        let stats = normed.stats()?;
        let finish = |inner: Tensor, wide, attended, reduced| {
            let saved = Saved {
                stats,
                wide,
                attended,
                reduced: [reduced, self.block.output().map().reduce(&inner)?],
            };
            Ok((inner, saved))
        };
        #[cfg(hopper)]
        if let Core::Gate(gate) = self.block.core
            && let Some([wide, inner]) = gated_gemm::forward(gate, &normed.y, self.block.inputs())?
        {
            return finish(inner, wide, None, None);
        }
        let packed = match packed {
            Some(packed) => packed,
            None => &Packed::new(self.block.inputs())?,
        };
        let map = packed.map();
        let reduced = packed.reduce(&normed.y)?;
        let wide = map
            .forward(&normed.y, reduced.as_ref(), None)?
            .into_tensor();
        drop(normed);
        match self.block.core {
            Core::Gate(gate) => finish(
                gate.packed_forward(&wide)?.into_tensor(),
                wide,
                None,
                reduced,
            ),
            Core::Attention(heads) => {
                let (y, lse) = heads.forward(&wide, Sequences::required(self.sequences)?)?;
                finish(y.clone(), wide, Some((y, lse)), reduced)
            }
        }
    }

    /// `dx`, and the gradients of [`Block::parameters`] that are tracked. Without `saved` it computes
    /// that first.
    pub fn backward(
        &self,
        dy: &Tensor,
        saved: Option<Saved>,
        wants_dx: bool,
    ) -> Result<(Option<Tensor>, Vec<Option<Tensor>>)> {
        let (block, packed) = (self.block, Packed::new(self.block.inputs())?);
        let saved =
            saved.map_or_else(|| self.up_to_output(Some(&packed)).map(|made| made.1), Ok)?;
        let wanted: Vec<PerParameter<bool>> = (block.projections.iter())
            .map(|layer| layer.map().parameters())
            .map(|parameters| parameters.map(|p| p.is_some_and(carries_gradient)))
            .collect();
        let (&of_output, of_inputs) = wanted.split_last().context("there is no layer")?;
        let wants_dnorm = carries_gradient(block.norm.weight());
        let wants_dnormed = wants_dx || wants_dnorm;
        let wants_dwide = wants_dnormed || of_inputs.as_flattened().contains(&true);

        let (dwide, output_gradients) = self.through_core(dy, &saved, wants_dwide, of_output)?;
        let Saved { stats, reduced, .. } = { saved };
        let ([mut dx, mut dnorm], mut gradients) = ([None, None], Vec::new());
        gradients.resize_with(of_inputs.len(), Default::default);
        if let Some(dwide) = dwide {
            let dwide = Factor::new(&dwide, dwide.dtype())?;
            let any_wants = |kind: usize| of_inputs.iter().any(|wanted| wanted[kind]);
            let [dnormed, dreduced] =
                packed.input_gradients(&dwide, dy, [wants_dnormed, any_wants(2)])?;
            let wanted = [wants_dx, wants_dnorm, any_wants(0) || any_wants(2)];
            let (norm, inputs) = self.norm();
            let normed;
            [dx, dnorm, normed] = match dnormed {
                Some(dnormed) => {
                    let inputs = inputs.with_residual(Some(dy));
                    norm.backward_and_output(&dnormed, inputs, &stats, wanted)?
                }
                None if wanted[2] => [None, None, Some(norm.forward(inputs)?.y)],
                None => Default::default(),
            };
            let passed = Passed {
                dy: &dwide,
                x: normed.as_ref(),
                reduced: reduced[0].as_ref(),
                dreduced: dreduced.as_ref(),
            };
            gradients = packed.parameter_gradients(passed, of_inputs)?;
        }
        gradients.push(output_gradients);
        let present = (block.projections.iter()).flat_map(|layer| layer.map().parameters());
        let gradients = (gradients.into_iter().flatten().zip(present))
            .filter_map(|(gradient, parameter)| parameter.map(|_| gradient));
        Ok((dx, std::iter::once(dnorm).chain(gradients).collect()))
    }

    /// The gradient of `saved.wide`, and those of the last projection.
    fn through_core(
        &self,
        dy: &Tensor,
        saved: &Saved,
        wants_dwide: bool,
        wanted: PerParameter<bool>,
    ) -> Result<(Option<Tensor>, PerParameter<Option<Tensor>>)> {
        let (output, factor) = (self.block.output().map(), Factor::new(dy, dy.dtype())?);
        let finish = |[dwide, inner]: [Option<Tensor>; 2], dreduced: Option<Tensor>| {
            let passed = Passed {
                dy: &factor,
                x: inner.as_ref(),
                reduced: saved.reduced[1].as_ref(),
                dreduced: dreduced.as_ref(),
            };
            Ok((dwide, output.parameter_gradients(passed, wanted)?))
        };
        let needs_inner = wanted[0] || wanted[2];
        #[cfg(hopper)]
        if let (Core::Gate(gate), true) = (self.block.core, wants_dwide)
            && let Some(both) =
                gated_gemm::backward(gate, dy, self.block.output(), &saved.wide, needs_inner)?
        {
            return finish(both, None);
        }
        let [dinner, dreduced] = output.input_gradients(&factor, dy, [wants_dwide, wanted[2]])?;
        let both = match (self.block.core, dinner) {
            (Core::Gate(gate), Some(dinner)) => {
                gate.packed_backward(&dinner, &saved.wide, needs_inner)?
            }
            (Core::Gate(gate), None) => {
                let inner = needs_inner.then(|| gate.packed_forward(&saved.wide));
                [None, inner.transpose()?.map(Output::into_tensor)]
            }
            (Core::Attention(heads), dinner) => {
                let (y, lse) = saved.attended.as_ref().context("nothing was attended to")?;
                let sequences = Sequences::required(self.sequences)?;
                let dwide = dinner.map(|dy| heads.backward(&dy, &saved.wide, y, lse, sequences));
                [dwide.transpose()?, Some(y.clone())]
            }
        };
        finish(both, dreduced)
    }
}
