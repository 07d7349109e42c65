//! A linear map, with or without an adapter, as one node of the graph.

use candle_core::{Context, Result, Tensor};

use super::Lora;
use super::gemms::{Map, Passed, dims_with};
use crate::autograd::dispatch::{any_tracked, lacks_kernel, wants_second_order};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;
use crate::kernels::matmul::Factor;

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

    fn map(self) -> Map<'a> {
        Map {
            weight: self.weight,
            bias: self.bias,
            lora: self.lora,
        }
    }

    fn inputs(self) -> [Option<&'a Tensor>; 5] {
        let [weight, bias, a, b] = self.map().parameters();
        [Some(self.x), weight, bias, a, b]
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
        let lora = self.lora.map(Lora::for_call).transpose()?.flatten();
        Affine::new(self.x, self.weight, self.bias, lora.as_ref()).attach()
    }

    fn attach(self) -> Result<Tensor> {
        let inputs = self.inputs();
        let is_empty = inputs.iter().flatten().any(|input| input.elem_count() == 0);
        if wants_second_order(&inputs)
            || (lacks_kernel(self.x) && !any_tracked(&inputs) && !is_empty)
        {
            return self.composed().map(detach_under_no_grad);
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
        let check = self.check()?;
        if let Some(lora) = self.lora.filter(|lora| lora.dropout() > 0.0) {
            return check.fail("lora", "have no dropout outside the graph", lora.dropout());
        }
        let (y, reduced) = self.launch()?;
        Ok((y.into_tensor(), reduced.context("there is no adapter")?))
    }

    fn launch(self) -> Result<(Output, Option<Tensor>)> {
        let reduced = self.map().reduce(self.x)?;
        Ok((self.map().forward(self.x, reduced.as_ref(), None)?, reduced))
    }

    /// The gradients of `x`, the weight, the bias and the adapter's two matrices.
    pub fn backward(
        self,
        dy: &Tensor,
        reduced: Option<&Tensor>,
        [wants_dx, of_parameters @ ..]: [bool; 5],
    ) -> Result<[Option<Tensor>; 5]> {
        let check = self.check()?;
        check.like_x_but_shaped("dy", dy, &dims_with(self.x, self.weight.dim(0)?))?;
        if let Some((lora, reduced)) = self.lora.zip(reduced) {
            check.like_x_but_shaped("reduced", reduced, &dims_with(self.x, lora.rank()))?;
        }
        let (map, dy) = (self.map(), Factor::new(dy, self.x.dtype())?);
        let [dx, dreduced] = map.input_gradients(&dy, self.x, [wants_dx, of_parameters[2]])?;
        let passed = Passed {
            dy: &dy,
            x: Some(self.x),
            reduced,
            dreduced: dreduced.as_ref(),
        };
        let [dweight, dbias, da, db] = map.parameter_gradients(passed, of_parameters)?;
        Ok([dx, dweight, dbias, da, db])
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
            y = (y + (times(&times(&lora.masked(&x)?, lora.a())?, lora.b())? * lora.scale())?)?;
        }
        if let Some(bias) = self.bias {
            y = y.broadcast_add(&operand(bias)?)?;
        }
        y.to_dtype(dtype)?
            .reshape(dims_with(self.x, self.weight.dim(0)?))
    }
}
