//! The logits of some rows, and what linear_cross_entropy gets from them.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use super::head::Head;
use super::targets::{Incoming, Objective};
use crate::autograd::dispatch::run_kernel;

pub(super) struct Chunk<'a> {
    pub objective: Objective<'a>,
    pub head: &'a Head,
    /// The chunk's rows among all targets.
    pub rows: Range<usize>,
}

pub(crate) struct LogitGrads {
    /// The logits' gradient, once its rows have been scaled. They may be padded.
    pub dlogits: Tensor,
    #[cfg(feature = "cuda")]
    pub(super) row_factors: Option<cuda::exp_epilogue::RowFactors>,
}

impl LogitGrads {
    pub fn plain(dlogits: Tensor) -> Self {
        Self {
            dlogits,
            #[cfg(feature = "cuda")]
            row_factors: None,
        }
    }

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
    pub fn stats(&self) -> Result<Tensor> {
        let logits = self.head.logits(&self.rows)?.into_tensor();
        let logits = &logits.narrow(1, 0, self.objective.classes)?;
        Ok(run_kernel!(logits, stats(self.objective, logits, self.rows.start))?.into_tensor())
    }

    pub fn stats_and_gradient(&self, incoming: Incoming) -> Result<(Tensor, LogitGrads)> {
        #[cfg(feature = "cuda")]
        if let Some(both) = cuda::exp_epilogue::stats_and_gradient(self, incoming)? {
            return Ok(both);
        }
        let (like, logits) = (self.head.weight.tensor(), self.head.logits(&self.rows)?);
        let [stats, dlogits] = run_kernel!(
            like,
            stats_and_gradient(self.objective, logits, self.rows.start, incoming)
        )?;
        Ok((stats, LogitGrads::plain(dlogits)))
    }
}
