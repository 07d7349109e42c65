//! grouped_linear: the three products of a layer, joined in the graph.

use candle_core::{Context, DType, Result, Tensor};

use super::options::GroupedLinearOptions;
use crate::autograd::autocast::Fp8Options;
use crate::autograd::mode::Mode;
use crate::autograd::operator::{AffineInputs, Operator};
use crate::backend::check::{Check, fail};
use crate::backend::output::Output;
use crate::kernels::activation::op::Function;
use crate::kernels::fp8::RowGroups;
use crate::kernels::fp8::operands::Fp8Operands;
use crate::kernels::grouped_gemm::call::GroupedGemm;
use crate::kernels::grouped_gemm::check::Checked;
use crate::kernels::grouped_gemm::fp8::{applying, quantise_rows};
use crate::kernels::grouped_gemm::{GemmLayout, GroupedGemmOptions, Groups, reference};

const NAME: &str = "grouped_linear";

#[derive(Clone)]
pub(super) struct GroupedLinearOp {
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    ends: Tensor,
    options: GroupedLinearOptions,
    fp8: Option<Fp8Options>,
}

pub(super) struct Saved {
    pub before_gelu: Option<Tensor>,
    fp8: Option<Fp8Operands>,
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
            fp8: None,
        }
    }

    /// Follows any [`fp8_autocast`](crate::fp8_autocast).
    pub fn with_autocast(self) -> Self {
        Self {
            fp8: Mode::current().fp8,
            ..self
        }
    }

    /// The arguments must have been checked.
    fn fp8_operands(&self) -> Result<Option<Fp8Operands>> {
        let convert = |options| {
            let x = quantise_rows(&self.x, &RowGroups::new(&self.ends, self.x.dim(0)?)?)?;
            Fp8Operands::new(x, std::slice::from_ref(&self.weight), options, true)
        };
        applying(self.fp8, &self.x, self.weight.dims3()?.into())?
            .map(convert)
            .transpose()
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
        fp8: Option<&Fp8Operands>,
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
        let fp8 = fp8
            .map(|fp8| {
                fp8.clone()
                    .with_gradient(dy, needs_grad.x, needs_grad.weight)
            })
            .transpose()?;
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
            .run_on(fp8.as_ref().filter(|_| bias.is_none()))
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
        // The weight's product also sums the bias gradient, but not from FP8 codes.
        let together = bias.filter(|_| needs_grad.weight && fp8.is_none());
        if needs_grad.weight {
            let results = run(GemmLayout::WeightGradient, &self.x, together)?;
            gradients.weight = results.product.map(Output::into_tensor);
            gradients.bias = results.bias_gradient.map(Output::into_tensor);
        }
        if bias != together {
            // With no columns of `x`, only the bias gradient is left to compute.
            let results = run(
                GemmLayout::WeightGradient,
                &self.x.detach().narrow(1, 0, 0)?,
                bias,
            )?;
            gradients.bias = results.bias_gradient.map(Output::into_tensor);
        }
        Ok(gradients)
    }
}

impl Operator<3> for GroupedLinearOp {
    type PerInput<T> = AffineInputs<T>;
    type Saved = Saved;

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

    fn reference(&self) -> Result<(Tensor, Saved)> {
        let nothing = Saved {
            before_gelu: None,
            fp8: None,
        };
        if let Some(y) = reference::forward(self.check()?.call())? {
            return Ok((y, nothing));
        }
        // With no rows in any group, plain ops would leave the inputs without gradients.
        let (y, saved) = self.launch(true)?;
        Ok((self.clone().attach(y, saved)?, nothing))
    }

    fn launch(&self, saves: bool) -> Result<(Output, Saved)> {
        let (checked, fp8) = (self.check()?, self.fp8_operands()?);
        let keeps_before_gelu = self.options.gelu.is_some() && saves;
        let results = GroupedGemm {
            keeps_before_gelu,
            ..checked.call()
        }
        .run_on(fp8.as_ref())?;
        let y = results.product.context("the product is missing")?;
        Ok((
            y,
            Saved {
                before_gelu: results.before_gelu.map(Output::into_tensor),
                fp8: fp8.map(Fp8Operands::saved),
            },
        ))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        saved: &Saved,
        needs_grad: AffineInputs<bool>,
    ) -> Result<AffineInputs<Option<Tensor>>> {
        self.backward(
            dy,
            saved.before_gelu.as_ref(),
            saved.fp8.as_ref(),
            needs_grad,
        )
    }
}
