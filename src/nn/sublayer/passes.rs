//! A sublayer's two passes outside the graph.
//!
//! The backward pass makes the normed input, and a gate's product, again. On a GPU they come from the
//! kernels of their own gradients, which have their inputs at hand.

use candle_core::{Context, Result, Tensor};

use super::block::{Block, Core};
use super::packed::Packed;
use super::sequences::Sequences;
use crate::autograd::node::carries_gradient;
use crate::autograd::operator::Operator;
use crate::backend::output::Output;
#[cfg(hopper)]
use crate::kernels::gated_gemm;
use crate::kernels::linear::gemms::{GemmInputs, Passed, PerParameter};
use crate::kernels::matmul::Factor;
use crate::kernels::norm::op::{Norm, NormInputs, NormOp};

/// What the backward pass needs beside the input.
pub(super) struct Saved {
    stats: Tensor,
    /// The first projections' outputs side by side, after any rotation.
    wide: Tensor,
    /// Attention's output and log-sum-exp.
    attended: Option<(Tensor, Tensor)>,
    /// `x a^T` of the input projections' adapters.
    input_reduced: Option<Tensor>,
    /// `x a^T` of the output projection's adapter.
    output_reduced: Option<Tensor>,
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
        let y = output.forward(&inner, saved.output_reduced.as_ref(), Some(self.x))?;
        Ok((y, saved))
    }

    fn norm(&self) -> Result<NormOp> {
        let norm = &self.block.norm;
        Norm::rms(norm.options()).of(self.x, Some(norm.weight()), None)
    }

    /// With what the last projection reads. It packs the first ones unless it gets them.
    fn up_to_output(&self, packed: Option<&Packed>) -> Result<(Tensor, Saved)> {
        let (normed, stats) = self.norm()?.forward()?;
        let finish = |inner: Tensor, wide, attended, reduced| {
            let saved = Saved {
                stats,
                wide,
                attended,
                input_reduced: reduced,
                output_reduced: self.block.output().map().reduce(&inner)?,
            };
            Ok((inner, saved))
        };
        #[cfg(hopper)]
        if let Core::Gate(gate) = self.block.core
            && let [gate_proj, up_proj] = self.block.inputs()
            && let Some((wide, inner)) =
                gated_gemm::forward(gate, &normed, [gate_proj.map(), up_proj.map()])?
        {
            return finish(inner, wide, None, None);
        }
        let packed = match packed {
            Some(packed) => packed,
            None => &Packed::new(self.block.inputs())?,
        };
        let map = packed.map();
        let reduced = packed.reduce(&normed)?;
        let wide = map.forward(&normed, reduced.as_ref(), None)?.into_tensor();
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
        let of_inputs = || block.inputs().iter().map(|layer| layer.map().needs_grad());
        let norm_needs_grad = NormInputs {
            x: wants_dx,
            weight: carries_gradient(block.norm.weight()),
            bias: false,
        };
        let needs_dnormed = norm_needs_grad.x || norm_needs_grad.weight;
        let needs_dwide =
            needs_dnormed || of_inputs().any(|needs_grad| needs_grad != PerParameter::default());

        let (dwide, output_gradients) = self.through_core(dy, &saved, needs_dwide)?;
        let Saved {
            stats,
            input_reduced,
            ..
        } = { saved };
        let (mut of_norm, mut gradients) = (NormInputs::default(), Vec::new());
        gradients.resize_with(block.inputs().len(), PerParameter::default);
        if let Some(dwide) = dwide {
            let dwide = Factor::new(&dwide, dwide.dtype())?;
            let needs_dreduced = of_inputs().any(|needs_grad| needs_grad.lora_a);
            let needs_normed = needs_dreduced || of_inputs().any(|needs_grad| needs_grad.weight);
            let needs_grad = GemmInputs {
                x: needs_dnormed,
                reduced: needs_dreduced,
            };
            let GemmInputs {
                x: dnormed,
                reduced: dreduced,
            } = packed.input_gradients(&dwide, dy, needs_grad)?;
            let normed;
            (of_norm, normed) = match dnormed {
                Some(dnormed) => self.norm()?.backward_and_output(
                    &dnormed,
                    dy,
                    &stats,
                    norm_needs_grad,
                    needs_normed,
                )?,
                None if needs_normed => (of_norm, Some(self.norm()?.forward()?.0)),
                None => (of_norm, None),
            };
            gradients = packed.parameter_gradients(Passed {
                dy: &dwide,
                x: normed.as_ref(),
                reduced: input_reduced.as_ref(),
                dreduced: dreduced.as_ref(),
            })?;
        }
        gradients.push(output_gradients);

        let mut flat = vec![of_norm.weight];
        for (layer, gradients) in block.projections.iter().zip(gradients) {
            let pairs = <[_; 4]>::from(gradients)
                .into_iter()
                .zip(<[_; 4]>::from(layer.map().parameters()));
            flat.extend(pairs.filter_map(|(gradient, parameter)| parameter.map(|_| gradient)));
        }
        Ok((of_norm.x, flat))
    }

    /// The gradient of `saved.wide`, and those of the output projection.
    fn through_core(
        &self,
        dy: &Tensor,
        saved: &Saved,
        needs_dwide: bool,
    ) -> Result<(Option<Tensor>, PerParameter<Option<Tensor>>)> {
        let (output, factor) = (self.block.output().map(), Factor::new(dy, dy.dtype())?);
        let needs_grad = output.needs_grad();
        let output_gradients = |inner: Option<Tensor>, dreduced: Option<Tensor>| {
            let passed = Passed {
                dy: &factor,
                x: inner.as_ref(),
                reduced: saved.output_reduced.as_ref(),
                dreduced: dreduced.as_ref(),
            };
            output.parameter_gradients(passed, needs_grad)
        };
        let needs_inner = needs_grad.weight || needs_grad.lora_a;
        #[cfg(hopper)]
        if let (Core::Gate(gate), true) = (self.block.core, needs_dwide)
            && let Some(fused) = gated_gemm::backward(gate, dy, output, &saved.wide, needs_inner)?
        {
            return Ok((Some(fused.dgate_up), output_gradients(fused.output, None)?));
        }
        let GemmInputs {
            x: dinner,
            reduced: dreduced,
        } = output.input_gradients(
            &factor,
            dy,
            GemmInputs {
                x: needs_dwide,
                reduced: needs_grad.lora_a,
            },
        )?;
        let (dwide, inner) = match (self.block.core, dinner) {
            (Core::Gate(gate), Some(dinner)) => {
                let gradient = gate.packed_backward(&dinner, &saved.wide, needs_inner)?;
                (Some(gradient.dgate_up), gradient.output)
            }
            (Core::Gate(gate), None) => {
                let inner = needs_inner.then(|| gate.packed_forward(&saved.wide));
                (None, inner.transpose()?.map(Output::into_tensor))
            }
            (Core::Attention(heads), dinner) => {
                let (y, lse) = saved.attended.as_ref().context("nothing was attended to")?;
                let sequences = Sequences::required(self.sequences)?;
                let dwide = dinner.map(|dy| heads.backward(&dy, &saved.wide, y, lse, sequences));
                (dwide.transpose()?, Some(y.clone()))
            }
        };
        Ok((dwide, output_gradients(inner, dreduced)?))
    }
}
