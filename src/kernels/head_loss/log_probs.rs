//! linear_log_probs: checks, and the passes over the chunks.
//!
//! Each row has an incoming gradient of its own, so the backward pass recomputes the logits. Under a
//! frozen head it need not: a row's `dhidden` is that gradient times what the forward pass computes.

use std::sync::Mutex;

use candle_core::{DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{LogProbOptions, Scoring};
use super::{LogProbs, cpu, reference};
use crate::autograd::dispatch::{has_kernel, run_kernel};
use crate::autograd::mode::is_tracked;
use crate::autograd::operator::Operator;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::lock;
use crate::backend::output::Output;
use crate::kernels::cross_entropy::chunk::LogitGrads;
use crate::kernels::cross_entropy::head::{Head, HeadInputs, normalised, rescale};
use crate::kernels::cross_entropy::options::{CrossEntropyOptions, Reduction};
use crate::kernels::cross_entropy::targets::{Incoming, Objective, matrix_shape};
use crate::kernels::linear::linear;

const NAME: &str = "linear_log_probs";

/// Its output is `[1, rows]`, or `[2, rows]` with the entropies second.
#[derive(Clone)]
pub(super) struct LinearLogProbs {
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    options: LogProbOptions,
    /// They say which targets are ignored.
    as_cross_entropy: CrossEntropyOptions,
}

/// What a kernel does with a chunk of logits.
#[derive(Clone, Copy)]
pub(super) struct LogProbChunk<'a> {
    pub objective: Objective<'a>,
    pub scoring: Scoring,
    pub first_row: usize,
    pub has_entropy: bool,
    /// The output of all chunks, which it fills in place.
    pub results: Option<&'a Tensor>,
    pub writes_gradient: bool,
    /// Contiguous, with the output's shape. Without it each log-probability's gradient is 1.
    pub dy: Option<&'a Tensor>,
    pub boost: f32,
}

impl LinearLogProbs {
    pub fn new(
        hidden: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
        options: LogProbOptions,
    ) -> Result<Self> {
        let [rows, width] = matrix_shape(NAME, "hidden", hidden)?;
        let [vocab_size, _] = matrix_shape(NAME, "weight", weight)?;
        let check = Check::any(NAME, "hidden", hidden);
        check.parameter("weight", Some(weight), &[vocab_size, width])?;
        let mut as_cross_entropy = CrossEntropyOptions::new()
            .with_ignore_index(options.ignore_index)
            .with_reduction(Reduction::None);
        as_cross_entropy.chunk_rows = options.chunk_rows;
        Objective::new(
            NAME,
            &check,
            hidden,
            [rows, vocab_size],
            targets,
            &as_cross_entropy,
        )?;
        let op = Self {
            hidden: hidden.clone(),
            weight: weight.clone(),
            targets: targets.detach(),
            options,
            as_cross_entropy,
        };
        op.scoring().check(&check)?;
        Ok(op)
    }

    pub fn outputs(self) -> Result<LogProbs> {
        let (has_entropy, all) = (self.options.entropy, self.apply()?);
        Ok(LogProbs {
            log_probs: all.get(0)?,
            entropy: has_entropy.then(|| all.get(1)).transpose()?,
        })
    }

    /// The gradient of the output, from those of its rows.
    pub fn stacked(&self, dlog_probs: &Tensor, dentropy: Option<&Tensor>) -> Result<Tensor> {
        let (check, dtype) = (Check::any(NAME, "hidden", &self.hidden), self.dtype());
        if dentropy.is_some() != self.options.entropy {
            let got = if self.options.entropy { "none" } else { "one" };
            return check.fail(
                "dentropy",
                "be given exactly if the options ask for the entropy",
                got,
            );
        }
        check.tensor(
            "dlog_probs",
            Some(dlog_probs),
            &self.dims()[1..],
            [dtype; 2],
        )?;
        check.tensor("dentropy", dentropy, &self.dims()[1..], [dtype; 2])?;
        if dlog_probs.elem_count() == 0 {
            return Tensor::zeros(&self.dims(), dtype, dlog_probs.device());
        }
        Tensor::stack(
            &Vec::from_iter([dlog_probs].into_iter().chain(dentropy).map(Tensor::detach)),
            0,
        )
    }

