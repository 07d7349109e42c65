//! grouped_linear: the three products of a layer, joined in the graph.

use candle_core::{Context, DType, Result, Tensor};

use super::call::{Call, Results};
use super::check::Checked;
use super::{GemmLayout, GroupedGemmOptions, Groups, composed};
use crate::activation::operator::Function;
use crate::ops::GeluOptions;
use crate::plumbing::check::{Check, fail};
use crate::plumbing::graph::attach;
use crate::plumbing::output::Output;
use crate::plumbing::route::{any_tracked, wants_second_order};

const NAME: &str = "grouped_linear";

/// Options for [`grouped_linear_with`](crate::ops::grouped_linear_with).
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::{ops, GeluOptions, GroupedLinearOptions};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[-1f32]], [[2.]]], &Device::Cpu)?;
/// let ends = Tensor::new(&[1u32, 2], &Device::Cpu)?;
/// let options = GroupedLinearOptions::new().with_gelu(GeluOptions::new());
/// let y = ops::grouped_linear_with(&x, &weight, None, &ends, options)?;
/// assert_eq!(to_vec2_round(&y, 3)?, [[-0.159], [1.955]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GroupedLinearOptions {
    /// The form of GELU that follows the bias, if any.
    pub gelu: Option<GeluOptions>,
}

impl GroupedLinearOptions {
    /// No activation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Applies GELU to the rounded result, in the same kernel.
    #[must_use]
    pub fn with_gelu(mut self, form: GeluOptions) -> Self {
        self.gelu = Some(form);
        self
    }
}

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
            && let Some(y) = composed::forward(checked.call())?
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
