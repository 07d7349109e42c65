//! linear_cross_entropy: an LM head and its loss, a chunk of rows at a time.

use std::sync::Mutex;

use candle_core::{DType, Result, Tensor};

use super::chunk::Chunk;
use super::head::{Head, HeadInputs, HeadLoss, LinearCrossEntropySaved};
use super::op::{loss_of, no_rows};
use super::options::{CrossEntropyOptions, Reduction};
use super::reference;
use super::targets::{Incoming, Objective, STATS, matrix_shape};
use crate::autograd::dispatch::has_kernel;
use crate::autograd::mode::is_tracked;
use crate::autograd::operator::Operator;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;
use crate::kernels::linear::linear;

const NAME: &str = "linear_cross_entropy";

#[derive(Clone)]
pub(super) struct LinearCrossEntropy {
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    options: CrossEntropyOptions,
}

impl Operator<2> for LinearCrossEntropy {
    type PerInput<T> = HeadInputs<T>;
    type Saved = Mutex<LinearCrossEntropySaved>;

    fn name(&self) -> &'static str {
        NAME
    }

    fn inputs(&mut self) -> HeadInputs<Option<&mut Tensor>> {
        HeadInputs {
            hidden: Some(&mut self.hidden),
            weight: Some(&mut self.weight),
        }
    }

    fn needs_reference(&self) -> bool {
        !has_kernel(&self.hidden) && self.objective().rows() > 0
    }

    fn reference(&self) -> Result<(Tensor, Mutex<LinearCrossEntropySaved>)> {
        let (loss, stats) = self.unfused(&self.hidden, &self.weight)?;
        Ok((
            loss,
            LinearCrossEntropySaved::without_gradients(stats).into(),
        ))
    }

    fn launch(&self, _: bool) -> Result<(Output, Mutex<LinearCrossEntropySaved>)> {
        let needs_grad = HeadInputs {
            hidden: is_tracked(&self.hidden),
            weight: is_tracked(&self.weight),
        };
        let (loss, saved) = self.forward_for(needs_grad)?;
        Ok((loss, saved.into()))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        saved: &Mutex<LinearCrossEntropySaved>,
        needs_grad: HeadInputs<bool>,
    ) -> Result<HeadInputs<Option<Tensor>>> {
        self.backward(dy, &LinearCrossEntropySaved::take(saved), needs_grad)
    }
}

impl LinearCrossEntropy {
    pub fn new(
        hidden: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
        options: &CrossEntropyOptions,
    ) -> Result<Self> {
        let [rows, width] = matrix_shape(NAME, "hidden", hidden)?;
        let [vocab_size, _] = matrix_shape(NAME, "weight", weight)?;
        let check = Check::any(NAME, "hidden", hidden);
        check.parameter("weight", Some(weight), &[vocab_size, width])?;
        Objective::new(NAME, &check, hidden, [rows, vocab_size], targets, options)?;
        Ok(Self {
            hidden: hidden.clone(),
            weight: weight.clone(),
            targets: targets.detach(),
            options: options.clone(),
        })
    }

    fn objective(&self) -> Objective<'_> {
        Objective {
            name: NAME,
            targets: &self.targets,
            classes: self.weight.dims()[0],
            options: &self.options,
        }
    }

    fn loss_dtype(&self) -> DType {
        compute_dtype(self.hidden.dtype())
    }

    /// The loss and the statistics, from all logits at once.
    fn unfused(&self, hidden: &Tensor, weight: &Tensor) -> Result<(Tensor, Tensor)> {
        reference::forward(
            self.objective(),
            &linear(hidden, weight, None)?,
            self.loss_dtype(),
        )
    }

    /// The forward pass, which for a reduced loss also computes the gradients in `needs_grad`.
    pub fn forward_for(
        &self,
        needs_grad: HeadInputs<bool>,
    ) -> Result<(Output, LinearCrossEntropySaved)> {
        let (objective, dtype) = (self.objective(), self.loss_dtype());
        let (loss, stats) = if objective.rows() == 0 {
            no_rows(objective, dtype)?
        } else if self.needs_reference() {
            let (loss, stats) = self.unfused(&self.hidden.detach(), &self.weight.detach())?;
            (Output::copy_of(&loss)?, stats)
        } else {
            let saved = self.first_sweep(needs_grad)?;
            return Ok((loss_of(self.reduction(), &saved.stats, dtype)?, saved));
        };
        Ok((loss, LinearCrossEntropySaved::without_gradients(stats)))
    }

    pub fn backward(
        &self,
        dy: &Tensor,
        saved: &LinearCrossEntropySaved,
        needs_grad: HeadInputs<bool>,
    ) -> Result<HeadInputs<Option<Tensor>>> {
        let (check, objective) = (Check::any(NAME, "hidden", &self.hidden), self.objective());
        check.tensor(
            "dy",
            Some(dy),
            &objective.loss_dims(),
            [self.loss_dtype(); 2],
        )?;
        check.stats(&saved.stats, &[objective.rows(), STATS])?;
        self.dispatch_backward(dy, needs_grad, |needs_grad| {
            self.scale_gradients(dy, saved, needs_grad)
        })
    }
}

impl HeadLoss for LinearCrossEntropy {
    const NAME: &str = NAME;

    fn head(&self) -> HeadInputs<&Tensor> {
        [&self.hidden, &self.weight].into()
    }

    fn reduction(&self) -> Reduction {
        self.options.reduction
    }

    /// Weighted and unreduced gradients have no known bound, and are left alone.
    fn boost(&self) -> f32 {
        let is_bounded =
            self.reduction() != Reduction::None && self.options.class_weights.is_none();
        if self.hidden.dtype() == DType::F16 && is_bounded {
            1024.0
        } else {
            1.0
        }
    }

    fn sweep(
        &self,
        row_dy: Option<&Tensor>,
        needs_grad: HeadInputs<bool>,
    ) -> Result<LinearCrossEntropySaved> {
        let (mut head, mut stats) = (Head::new(&self.hidden, &self.weight)?, Vec::new());
        for rows in head.chunks(1, self.options.chunk_rows) {
            let chunk = Chunk {
                objective: self.objective(),
                head: &head,
                rows: rows.clone(),
            };
            if !needs_grad.hidden && !needs_grad.weight {
                stats.push(chunk.stats()?);
                continue;
            }
            let dy = row_dy
                .map(|dy| dy.detach().narrow(0, rows.start, rows.len()))
                .transpose()?;
            let incoming = Incoming {
                dy: dy.as_ref(),
                scale: self.boost(),
                ..Incoming::ONE
            };
            let (own_stats, logit_grads) = chunk.stats_and_gradient(incoming)?;
            head.add_gradients(&rows, &logit_grads, needs_grad)?;
            stats.push(own_stats);
        }
        Ok(LinearCrossEntropySaved {
            stats: Tensor::cat(&stats, 0)?,
            gradients: head.into_gradients(),
        })
    }
}
