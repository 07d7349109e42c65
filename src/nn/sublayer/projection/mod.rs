//! A sublayer's linear map: one layer, or several that share an input and run as one product.
//!
//! Sublayers reach weights and adapters through this alone, so it is where their formats are known.

#[cfg(hopper)]
mod gated_gemm;

use std::sync::Arc;

use candle_core::{Context, D, Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::kind::Wanted;
use super::packed::Packed;
use super::passes::Gradients;
use crate::autograd::autocast::Fp8Options;
use crate::autograd::mode::Mode;
use crate::autograd::node::carries_gradient;
use crate::backend::check::fail;
use crate::backend::output::Output;
use crate::kernels::activation::op::{Gate, PackedGateGradient};
use crate::kernels::fp8::operands::{Fp8Operands, applying};
use crate::kernels::fp8::{Quantised, Request};
use crate::kernels::linear::gemms::{GemmInputs, LinearGradInputs, Saved};
use crate::kernels::matmul::Operand;
use crate::kernels::nf4::Nf4Weight;
use crate::nn::builder::really_contains;
use crate::nn::linear::{Linear, linear_b};

#[derive(Clone, Debug)]
pub(super) struct Projection {
    names: Vec<&'static str>,
    layers: Vec<Linear>,
}

/// The names of a projection's layers in a checkpoint, each with the width of its output.
pub(super) type Parts<'a> = &'a [(&'static str, usize)];

/// Fails if the checkpoint has a tensor that the `sublayer` would not use.
pub(super) fn refuse(sublayer: &str, vb: &VarBuilder, name: &str) -> Result<()> {
    if !really_contains(vb, name) {
        return Ok(());
    }
    let got = format!("{}.{name} too", vb.prefix());
    fail(
        sublayer,
        "the checkpoint",
        "have only what the configuration describes",
        got,
    )
}

pub(super) fn check_widths(sublayer: &str, hidden: usize, inner: usize) -> Result<()> {
    if hidden > 0 && inner > 0 {
        return Ok(());
    }
    fail(
        sublayer,
        "the outer and inner widths",
        "be at least 1",
        format!("{hidden} and {inner}"),
    )
}

impl Projection {
    /// The layers under `vb`. One whose bias would be left behind is an error.
    pub fn load(
        sublayer: &str,
        inputs: usize,
        parts: Parts,
        bias: bool,
        vb: &VarBuilder,
    ) -> Result<Vec<Linear>> {
        let load = |&(name, outputs): &(&str, usize)| {
            if !bias {
                refuse(sublayer, &vb.pp(name), "bias")?;
            }
            linear_b(inputs, outputs, bias, vb.pp(name))
        };
        parts.iter().map(load).collect()
    }

    pub fn new(sublayer: &str, inputs: usize, parts: Parts, layers: Vec<Linear>) -> Result<Self> {
        for (layer, &(name, outputs)) in layers.iter().zip(parts) {
            let check = |argument: &str, tensor: &Tensor, dims: &[usize]| match tensor.dims() {
                got if got == dims => Ok(()),
                got => fail(
                    sublayer,
                    argument,
                    format!("have shape {dims:?}"),
                    format!("{got:?}"),
                ),
            };
            check(name, layer.like_weight(), &[outputs, inputs])?;
            if let Some(bias) = layer.bias() {
                check(&format!("the bias of {name}"), bias, &[outputs])?;
            }
            if layer.lora().is_some_and(|lora| lora.rank() == 0) {
                return fail(sublayer, name, "have an adapter of rank 1 or more", 0);
            }
        }
        Ok(Self {
            names: parts.iter().map(|part| part.0).collect(),
            layers,
        })
    }

    /// A sublayer's last projection, with the sublayer's outer and inner widths, which it decides.
    pub fn last(sublayer: &str, name: &'static str, layer: Linear) -> Result<(Self, [usize; 2])> {
        let &[hidden, inner] = layer.like_weight().dims() else {
            let got = format!("{:?}", layer.like_weight().dims());
            return fail(sublayer, name, "have shape [outputs, inputs]", got);
        };
        check_widths(sublayer, hidden, inner)?;
        Ok((
            Self::new(sublayer, inner, &[(name, hidden)], vec![layer])?,
            [hidden, inner],
        ))
    }

    pub fn parameters(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        let named = self.names.iter().zip(&self.layers);
        named.flat_map(|(&name, layer)| layer.params().tensors().map(move |tensor| (name, tensor)))
    }

    pub fn is_trained(&self) -> bool {
        self.parameters()
            .any(|(_, parameter)| carries_gradient(parameter))
    }

    /// Whether a parameter's gradient is computed from the input.
    pub fn reads_input(&self) -> bool {
        let mut needs = self.layers.iter().map(|layer| layer.params().needs_grad());
        needs.any(|needs_grad| needs_grad.weight || needs_grad.lora_a)
    }

    pub fn for_call(&self) -> Result<Self> {
        let layers = self
            .layers
            .iter()
            .map(Linear::for_call)
            .collect::<Result<_>>()?;
        Ok(Self {
            names: self.names.clone(),
            layers,
        })
    }

    pub fn nf4(&self) -> impl Iterator<Item = &Arc<Nf4Weight>> {
        self.layers.iter().filter_map(Linear::nf4)
    }

    /// Those of quantised layers only stand in.
    pub fn weights(&self) -> Vec<Tensor> {
        self.layers
            .iter()
            .map(|layer| layer.like_weight().clone())
            .collect()
    }

    pub fn has_only_weights(&self) -> bool {
        self.parameters().count() == self.layers.len()
    }

    /// The options, if it multiplies an input with the rows of `like` in FP8.
    pub fn fp8_for(&self, like: &Tensor) -> Result<Option<Fp8Options>> {
        match Mode::current().fp8 {
            None => Ok(None),
            _ if self.nf4().next().is_some() => Ok(None),
            options => applying(options, like, &self.weights()),
        }
    }

    /// The outputs of these `widths`, in the graph. They are the layers' own, or parts of the only one's.
    pub fn reference<const N: usize>(&self, x: &Tensor, widths: [usize; N]) -> Result<[Tensor; N]> {
        let mut outputs = self
            .layers
            .iter()
            .map(|layer| layer.forward(x))
            .collect::<Result<Vec<_>>>()?;
        if outputs.len() < N {
            let part = |i: usize| outputs[0].narrow(D::Minus1, widths[..i].iter().sum(), widths[i]);
            outputs = (0..N).map(part).collect::<Result<_>>()?;
        }
        Ok(std::array::from_fn(|i| outputs[i].clone()))
    }

    /// The layers' outputs side by side, and what the backward pass takes. `scale` is that of `x` in FP8,
    /// if it is known.
    pub fn forward(&self, x: &Tensor, scale: Option<Tensor>) -> Result<(Tensor, Saved)> {
        let (y, saved) = self.forward_last(x, scale, Wanted::Alone)?;
        Ok((y.context("there is no output")?.into_tensor(), saved))
    }

    /// [`Self::forward`] of a sublayer's last projection. No FP8 copy of `x` is kept, since the backward
    /// pass has `x` itself for nothing.
    pub fn forward_last(
        &self,
        x: &Tensor,
        scale: Option<Tensor>,
        wanted: Wanted,
    ) -> Result<(Option<Output>, Saved)> {
        let in_fp8 = |options| {
            let x = Quantised::new(
                std::slice::from_ref(x),
                Request::e4m3(wanted.is_anything(), false).with_scale(scale),
            )?;
            Fp8Operands::new(x, &self.weights(), options, wanted.is_anything())
        };
        let packed = Packed::new(&self.layers, self.fp8_for(x)?.map(in_fp8).transpose()?)?;
        let lora_hidden = packed.adapters.hidden(x)?;
        let y =
            wanted.make(|residual| packed.params().forward(x, lora_hidden.as_ref(), residual))?;
        let fp8 = packed.fp8.map(Fp8Operands::saved);
        Ok((y, Saved { lora_hidden, fp8 }))
    }

    /// `dx` if it is needed, and the rest of the pass, which needs the input.
    pub fn backward(
        &self,
        dy: &Tensor,
        Saved { lora_hidden, fp8 }: Saved,
        needs_dx: bool,
    ) -> Result<(Option<Tensor>, UnfinishedBackward<'_>)> {
        let needs = || self.layers.iter().map(|layer| layer.params().needs_grad());
        let fp8 = fp8.map(|fp8| fp8.with_gradient(dy, needs_dx, needs().any(|needs| needs.weight)));
        let (packed, operand) = (
            Packed::new(&self.layers, fp8.transpose()?)?,
            Operand::new(dy, dy.dtype())?,
        );
        let needs_grad = GemmInputs {
            x: needs_dx,
            lora_hidden: needs().any(|needs| needs.lora_a),
        };
        let GemmInputs {
            x: dx,
            lora_hidden: dlora_hidden,
        } = packed.input_gradients(&operand, dy, needs_grad)?;
        Ok((
            dx,
            UnfinishedBackward {
                packed,
                dy: operand,
                lora_hidden,
                dlora_hidden,
            },
        ))
    }

    /// For a gate's and an up projection: [`Self::forward`], and then the gate.
    pub fn forward_gated(&self, gate: Gate, x: &Tensor, scale: Option<Tensor>) -> Result<Gated> {
        #[cfg(hopper)]
        if let Some(gated) = self.gate_in_epilogue(gate, x)? {
            return Ok(gated);
        }
        let (gate_up, saved) = self.forward(x, scale)?;
        Ok(Gated {
            inner: gate.packed_forward(&gate_up)?.into_tensor(),
            gate_up,
            saved,
        })
    }

    /// For a down projection: [`Self::backward`], and then the gate's, which recomputes the input.
    pub fn backward_gated(
        &self,
        gate: Gate,
        dy: &Tensor,
        gate_up: &Tensor,
        saved: Saved,
    ) -> Result<(PackedGateGradient, UnfinishedBackward<'_>)> {
        #[cfg(hopper)]
        if let Some(both) = self.gate_gradient_in_epilogue(gate, dy, gate_up, &saved)? {
            return Ok(both);
        }
        let (dinner, rest) = self.backward(dy, saved, true)?;
        let dinner = dinner.context("a gradient is missing")?;
        Ok((
            gate.packed_backward(&dinner, gate_up, self.reads_input())?,
            rest,
        ))
    }
}

pub(super) struct Gated {
    pub gate_up: Tensor,
    /// The gate's output.
    pub inner: Tensor,
    pub saved: Saved,
}

/// A projection's backward pass without its parameters' gradients. Those wait for its input, which the
/// kernel of the next gradient recomputes.
pub(super) struct UnfinishedBackward<'a> {
    packed: Packed<'a>,
    dy: Operand,
    lora_hidden: Option<Tensor>,
    dlora_hidden: Option<Tensor>,
}

impl UnfinishedBackward<'_> {
    /// `x` must be there if the projection [reads it](Projection::reads_input).
    pub fn finish(self, x: Option<&Tensor>, gradients: &mut Gradients) -> Result<()> {
        let passed = LinearGradInputs {
            dy: &self.dy,
            x,
            lora_hidden: self.lora_hidden.as_ref(),
            dlora_hidden: self.dlora_hidden.as_ref(),
        };
        self.packed.parameter_gradients(passed, gradients)
    }
}
