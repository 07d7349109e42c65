//! The gated MLP as a kind of sublayer: its reference, and its two passes.
//!
//! The backward pass recomputes the gate's output.

use std::sync::Arc;

use candle_core::{Context, D, DType, Result, Tensor};

use super::NAME;
use crate::autograd::node::carries_gradient;
use crate::autograd::operator::Operator;
use crate::backend::output::Output;
use crate::kernels::activation::op::Gate;
use crate::kernels::linear::gemms;
use crate::kernels::nf4::Nf4Weight;
use crate::kernels::poly_norm::op::{PolyNormInputs, PolyNormOp};
use crate::nn::poly_norm::PolyNorm;
use crate::nn::sublayer::kind::{Backward, Call, SublayerKind, Wanted};
use crate::nn::sublayer::passes::BackwardPass;
use crate::nn::sublayer::projection::{Gated, Projection};

#[derive(Clone, Debug)]
pub(in crate::nn::sublayer) struct Mlp {
    pub(super) gate_up: Projection,
    pub(super) gating: Gating,
    pub(super) down: Projection,
    /// The width of the gate.
    pub(super) inner: usize,
    pub(super) chunk_tokens: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Gating {
    Elementwise(Gate),
    PolyNorm(PolyNorm),
}

struct Saved {
    of_gate_up: gemms::Saved,
    gate_up: Tensor,
    of_down: gemms::Saved,
}

impl SublayerKind for Mlp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn parameters(&self) -> Vec<(&'static str, &Tensor)> {
        let mut all: Vec<_> = self
            .gate_up
            .parameters()
            .chain(self.down.parameters())
            .collect();
        if let Gating::PolyNorm(poly) = &self.gating {
            all.extend([poly.weight(), poly.bias()].map(|parameter| ("poly_norm", parameter)));
        }
        all
    }

    fn nf4(&self) -> Vec<&Arc<Nf4Weight>> {
        self.gate_up.nf4().chain(self.down.nf4()).collect()
    }

    fn chunk_tokens(&self, dtype: DType) -> Option<usize> {
        /// What a chunk's gate may take: its two inputs, their gradients, and its output.
        const BYTES: usize = 640_000_000;
        let tokens = (BYTES / (5 * self.inner * dtype.size_in_bytes()) / 1024).max(2) * 1024;
        // Each chunk adds to f32 copies of the weights' gradients, which pays only for long ones.
        let weights = [self.gate_up.weights(), self.down.weights()].concat();
        let least = match weights.iter().any(carries_gradient) {
            true => 16 * weights[0].dims()[1],
            false => 0,
        };
        self.chunk_tokens.or(Some(tokens.max(least)))
    }

    fn for_call(&self) -> Result<Arc<dyn SublayerKind>> {
        Ok(Arc::new(Self {
            gate_up: self.gate_up.for_call()?,
            gating: self.gating.clone(),
            down: self.down.for_call()?,
            ..*self
        }))
    }

    fn reference(&self, normed: &Tensor, _: &mut Call) -> Result<Tensor> {
        let [gate, up] = self.gate_up.reference(normed, [self.inner; 2])?;
        let inner = match &self.gating {
            Gating::Elementwise(function) => function.apply(&gate, &up)?,
            Gating::PolyNorm(poly) => poly.forward_mul(&gate, &up)?,
        };
        let [y] = self.down.reference(&inner, [normed.dim(D::Minus1)?])?;
        Ok(y)
    }

    fn forward(
        self: Arc<Self>,
        normed: Tensor,
        wanted: Wanted,
        call: &mut Call,
    ) -> Result<(Option<Output>, Backward)> {
        let scale = call.normed_scale.clone();
        if let Gating::Elementwise(gate) = self.gating
            && let Some(options) = self.fuses_gate_in_fp8(&normed)?
        {
            return self.forward_fp8((gate, options), (normed, scale), wanted);
        }
        let Gated {
            gate_up,
            inner,
            saved: of_gate_up,
        } = match &self.gating {
            Gating::Elementwise(gate) => self.gate_up.forward_gated(*gate, &normed, scale)?,
            Gating::PolyNorm(poly) => {
                let (gate_up, saved) = self.gate_up.forward(&normed, scale)?;
                Gated {
                    inner: poly_norm_of(poly, &gate_up)?.forward()?.0,
                    gate_up,
                    saved,
                }
            }
        };
        drop(normed);
        let (y, of_down) = self.down.forward_last(&inner, None, wanted)?;
        let saved = Saved {
            of_gate_up,
            gate_up,
            of_down,
        };
        Ok((y, Box::new(move |dy, pass| self.backward(dy, saved, pass))))
    }
}

fn poly_norm_of(poly: &PolyNorm, gate_up: &Tensor) -> Result<PolyNormOp> {
    PolyNormOp::packed(gate_up, poly.weight(), poly.bias(), poly.eps())
}

impl Mlp {
    fn backward(&self, dy: &Tensor, saved: Saved, pass: &mut BackwardPass) -> Result<()> {
        let Saved {
            of_gate_up,
            gate_up,
            of_down,
        } = saved;
        let of_down = of_down.with_gradient_scale(pass.doutput_scale.take());
        let needs_dgate_up = pass.needs_dnormed() || self.gate_up.is_trained();
        let (dgate_up, inner, rest) = match &self.gating {
            Gating::Elementwise(gate) if needs_dgate_up => {
                let (of_gate, rest) = self.down.backward_gated(*gate, dy, &gate_up, of_down)?;
                (Some(of_gate.dgate_up), of_gate.output, rest)
            }
            Gating::Elementwise(gate) => {
                let inner = gate.packed_forward(&gate_up)?.into_tensor();
                (None, Some(inner), self.down.backward(dy, of_down, false)?.1)
            }
            Gating::PolyNorm(poly) => {
                let (dinner, rest) = self.down.backward(dy, of_down, true)?;
                let op = poly_norm_of(poly, &gate_up)?;
                let (inner, stats) = op.clone().forward()?;
                let [weight, bias] = [poly.weight(), poly.bias()].map(carries_gradient);
                let needs_grad = PolyNormInputs {
                    x: true,
                    up: true,
                    weight,
                    bias,
                };
                let of_gate = op.backward(
                    &dinner.context("a gradient is missing")?,
                    &stats,
                    needs_grad,
                )?;
                pass.gradients.give(poly.weight(), of_gate.weight);
                pass.gradients.give(poly.bias(), of_gate.bias);
                (of_gate.x.filter(|_| needs_dgate_up), Some(inner), rest)
            }
        };
        drop(gate_up);
        rest.finish(inner.as_ref(), &mut pass.gradients)?;
        drop(inner);
        match dgate_up {
            Some(dgate_up) => pass.through_input(&self.gate_up, &dgate_up, of_gate_up),
            None => Ok(()),
        }
    }
}
