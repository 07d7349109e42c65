//! RMSNorm, and LayerNorm, which is the same formula on a centred row:
//! `y = (x - mean) * inv_std * (weight + weight_offset) + bias`.

use candle_core::{Context, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{LayerNormOptions, RmsNormOptions};
use super::{cpu, reference};
use crate::autograd::dispatch::{
    any_tracked, composed_gradients, lacks_kernel, run_kernel, wants_second_order, zero_gradients,
};
use crate::autograd::mode::{detach_under_no_grad, is_tracked};
use crate::autograd::node::attach;
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::backend::rows::stats_dims;

/// One member of the family. Only centred norms take a bias, and only the others a residual or a
/// weight offset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    pub name: &'static str,
    /// What the backward calls the tensor that was normalised.
    pub saved_name: &'static str,
    pub centered: bool,
    pub axes: usize,
    pub eps: f64,
    pub weight_offset: f32,
}

#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub x: &'a Tensor,
    /// Added to `x`; in the backward, where `x` is that sum, it is the sum's own gradient.
    pub residual: Option<&'a Tensor>,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
}

impl<'a> Inputs<'a> {
    pub fn new(x: &'a Tensor, weight: Option<&'a Tensor>, bias: Option<&'a Tensor>) -> Self {
        Self {
            x,
            residual: None,
            weight,
            bias,
        }
    }

    pub fn with_residual(self, residual: Option<&'a Tensor>) -> Self {
        Self { residual, ..self }
    }

    pub(super) fn all(self) -> [Option<&'a Tensor>; 4] {
        [Some(self.x), self.residual, self.weight, self.bias]
    }
}

/// `sum` is there with a residual, and `stats` on request.
pub(crate) struct Outputs<T> {
    pub y: T,
    pub sum: Option<T>,
    pub stats: Option<T>,
}

impl Outputs<Tensor> {
    pub fn sum(&self) -> Result<Tensor> {
        self.sum.clone().context("no residual was given")
    }

    pub fn stats(&self) -> Result<Tensor> {
        self.stats.clone().context("no statistics were kept")
    }
}

impl Norm {
    pub fn rms(options: RmsNormOptions) -> Self {
        Self {
            name: "rms_norm",
            saved_name: "x",
            centered: false,
            axes: 1,
            eps: options.eps,
            weight_offset: options.unit_offset.into(),
        }
    }

    pub fn add_rms(options: RmsNormOptions) -> Self {
        Self {
            name: "add_rms_norm",
            saved_name: "sum",
            ..Self::rms(options)
        }
    }

    pub fn layer(options: LayerNormOptions) -> Self {
        Self {
            name: "layer_norm",
            saved_name: "x",
            centered: true,
            axes: options.axes,
            eps: options.eps,
            weight_offset: 0.0,
        }
    }

    pub fn over(self, axes: usize) -> Self {
        Self { axes, ..self }
    }

    /// The forward pass, in the graph.
    pub fn apply(self, inputs: Inputs) -> Result<Outputs<Tensor>> {
        self.check("x", inputs)?
            .like_x("residual", inputs.residual)?;
        if lacks_kernel(inputs.x) || wants_second_order(&inputs.all()) {
            return match self.on_metal_kernel(inputs) {
                Some(y) => Ok(Outputs {
                    y: y?,
                    sum: None,
                    stats: None,
                }),
                None => Ok(reference::forward(self, inputs)?.map(detach_under_no_grad)),
            };
        }
        let Outputs { y, sum, stats } = self.launch(inputs, any_tracked(&inputs.all()))?;
        let addends = [Some(inputs.x), inputs.residual];
        let pass_on = |dsum: &Tensor, _| Ok([Some(dsum.detach()), Some(dsum.detach())]);
        let sum = sum
            .map(|sum| attach(self.name, sum, addends, pass_on))
            .transpose()?;
        let y = match stats {
            None => y.into_tensor(),
            Some(stats) => {
                let x = sum.as_ref().unwrap_or(inputs.x);
                let edges = [Some(x), inputs.weight, inputs.bias];
                let (x, stats) = (x.detach(), stats.into_tensor());
                let [weight, bias] = [inputs.weight, inputs.bias].map(|t| t.map(Tensor::detach));
                attach(self.name, y, edges, move |dy, wanted| {
                    let saved = Inputs::new(&x, weight.as_ref(), bias.as_ref());
                    self.backward(dy, saved, &stats, wanted)
                })?
            }
        };
        let stats = None;
        Ok(Outputs { y, sum, stats })
    }

    /// The forward pass with its statistics, outside the graph.
    pub fn forward(self, inputs: Inputs) -> Result<Outputs<Tensor>> {
        self.check("x", inputs)?
            .like_x("residual", inputs.residual)?;
        Ok(if lacks_kernel(inputs.x) {
            reference::forward(self, inputs)?.map(|output| output.detach())
        } else {
            self.launch(inputs, true)?.map(Output::into_tensor)
        })
    }

