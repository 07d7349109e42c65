//! A sublayer's two passes outside the graph.
//!
//! The backward pass recomputes the normed input and the gate's output. On a GPU the kernels of
//! their own gradients do that, since they have the inputs at hand.

use candle_core::{Context, Result, Tensor};

use super::common::{Sublayer, SublayerKind};
use super::packed::Packed;
use super::sequences::Sequences;
use crate::autograd::node::carries_gradient;
use crate::autograd::operator::{AffineInputs, Operator};
use crate::backend::output::Output;
#[cfg(hopper)]
use crate::kernels::gated_gemm;
use crate::kernels::linear::gemms::{GemmInputs, LinearGradInputs, PerParameter};
use crate::kernels::matmul::Operand;
use crate::kernels::norm::op::{Norm, NormOp};

/// What the backward pass needs beside the input.
pub(super) struct Saved {
    stats: Tensor,
    /// `qkv` after RoPE, or `gate_up`: the input projections' outputs side by side.
    projected: Tensor,
    /// Attention's output and log-sum-exp.
    attended: Option<(Tensor, Tensor)>,
    /// `x a^T` of the input projections' adapters.
    input_lora_hidden: Option<Tensor>,
    /// `x a^T` of the output projection's adapter.
    output_lora_hidden: Option<Tensor>,
}

pub(super) struct SublayerPass<'a> {
    pub sublayer: &'a Sublayer,
    pub x: &'a Tensor,
    pub sequences: Option<&'a Sequences>,
}

