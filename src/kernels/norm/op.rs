//! RMSNorm, and LayerNorm, which is the same formula on a centred row:
//! `y = (x - mean) * inv_std * (weight + weight_offset) + bias`.

use candle_core::{Context, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{LayerNormOptions, RmsNormOptions};
use super::{cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel, wants_second_order};
use crate::autograd::graph::without_values;
use crate::autograd::mode::{detach_under_no_grad, is_tracked};
use crate::autograd::node::attach;
use crate::autograd::operator::{AffineInputs, Operator, saved_tensor};
use crate::backend::check::Check;
use crate::backend::fp8::FusedAmax;
use crate::backend::output::Output;
use crate::backend::rows::stats_dims;

/// One member of the family. Only centred norms take a bias, and only the others a residual or a
/// weight offset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    name: &'static str,
    /// What errors call the tensor that is normalised.
    x_name: &'static str,
    pub(super) centered: bool,
    pub(super) axes: usize,
    pub(super) eps: f64,
    pub(super) weight_offset: f32,
}

#[derive(Clone)]
pub(crate) struct NormOp {
    pub(super) norm: Norm,
    pub(super) x: Tensor,
    pub(super) weight: Option<Tensor>,
    pub(super) bias: Option<Tensor>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(super) amax: FusedAmax,
}

/// A tensor like the input, which a forward kernel adds.
#[derive(Clone, Copy, Default)]
pub(super) struct Residual<'a> {
    /// To the input.
    pub before: Option<&'a Tensor>,
    /// Or else to an RMSNorm's output.
    pub after: Option<&'a Tensor>,
}

/// A forward kernel's results: `sum` is there with a residual before, and `stats` on request.
pub(super) struct Outputs {
    pub y: Output,
    pub sum: Option<Output>,
    pub stats: Option<Output>,
}

impl Norm {
    pub fn rms(options: RmsNormOptions) -> Self {
        Self {
            name: "rms_norm",
            x_name: "x",
            centered: false,
            axes: 1,
            eps: options.eps,
            weight_offset: options.unit_offset.into(),
        }
    }

    /// Its backward pass gets the sum in place of `x`, hence the choice of `x_name`.
    pub(super) fn add_rms(options: RmsNormOptions, x_name: &'static str) -> Self {
        Self {
            name: "add_rms_norm",
            x_name,
            ..Self::rms(options)
        }
    }

    pub fn layer(options: LayerNormOptions) -> Self {
        Self {
            name: "layer_norm",
            x_name: "x",
            centered: true,
            axes: options.axes,
            eps: options.eps,
            weight_offset: 0.0,
        }
    }

    pub fn over(self, axes: usize) -> Self {
        Self { axes, ..self }
    }

    /// Checks the arguments of one call.
    pub fn of(self, x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Result<NormOp> {
        let check = Check::new(self.name, self.x_name, x, self.axes)?;
        let row = &x.dims()[x.rank() - self.axes..];
        check.parameter("weight", weight, row)?;
        check.parameter("bias", bias, row)?;
        check.eps(self.eps)?;
        Ok(NormOp {
            norm: self,
            x: x.clone(),
            weight: weight.cloned(),
            bias: bias.cloned(),
            amax: FusedAmax::default(),
        })
    }

    /// Each row has its mean if centred, then its inverse deviation.
    pub(super) fn stats_dims(self, x: &Tensor) -> Vec<usize> {
        stats_dims(x, self.axes, 1 + usize::from(self.centered))
    }
}

impl NormOp {
    /// An RMSNorm then takes the amax in one pass: of its output, or of `dx` if it adds a `dsum`.
    #[must_use]
    pub fn with_amax(self, amax: FusedAmax) -> Self {
        Self { amax, ..self }
    }

    /// [`Operator::apply`], or candle-nn's Metal kernel where it applies and no gradient is at stake.
    pub fn normalise(mut self) -> Result<Tensor> {
        let (norm, dtype) = (self.norm, self.x.dtype());
        let is_plain = |t: &Tensor| !is_tracked(t) && t.is_contiguous() && t.dtype() == dtype;
        let suits_metal = self.x.device().is_metal()
            && self.needs_reference()
            && (norm.axes, norm.weight_offset) == (1, 0.0)
            && self.input_array().into_iter().flatten().all(is_plain);
        match (&self.weight, &self.bias) {
            (Some(weight), Some(bias)) if suits_metal => {
                candle_nn::ops::layer_norm(&self.x, weight, bias, norm.eps as f32)
            }
            (Some(weight), None) if suits_metal && !norm.centered => {
                candle_nn::ops::rms_norm(&self.x, weight, norm.eps as f32)
            }
            _ => self.apply(),
        }
    }

    /// The norm of `x + residual`, and that sum, in the graph. One launch feeds two nodes.
    pub(super) fn apply_with_residual(mut self, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        self.check().like_x("residual", Some(residual))?;
        if self.takes_reference() || wants_second_order(&[Some(residual)]) {
            self.x = detach_under_no_grad(self.x.add(residual)?);
            return Ok((detach_under_no_grad(self.reference()?.0), self.x));
        }
        let saves = self.is_tracked() || is_tracked(residual);
        let Outputs { y, sum, stats } = self.run(Some(residual), saves)?;
        let pass_on = |dsum: &Tensor, _| Ok([Some(dsum.detach()), Some(dsum.detach())]);
        let addends = [&self.x, residual].map(without_values);
        let sum = attach(
            self.name(),
            sum.context(NO_SUM)?,
            addends.each_ref().map(Some),
            pass_on,
        )?;
        self.x = sum.clone();
        Ok((self.attach(y, stats.map(Output::into_tensor))?, sum))
    }

