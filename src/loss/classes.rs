//! cross_entropy of given logits.

use candle_core::{DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::targets::{Objective, STATS, matrix_shape};
use super::{CrossEntropyOptions, composed, cpu};
use crate::plumbing::check::Check;
use crate::plumbing::graph::attach;
use crate::plumbing::output::Output;
use crate::plumbing::route::{
    composed_gradients, compute_dtype, lacks_kernel, run_kernel, wants_second_order,
};

const NAME: &str = "cross_entropy";

#[derive(Clone, Copy)]
pub(crate) struct Classes<'a> {
    logits: &'a Tensor,
    objective: Objective<'a>,
}

impl<'a> Classes<'a> {
    pub fn new(
        logits: &'a Tensor,
        targets: &'a Tensor,
        options: &'a CrossEntropyOptions,
    ) -> Result<Self> {
        let (shape, check) = (
            matrix_shape(NAME, "logits", logits)?,
            Check::any(NAME, "logits", logits),
        );
        let objective = Objective::new(NAME, &check, logits, shape, targets, options)?;
        Ok(Self { logits, objective })
    }

    /// Of the loss.
    fn dtype(self) -> DType {
        match self.objective.options.f32_output {
            true => compute_dtype(self.logits.dtype()),
            false => self.logits.dtype(),
        }
    }

    /// The forward pass, in the graph.
    pub fn apply(self) -> Result<Tensor> {
        let Self { logits, objective } = self;
        if lacks_kernel(logits) || wants_second_order(&[Some(logits)]) {
            return composed::forward(objective, logits, self.dtype()).map(|(loss, _)| loss);
        }
        let (loss, stats) = self.launch()?;
        let (saved, targets) = (logits.detach(), objective.targets.detach());
        let options = objective.options.clone();
        attach(NAME, loss, [Some(logits)], move |dy, _| {
            Ok([Some(
                Classes::new(&saved, &targets, &options)?.backward(dy, &stats)?,
            )])
        })
    }

    /// The loss and its statistics, outside the graph.
    pub fn forward(self) -> Result<(Tensor, Tensor)> {
        if lacks_kernel(self.logits) {
            return composed::forward(self.objective, &self.logits.detach(), self.dtype());
        }
        self.launch()
            .map(|(loss, stats)| (loss.into_tensor(), stats))
    }

    fn launch(self) -> Result<(Output, Tensor)> {
        let Self { logits, objective } = self;
        if objective.rows() == 0 {
            return no_rows(objective, self.dtype());
        }
        let stats = run_kernel!(logits, stats(objective, logits, 0))?.into_tensor();
        Ok((loss_of(objective, &stats, self.dtype())?, stats))
    }

    pub fn backward(self, dy: &Tensor, stats: &Tensor) -> Result<Tensor> {
        let Self { logits, objective } = self;
        let check = Check::any(NAME, "logits", logits);
        check.tensor("dy", Some(dy), &objective.loss_dims(), [self.dtype(); 2])?;
        check.stats(stats, &[objective.rows(), STATS])?;
        if objective.rows() == 0 {
            return logits.zeros_like();
        }
        if lacks_kernel(logits) {
            let forward = |[x]: [Option<&Tensor>; 1]| {
                Ok(composed::forward(objective, x.unwrap_or(logits), self.dtype())?.0)
            };
            let [gradient] = composed_gradients(dy, [Some(logits)], [true], forward)?;
            return gradient.map_or_else(|| logits.zeros_like(), Ok);
        }
        let incoming = objective.incoming(Some(dy), stats);
        Ok(run_kernel!(logits, gradient(objective, logits, 0, stats, incoming))?.into_tensor())
    }
}

/// The loss and the statistics where there are no targets.
pub(super) fn no_rows(objective: Objective, dtype: DType) -> Result<(Output, Tensor)> {
    let device = objective.targets.device();
    Ok((
        Output::zeros(&objective.loss_dims(), dtype, device)?,
        Tensor::zeros((0, STATS), compute_dtype(dtype), device)?,
    ))
}

pub(super) fn loss_of(objective: Objective, stats: &Tensor, dtype: DType) -> Result<Output> {
    #[cfg(feature = "cuda")]
    if stats.device().is_cuda() {
        return cuda::loss(objective, stats, dtype);
    }
    cpu::loss(objective, stats, dtype)
}
