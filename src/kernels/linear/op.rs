//! Checks and dispatch of a linear layer, with or without an adapter.

use std::sync::Arc;

use candle_core::{Context, Result, Tensor};

use super::gemms::{GemmInputs, LinearGradInputs, LinearParams, PerParameter, Saved, dims_with};
use super::lora::Lora;
use super::reference;
use crate::autograd::autocast::Fp8Options;
use crate::autograd::dispatch::has_kernel;
use crate::autograd::mode::{Mode, is_tracked};
use crate::autograd::operator::{Operator, per_input};
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;
use crate::kernels::fp8::operands::{Fp8Operands, applying};
use crate::kernels::fp8::{Quantised, Request};
use crate::kernels::matmul::Operand;
use crate::kernels::nf4::Nf4Weight;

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
    fp8: Option<Fp8Options>,
    /// `weight` only stands in for it.
    nf4: Option<Arc<Nf4Weight>>,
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
            fp8: None,
            nf4: None,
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

    #[must_use]
    pub fn with_nf4(self, nf4: Option<Arc<Nf4Weight>>) -> Self {
        Self { nf4, ..self }
    }

    /// Follows any [`fp8_autocast`](crate::fp8_autocast).
    pub fn with_autocast(self) -> Result<Self> {
        let fp8 = applying(
            Mode::current().fp8,
            &self.x,
            std::slice::from_ref(&self.weight),
        )?;
        let (rows, dims) = (RowShape::of(&self.x, 1).rows, self.weight.dims());
        let fp8 =
            fp8.filter(|options| self.nf4.is_none() && options.pays_alone(rows, dims[1], dims[0]));
        Ok(Self { fp8, ..self })
    }

    /// Whether the weight's gradient is computed from an FP8 copy of `x`, so that the graph can let go of
    /// `x` itself. Only this crate's engine does so.
    fn keeps_fp8_input(&self, needs_dweight: bool, needs_dlora_a: bool) -> bool {
        cfg!(patched) && self.fp8.is_some() && needs_dweight && !needs_dlora_a
    }

    fn fp8_operands(&self, options: Fp8Options) -> Result<Fp8Operands> {
        let needs_grad = self.params().needs_grad();
        let request = Request::e4m3(
            true,
            self.keeps_fp8_input(needs_grad.weight, needs_grad.lora_a),
        );
        let x = Quantised::new(std::slice::from_ref(&self.x), request)?;
        Fp8Operands::new(x, std::slice::from_ref(&self.weight), options, true)
    }

    /// The output and `x a^T`, outside the graph.
    pub(super) fn forward_with_lora(&self) -> Result<(Tensor, Tensor)> {
        if let Some(p) = self.lora.as_ref().map(Lora::dropout).filter(|&p| p > 0.0) {
            return self
                .check()
                .fail("lora", "have no dropout outside the graph", p);
        }
        let (y, saved) = self.launch(true)?;
        Ok((
            y.into_tensor(),
            saved.lora_hidden.context("there is no adapter")?,
        ))
    }

    pub(super) fn backward(
        &self,
        dy: &Tensor,
        saved: &Saved,
        needs_grad: LinearInputs<bool>,
    ) -> Result<LinearInputs<Option<Tensor>>> {
        let (x, params, check) = (&self.x, self.params(), self.check());
        let lora_hidden = saved.lora_hidden.as_ref();
        check.like_x_but_shaped("dy", dy, &dims_with(x, self.weight.dim(0)?))?;
        if let Some((lora, lora_hidden)) = params.lora.zip(lora_hidden) {
            check.like_x_but_shaped("reduced", lora_hidden, &dims_with(x, lora.rank()))?;
        }
        let with_gradient =
            |fp8: Fp8Operands| fp8.with_gradient(dy, needs_grad.x, needs_grad.weight);
        let fp8 = saved.fp8.clone().map(with_gradient).transpose()?;
        let params = LinearParams {
            fp8: fp8.as_ref(),
            ..params
        };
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
            fp8: None,
            nf4: self.nf4.as_slice(),
        }
    }
}

impl Operator<5> for LinearOp {
    type PerInput<T> = LinearInputs<T>;
    type Saved = Saved;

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

    fn reference(&self) -> Result<(Tensor, Saved)> {
        Ok((
            reference::forward(&self.x, self.params())?,
            Saved::default(),
        ))
    }

    fn launch(&self, _: bool) -> Result<(Output, Saved)> {
        let fp8 = self
            .fp8
            .map(|options| self.fp8_operands(options))
            .transpose()?;
        let params = LinearParams {
            fp8: fp8.as_ref(),
            ..self.params()
        };
        let lora_hidden = params.lora_hidden(&self.x)?;
        let y = params.forward(&self.x, lora_hidden.as_ref(), None)?;
        Ok((
            y,
            Saved {
                lora_hidden,
                fp8: fp8.map(Fp8Operands::saved),
            },
        ))
    }

    fn unread_inputs(&self, needs_grad: LinearInputs<bool>) -> LinearInputs<bool> {
        let LinearInputs { weight, lora_a, .. } = needs_grad;
        LinearInputs {
            x: !(weight || lora_a) || self.keeps_fp8_input(weight, lora_a),
            ..LinearInputs::default()
        }
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        saved: &Saved,
        needs_grad: LinearInputs<bool>,
    ) -> Result<LinearInputs<Option<Tensor>>> {
        self.backward(dy, saved, needs_grad)
    }
}