    /// The same outside the graph, followed by the statistics.
    pub(super) fn forward_with_residual(
        mut self,
        residual: &Tensor,
    ) -> Result<(Tensor, Tensor, Tensor)> {
        self.check().like_x("residual", Some(residual))?;
        if self.needs_reference() {
            let sum = self.x.add(residual)?.detach();
            self.x = sum.clone();
            return self.forward().map(|(y, stats)| (y, sum, stats));
        }
        let Outputs { y, sum, stats } = self.run(Some(residual), true)?;
        let (sum, stats) = sum.zip(stats).context(NO_SUM)?;
        Ok((y.into_tensor(), sum.into_tensor(), stats.into_tensor()))
    }

    /// `residual` plus an RMSNorm's output, rounded once, and the statistics. `x` is like `residual`,
    /// has a kernel and is not empty.
    pub fn forward_onto(&self, residual: &Tensor) -> Result<(Output, Tensor)> {
        let residual = Residual {
            before: None,
            after: Some(residual),
        };
        let Outputs { y, stats, .. } = run_kernel!(self.x, forward(self, residual, true))?;
        Ok((y, stats.context("there are no statistics")?.into_tensor()))
    }

    /// Where `x` is a residual sum, `dsum` is that sum's own gradient, and is added to `dx`.
    pub fn backward(
        &self,
        dy: &Tensor,
        dsum: Option<&Tensor>,
        stats: &Tensor,
        needs_grad: AffineInputs<bool>,
    ) -> Result<AffineInputs<Option<Tensor>>> {
        let check = self.check();
        check.like_x("dy", Some(dy))?;
        check.like_x("dsum", dsum)?;
        check.stats(stats, &self.norm.stats_dims(&self.x))?;
        let mut gradients = self.dispatch_backward(dy, needs_grad, |needs_grad| {
            run_kernel!(self.x, backward(self, dy, dsum, stats, needs_grad))
        })?;
        if let (Some(dx), Some(dsum), true) = (&mut gradients.x, dsum, self.needs_reference()) {
            *dx = dx.add(&dsum.detach())?;
        }
        Ok(gradients)
    }

    /// [`Self::backward`] of an RMSNorm on checked arguments, and on request its output, which the
    /// CUDA kernel recomputes on the way.
    pub fn backward_and_output(
        &self,
        dy: &Tensor,
        dsum: &Tensor,
        stats: &Tensor,
        needs_grad: AffineInputs<bool>,
        needs_output: bool,
    ) -> Result<(AffineInputs<Option<Tensor>>, Option<Tensor>)> {
        #[cfg(feature = "cuda")]
        if dy.device().is_cuda() && needs_grad.x {
            let (gradients, y) =
                cuda::backward_and_output(self, dy, Some(dsum), stats, needs_grad, needs_output)?;
            let finish = |output: Option<Output>| output.map(Output::into_tensor);
            return Ok((<[_; 3]>::from(gradients).map(finish).into(), finish(y)));
        }
        let gradients = self.backward(dy, Some(dsum), stats, needs_grad)?;
        let y = needs_output.then(|| self.launch(false)).transpose()?;
        Ok((gradients, y.map(|(y, _)| y.into_tensor())))
    }

    fn check(&self) -> Check<'_> {
        Check::any(self.norm.name, self.norm.x_name, &self.x)
    }

    fn run(&self, residual: Option<&Tensor>, saves: bool) -> Result<Outputs> {
        if self.x.elem_count() > 0 {
            let residual = Residual {
                before: residual,
                after: None,
            };
            return run_kernel!(self.x, forward(self, residual, saves));
        }
        let (y, stats) = Output::of_empty(&self.x, saves, &self.norm.stats_dims(&self.x))?;
        let sum = residual.map(Output::zeros_like).transpose()?;
        Ok(Outputs { y, sum, stats })
    }
}

const NO_SUM: &str = "the sum is missing";

impl Operator<3> for NormOp {
    type PerInput<T> = AffineInputs<T>;
    type Saved = Option<Tensor>;

    fn name(&self) -> &'static str {
        self.norm.name
    }

    fn inputs(&mut self) -> AffineInputs<Option<&mut Tensor>> {
        AffineInputs {
            x: Some(&mut self.x),
            weight: self.weight.as_mut(),
            bias: self.bias.as_mut(),
        }
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, Option<Tensor>)> {
        reference::forward(self).map(|(y, stats)| (y, Some(stats)))
    }

    fn launch(&self, saves: bool) -> Result<(Output, Option<Tensor>)> {
        let Outputs { y, stats, .. } = self.run(None, saves)?;
        Ok((y, stats.map(Output::into_tensor)))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        stats: &Option<Tensor>,
        needs_grad: AffineInputs<bool>,
    ) -> Result<AffineInputs<Option<Tensor>>> {
        self.backward(dy, None, saved_tensor(stats)?, needs_grad)
    }
}
