//! Checks and dispatch of the elementwise losses.

use candle_core::{Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::{KlDivOptions, cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel};
use crate::autograd::operator::{Operator, per_input};
use crate::backend::check::Check;
use crate::backend::output::Output;

#[derive(Clone, Copy)]
pub(super) enum Criterion {
    Mse,
    Huber { delta: f64 },
    BinaryCrossEntropy,
    KlDiv(KlDivOptions),
}

impl Criterion {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Mse => "mse",
            Self::Huber { .. } => "huber",
            Self::BinaryCrossEntropy => "binary_cross_entropy_with_logit",
            Self::KlDiv(_) => "kl_div",
        }
    }

    /// The kernels compute the squared error as twice Huber's loss with an infinite `delta`.
    pub(super) fn delta(self) -> Option<f32> {
        match self {
            Self::Mse => Some(f32::INFINITY),
            Self::Huber { delta } => Some(delta as f32),
            Self::BinaryCrossEntropy | Self::KlDiv(_) => None,
        }
    }

    /// What turns a kernel's sum into the loss.
    pub(super) fn scale(self, inp: &Tensor) -> f64 {
        let factor = if matches!(self, Self::Mse) { 2.0 } else { 1.0 };
        factor / self.count(inp) as f64
    }

    /// What the sum is divided by.
    pub(super) fn count(self, inp: &Tensor) -> usize {
        match (self, inp.dims()) {
            (Self::KlDiv(_), &[batch, ..]) => batch,
            _ => inp.elem_count(),
        }
    }

    /// Checks the arguments of one call.
    pub fn of(self, inp: &Tensor, target: &Tensor) -> Result<ElementwiseLossOp> {
        let check = Check::float(self.name(), "inp", inp)?;
        check.like_x("target", Some(target))?;
        if let Self::Huber { delta } = self
            && (delta.is_nan() || delta < 0.0)
        {
            return check.fail("delta", "not be negative", delta);
        }
        Ok(ElementwiseLossOp {
            criterion: self,
            inp: inp.clone(),
            target: target.clone(),
        })
    }
}

per_input!(LossInputs { inp, target });

#[derive(Clone)]
pub(super) struct ElementwiseLossOp {
    criterion: Criterion,
    inp: Tensor,
    target: Tensor,
}

impl ElementwiseLossOp {
    pub fn backward(
        &self,
        dy: &Tensor,
        needs_grad: LossInputs<bool>,
    ) -> Result<LossInputs<Option<Tensor>>> {
        let Self {
            criterion,
            inp,
            target,
        } = self;
        Check::any(self.name(), "inp", inp).like_x_but_shaped("dy", dy, &[])?;
        self.dispatch_backward(dy, needs_grad, |needs_grad| {
            run_kernel!(inp, backward(*criterion, dy, inp, target, needs_grad))
        })
    }
}

impl Operator<2> for ElementwiseLossOp {
    type PerInput<T> = LossInputs<T>;
    type Saved = ();

    fn name(&self) -> &'static str {
        self.criterion.name()
    }

    fn inputs(&mut self) -> LossInputs<Option<&mut Tensor>> {
        LossInputs {
            inp: Some(&mut self.inp),
            target: Some(&mut self.target),
        }
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.inp)
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        Ok((
            reference::forward(self.criterion, &self.inp, &self.target)?,
            (),
        ))
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        let Self {
            criterion,
            inp,
            target,
        } = self;
        let loss = match inp.elem_count() {
            0 => Output::zeros(&[], inp.dtype(), inp.device())?,
            _ => run_kernel!(inp, forward(*criterion, inp, target))?,
        };
        Ok((loss, ()))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        _: &(),
        needs_grad: LossInputs<bool>,
    ) -> Result<LossInputs<Option<Tensor>>> {
        self.backward(dy, needs_grad)
    }
}
