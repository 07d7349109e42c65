//! Checks and dispatch of a linear layer, with or without an adapter.

use candle_core::{Context, Result, Tensor};

use super::gemms::{GemmInputs, LinearGradInputs, LinearParams, PerParameter, dims_with};
use super::lora::Lora;
use super::reference;
use crate::autograd::dispatch::has_kernel;
use crate::autograd::mode::is_tracked;
use crate::autograd::operator::{Operator, per_input};
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::kernels::matmul::Operand;

per_input!(LinearInputs {
    x,
    weight,
    bias,
    lora_a,
    lora_b
});

#[derive(Clone)]
pub(crate) struct LinearOp {
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    lora: Option<Lora>,
}

impl LinearOp {
    pub fn new(
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        lora: Option<&Lora>,
    ) -> Result<Self> {
        let op = Self {
            x: x.clone(),
            weight: weight.clone(),
            bias: bias.cloned(),
            lora: lora.cloned(),
        };
        let check = Check::new(op.name(), "x", x, 1)?;
        let inputs = x.dims()[x.rank() - 1];
        let &[outputs, _] = weight.dims() else {
            let expected = format!("have shape [outputs, {inputs}]");
            return check.fail("weight", expected, format!("{:?}", weight.dims()));
        };
        check.parameter("weight", Some(weight), &[outputs, inputs])?;
        check.parameter("bias", bias, &[outputs])?;
        if let Some(lora) = lora {
            check.parameter("a", Some(lora.a()), &[lora.rank(), inputs])?;
            check.parameter("b", Some(lora.b()), &[outputs, lora.rank()])?;
        }
        Ok(op)
    }

    /// Gives the adapter this call's dropout mask, or leaves it out if adapters are switched off.
    pub fn for_call(self) -> Result<Self> {
        let lora = self
            .lora
            .as_ref()
            .map(Lora::for_call)
            .transpose()?
            .flatten();
        Ok(Self { lora, ..self })
    }

    /// The output and `x a^T`, outside the graph.
    pub(super) fn forward_with_lora(&self) -> Result<(Tensor, Tensor)> {
        if let Some(p) = self.lora.as_ref().map(Lora::dropout).filter(|&p| p > 0.0) {
            return self
                .check()
                .fail("lora", "have no dropout outside the graph", p);
        }
        let (y, lora_hidden) = self.launch(true)?;
        Ok((y.into_tensor(), lora_hidden.context("there is no adapter")?))
    }

    pub(super) fn backward(
        &self,
        dy: &Tensor,
        lora_hidden: Option<&Tensor>,
        needs_grad: LinearInputs<bool>,
    ) -> Result<LinearInputs<Option<Tensor>>> {
        let (x, params, check) = (&self.x, self.params(), self.check());
        check.like_x_but_shaped("dy", dy, &dims_with(x, self.weight.dim(0)?))?;
        if let Some((lora, lora_hidden)) = params.lora.zip(lora_hidden) {
            check.like_x_but_shaped("reduced", lora_hidden, &dims_with(x, lora.rank()))?;
        }
        let dy = Operand::new(dy, x.dtype())?;
        let LinearInputs {
            weight,
            bias,
            lora_a,
            lora_b,
            ..
        } = needs_grad;
        let of_inputs = params.input_gradients(
            &dy,
            x,
            GemmInputs {
                x: needs_grad.x,
                lora_hidden: lora_a,
            },
        )?;
        let passed = LinearGradInputs {
            dy: &dy,
            x: Some(x),
            lora_hidden,
            dlora_hidden: of_inputs.lora_hidden.as_ref(),
        };
        let PerParameter {
            weight,
            bias,
            lora_a,
            lora_b,
        } = params.parameter_gradients(
            passed,
            PerParameter {
                weight,
                bias,
                lora_a,
                lora_b,
            },
        )?;
        Ok(LinearInputs {
            x: of_inputs.x,
            weight,
            bias,
            lora_a,
            lora_b,
        })
    }

    fn check(&self) -> Check<'_> {
        Check::any(self.name(), "x", &self.x)
    }

    fn params(&self) -> LinearParams<'_> {
        LinearParams {
            weight: &self.weight,
            bias: self.bias.as_ref(),
            lora: self.lora.as_ref(),
        }
    }
}

impl Operator<5> for LinearOp {
    type PerInput<T> = LinearInputs<T>;
    type Saved = Option<Tensor>;

    fn name(&self) -> &'static str {
        if self.lora.is_some() {
            "lora_linear"
        } else {
            "linear"
        }
    }

    fn inputs(&mut self) -> LinearInputs<Option<&mut Tensor>> {
        let (lora_a, lora_b) = self.lora.as_mut().map(Lora::matrices_mut).unzip();
        LinearInputs {
            x: Some(&mut self.x),
            weight: Some(&mut self.weight),
            bias: self.bias.as_mut(),
            lora_a,
            lora_b,
        }
    }

    fn needs_reference(&self) -> bool {
        // The GEMMs have a fallback of their own, which keeps a tracked call one node.
        let is_plain = |t: &Tensor| !is_tracked(t) && t.elem_count() > 0;
        !has_kernel(&self.x) && is_plain(&self.x) && self.params().tensors().all(is_plain)
    }

    fn reference(&self) -> Result<(Tensor, Option<Tensor>)> {
        Ok((reference::forward(&self.x, self.params())?, None))
    }

    fn launch(&self, _: bool) -> Result<(Output, Option<Tensor>)> {
        let (x, params) = (&self.x, self.params());
        let lora_hidden = params.lora_hidden(x)?;
        Ok((params.forward(x, lora_hidden.as_ref(), None)?, lora_hidden))
    }

    fn unread_inputs(&self, needs_grad: LinearInputs<bool>) -> LinearInputs<bool> {
        LinearInputs {
            x: !needs_grad.weight && !needs_grad.lora_a,
            ..LinearInputs::default()
        }
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        lora_hidden: &Option<Tensor>,
        needs_grad: LinearInputs<bool>,
    ) -> Result<LinearInputs<Option<Tensor>>> {
        self.backward(dy, lora_hidden.as_ref(), needs_grad)
    }
}
