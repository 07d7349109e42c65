//! linear_cross_entropy: an LM head and its loss, a chunk of rows at a time.
//!
//! A reduced loss has one incoming gradient for all rows. So the forward pass computes the gradients
//! for an incoming 1 while it has each chunk's logits, and the backward pass only scales them.

use std::ops::Range;
use std::sync::Mutex;

use candle_core::{DType, Result, Tensor};

use super::chunk::Chunk;
#[cfg(feature = "cuda")]
use super::cuda;
use super::op::{loss_of, no_rows};
use super::options::{CrossEntropyOptions, Reduction};
use super::targets::{Incoming, Objective, STATS, matrix_shape};
use super::{cpu, reference};
use crate::autograd::dispatch::{has_kernel, run_kernel};
use crate::autograd::mode::is_tracked;
use crate::autograd::operator::{Operator, per_input};
use crate::backend::check::{Check, fail};
use crate::backend::dtype::compute_dtype;
use crate::backend::lock;
use crate::backend::output::Output;
use crate::kernels::linear::linear;
use crate::kernels::matmul::{Dest, Operand};

const NAME: &str = "linear_cross_entropy";

/// What [`forward::linear_cross_entropy`](crate::forward::linear_cross_entropy) hands to the
/// backward pass. It holds the wanted gradients in f32, so drop it after that.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{forward, backward, CrossEntropyOptions};
/// let hidden = Tensor::new(&[[4f32]], &Device::Cpu)?;
/// let weight = Tensor::zeros((2, 1), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new();
/// let needs_grad = [false, true];
/// let (loss, saved) =
///     forward::linear_cross_entropy(&hidden, &weight, &targets, &options, needs_grad)?;
/// let dy = loss.ones_like()?;
/// let [_, dweight] =
///     backward::linear_cross_entropy(&dy, &hidden, &weight, &targets, &saved, &options, needs_grad)?;
/// assert_eq!(dweight.unwrap().to_vec2::<f32>()?, [[2.], [-2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LinearCrossEntropySaved {
    stats: Tensor,
    /// The f32 gradients for an incoming gradient of [`LinearCrossEntropy::boost`], each in
    /// consecutive parts. One that was not computed has no parts.
    gradients: HeadInputs<Vec<Tensor>>,
}

impl LinearCrossEntropySaved {
    fn without_gradients(stats: Tensor) -> Self {
        Self {
            stats,
            gradients: HeadInputs::default(),
        }
    }
}

