//! cross_entropy of given logits.

use candle_core::{DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::CrossEntropyOptions;
use super::targets::{Objective, STATS, matrix_shape};
use super::{cpu, reference};
use crate::autograd::dispatch::{composed_gradients, lacks_kernel, run_kernel, wants_second_order};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;

pub(crate) const NAME: &str = "cross_entropy";

/// Logits of `[N, classes, ...]` and their targets, with one row for each target.
pub(crate) struct Flattened {
    pub logits: Tensor,
    pub targets: Tensor,
    /// Of the targets, if they have several axes.
    dims: Option<Vec<usize>>,
}

impl Flattened {
    pub fn new(
        operator: &'static str,
        name: &'static str,
        logits: &Tensor,
        targets: &Tensor,
    ) -> Result<Self> {
        let check = Check::new(operator, name, logits, 2)?;
        let (rank, rows) = (logits.rank(), targets.elem_count());
        if rank == 2 {
            return Ok(Self {
                logits: logits.clone(),
                targets: targets.clone(),
                dims: None,
            });
        }
        let dims = [&logits.dims()[..1], &logits.dims()[2..]].concat();
        check.tensor("targets", Some(targets), &dims, [targets.dtype(); 2])?;
        let classes_last =
            logits.permute(Vec::from_iter([0].into_iter().chain(2..rank).chain([1])))?;
        Ok(Self {
            logits: classes_last.reshape((rows, logits.dim(1)?))?,
            targets: targets.reshape(rows)?,
            dims: Some(dims),
        })
    }

    /// An unreduced loss gets the targets' shape.
    pub fn loss(&self, loss: Tensor) -> Result<Tensor> {
        match &self.dims {
            Some(dims) if loss.rank() == 1 => loss.reshape(&dims[..]),
            _ => Ok(loss),
        }
    }

    /// The other way, for its gradient.
    pub fn incoming(&self, dy: &Tensor) -> Result<Tensor> {
        match &self.dims {
            Some(dims) if dy.dims() == dims => dy.detach().flatten_all(),
            _ => Ok(dy.clone()),
        }
    }

    /// From the gradient of the rows to that of the logits as they were given.
    pub fn gradient(&self, of_rows: Tensor) -> Result<Tensor> {
        let Some(dims) = &self.dims else {
            return Ok(of_rows);
        };
        let classes_last = of_rows.reshape([&dims[..], &[of_rows.dim(1)?]].concat())?;
        classes_last.permute(Vec::from_iter(
            [0, dims.len()].into_iter().chain(1..dims.len()),
        ))
    }
}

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
            return reference::forward(objective, logits, self.dtype())
                .map(|(loss, _)| detach_under_no_grad(loss));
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
            return reference::forward(self.objective, &self.logits.detach(), self.dtype());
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
                Ok(reference::forward(objective, x.unwrap_or(logits), self.dtype())?.0)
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
