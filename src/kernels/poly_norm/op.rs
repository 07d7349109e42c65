//! Checks PolyNorm's arguments, picks its path, and joins it to the graph.

use candle_core::{Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::{cpu, reference};
use crate::autograd::dispatch::{
    any_tracked, composed_gradients, lacks_kernel, run_kernel, wants_second_order, zero_gradients,
};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach;
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::backend::rows::stats_dims;

/// One call of `poly_norm`, or with `up` of `poly_norm_mul`.
#[derive(Clone, Copy)]
pub(crate) struct Poly<'a> {
    pub x: &'a Tensor,
    pub up: Option<&'a Tensor>,
    pub weight: &'a Tensor,
    pub bias: &'a Tensor,
    pub eps: f64,
}

impl<'a> Poly<'a> {
    pub fn new(
        x: &'a Tensor,
        up: Option<&'a Tensor>,
        weight: &'a Tensor,
        bias: &'a Tensor,
        eps: impl Into<f64>,
    ) -> Self {
        Self {
            x,
            up,
            weight,
            bias,
            eps: eps.into(),
        }
    }

    /// The forward pass, in the graph.
    pub fn apply(self) -> Result<Tensor> {
        self.check()?;
        if lacks_kernel(self.x) || wants_second_order(&self.inputs()) {
            return Ok(detach_under_no_grad(reference::forward(self)?.0));
        }
        let (y, stats) = self.launch(any_tracked(&self.inputs()))?;
        let Some(stats) = stats.map(Output::into_tensor) else {
            return Ok(y.into_tensor());
        };
        let [x, weight, bias] = [self.x, self.weight, self.bias].map(Tensor::detach);
        let (up, eps) = (self.up.map(Tensor::detach), self.eps);
        attach(self.name(), y, self.inputs(), move |dy, wanted| {
            Poly::new(&x, up.as_ref(), &weight, &bias, eps).backward(dy, &stats, wanted)
        })
    }

    /// The forward pass with its statistics, outside the graph.
    pub fn forward(self) -> Result<(Tensor, Tensor)> {
        self.check()?;
        if lacks_kernel(self.x) {
            return reference::forward(self).map(|(y, stats)| (y.detach(), stats));
        }
        match self.launch(true)? {
            (y, Some(stats)) => Ok((y.into_tensor(), stats.into_tensor())),
            (_, None) => candle_core::bail!("no statistics were kept"),
        }
    }

    /// The gradients of `x`, `up`, weight and bias.
    pub fn backward(
        self,
        dy: &Tensor,
        stats: &Tensor,
        wanted: [bool; 4],
    ) -> Result<[Option<Tensor>; 4]> {
        let check = self.check()?;
        check.like_x("dy", Some(dy))?;
        check.stats(stats, &self.stats_dims())?;
        if self.x.elem_count() == 0 || wanted == [false; 4] {
            return zero_gradients(self.inputs(), wanted);
        }
        if lacks_kernel(self.x) {
            return composed_gradients(dy, self.inputs(), wanted, |[x, up, weight, bias]| {
                let (weight, bias) = (weight.unwrap_or(self.weight), bias.unwrap_or(self.bias));
                let leaves = Poly::new(x.unwrap_or(self.x), up, weight, bias, self.eps);
                Ok(reference::forward(leaves)?.0)
            });
        }
        let gradients = run_kernel!(self.x, backward(self, dy, stats, wanted))?;
        Ok(gradients.map(|gradient| gradient.map(Output::into_tensor)))
    }

    /// Per row: the inverse root mean square of the cube, the square and `x`.
    pub(super) fn stats_dims(self) -> Vec<usize> {
        stats_dims(self.x, 1, 3)
    }

    fn name(self) -> &'static str {
        self.up.map_or("poly_norm", |_| "poly_norm_mul")
    }

    fn inputs(self) -> [Option<&'a Tensor>; 4] {
        [Some(self.x), self.up, Some(self.weight), Some(self.bias)]
    }

    fn check(self) -> Result<Check<'a>> {
        let check = Check::new(self.name(), self.up.map_or("x", |_| "gate"), self.x, 1)?;
        check.like_x("up", self.up)?;
        check.parameter("weight", Some(self.weight), &[3])?;
        check.parameter("bias", Some(self.bias), &[1])?;
        check.eps(self.eps)?;
        Ok(check)
    }

    fn launch(self, keep_stats: bool) -> Result<(Output, Option<Output>)> {
        let x = self.x;
        if x.elem_count() > 0 {
            return run_kernel!(x, forward(self, keep_stats));
        }
        let stats = Output::zero_stats(keep_stats, x, &self.stats_dims())?;
        Ok((Output::zeros_like(x)?, stats))
    }
}
