//! Checks and dispatch of PReLU.

use candle_core::{Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::{cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel};
use crate::autograd::operator::{Operator, per_input};
use crate::backend::check::Check;
use crate::backend::output::Output;
use crate::backend::rows::adjacent_axes;

pub(super) const NAME: &str = "prelu";

per_input!(PreluInputs { x, weight });

#[derive(Clone)]
pub(super) struct PreluOp {
    pub x: Tensor,
    pub weight: Tensor,
}

/// How a kernel sees `x`.
#[derive(Clone, Copy)]
pub(super) struct RowView {
    /// The trailing axes that make a row.
    pub axes: usize,
    /// Whether each column has its weight. Otherwise the rows take the weights in turn.
    pub by_column: bool,
}

impl PreluOp {
    pub fn new(x: &Tensor, weight: &Tensor) -> Result<Self> {
        let check = Check::float(NAME, "x", x)?;
        let channels = x.dims().get(1..2).unwrap_or(x.dims());
        if ![&[1], channels, x.dims()].contains(&weight.dims()) {
            let expected = format!("have shape {channels:?}, shape [1] or that of x");
            return check.fail("weight", expected, format!("{:?}", weight.dims()));
        }
        check.parameter("weight", Some(weight), weight.dims())?;
        Ok(Self {
            x: x.clone(),
            weight: weight.clone(),
        })
    }

    pub fn view(&self, dy: Option<&Tensor>) -> RowView {
        let (rank, dims) = (self.x.rank(), self.x.dims());
        let (axes, by_column) = if self.weight.elem_count() == 1 {
            (adjacent_axes(&[Some(&self.x), dy]), false)
        } else if self.weight.dims() == dims {
            (rank, true)
        } else if dims[2..].iter().all(|&size| size == 1) {
            (rank - 1, true)
        } else {
            (rank - 2, false)
        };
        RowView { axes, by_column }
    }

    pub fn backward(
        &self,
        dy: &Tensor,
        needs_grad: PreluInputs<bool>,
    ) -> Result<PreluInputs<Option<Tensor>>> {
        Check::any(NAME, "x", &self.x).like_x("dy", Some(dy))?;
        self.dispatch_backward(dy, needs_grad, |needs_grad| {
            run_kernel!(self.x, backward(self, dy, needs_grad))
        })
    }
}

impl Operator<2> for PreluOp {
    type PerInput<T> = PreluInputs<T>;
    type Saved = ();

    fn name(&self) -> &'static str {
        NAME
    }

    fn inputs(&mut self) -> PreluInputs<Option<&mut Tensor>> {
        PreluInputs {
            x: Some(&mut self.x),
            weight: Some(&mut self.weight),
        }
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        Ok((reference::forward(&self.x, &self.weight)?, ()))
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        let y = match self.x.elem_count() {
            0 => Output::zeros_like(&self.x)?,
            _ => run_kernel!(self.x, forward(self))?,
        };
        Ok((y, ()))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        _: &(),
        needs_grad: PreluInputs<bool>,
    ) -> Result<PreluInputs<Option<Tensor>>> {
        self.backward(dy, needs_grad)
    }
}