    /// `early` is the forward pass's `dhidden`, for incoming gradients of [`Self::boost`].
    pub fn backward(
        &self,
        dy: &Tensor,
        early: Option<Tensor>,
        needs_grad: HeadInputs<bool>,
    ) -> Result<HeadInputs<Option<Tensor>>> {
        self.dispatch_backward(dy, needs_grad, |needs_grad| {
            let dy = dy.detach().contiguous()?;
            let (parts, common) = match early {
                Some(early) => {
                    let hidden = vec![early.broadcast_mul(&dy.reshape(((), 1))?)?];
                    (
                        HeadInputs {
                            hidden,
                            weight: Vec::new(),
                        },
                        None,
                    )
                }
                None if self.boost() == 1.0 => (self.sweep(None, Some(&dy), needs_grad)?, None),
                None => {
                    let (rows, common) = normalised(&dy)?;
                    (self.sweep(None, Some(&rows), needs_grad)?, Some(common))
                }
            };
            let incoming = Incoming {
                dy: common.as_ref(),
                mean_of: None,
                scale: self.boost().recip(),
            };
            let round = |is_needed: bool, parts: &[Tensor], input| {
                is_needed
                    .then(|| rescale(NAME, parts, input, incoming))
                    .transpose()
            };
            Ok(HeadInputs {
                hidden: round(needs_grad.hidden, &parts.hidden, &self.hidden)?,
                weight: round(needs_grad.weight, &parts.weight, &self.weight)?,
            })
        })
    }

    fn sweep(
        &self,
        results: Option<&Tensor>,
        dy: Option<&Tensor>,
        needs_grad: HeadInputs<bool>,
    ) -> Result<HeadInputs<Vec<Tensor>>> {
        let mut head = Head::new(&self.hidden, &self.weight)?;
        for rows in head.chunks(1, self.options.chunk_rows) {
            let chunk = LogProbChunk {
                objective: self.objective(),
                scoring: self.scoring(),
                first_row: rows.start,
                has_entropy: self.options.entropy,
                results,
                writes_gradient: needs_grad.hidden || needs_grad.weight,
                dy,
                boost: self.boost(),
            };
            let logits = head.logits(&rows)?.into_tensor();
            if let Some(dlogits) = run_kernel!(logits, log_probs(chunk, &logits))? {
                head.add_gradients(&rows, &LogitGrads::plain(dlogits), needs_grad)?;
            }
        }
        Ok(head.into_gradients())
    }

    /// What the logits' gradient is multiplied by, so that small probabilities stay normal numbers in f16.
    fn boost(&self) -> f32 {
        match self.hidden.dtype() {
            DType::F16 => 1024.0 * self.options.temperature as f32,
            _ => 1.0,
        }
    }

    fn objective(&self) -> Objective<'_> {
        Objective {
            name: NAME,
            targets: &self.targets,
            classes: self.weight.dims()[0],
            options: &self.as_cross_entropy,
        }
    }

    fn scoring(&self) -> Scoring {
        Scoring {
            temperature: self.options.temperature,
            soft_cap: self.options.soft_cap,
        }
    }

    fn dims(&self) -> [usize; 2] {
        [
            1 + usize::from(self.options.entropy),
            self.targets.elem_count(),
        ]
    }

    fn dtype(&self) -> DType {
        compute_dtype(self.hidden.dtype())
    }
}

impl Operator<2> for LinearLogProbs {
    type PerInput<T> = HeadInputs<T>;
    /// The early `dhidden`, which the first backward pass frees.
    type Saved = Mutex<Option<Tensor>>;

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
        !has_kernel(&self.hidden) && self.targets.elem_count() > 0
    }

    fn reference(&self) -> Result<(Tensor, Self::Saved)> {
        let logits = linear(&self.hidden, &self.weight, None)?;
        let all = reference::log_probs(
            self.objective(),
            self.scoring(),
            &logits,
            self.options.entropy,
        )?;
        Ok((all, Mutex::default()))
    }

    fn launch(&self, saves: bool) -> Result<(Output, Self::Saved)> {
        let results = Output::zeros(&self.dims(), self.dtype(), self.hidden.device())?;
        if self.targets.elem_count() == 0 {
            return Ok((results, Mutex::default()));
        }
        let is_early = saves && !is_tracked(&self.weight) && !self.options.entropy;
        let needs_grad = HeadInputs {
            hidden: is_early && self.hidden.elem_count() > 0,
            weight: false,
        };
        let results = results.into_tensor();
        let parts = self.sweep(Some(&results), None, needs_grad)?.hidden;
        let early = needs_grad
            .hidden
            .then(|| Tensor::cat(&parts, 0))
            .transpose()?;
        Ok((Output::copy_of(&results)?, early.into()))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        early: &Self::Saved,
        needs_grad: HeadInputs<bool>,
    ) -> Result<HeadInputs<Option<Tensor>>> {
        let early = lock(early).take();
        self.backward(dy, early, needs_grad)
    }
}
