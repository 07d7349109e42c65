//! The GEMMs of a linear layer's two passes, on checked arguments.

use candle_core::{DType, Result, Tensor};

use super::Lora;
use crate::autograd::node::carries_gradient;
use crate::autograd::operator::per_input;
use crate::backend::output::Output;
use crate::kernels::fp8::operands::Fp8Operands;
use crate::kernels::matmul::{Dest, Operand, bias_gradient};
use crate::kernels::nf4::{self, Nf4Weights};

per_input!(PerParameter {
    weight,
    bias,
    lora_a,
    lora_b
});
per_input!(
/// The activations that a layer multiplies: its input, and its adapter's `x a^T`.
GemmInputs { x, lora_hidden }
);

#[derive(Clone, Copy)]
pub(crate) struct LinearParams<'a> {
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub lora: Option<&'a Lora>,
    /// With these the weight's products are theirs, and only its shape and dtype are read.
    pub fp8: Option<&'a Fp8Operands>,
    /// The same holds if there are any of these, which are then the weight.
    pub nf4: Nf4Weights<'a>,
}

/// What a layer's forward pass leaves for the backward pass, beside its input.
#[derive(Clone, Default)]
pub(crate) struct Saved {
    /// The adapter's `x a^T`.
    pub lora_hidden: Option<Tensor>,
    pub fp8: Option<Fp8Operands>,
}

impl Saved {
    /// With the FP8 scale of the output's gradient, if that is known.
    #[must_use]
    pub fn with_gradient_scale(mut self, scale: Option<Tensor>) -> Self {
        if let Some(fp8) = &mut self.fp8 {
            fp8.gradient_scale = scale;
        }
        self
    }
}

/// The tensors that the parameters' gradients are computed from. Each is there if a needed gradient
/// reads it.
#[derive(Clone, Copy)]
pub(crate) struct LinearGradInputs<'a> {
    pub dy: &'a Operand,
    pub x: Option<&'a Tensor>,
    pub lora_hidden: Option<&'a Tensor>,
    pub dlora_hidden: Option<&'a Tensor>,
}

/// The shape of `x`, with another last axis.
pub(crate) fn dims_with(x: &Tensor, columns: usize) -> Vec<usize> {
    [&x.dims()[..x.rank() - 1], &[columns]].concat()
}

/// An adapter's term of `dx`, from the gradient of its `x a^T`.
pub(crate) fn adapter_input_gradient(lora: &Lora, dlora_hidden: &Tensor) -> Result<Tensor> {
    let dtype = dlora_hidden.dtype();
    let product = Operand::new(dlora_hidden, dtype)?.times(&Operand::new(lora.a(), dtype)?);
    let dest = Dest::New(dims_with(dlora_hidden, lora.a().dim(1)?), dtype);
    lora.masked(&product.run(dest)?.into_tensor())
}