per_input!(HeadInputs { hidden, weight });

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
        // The early gradients are freed before candle copies the results. A second `backward()`
        // does without.
        let saved = {
            let mut kept = lock(saved);
            LinearCrossEntropySaved {
                stats: kept.stats.clone(),
                gradients: std::mem::take(&mut kept.gradients),
            }
        };
        self.backward(dy, &saved, needs_grad)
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
            let early = if self.is_reduced() {
                needs_grad
            } else {
                HeadInputs::default()
            };
            let saved = self.sweep(None, early)?;
            return Ok((loss_of(objective, &saved.stats, dtype)?, saved));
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

    /// Multiplies the early gradients by `dy`, after recomputing those that were not saved.
    fn scale_gradients(
        &self,
        dy: &Tensor,
        saved: &LinearCrossEntropySaved,
        needs_grad: HeadInputs<bool>,
    ) -> Result<HeadInputs<Option<Output>>> {
        let (row_dy, dy) = if self.is_reduced() {
            (None, Some(dy))
        } else {
            (Some(dy), None)
        };
        let lacks = |parts: &[Tensor]| row_dy.is_some() || parts.is_empty();
        let missing = HeadInputs {
            hidden: needs_grad.hidden && lacks(&saved.gradients.hidden),
            weight: needs_grad.weight && lacks(&saved.gradients.weight),
        };
        let recomputed = match missing.hidden || missing.weight {
            true => self.sweep(row_dy, missing)?.gradients,
            false => HeadInputs::default(),
        };
        let source = |is_missing| {
            if is_missing {
                &recomputed
            } else {
                &saved.gradients
            }
        };
        let incoming = Incoming {
            scale: self.boost().recip(),
            ..self.objective().incoming(dy, &saved.stats)
        };
        let scale = |input: &Tensor, parts: &[Tensor]| {
            let count: usize = parts.iter().map(Tensor::elem_count).sum();
            if count != input.elem_count() {
                let expected =
                    format!("be from inputs of these shapes, such as {:?}", input.dims());
                return fail(
                    NAME,
                    "saved",
                    expected,
                    format!("a gradient of {count} elements"),
                );
            }
            run_kernel!(input, rescale(parts, input, incoming))
        };
        let hidden = (needs_grad.hidden)
            .then(|| scale(&self.hidden, &source(missing.hidden).hidden))
            .transpose()?;
        let weight = (needs_grad.weight)
            .then(|| scale(&self.weight, &source(missing.weight).weight))
            .transpose()?;
        Ok(HeadInputs { hidden, weight })
    }

    fn is_reduced(&self) -> bool {
        self.options.reduction != Reduction::None
    }

    /// What the logits' gradient is multiplied by, so that small probabilities stay normal numbers
    /// in f16. Weighted and unreduced gradients have no known bound, and are left alone.
    fn boost(&self) -> f32 {
        let is_bounded = self.is_reduced() && self.options.class_weights.is_none();
        if self.hidden.dtype() == DType::F16 && is_bounded {
            1024.0
        } else {
            1.0
        }
    }

    /// The rows of each chunk.
    fn chunks(&self) -> Vec<Range<usize>> {
        /// Each chunk adds to the whole f32 weight gradient, so chunks are as long as memory allows.
        const GPU_BYTES: usize = 840_000_000;
        const CPU_BYTES: usize = 128 << 20;
        const MOST_ROWS: usize = 8192;

        let bytes = if self.hidden.device().is_cpu() {
            CPU_BYTES
        } else {
            GPU_BYTES
        };
        let most = bytes / (self.objective().classes * self.hidden.dtype().size_in_bytes());
        // Round numbers of rows fill the GPU's last wave of tiles.
        let unit = if most >= 1024 { 1024 } else { 128 };
        let (unit, most) = match self.options.chunk_rows {
            Some(rows) => (rows, 1),
            None => (unit, most.clamp(unit, MOST_ROWS) / unit),
        };
        let rows = self.objective().rows();
        let (units, count) = (rows.div_ceil(unit), rows.div_ceil(unit).div_ceil(most));
        let start = |chunk: usize| rows.min((chunk * units).div_ceil(count).saturating_mul(unit));
        (0..count)
            .map(|chunk| start(chunk)..start(chunk + 1))
            .collect()
    }

    /// One pass over the chunks. `row_dy` is the incoming gradient of an unreduced loss.
    fn sweep(
        &self,
        row_dy: Option<&Tensor>,
        needs_grad: HeadInputs<bool>,
    ) -> Result<LinearCrossEntropySaved> {
        let (objective, dtype) = (self.objective(), self.hidden.dtype());
        let weight = Operand::new(&self.weight, dtype)?;
        let (mut stats, mut dhidden, mut dweight) = (Vec::new(), Vec::new(), None);
        for rows in self.chunks() {
            let part = |tensor: &Tensor| tensor.detach().narrow(0, rows.start, rows.len());
            let chunk = Chunk {
                objective,
                hidden: Operand::new(&part(&self.hidden)?, dtype)?,
                weight: &weight,
                rows: rows.clone(),
            };
            if !needs_grad.hidden && !needs_grad.weight {
                stats.push(chunk.stats()?);
                continue;
            }
            let dy = row_dy.map(part).transpose()?;
            let logit_grads = chunk.logit_grads(Incoming {
                dy: dy.as_ref(),
                scale: self.boost(),
                ..Incoming::ONE
            })?;
            let dlogits = Operand::new(&logit_grads.dlogits, dtype)?;
            if needs_grad.hidden {
                let place = Dest::New(vec![rows.len(), self.hidden.dim(1)?], DType::F32);
                dhidden.push(
                    logit_grads.scale_rows(dlogits.times(&weight).run(place)?.into_tensor())?,
                );
            }
            if needs_grad.weight {
                let hidden = Operand::new(&logit_grads.scale_rows(part(&self.hidden)?)?, dtype)?;
                let first_place = || Dest::New(self.weight.dims().to_vec(), DType::F32);
                dweight = Some(
                    dlogits
                        .t()
                        .times(&hidden)
                        .run(dweight.map_or_else(first_place, Dest::Accumulate))?,
                );
            }
            stats.push(logit_grads.stats);
        }
        Ok(LinearCrossEntropySaved {
            stats: Tensor::cat(&stats, 0)?,
            gradients: HeadInputs {
                hidden: dhidden,
                weight: dweight.map(Output::into_tensor).into_iter().collect(),
            },
        })
    }
}