    /// The gradients of `x`, weight and bias.
    pub fn backward(
        self,
        dy: &Tensor,
        inputs: Inputs,
        stats: &Tensor,
        wanted: [bool; 3],
    ) -> Result<[Option<Tensor>; 3]> {
        let Inputs {
            x, weight, bias, ..
        } = inputs;
        let check = self.check(self.saved_name, inputs)?;
        check.like_x("dy", Some(dy))?;
        check.like_x("dsum", inputs.residual)?;
        check.stats(stats, &self.stats_dims(x))?;

        let arguments = [Some(x), weight, bias];
        let wanted = std::array::from_fn(|i| wanted[i] && arguments[i].is_some());
        if x.elem_count() == 0 || wanted == [false; 3] {
            return zero_gradients(arguments, wanted);
        }
        if lacks_kernel(x) {
            let mut gradients =
                composed_gradients(dy, arguments, wanted, |[leaf, weight, bias]| {
                    Ok(reference::forward(self, Inputs::new(leaf.unwrap_or(x), weight, bias))?.y)
                })?;
            if let (Some(dx), Some(dsum)) = (&mut gradients[0], inputs.residual) {
                *dx = dx.add(&dsum.detach())?;
            }
            return Ok(gradients);
        }
        let gradients = run_kernel!(x, backward(self, dy, inputs, stats, wanted))?;
        Ok(gradients.map(|gradient| gradient.map(Output::into_tensor)))
    }

    /// For checked arguments of an RMSNorm with a residual: the gradients of `x` and the weight, and
    /// the output again.
    pub fn backward_and_output(
        self,
        dy: &Tensor,
        inputs: Inputs,
        stats: &Tensor,
        [wants_dx, wants_dweight, wants_y]: [bool; 3],
    ) -> Result<[Option<Tensor>; 3]> {
        #[cfg(feature = "cuda")]
        if dy.device().is_cuda() && wants_dx {
            let wanted = [true, wants_dweight, false, wants_y];
            let [dx, dweight, _, y] = cuda::backward_and_output(self, dy, inputs, stats, wanted)?;
            return Ok([dx, dweight, y].map(|result| result.map(Output::into_tensor)));
        }
        let [dx, dweight, _] =
            self.backward(dy, inputs, stats, [wants_dx, wants_dweight, false])?;
        let y = wants_y.then(|| self.launch(inputs.with_residual(None), false));
        Ok([
            dx,
            dweight,
            y.transpose()?.map(|outputs| outputs.y.into_tensor()),
        ])
    }

    pub(super) fn check<'a>(self, x_name: &'static str, inputs: Inputs<'a>) -> Result<Check<'a>> {
        let x = inputs.x;
        let check = Check::new(self.name, x_name, x, self.axes)?;
        let row = &x.dims()[x.rank() - self.axes..];
        check.parameter("weight", inputs.weight, row)?;
        check.parameter("bias", inputs.bias, row)?;
        check.eps(self.eps)?;
        Ok(check)
    }

    pub(super) fn launch(self, inputs: Inputs, keep_stats: bool) -> Result<Outputs<Output>> {
        let x = inputs.x;
        if x.elem_count() > 0 {
            return run_kernel!(x, forward(self, inputs, keep_stats));
        }
        let stats = Output::zero_stats(keep_stats, x, &self.stats_dims(x))?;
        Ok(Outputs {
            y: Output::zeros_like(x)?,
            sum: inputs.residual.map(Output::zeros_like).transpose()?,
            stats,
        })
    }

    /// candle-nn's Metal kernel, where it applies and no gradient is at stake.
    pub(super) fn on_metal_kernel(self, inputs: Inputs) -> Option<Result<Tensor>> {
        let x = inputs.x;
        let plain = |t: &&Tensor| !is_tracked(t) && t.is_contiguous() && t.dtype() == x.dtype();
        let applies = x.device().is_metal()
            && inputs.all().iter().flatten().all(plain)
            && inputs.residual.is_none()
            && (self.axes, self.weight_offset) == (1, 0.0);
        let (weight, eps) = (inputs.weight.filter(|_| applies)?, self.eps as f32);
        Some(if self.centered {
            candle_nn::ops::layer_norm(x, weight, inputs.bias?, eps)
        } else {
            candle_nn::ops::rms_norm(x, weight, eps)
        })
    }

    /// Per row: the mean if centred, then the inverse deviation.
    pub(super) fn stats_dims(self, x: &Tensor) -> Vec<usize> {
        stats_dims(x, self.axes, 1 + usize::from(self.centered))
    }
}

impl<T> Outputs<T> {
    pub(super) fn map<U>(self, convert: impl Fn(T) -> U) -> Outputs<U> {
        Outputs {
            y: convert(self.y),
            sum: self.sum.map(&convert),
            stats: self.stats.map(&convert),
        }
    }
}
