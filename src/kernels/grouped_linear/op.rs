//! grouped_linear: the three products of a layer, joined in the graph.

use candle_core::{Context, DType, Result, Tensor};

use super::options::GroupedLinearOptions;
use crate::autograd::dispatch::{any_tracked, wants_second_order};
use crate::autograd::node::attach;
use crate::backend::check::{Check, fail};
use crate::backend::output::Output;
use crate::kernels::activation::op::Function;
use crate::kernels::grouped_gemm::call::{Call, Results};
use crate::kernels::grouped_gemm::check::Checked;
use crate::kernels::grouped_gemm::{GemmLayout, GroupedGemmOptions, Groups, reference};

const NAME: &str = "grouped_linear";

#[derive(Clone, Copy)]
pub(crate) struct GroupedLinear<'a> {
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub ends: &'a Tensor,
    pub options: GroupedLinearOptions,
}

impl<'a> GroupedLinear<'a> {
    fn check(self) -> Result<Checked<'a>> {
        let options = GroupedGemmOptions {
            bias: self.bias.map(Groups::Packed),
            gelu: self.options.gelu,
            ..GroupedGemmOptions::new().with_ends(self.ends)
        };
        let checked = Checked::new(
            NAME,
            GemmLayout::Forward,
            self.x.into(),
            self.weight.into(),
            options,
        )?;
        Check::any(NAME, "x", self.x).parameter("bias", self.bias, &self.weight.dims()[..2])?;
        Ok(checked)
    }

    /// The forward pass, in the graph.
    pub fn apply(self) -> Result<Tensor> {
        let (checked, inputs) = (self.check()?, [Some(self.x), Some(self.weight), self.bias]);
        if wants_second_order(&inputs)
            && let Some(y) = reference::forward(checked.call())?
        {
            return Ok(y);
        }
        let keeps_before_gelu = self.options.gelu.is_some() && any_tracked(&inputs);
        let (y, before_gelu) = outputs(
            Call {
                keeps_before_gelu,
                ..checked.call()
            }
            .run()?,
        )?;
        let saved = [self.x, self.weight, self.ends].map(Tensor::detach);
        let (bias, options) = (self.bias.map(Tensor::detach), self.options);
        attach(NAME, y, inputs, move |dy, wanted| {
            let ([x, weight, ends], bias) = (&saved, bias.as_ref());
            GroupedLinear {
                x,
                weight,
                bias,
                ends,
                options,
            }
            .backward(dy, before_gelu.as_ref(), wanted)
        })
    }

    pub fn forward(self) -> Result<(Tensor, Option<Tensor>)> {
        let (y, before_gelu) = outputs(self.check()?.call().run()?)?;
        Ok((y.into_tensor(), before_gelu))
    }

    pub fn backward(
        self,
        dy: &Tensor,
        before_gelu: Option<&Tensor>,
        [wants_dx, wants_dweight, wants_dbias]: [bool; 3],
    ) -> Result<[Option<Tensor>; 3]> {
        let (dims, check) = (self.check()?.call().dims(), Check::any(NAME, "x", self.x));
        check.like_x_but_shaped("dy", dy, &dims)?;
        let dy = &match (self.options.gelu, before_gelu) {
            (Some(form), Some(before_gelu)) => {
                check.like_x_but_shaped("before_gelu", before_gelu, &dims)?;
                Function::gelu(form).backward(dy, before_gelu)?
            }
            (None, None) => dy.clone(),
            (Some(_), None) => return fail(NAME, "before_gelu", "be given with GELU", "none"),
            (None, Some(_)) => {
                return fail(NAME, "before_gelu", "be absent without GELU", "a tensor");
            }
        };
        let run = |layout, b: &Tensor, bias: Option<DType>| {
            let options = GroupedGemmOptions::new()
                .with_ends(self.ends)
                .with_bias_gradient(bias.is_some());
            let checked = Checked::new(NAME, layout, dy.into(), b.into(), options)?;
            let bias_gradient_dtype = bias.unwrap_or(dy.dtype());
            Call {
                bias_gradient_dtype,
                ..checked.call()
            }
            .run()
        };

        let mut gradients = [None, None, None];
        if wants_dx {
            gradients[0] = run(GemmLayout::InputGradient, self.weight, None)?.product;
        }
        let bias = self.bias.filter(|_| wants_dbias).map(Tensor::dtype);
        if wants_dweight || bias.is_some() {
            // With no columns of `x`, only the bias gradient is left to compute.
            let x = if wants_dweight {
                self.x.clone()
            } else {
                self.x.detach().narrow(1, 0, 0)?
            };
            let results = run(GemmLayout::WeightGradient, &x, bias)?;
            gradients[1] = results.product.filter(|_| wants_dweight);
            gradients[2] = results.bias_gradient;
        }
        Ok(gradients.map(|gradient| gradient.map(Output::into_tensor)))
    }
}

fn outputs(results: Results) -> Result<(Output, Option<Tensor>)> {
    let y = results.product.context("the product is missing")?;
    Ok((y, results.before_gelu.map(Output::into_tensor)))
}