impl SublayerPass<'_> {
    pub fn forward(&self) -> Result<(Output, Saved)> {
        let (inner, saved) = self.up_to_output(None)?;
        let output = self.sublayer.output().params();
        let y = output.forward(&inner, saved.output_lora_hidden.as_ref(), Some(self.x))?;
        Ok((y, saved))
    }

    fn norm(&self) -> Result<NormOp> {
        let norm = &self.sublayer.norm;
        Norm::rms(norm.options()).of(self.x, Some(norm.weight()), None)
    }

    /// Returns the output projection's input. It packs the input projections unless it gets them
    /// `packed`.
    fn up_to_output(&self, packed: Option<&Packed>) -> Result<(Tensor, Saved)> {
        let (normed, stats) = self.norm()?.forward()?;
        let finish = |inner: Tensor, projected, attended, lora_hidden| {
            let saved = Saved {
                stats,
                projected,
                attended,
                input_lora_hidden: lora_hidden,
                output_lora_hidden: self.sublayer.output().params().lora_hidden(&inner)?,
            };
            Ok((inner, saved))
        };
        #[cfg(hopper)]
        if let SublayerKind::Gate(gate) = self.sublayer.kind
            && let [gate_proj, up_proj] = self.sublayer.inputs()
            && let Some((projected, inner)) =
                gated_gemm::forward(gate, &normed, [gate_proj.params(), up_proj.params()])?
        {
            return finish(inner, projected, None, None);
        }
        let packed = match packed {
            Some(packed) => packed,
            None => &Packed::new(self.sublayer.inputs())?,
        };
        let params = packed.params();
        let lora_hidden = packed.lora_hidden(&normed)?;
        let projected = params
            .forward(&normed, lora_hidden.as_ref(), None)?
            .into_tensor();
        drop(normed);
        match self.sublayer.kind {
            SublayerKind::Gate(gate) => finish(
                gate.packed_forward(&projected)?.into_tensor(),
                projected,
                None,
                lora_hidden,
            ),
            SublayerKind::Attention(heads) => {
                let (y, lse) = heads.forward(&projected, Sequences::required(self.sequences)?)?;
                finish(y.clone(), projected, Some((y, lse)), lora_hidden)
            }
        }
    }

    /// `dx`, and the gradients of the tracked [`Sublayer::parameters`]. Without `saved` it
    /// recomputes the forward pass first.
    pub fn backward(
        &self,
        dy: &Tensor,
        saved: Option<Saved>,
        needs_dx: bool,
    ) -> Result<(Option<Tensor>, Vec<Option<Tensor>>)> {
        let (sublayer, packed) = (self.sublayer, Packed::new(self.sublayer.inputs())?);
        let saved =
            saved.map_or_else(|| self.up_to_output(Some(&packed)).map(|made| made.1), Ok)?;
        let of_inputs = || {
            sublayer
                .inputs()
                .iter()
                .map(|layer| layer.params().needs_grad())
        };
        let norm_needs_grad = AffineInputs {
            x: needs_dx,
            weight: carries_gradient(sublayer.norm.weight()),
            bias: false,
        };
        let needs_dnormed = norm_needs_grad.x || norm_needs_grad.weight;
        let needs_dprojected =
            needs_dnormed || of_inputs().any(|needs_grad| needs_grad != PerParameter::default());

        let (dprojected, output_gradients) = self.through_inner(dy, &saved, needs_dprojected)?;
        let Saved {
            stats,
            input_lora_hidden,
            ..
        } = { saved };
        let (mut of_norm, mut gradients) = (AffineInputs::default(), Vec::new());
        gradients.resize_with(sublayer.inputs().len(), PerParameter::default);
        if let Some(dprojected) = dprojected {
            let dprojected = Operand::new(&dprojected, dprojected.dtype())?;
            let needs_dlora_hidden = of_inputs().any(|needs_grad| needs_grad.lora_a);
            let needs_normed =
                needs_dlora_hidden || of_inputs().any(|needs_grad| needs_grad.weight);
            let needs_grad = GemmInputs {
                x: needs_dnormed,
                lora_hidden: needs_dlora_hidden,
            };
            let GemmInputs {
                x: dnormed,
                lora_hidden: dlora_hidden,
            } = packed.input_gradients(&dprojected, dy, needs_grad)?;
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
            gradients = packed.parameter_gradients(LinearGradInputs {
                dy: &dprojected,
                x: normed.as_ref(),
                lora_hidden: input_lora_hidden.as_ref(),
                dlora_hidden: dlora_hidden.as_ref(),
            })?;
        }
        gradients.push(output_gradients);

        let mut flat = vec![of_norm.weight];
        for (layer, gradients) in sublayer.projections.iter().zip(gradients) {
            let pairs = <[_; 4]>::from(gradients)
                .into_iter()
                .zip(<[_; 4]>::from(layer.params().parameters()));
            flat.extend(pairs.filter_map(|(gradient, parameter)| parameter.map(|_| gradient)));
        }
        Ok((of_norm.x, flat))
    }

    /// The gradient of `saved.projected`, and those of the output projection.
    fn through_inner(
        &self,
        dy: &Tensor,
        saved: &Saved,
        needs_dprojected: bool,
    ) -> Result<(Option<Tensor>, PerParameter<Option<Tensor>>)> {
        let (output, operand) = (
            self.sublayer.output().params(),
            Operand::new(dy, dy.dtype())?,
        );
        let needs_grad = output.needs_grad();
        let output_gradients = |inner: Option<Tensor>, dlora_hidden: Option<Tensor>| {
            let passed = LinearGradInputs {
                dy: &operand,
                x: inner.as_ref(),
                lora_hidden: saved.output_lora_hidden.as_ref(),
                dlora_hidden: dlora_hidden.as_ref(),
            };
            output.parameter_gradients(passed, needs_grad)
        };
        let needs_inner = needs_grad.weight || needs_grad.lora_a;
        #[cfg(hopper)]
        if let (SublayerKind::Gate(gate), true) = (self.sublayer.kind, needs_dprojected)
            && let Some(fused) =
                gated_gemm::backward(gate, dy, output, &saved.projected, needs_inner)?
        {
            return Ok((Some(fused.dgate_up), output_gradients(fused.output, None)?));
        }
        let GemmInputs {
            x: dinner,
            lora_hidden: dlora_hidden,
        } = output.input_gradients(
            &operand,
            dy,
            GemmInputs {
                x: needs_dprojected,
                lora_hidden: needs_grad.lora_a,
            },
        )?;
        let (dprojected, inner) = match (self.sublayer.kind, dinner) {
            (SublayerKind::Gate(gate), Some(dinner)) => {
                let gradient = gate.packed_backward(&dinner, &saved.projected, needs_inner)?;
                (Some(gradient.dgate_up), gradient.output)
            }
            (SublayerKind::Gate(gate), None) => {
                let inner = needs_inner.then(|| gate.packed_forward(&saved.projected));
                (None, inner.transpose()?.map(Output::into_tensor))
            }
            (SublayerKind::Attention(heads), dinner) => {
                let (y, lse) = saved.attended.as_ref().context("nothing was attended to")?;
                let sequences = Sequences::required(self.sequences)?;
                let dprojected =
                    dinner.map(|dy| heads.backward(&dy, &saved.projected, y, lse, sequences));
                (dprojected.transpose()?, Some(y.clone()))
            }
        };
        Ok((dprojected, output_gradients(inner, dlora_hidden)?))
    }
}
