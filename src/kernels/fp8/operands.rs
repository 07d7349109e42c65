//! The FP8 operands of a layer's three products. Its bias and its adapter keep their precision.

use candle_core::{Context, DType, Result, Tensor};

use super::{ALIGNMENT, Factor, Quantised, Request, check_device};
use crate::autograd::autocast::Fp8Options;
use crate::autograd::mode::Mode;
use crate::backend::fp8::{Fp8Format, FusedAmax};
use crate::backend::output::Output;
use crate::backend::rows::RowShape;
use crate::kernels::grouped_gemm::GemmLayout;
use crate::kernels::matmul::Dest;

/// Inside an FP8 scope, asks for the amax of a layer's input.
pub(crate) fn input_amax() -> FusedAmax {
    FusedAmax::new(Mode::current().fp8.map(|_| Fp8Format::E4M3))
}

/// `options`, unless `x` is f64. A device without FP8 is an error, whatever the sizes.
pub(crate) fn enabled(options: Option<Fp8Options>, x: &Tensor) -> Result<Option<Fp8Options>> {
    let options = options.filter(|_| x.dtype() != DType::F64);
    if options.is_some() {
        check_device(x.device())?;
    }
    Ok(options)
}

/// `options`, if they apply to an input with the rows, dtype and device of `like`, and to the `weights`
/// one above the other.
pub(crate) fn applying(
    options: Option<Fp8Options>,
    like: &Tensor,
    weights: &[Tensor],
) -> Result<Option<Fp8Options>> {
    let Some(options) = enabled(options, like)? else {
        return Ok(None);
    };
    let heights = || weights.iter().map(|weight| weight.dims()[0]);
    let applies = options.applies(
        RowShape::of(like, 1).rows,
        weights[0].dim(1)?,
        heights().sum(),
    ) && heights().all(|height| height > 0 && height.is_multiple_of(ALIGNMENT));
    Ok(applies.then_some(options))
}

/// The operands of one call of a layer, as far as its passes have come.
#[derive(Clone, Debug)]
pub(crate) struct Fp8Operands {
    pub x: Quantised,
    pub dy: Option<Quantised>,
    pub weight: Quantised,
    /// What `weight` was made of.
    weights: Vec<Tensor>,
    gradient_format: Fp8Format,
    /// That of `dy`, if the kernel that made it has found it.
    pub gradient_scale: Option<Tensor>,
}

impl Fp8Operands {
    pub fn new(
        x: Quantised,
        weights: &[Tensor],
        options: Fp8Options,
        needs_output: bool,
    ) -> Result<Self> {
        Ok(Self {
            x,
            dy: None,
            weight: super::weights::convert(weights, needs_output)?,
            weights: weights.iter().map(Tensor::detach).collect(),
            gradient_format: options.gradient_format,
            gradient_scale: None,
        })
    }

    /// Calls `multiply` with the two copies that the product of this `layout` reads. For a weight's
    /// gradient it converts the parts of `x`, unless the transposed copy of that was kept.
    pub fn product<R>(
        &self,
        layout: GemmLayout,
        x: &[Tensor],
        multiply: impl FnOnce([Factor; 2]) -> Result<R>,
    ) -> Result<R> {
        match layout {
            GemmLayout::Forward => multiply([self.x.plain()?, self.weight.plain()?]),
            GemmLayout::InputGradient => {
                let weight = self.weight.or_transposed_from(&self.weights)?;
                multiply([self.dy()?.plain()?, weight.transposed()?])
            }
            GemmLayout::WeightGradient => {
                let x = self.x.or_transposed_from(x)?;
                multiply([self.dy()?.transposed()?, x.transposed()?])
            }
        }
    }

    pub fn output(&self, bias: Option<&Tensor>, dest: Dest) -> Result<Output> {
        self.product(GemmLayout::Forward, &[], |[a, b]| {
            a.times_transposed(b, bias, dest)
        })
    }

    /// With another conversion of the same input.
    #[must_use]
    pub fn with_input(self, x: Quantised) -> Self {
        Self { x, ..self }
    }

    /// What the backward pass reads.
    #[must_use]
    pub fn saved(self) -> Self {
        Self {
            x: self.x.without_plain(),
            weight: self.weight.without_plain(),
            ..self
        }
    }

    /// Asks for the amax of `dy`.
    pub fn gradient_amax(&self) -> FusedAmax {
        FusedAmax::new(Some(self.gradient_format))
    }

    /// How to convert `dy` for the gradients that are needed.
    pub fn gradient_request(&self, needs_dx: bool, needs_dweight: bool) -> Request {
        Request {
            format: self.gradient_format,
            scale: self.gradient_scale.clone(),
            groups: self.x.groups.clone(),
            ..Request::e4m3(needs_dx, needs_dweight)
        }
    }

    pub fn with_gradient(self, dy: &Tensor, needs_dx: bool, needs_dweight: bool) -> Result<Self> {
        let request = self.gradient_request(needs_dx, needs_dweight);
        let dy =
            (needs_dx || needs_dweight).then(|| Quantised::new(std::slice::from_ref(dy), request));
        Ok(Self {
            dy: dy.transpose()?,
            ..self
        })
    }

    pub fn input_gradient(&self, dest: Dest) -> Result<Output> {
        self.product(GemmLayout::InputGradient, &[], |[a, b]| {
            a.times_transposed(b, None, dest)
        })
    }

    pub fn weight_gradient(&self, x: Option<&Tensor>, dest: Dest) -> Result<Output> {
        self.product(
            GemmLayout::WeightGradient,
            x.cloned().as_slice(),
            |[a, b]| a.times_transposed(b, None, dest),
        )
    }

    fn dy(&self) -> Result<&Quantised> {
        self.dy.as_ref().context("a gradient is missing")
    }
}
