//! Checks and dispatch of PolyNorm.

use candle_core::{Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::{cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel};
use crate::autograd::operator::{Operator, per_input, saved_tensor};
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::backend::rows::stats_dims;

per_input!(PolyNormInputs {
    x,
    up,
    weight,
    bias
});

/// One call of `poly_norm`, or with `up` of `poly_norm_mul`.
#[derive(Clone)]
pub(crate) struct PolyNormOp {
    pub x: Tensor,
    pub up: Option<Tensor>,
    pub weight: Tensor,
    pub bias: Tensor,
    pub eps: f64,
}

impl PolyNormOp {
    pub fn new(
        x: &Tensor,
        up: Option<&Tensor>,
        weight: &Tensor,
        bias: &Tensor,
        eps: impl Into<f64>,
    ) -> Result<Self> {
        let op = Self {
            x: x.clone(),
            up: up.cloned(),
            weight: weight.clone(),
            bias: bias.clone(),
            eps: eps.into(),
        };
        let check = op.check()?;
        check.like_x("up", up)?;
        check.parameter("weight", Some(weight), &[3])?;
        check.parameter("bias", Some(bias), &[1])?;
        check.eps(op.eps)?;
        Ok(op)
    }

    pub fn backward(
        &self,
        dy: &Tensor,
        stats: &Tensor,
        needs_grad: PolyNormInputs<bool>,
    ) -> Result<PolyNormInputs<Option<Tensor>>> {
        let check = self.check()?;
        check.like_x("dy", Some(dy))?;
        check.stats(stats, &self.stats_dims())?;
        self.dispatch_backward(dy, needs_grad, |needs_grad| {
            run_kernel!(self.x, backward(self, dy, stats, needs_grad))
        })
    }

    /// Each row has the inverse root mean square of the cube, the square and `x`.
    pub(super) fn stats_dims(&self) -> Vec<usize> {
        stats_dims(&self.x, 1, 3)
    }

    fn check(&self) -> Result<Check<'_>> {
        let x_name = if self.up.is_some() { "gate" } else { "x" };
        Check::new(self.name(), x_name, &self.x, 1)
    }
}

impl Operator<4> for PolyNormOp {
    type PerInput<T> = PolyNormInputs<T>;
    type Saved = Option<Tensor>;

    fn name(&self) -> &'static str {
        if self.up.is_some() {
            "poly_norm_mul"
        } else {
            "poly_norm"
        }
    }

    fn inputs(&mut self) -> PolyNormInputs<Option<&mut Tensor>> {
        PolyNormInputs {
            x: Some(&mut self.x),
            up: self.up.as_mut(),
            weight: Some(&mut self.weight),
            bias: Some(&mut self.bias),
        }
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, Option<Tensor>)> {
        reference::forward(self).map(|(y, stats)| (y, Some(stats)))
    }

    fn launch(&self, saves: bool) -> Result<(Output, Option<Tensor>)> {
        let (y, stats) = match self.x.elem_count() {
            0 => Output::of_empty(&self.x, saves, &self.stats_dims())?,
            _ => run_kernel!(self.x, forward(self, saves))?,
        };
        Ok((y, stats.map(Output::into_tensor)))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        stats: &Option<Tensor>,
        needs_grad: PolyNormInputs<bool>,
    ) -> Result<PolyNormInputs<Option<Tensor>>> {
        self.backward(dy, saved_tensor(stats)?, needs_grad)
    }
}
