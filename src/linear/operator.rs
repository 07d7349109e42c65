//! A linear map, with or without an adapter, as one node of the graph.

use candle_core::{Context, Result, Tensor};

use crate::dense::{Factor, Place, bias_gradient};
use crate::lora::Lora;
use crate::plumbing::check::Check;
use crate::plumbing::graph::attach;
use crate::plumbing::output::Output;
use crate::plumbing::route::{any_tracked, compute_dtype, lacks_kernel, wants_second_order};

#[derive(Clone, Copy)]
pub(crate) struct Affine<'a> {
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub lora: Option<&'a Lora>,
}

impl<'a> Affine<'a> {
    pub fn new(
        x: &'a Tensor,
        weight: &'a Tensor,
        bias: Option<&'a Tensor>,
        lora: Option<&'a Lora>,
    ) -> Self {
        Self {
            x,
            weight,
            bias,
            lora,
        }
    }

    fn name(self) -> &'static str {
        if self.lora.is_some() {
            "lora_linear"
        } else {
            "linear"
        }
    }

    fn inputs(self) -> [Option<&'a Tensor>; 5] {
        let (a, b) = self.lora.map(|lora| (lora.a(), lora.b())).unzip();
        [Some(self.x), Some(self.weight), self.bias, a, b]
    }

    /// The shape of `x`, with another last axis.
    fn dims_with(self, columns: usize) -> Vec<usize> {
        [&self.x.dims()[..self.x.rank() - 1], &[columns]].concat()
    }

    fn check(self) -> Result<Check<'a>> {
        let check = Check::new(self.name(), "x", self.x, 1)?;
        let inputs = self.x.dims()[self.x.rank() - 1];
        let &[outputs, _] = self.weight.dims() else {
            let expected = format!("have shape [outputs, {inputs}]");
            return check.fail("weight", expected, format!("{:?}", self.weight.dims()));
        };
        check.parameter("weight", Some(self.weight), &[outputs, inputs])?;
        check.parameter("bias", self.bias, &[outputs])?;
        if let Some(lora) = self.lora {
            check.parameter("a", Some(lora.a()), &[lora.rank(), inputs])?;
            check.parameter("b", Some(lora.b()), &[outputs, lora.rank()])?;
        }
        Ok(check)
    }

    /// The forward pass, in the graph.
    pub fn apply(self) -> Result<Tensor> {
        self.check()?;
        let inputs = self.inputs();
        let is_empty = inputs.iter().flatten().any(|input| input.elem_count() == 0);
        if wants_second_order(&inputs)
            || (lacks_kernel(self.x) && !any_tracked(&inputs) && !is_empty)
        {
            return self.composed();
        }
        let (y, reduced) = self.launch()?;
        if !any_tracked(&inputs) {
            return Ok(y.into_tensor());
        }
        let [x, weight] = [self.x, self.weight].map(Tensor::detach);
        let (bias, lora) = (self.bias.map(Tensor::detach), self.lora.map(Lora::detach));
        attach(self.name(), y, inputs, move |dy, wanted| {
            Affine::new(&x, &weight, bias.as_ref(), lora.as_ref()).backward(
                dy,
                reduced.as_ref(),
                wanted,
            )
        })
    }

    /// The output and `x a^T`, outside the graph.
    pub fn forward(self) -> Result<(Tensor, Tensor)> {
        self.check()?;
        let (y, reduced) = self.launch()?;
        Ok((y.into_tensor(), reduced.context("there is no adapter")?))
    }

    fn factor(self, tensor: &Tensor) -> Result<Factor> {
        Factor::new(tensor, self.x.dtype())
    }

    fn place(self, columns: usize) -> Place {
        Place::New(self.dims_with(columns), self.x.dtype())
    }

    fn launch(self) -> Result<(Output, Option<Tensor>)> {
        let (x, mut y, mut reduced) = (self.factor(self.x)?, self.place(self.weight.dim(0)?), None);
        // The small term goes first: the large product hides the time to add to it.
        if let Some(lora) = self.lora {
            let product = x.times(&self.factor(lora.a())?.t());
            let reduced = reduced.insert(product.run(self.place(lora.rank()))?.into_tensor());
            let product = self.factor(reduced)?.times(&self.factor(lora.b())?.t());
            y = Place::Onto(product.scaled(lora.scale()).run(y)?);
        }
        let bias = self.bias.filter(|bias| bias.elem_count() > 0);
        let bias = bias
            .map(|bias| bias.detach().to_dtype(self.x.dtype()))
            .transpose()?;
        let y = x
            .times(&self.factor(self.weight)?.t())
            .plus(bias.as_ref())
            .run(y)?;
        Ok((y, reduced))
    }

    /// The gradients of `x`, the weight, the bias and the adapter's two matrices.
    pub fn backward(
        self,
        dy: &Tensor,
        reduced: Option<&Tensor>,
        wanted: [bool; 5],
    ) -> Result<[Option<Tensor>; 5]> {
        let check = self.check()?;
        check.like_x_but_shaped("dy", dy, &self.dims_with(self.weight.dim(0)?))?;
        let [wants_dx, wants_dweight, wants_dbias, wants_da, wants_db] = wanted;
        let (dy, mut dx) = (self.factor(dy)?, Place::like(self.x));
        let x = (wants_dweight || wants_da)
            .then(|| self.factor(self.x))
            .transpose()?;
        let mut gradients = [const { None }; 5];

        if let Some((lora, reduced)) = self.lora.zip(reduced) {
            check.like_x_but_shaped("reduced", reduced, &self.dims_with(lora.rank()))?;
            if wants_db {
                let product = dy.t().times(&self.factor(reduced)?).scaled(lora.scale());
                gradients[4] = Some(product.run(Place::like(lora.b()))?);
            }
            if wants_dx || wants_da {
                let product = dy.times(&self.factor(lora.b())?).scaled(lora.scale());
                let dreduced = self.factor(&product.run(Place::like(reduced))?.into_tensor())?;
                if let Some(x) = x.as_ref().filter(|_| wants_da) {
                    gradients[3] = Some(dreduced.t().times(x).run(Place::like(lora.a()))?);
                }
                if wants_dx {
                    dx = Place::Onto(dreduced.times(&self.factor(lora.a())?).run(dx)?);
                }
            }
        }
        if let Some(bias) = self.bias.filter(|_| wants_dbias) {
            gradients[2] = Some(bias_gradient(&dy, bias)?);
        }
        if wants_dx {
            gradients[0] = Some(dy.times(&self.factor(self.weight)?).run(dx)?);
        }
        if let Some(x) = x.filter(|_| wants_dweight) {
            gradients[1] = Some(dy.t().times(&x).run(Place::like(self.weight))?);
        }
        Ok(gradients.map(|gradient| gradient.map(Output::into_tensor)))
    }

    /// The specification, in plain candle ops.
    fn composed(self) -> Result<Tensor> {
        let (dtype, rows) = (self.x.dtype(), self.x.elem_count() / self.weight.dim(1)?);
        // candle's CPU matmul lacks bf16.
        let wide = if self.x.device().is_cpu() {
            compute_dtype(dtype)
        } else {
            dtype
        };
        let operand = |tensor: &Tensor| tensor.to_dtype(dtype)?.to_dtype(wide)?.contiguous();
        let times = |x: &Tensor, weight| x.matmul(&operand(weight)?.t()?);
        let x = operand(self.x)?.reshape((rows, ()))?;
        let mut y = times(&x, self.weight)?;
        if let Some(lora) = self.lora {
            y = (y + (times(&times(&x, lora.a())?, lora.b())? * lora.scale())?)?;
        }
        if let Some(bias) = self.bias {
            y = y.broadcast_add(&operand(bias)?)?;
        }
        y.to_dtype(dtype)?
            .reshape(self.dims_with(self.weight.dim(0)?))
    }
}
