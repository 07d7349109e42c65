//! A sublayer's linear map: one layer, or several that share an input and run as one product.
//!
//! Sublayers reach weights and adapters through this alone, so it is where their formats are known.

use candle_core::{Context, D, Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::kind::Wanted;
#[cfg(hopper)]
use super::packed::Adapters;
use super::packed::Packed;
use super::passes::Gradients;
use crate::autograd::node::carries_gradient;
use crate::backend::check::fail;
use crate::backend::output::Output;
use crate::kernels::activation::op::{Gate, PackedGateGradient};
#[cfg(hopper)]
use crate::kernels::gated_gemm;
use crate::kernels::linear::gemms::{GemmInputs, LinearGradInputs};
use crate::kernels::matmul::Operand;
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
            check(name, layer.weight(), &[outputs, inputs])?;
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
        let &[hidden, inner] = layer.weight().dims() else {
            let got = format!("{:?}", layer.weight().dims());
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

    /// The layers' outputs side by side, and the adapters' `x a^T`, which the backward pass takes.
    pub fn forward(&self, x: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let (y, lora_hidden) = self.forward_last(x, Wanted::Alone)?;
        Ok((y.context("there is no output")?.into_tensor(), lora_hidden))
    }

    /// [`Self::forward`] of a sublayer's last projection.
    pub fn forward_last(
        &self,
        x: &Tensor,
        wanted: Wanted,
    ) -> Result<(Option<Output>, Option<Tensor>)> {
        let packed = Packed::new(&self.layers)?;
        let lora_hidden = packed.adapters.hidden(x)?;
        let y =
            wanted.make(|residual| packed.params().forward(x, lora_hidden.as_ref(), residual))?;
        Ok((y, lora_hidden))
    }

    /// `dx` if it is needed, and the rest of the pass, which needs the input.
    pub fn backward(
        &self,
        dy: &Tensor,
        lora_hidden: Option<Tensor>,
        needs_dx: bool,
    ) -> Result<(Option<Tensor>, UnfinishedBackward<'_>)> {
        let (packed, operand) = (Packed::new(&self.layers)?, Operand::new(dy, dy.dtype())?);
        let needs_grad = GemmInputs {
            x: needs_dx,
            lora_hidden: self
                .layers
                .iter()
                .any(|layer| layer.params().needs_grad().lora_a),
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
    pub fn forward_gated(&self, gate: Gate, x: &Tensor) -> Result<Gated> {
        #[cfg(hopper)]
        if let Some(gated) = self.gate_in_epilogue(gate, x)? {
            return Ok(gated);
        }
        let (gate_up, lora_hidden) = self.forward(x)?;
        Ok(Gated {
            inner: gate.packed_forward(&gate_up)?.into_tensor(),
            gate_up,
            lora_hidden,
        })
    }

    /// For a down projection: [`Self::backward`], and then the gate's, which recomputes the input.
    pub fn backward_gated(
        &self,
        gate: Gate,
        dy: &Tensor,
        gate_up: &Tensor,
        lora_hidden: Option<Tensor>,
    ) -> Result<(PackedGateGradient, UnfinishedBackward<'_>)> {
        #[cfg(hopper)]
        if let Some(both) = self.gate_gradient_in_epilogue(gate, dy, gate_up, &lora_hidden)? {
            return Ok(both);
        }
        let (dinner, rest) = self.backward(dy, lora_hidden, true)?;
        let dinner = dinner.context("a gradient is missing")?;
        Ok((
            gate.packed_backward(&dinner, gate_up, self.reads_input())?,
            rest,
        ))
    }
}

/// Hopper's kernels, which have the gate in their epilogue. Both give `None` where they do not apply.
#[cfg(hopper)]
impl Projection {
    fn gate_in_epilogue(&self, gate: Gate, x: &Tensor) -> Result<Option<Gated>> {
        let weights = match &self.layers[..] {
            [fused] => fused.weight().detach().chunk(2, 0)?,
            apart => apart.iter().map(|layer| layer.weight().clone()).collect(),
        };
        let rank = self
            .layers
            .iter()
            .filter_map(|layer| Some(layer.lora()?.rank()))
            .sum();
        let has_bias = self.layers.iter().any(|layer| layer.bias().is_some());
        if has_bias || !gated_gemm::applies(x, weights[0].dim(0)?, rank)? {
            return Ok(None);
        }
        let adapters = Adapters::new(&self.layers)?;
        let (lora_hidden, ups) = (adapters.hidden(x)?, adapters.scaled_b(x.dtype())?);
        let ups = ups.map(|b| b.chunk(2, 0)).transpose()?;
        let (gate_up, inner) = gated_gemm::forward(
            gate,
            (x, &weights),
            lora_hidden.as_ref().zip(ups.as_deref()),
        )?;
        Ok(Some(Gated {
            gate_up,
            inner,
            lora_hidden,
        }))
    }

    /// A dropout mask lies between an adapter's product and the sum, so it rules the kernel out.
    fn gate_gradient_in_epilogue(
        &self,
        gate: Gate,
        dy: &Tensor,
        gate_up: &Tensor,
        lora_hidden: &Option<Tensor>,
    ) -> Result<Option<(PackedGateGradient, UnfinishedBackward<'_>)>> {
        let (weight, lora) = (self.layers[0].weight(), self.layers[0].lora());
        let rank = lora.map_or(0, |lora| lora.rank());
        if lora.is_some_and(|lora| lora.has_mask())
            || !gated_gemm::applies(dy, weight.dim(1)?, rank)?
        {
            return Ok(None);
        }
        let (packed, operand) = (Packed::new(&self.layers)?, Operand::new(dy, dy.dtype())?);
        let only_adapter = GemmInputs {
            x: false,
            lora_hidden: true,
        };
        let dlora_hidden = packed
            .input_gradients(&operand, dy, only_adapter)?
            .lora_hidden;
        let adapter = dlora_hidden
            .as_ref()
            .zip(lora.map(|lora| std::slice::from_ref(lora.a())));
        let layer = (dy, std::slice::from_ref(weight));
        let gradient = gated_gemm::backward(gate, layer, adapter, gate_up, self.reads_input())?;
        let lora_hidden = lora_hidden.clone();
        Ok(Some((
            gradient,
            UnfinishedBackward {
                packed,
                dy: operand,
                lora_hidden,
                dlora_hidden,
            },
        )))
    }
}

pub(super) struct Gated {
    pub gate_up: Tensor,
    /// The gate's output.
    pub inner: Tensor,
    pub lora_hidden: Option<Tensor>,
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