impl<'a> LinearParams<'a> {
    pub fn parameters(self) -> PerParameter<Option<&'a Tensor>> {
        let (lora_a, lora_b) = self.lora.map(|lora| (lora.a(), lora.b())).unzip();
        PerParameter {
            weight: Some(self.weight),
            bias: self.bias,
            lora_a,
            lora_b,
        }
    }

    /// The weight. A quantised one is made anew, in `dtype`.
    pub fn weight_values(self, dtype: DType) -> Result<Tensor> {
        match self.nf4 {
            [] => Ok(self.weight.clone()),
            weights => nf4::dequantise(weights, dtype),
        }
    }

    /// The parameters that are present.
    pub fn tensors(self) -> impl Iterator<Item = &'a Tensor> {
        <[_; 4]>::from(self.parameters()).into_iter().flatten()
    }

    /// Which of the parameters are tracked.
    pub fn needs_grad(self) -> PerParameter<bool> {
        let parameters = <[_; 4]>::from(self.parameters());
        parameters
            .map(|parameter| parameter.is_some_and(carries_gradient))
            .into()
    }

    /// `x a^T`, if there is an adapter.
    pub fn lora_hidden(self, x: &Tensor) -> Result<Option<Tensor>> {
        let operand = |tensor| Operand::new(tensor, x.dtype());
        let lora_hidden = |lora: &'a Lora| {
            let dest = Dest::New(dims_with(x, lora.rank()), x.dtype());
            let x = Operand::new(&lora.masked(&x.detach())?, x.dtype())?;
            let product = x.times(&operand(lora.a())?.t());
            Ok(product.run(dest)?.into_tensor())
        };
        self.lora.map(lora_hidden).transpose()
    }

    /// The output, added to `residual` if there is one.
    pub fn forward(
        self,
        x: &Tensor,
        lora_hidden: Option<&Tensor>,
        residual: Option<&Tensor>,
    ) -> Result<Output> {
        let operand = |tensor| Operand::new(tensor, x.dtype());
        let mut y = match residual {
            Some(residual) => Dest::AddResidual(residual.detach()),
            None => Dest::New(dims_with(x, self.weight.dim(0)?), x.dtype()),
        };
        // The small term goes first: the large product hides the time to add to it.
        if let Some((lora, lora_hidden)) = self.lora.zip(lora_hidden) {
            let product = operand(lora_hidden)?.times(&operand(lora.b())?.t());
            y = Dest::Accumulate(product.scaled(lora.scale()).run(y)?);
        }
        let bias = self.bias.filter(|bias| bias.elem_count() > 0);
        let bias = bias
            .map(|bias| bias.detach().to_dtype(x.dtype()))
            .transpose()?;
        if let Some(fp8) = self.fp8 {
            return fp8.output(bias.as_ref(), y);
        }
        if self.nf4.len() == 1 && nf4::suits_gemv(x, self.nf4) {
            return nf4::gemv(x, (self.nf4, None), bias.as_ref(), y);
        }
        let weight = Operand::new(&self.weight_values(x.dtype())?, x.dtype())?;
        let product = operand(x)?.times(&weight.t());
        product.plus(bias.as_ref()).run(y)
    }

    /// `like` has the leading axes and the dtype of `x`.
    pub fn input_gradients(
        self,
        dy: &Operand,
        like: &Tensor,
        needs_grad: GemmInputs<bool>,
    ) -> Result<GemmInputs<Option<Tensor>>> {
        let operand = |tensor: &Tensor| Operand::new(tensor, like.dtype());
        let dest = |columns| Dest::New(dims_with(like, columns), like.dtype());
        let (mut dx, mut dlora_hidden) = (dest(self.weight.dim(1)?), None);
        if let Some(lora) = self.lora.filter(|_| needs_grad.x || needs_grad.lora_hidden) {
            let product = dy.times(&operand(lora.b())?).scaled(lora.scale());
            let dlora_hidden = dlora_hidden.insert(product.run(dest(lora.rank()))?.into_tensor());
            if needs_grad.x && lora.has_mask() {
                dx = Dest::AddResidual(adapter_input_gradient(lora, dlora_hidden)?);
            } else if needs_grad.x {
                dx = Dest::Accumulate(operand(dlora_hidden)?.times(&operand(lora.a())?).run(dx)?);
            }
        }
        let dx = needs_grad.x.then(|| self.times_weight(dy, dx));
        Ok(GemmInputs {
            x: dx.transpose()?.map(Output::into_tensor),
            lora_hidden: dlora_hidden,
        })
    }

    /// The weight's term of `dx`.
    pub fn times_weight(self, dy: &Operand, dest: Dest) -> Result<Output> {
        match self.fp8 {
            Some(fp8) => fp8.input_gradient(dest),
            None => {
                let dtype = dy.tensor().dtype();
                dy.times(&Operand::new(&self.weight_values(dtype)?, dtype)?)
                    .run(dest)
            }
        }
    }

    pub fn parameter_gradients(
        self,
        LinearGradInputs {
            dy,
            x,
            lora_hidden,
            dlora_hidden,
        }: LinearGradInputs,
        needs_grad: PerParameter<bool>,
    ) -> Result<PerParameter<Option<Tensor>>> {
        let operand = |tensor: &Tensor| Operand::new(tensor, dy.tensor().dtype());
        let mut gradients = PerParameter::default();
        if let Some(fp8) = self.fp8.filter(|_| needs_grad.weight) {
            gradients.weight = Some(
                fp8.weight_gradient(x, Dest::like(self.weight))?
                    .into_tensor(),
            );
        }
        let needs_dweight = needs_grad.weight && self.fp8.is_none();
        let input = x.filter(|_| needs_dweight || needs_grad.lora_a);
        let x = input.map(operand).transpose()?;
        if let Some(x) = x.as_ref().filter(|_| needs_dweight) {
            gradients.weight = Some(dy.t().times(x).run(Dest::like(self.weight))?.into_tensor());
        }
        if let Some(bias) = self.bias.filter(|_| needs_grad.bias) {
            gradients.bias = Some(bias_gradient(dy, bias)?.into_tensor());
        }
        if let (Some(lora), Some(x), Some(dlora_hidden), true) =
            (self.lora, &x, dlora_hidden, needs_grad.lora_a)
        {
            let x = match input.filter(|_| lora.has_mask()) {
                Some(input) => &operand(&lora.masked(&input.detach())?)?,
                None => x,
            };
            gradients.lora_a = Some(
                operand(dlora_hidden)?
                    .t()
                    .times(x)
                    .run(Dest::like(lora.a()))?
                    .into_tensor(),
            );
        }
        if let (Some(lora), Some(lora_hidden), true) = (self.lora, lora_hidden, needs_grad.lora_b) {
            let product = dy.t().times(&operand(lora_hidden)?).scaled(lora.scale());
            gradients.lora_b = Some(product.run(Dest::like(lora.b()))?.into_tensor());
        }
        Ok(gradients)
    }
}
