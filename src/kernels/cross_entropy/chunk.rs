//! The logits of some rows, and what linear_cross_entropy gets from them.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use super::targets::{Incoming, Objective};
use crate::autograd::dispatch::run_kernel;
use crate::backend::output::Output;
use crate::kernels::matmul::{Dest, Operand};

pub(super) struct Chunk<'a> {
    pub objective: Objective<'a>,
    pub hidden: Operand,
    pub weight: &'a Operand,
    /// The chunk's rows among all targets.
    pub rows: Range<usize>,
}

pub(super) struct LogitGrads {
    pub stats: Tensor,
    /// The logits' gradient, once its rows have been scaled.
    pub dlogits: Tensor,
    #[cfg(feature = "cuda")]
    pub row_factors: Option<cuda::exp_epilogue::RowFactors>,
}

impl LogitGrads {
    /// The exp epilogue leaves each row of `dlogits` without its normaliser. This applies it to a
    /// matrix that `dlogits` is multiplied with, or to their product.
    pub fn scale_rows(&self, matrix: Tensor) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some(factors) = &self.row_factors {
            return factors.times(&matrix);
        }
        Ok(matrix)
    }
}

impl Chunk<'_> {
    /// On a GPU their rows are padded: cuBLAS is several times slower on those that do not start on
    /// 16-byte boundaries.
    fn logits(&self) -> Result<Output> {
        let (vocab_size, on_cpu) = (
            self.objective.classes,
            self.objective.targets.device().is_cpu(),
        );
        let dims = vec![
            self.rows.len(),
            if on_cpu {
                vocab_size
            } else {
                vocab_size.next_multiple_of(8)
            },
        ];
        self.hidden
            .times(&self.weight.t())
            .run(Dest::New(dims, self.hidden.tensor().dtype()))
    }

    pub fn stats(&self) -> Result<Tensor> {
        let logits = &self
            .logits()?
            .into_tensor()
            .narrow(1, 0, self.objective.classes)?;
        Ok(run_kernel!(logits, stats(self.objective, logits, self.rows.start))?.into_tensor())
    }

    pub fn logit_grads(&self, incoming: Incoming) -> Result<LogitGrads> {
        #[cfg(feature = "cuda")]
        if let Some(logit_grads) = cuda::exp_epilogue::logit_grads(self, incoming)? {
            return Ok(logit_grads);
        }
        let (objective, like) = (self.objective, self.hidden.tensor());
        let [stats, dlogits] = run_kernel!(
            like,
            stats_and_gradient(objective, self.logits()?, self.rows.start, incoming)
        )?;
        Ok(LogitGrads {
            stats,
            dlogits: dlogits.narrow(1, 0, objective.classes)?,
            #[cfg(feature = "cuda")]
            row_factors: None,
        })
    }
}
