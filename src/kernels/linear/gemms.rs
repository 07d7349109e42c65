//! The products of a linear map's two passes, on checked arguments.

use candle_core::{Result, Tensor};

use super::Lora;
use crate::autograd::node::carries_gradient;
use crate::autograd::operator::per_input;
use crate::backend::output::Output;
use crate::kernels::matmul::{Factor, Place, bias_gradient};

per_input!(PerParameter {
    weight,
    bias,
    lora_a,
    lora_b
});
per_input!(
/// The activations that a layer multiplies: its input, and its adapter's `x a^T`.
GemmInputs { x, reduced }
);

#[derive(Clone, Copy)]
pub(crate) struct Map<'a> {
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub lora: Option<&'a Lora>,
}

/// What the parameters' gradients are made of. Each is there if a wanted gradient needs it.
#[derive(Clone, Copy)]
pub(crate) struct Passed<'a> {
    pub dy: &'a Factor,
    pub x: Option<&'a Tensor>,
    pub reduced: Option<&'a Tensor>,
    pub dreduced: Option<&'a Tensor>,
}

/// The shape of `x`, with another last axis.
pub(crate) fn dims_with(x: &Tensor, columns: usize) -> Vec<usize> {
    [&x.dims()[..x.rank() - 1], &[columns]].concat()
}

/// An adapter's term of `dx`, from the gradient of its `x a^T`.
pub(crate) fn adapter_input_gradient(lora: &Lora, dreduced: &Tensor) -> Result<Tensor> {
    let dtype = dreduced.dtype();
    let product = Factor::new(dreduced, dtype)?.times(&Factor::new(lora.a(), dtype)?);
    let place = Place::New(dims_with(dreduced, lora.a().dim(1)?), dtype);
    lora.masked(&product.run(place)?.into_tensor())
}

impl<'a> Map<'a> {
    pub fn parameters(self) -> PerParameter<Option<&'a Tensor>> {
        let (lora_a, lora_b) = self.lora.map(|lora| (lora.a(), lora.b())).unzip();
        PerParameter {
            weight: Some(self.weight),
            bias: self.bias,
            lora_a,
            lora_b,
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
    pub fn reduce(self, x: &Tensor) -> Result<Option<Tensor>> {
        let factor = |tensor| Factor::new(tensor, x.dtype());
        let reduce = |lora: &'a Lora| {
            let place = Place::New(dims_with(x, lora.rank()), x.dtype());
            let x = Factor::new(&lora.masked(&x.detach())?, x.dtype())?;
            let product = x.times(&factor(lora.a())?.t());
            Ok(product.run(place)?.into_tensor())
        };
        self.lora.map(reduce).transpose()
    }

    /// The output, added to `residual` if there is one.
    pub fn forward(
        self,
        x: &Tensor,
        reduced: Option<&Tensor>,
        residual: Option<&Tensor>,
    ) -> Result<Output> {
        let factor = |tensor| Factor::new(tensor, x.dtype());
        let mut y = match residual {
            Some(residual) => Place::Over(residual.detach()),
            None => Place::New(dims_with(x, self.weight.dim(0)?), x.dtype()),
        };
        // The small term goes first: the large product hides the time to add to it.
        if let Some((lora, reduced)) = self.lora.zip(reduced) {
            let product = factor(reduced)?.times(&factor(lora.b())?.t());
            y = Place::Onto(product.scaled(lora.scale()).run(y)?);
        }
        let bias = self.bias.filter(|bias| bias.elem_count() > 0);
        let bias = bias
            .map(|bias| bias.detach().to_dtype(x.dtype()))
            .transpose()?;
        let product = factor(x)?.times(&factor(self.weight)?.t());
        product.plus(bias.as_ref()).run(y)
    }

    /// `like` has the leading axes and the dtype of `x`.
    pub fn input_gradients(
        self,
        dy: &Factor,
        like: &Tensor,
        needs_grad: GemmInputs<bool>,
    ) -> Result<GemmInputs<Option<Tensor>>> {
        let factor = |tensor: &Tensor| Factor::new(tensor, like.dtype());
        let place = |columns| Place::New(dims_with(like, columns), like.dtype());
        let (mut dx, mut dreduced) = (place(self.weight.dim(1)?), None);
        if let Some(lora) = self.lora.filter(|_| needs_grad.x || needs_grad.reduced) {
            let product = dy.times(&factor(lora.b())?).scaled(lora.scale());
            let dreduced = dreduced.insert(product.run(place(lora.rank()))?.into_tensor());
            if needs_grad.x && lora.has_mask() {
                dx = Place::Over(adapter_input_gradient(lora, dreduced)?);
            } else if needs_grad.x {
                dx = Place::Onto(factor(dreduced)?.times(&factor(lora.a())?).run(dx)?);
            }
        }
        let dx = needs_grad
            .x
            .then(|| dy.times(&factor(self.weight)?).run(dx));
        Ok(GemmInputs {
            x: dx.transpose()?.map(Output::into_tensor),
            reduced: dreduced,
        })
    }

    pub fn parameter_gradients(
        self,
        Passed {
            dy,
            x,
            reduced,
            dreduced,
        }: Passed,
        needs_grad: PerParameter<bool>,
    ) -> Result<PerParameter<Option<Tensor>>> {
        let factor = |tensor: &Tensor| Factor::new(tensor, dy.tensor().dtype());
        let input = x.filter(|_| needs_grad.weight || needs_grad.lora_a);
        let x = input.map(factor).transpose()?;
        let mut gradients = PerParameter::default();
        if let Some(x) = x.as_ref().filter(|_| needs_grad.weight) {
            gradients.weight = Some(dy.t().times(x).run(Place::like(self.weight))?.into_tensor());
        }
        if let Some(bias) = self.bias.filter(|_| needs_grad.bias) {
            gradients.bias = Some(bias_gradient(dy, bias)?.into_tensor());
        }
        if let (Some(lora), Some(x), Some(dreduced), true) =
            (self.lora, &x, dreduced, needs_grad.lora_a)
        {
            let x = match input.filter(|_| lora.has_mask()) {
                Some(input) => &factor(&lora.masked(&input.detach())?)?,
                None => x,
            };
            gradients.lora_a = Some(
                factor(dreduced)?
                    .t()
                    .times(x)
                    .run(Place::like(lora.a()))?
                    .into_tensor(),
            );
        }
        if let (Some(lora), Some(reduced), true) = (self.lora, reduced, needs_grad.lora_b) {
            let product = dy.t().times(&factor(reduced)?).scaled(lora.scale());
            gradients.lora_b = Some(product.run(Place::like(lora.b()))?.into_tensor());
        }
        Ok(gradients)
    }
}
