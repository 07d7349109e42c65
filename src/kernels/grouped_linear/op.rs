//! grouped_linear: the three products of a layer, joined in the graph.

use candle_core::{Context, DType, Result, Tensor};

use super::options::GroupedLinearOptions;
use crate::autograd::operator::{AffineInputs, Operator};
use crate::backend::check::{Check, fail};
use crate::backend::output::Output;
use crate::kernels::activation::op::Function;
use crate::kernels::grouped_gemm::call::GroupedGemm;
use crate::kernels::grouped_gemm::check::Checked;
use crate::kernels::grouped_gemm::{GemmLayout, GroupedGemmOptions, Groups, reference};

const NAME: &str = "grouped_linear";

#[derive(Clone)]
pub(super) struct GroupedLinearOp {
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    ends: Tensor,
    options: GroupedLinearOptions,
}

impl GroupedLinearOp {
    /// Each pass checks the arguments as it describes its GEMMs.
    pub fn new(
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        ends: &Tensor,
        options: GroupedLinearOptions,
    ) -> Self {
        Self {
            x: x.clone(),
            weight: weight.clone(),
            bias: bias.cloned(),
            ends: ends.detach(),
            options,
        }
    }

    fn check(&self) -> Result<Checked<'_>> {
        let options = GroupedGemmOptions {
            bias: self.bias.as_ref().map(Groups::Packed),
            gelu: self.options.gelu,
            ..GroupedGemmOptions::new().with_ends(&self.ends)
        };
        let checked = Checked::new(
            NAME,
            GemmLayout::Forward,
            (&self.x).into(),
            (&self.weight).into(),
            options,
        )?;
        Check::any(NAME, "x", &self.x).parameter(
            "bias",
            self.bias.as_ref(),
            &self.weight.dims()[..2],
        )?;
        Ok(checked)
    }

    pub fn backward(
        &self,
        dy: &Tensor,
        before_gelu: Option<&Tensor>,
        needs_grad: AffineInputs<bool>,
    ) -> Result<AffineInputs<Option<Tensor>>> {
        let (dims, check) = (self.check()?.call().dims(), Check::any(NAME, "x", &self.x));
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
                .with_ends(&self.ends)
                .with_bias_gradient(bias.is_some());
            let checked = Checked::new(NAME, layout, dy.into(), b.into(), options)?;
            let bias_gradient_dtype = bias.unwrap_or(dy.dtype());
            GroupedGemm {
                bias_gradient_dtype,
                ..checked.call()
            }
            .run()
        };

        let mut gradients = AffineInputs::default();
        if needs_grad.x {
            gradients.x = run(GemmLayout::InputGradient, &self.weight, None)?
                .product
                .map(Output::into_tensor);
        }
        let bias = self
            .bias
            .as_ref()
            .filter(|_| needs_grad.bias)
            .map(Tensor::dtype);
        if needs_grad.weight || bias.is_some() {
            // With no columns of `x`, only the bias gradient is left to compute.
            let x = if needs_grad.weight {
                self.x.clone()
            } else {
                self.x.detach().narrow(1, 0, 0)?
            };
            let results = run(GemmLayout::WeightGradient, &x, bias)?;
            gradients.weight = results
                .product
                .filter(|_| needs_grad.weight)
                .map(Output::into_tensor);
            gradients.bias = results.bias_gradient.map(Output::into_tensor);
        }
        Ok(gradients)
    }
}

impl Operator<3> for GroupedLinearOp {
    type PerInput<T> = AffineInputs<T>;
    type Saved = Option<Tensor>;

    fn name(&self) -> &'static str {
        NAME
    }

    fn inputs(&mut self) -> AffineInputs<Option<&mut Tensor>> {
        AffineInputs {
            x: Some(&mut self.x),
            weight: Some(&mut self.weight),
            bias: self.bias.as_mut(),
        }
    }

    fn needs_reference(&self) -> bool {
        // The grouped GEMM has a fallback of its own.
        false
    }

    fn reference(&self) -> Result<(Tensor, Option<Tensor>)> {
        if let Some(y) = reference::forward(self.check()?.call())? {
            return Ok((y, None));
        }
        // With no rows in any group, plain ops would leave the inputs without gradients.
        let (y, before_gelu) = self.launch(true)?;
        Ok((self.clone().attach(y, before_gelu)?, None))
    }

    fn launch(&self, saves: bool) -> Result<(Output, Option<Tensor>)> {
        let checked = self.check()?;
        let keeps_before_gelu = self.options.gelu.is_some() && saves;
        let results = GroupedGemm {
            keeps_before_gelu,
            ..checked.call()
        }
        .run()?;
        let y = results.product.context("the product is missing")?;
        Ok((y, results.before_gelu.map(Output::into_tensor)))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        before_gelu: &Option<Tensor>,
        needs_grad: AffineInputs<bool>,
    ) -> Result<AffineInputs<Option<Tensor>>> {
        self.backward(dy, before_gelu.as_ref(), needs_grad)
    }
}
