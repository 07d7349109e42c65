//! cross_entropy of given logits.

use candle_core::{DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{CrossEntropyOptions, Reduction};
use super::targets::{Incoming, Objective, STATS, matrix_shape};
use super::{cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel};
use crate::autograd::operator::Operator;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;

pub(super) const NAME: &str = "cross_entropy";

/// Logits of `[N, classes, ...]` and their targets, with one row for each target.
pub(super) struct Flattened {
    pub logits: Tensor,
    pub targets: Tensor,
    /// The shape of the targets, if they have several axes.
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

#[derive(Clone)]
pub(super) struct CrossEntropy {
    logits: Tensor,
    targets: Tensor,
    options: CrossEntropyOptions,
}

impl CrossEntropy {
    pub fn new(
        Flattened {
            logits, targets, ..
        }: &Flattened,
        options: &CrossEntropyOptions,
    ) -> Result<Self> {
        let shape = matrix_shape(NAME, "logits", logits)?;
        let check = Check::any(NAME, "logits", logits);
        Objective::new(NAME, &check, logits, shape, targets, options)?;
        Ok(Self {
            logits: logits.clone(),
            targets: targets.detach(),
            options: options.clone(),
        })
    }

    fn objective(&self) -> Objective<'_> {
        Objective {
            name: NAME,
            targets: &self.targets,
            classes: self.logits.dims()[1],
            options: &self.options,
        }
    }

    fn loss_dtype(&self) -> DType {
        match self.options.f32_output {
            true => compute_dtype(self.logits.dtype()),
            false => self.logits.dtype(),
        }
    }

    pub fn backward(&self, dy: &Tensor, stats: &Tensor) -> Result<Tensor> {
        let (logits, objective) = (&self.logits, self.objective());
        let check = Check::any(NAME, "logits", logits);
        check.tensor(
            "dy",
            Some(dy),
            &objective.loss_dims(),
            [self.loss_dtype(); 2],
        )?;
        check.stats(stats, &[objective.rows(), STATS])?;
        let [dlogits] = self.dispatch_backward(dy, [true], |_| {
            let incoming = Incoming::of(objective.options.reduction, Some(dy), stats);
            let dlogits = run_kernel!(logits, gradient(objective, logits, 0, stats, incoming))?;
            Ok([Some(dlogits)])
        })?;
        dlogits.map_or_else(|| logits.zeros_like(), Ok)
    }
}

impl Operator<1> for CrossEntropy {
    type PerInput<T> = [T; 1];
    type Saved = Tensor;

    fn name(&self) -> &'static str {
        NAME
    }

    fn inputs(&mut self) -> [Option<&mut Tensor>; 1] {
        [Some(&mut self.logits)]
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.logits)
    }

    fn reference(&self) -> Result<(Tensor, Tensor)> {
        reference::forward(self.objective(), &self.logits, self.loss_dtype())
    }

    fn launch(&self, _: bool) -> Result<(Output, Tensor)> {
        let (logits, objective) = (&self.logits, self.objective());
        if objective.rows() == 0 {
            return no_rows(objective, self.loss_dtype());
        }
        let stats = run_kernel!(logits, stats(objective, logits, 0))?.into_tensor();
        Ok((
            loss_of(objective.options.reduction, &stats, self.loss_dtype())?,
            stats,
        ))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        stats: &Tensor,
        _: [bool; 1],
    ) -> Result<[Option<Tensor>; 1]> {
        Ok([Some(self.backward(dy, stats)?)])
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

pub(crate) fn loss_of(reduction: Reduction, stats: &Tensor, dtype: DType) -> Result<Output> {
    #[cfg(feature = "cuda")]
    if stats.device().is_cuda() {
        return cuda::loss(reduction, stats, dtype);
    }
    cpu::loss(reduction, stats, dtype)
}
