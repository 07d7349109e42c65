//! linear_cross_entropy: an output layer and its loss, a chunk of rows at a time.
//!
//! A reduced loss has one incoming gradient for all rows. So the forward pass computes the gradients
//! for an incoming 1 while it has each chunk's logits, and the backward pass only scales them.

use std::ops::Range;
use std::sync::Mutex;

use candle_core::{Context, DType, Result, Tensor};

use super::chunk::Chunk;
#[cfg(feature = "cuda")]
use super::cuda;
use super::op::{loss_of, no_rows};
use super::options::{CrossEntropyOptions, Reduction};
use super::targets::{Incoming, Objective, STATS, matrix_shape};
use super::{cpu, reference};
use crate::autograd::dispatch::{
    composed_gradients, has_kernel, run_kernel, wants_second_order, zero_gradients,
};
use crate::autograd::mode::{detach_under_no_grad, is_tracked};
use crate::autograd::node::attach;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::lock;
use crate::backend::output::Output;
use crate::kernels::linear::linear;
use crate::kernels::matmul::{Factor, Place};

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
/// let wanted = [false, true];
/// let (loss, saved) =
///     forward::linear_cross_entropy(&hidden, &weight, &targets, &options, wanted)?;
/// let dy = loss.ones_like()?;
/// let [_, dweight] =
///     backward::linear_cross_entropy(&dy, &hidden, &weight, &targets, &saved, &options, wanted)?;
/// assert_eq!(dweight.unwrap().to_vec2::<f32>()?, [[2.], [-2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LinearCrossEntropySaved {
    stats: Tensor,
    /// Of the hidden states and of the weight, for an incoming gradient of [`Head::boost`]. Each is
    /// in consecutive parts, or has none.
    gradients: [Vec<Tensor>; 2],
}

#[derive(Clone, Copy)]
pub(crate) struct Head<'a> {
    hidden: &'a Tensor,
    weight: &'a Tensor,
    objective: Objective<'a>,
}

impl<'a> Head<'a> {
    pub fn new(
        hidden: &'a Tensor,
        weight: &'a Tensor,
        targets: &'a Tensor,
        options: &'a CrossEntropyOptions,
    ) -> Result<Self> {
        let [rows, width] = matrix_shape(NAME, "hidden", hidden)?;
        let ([words, _], check) = (
            matrix_shape(NAME, "weight", weight)?,
            Check::any(NAME, "hidden", hidden),
        );
        check.parameter("weight", Some(weight), &[words, width])?;
        let objective = Objective::new(NAME, &check, hidden, [rows, words], targets, options)?;
        Ok(Self {
            hidden,
            weight,
            objective,
        })
    }

    fn inputs(self) -> [Option<&'a Tensor>; 2] {
        [Some(self.hidden), Some(self.weight)]
    }

    /// Of the loss.
    fn dtype(self) -> DType {
        compute_dtype(self.hidden.dtype())
    }

    fn lacks_kernel(self) -> bool {
        !has_kernel(self.hidden) && self.objective.rows() > 0
    }

    fn composed(self, [hidden, weight]: [Option<&Tensor>; 2]) -> Result<(Tensor, Tensor)> {
        let (hidden, weight) = hidden.zip(weight).context("an input is missing")?;
        reference::forward(self.objective, &linear(hidden, weight, None)?, self.dtype())
    }

    /// The forward pass, in the graph.
    pub fn apply(self) -> Result<Tensor> {
        if self.lacks_kernel() || wants_second_order(&self.inputs()) {
            return Ok(detach_under_no_grad(self.composed(self.inputs())?.0));
        }
        let (loss, saved) = self.forward([self.hidden, self.weight].map(is_tracked))?;
        let (stats, gradients) = (saved.stats, Mutex::new(saved.gradients));
        let [hidden, weight, targets] =
            [self.hidden, self.weight, self.objective.targets].map(Tensor::detach);
        let options = self.objective.options.clone();
        attach(NAME, loss, self.inputs(), move |dy, wanted| {
            // They are freed before candle copies the results. A second `backward()` does without.
            let gradients = std::mem::take(&mut *lock(&gradients));
            let saved = LinearCrossEntropySaved {
                stats: stats.clone(),
                gradients,
            };
            Head::new(&hidden, &weight, &targets, &options)?.backward(dy, &saved, wanted)
        })
    }

    pub fn forward(self, wanted: [bool; 2]) -> Result<(Output, LinearCrossEntropySaved)> {
        let alone = |stats| LinearCrossEntropySaved {
            stats,
            gradients: Default::default(),
        };
        if self.objective.rows() == 0 {
            return no_rows(self.objective, self.dtype()).map(|(loss, stats)| (loss, alone(stats)));
        }
        if self.lacks_kernel() {
            let (loss, stats) =
                self.composed([Some(&self.hidden.detach()), Some(&self.weight.detach())])?;
            return Ok((Output::copy_of(&loss)?, alone(stats)));
        }
        let saved = self.sweep(None, wanted.map(|wanted| wanted && self.is_reduced()))?;
        Ok((loss_of(self.objective, &saved.stats, self.dtype())?, saved))
    }

    pub fn backward(
        self,
        dy: &Tensor,
        saved: &LinearCrossEntropySaved,
        wanted: [bool; 2],
    ) -> Result<[Option<Tensor>; 2]> {
        let (check, objective) = (Check::any(NAME, "hidden", self.hidden), self.objective);
        check.tensor("dy", Some(dy), &objective.loss_dims(), [self.dtype(); 2])?;
        check.stats(&saved.stats, &[objective.rows(), STATS])?;
        if self.hidden.elem_count() == 0 {
            return zero_gradients(self.inputs(), wanted);
        }
        if self.lacks_kernel() {
            return composed_gradients(dy, self.inputs(), wanted, |inputs| {
                Ok(self.composed(inputs)?.0)
            });
        }
        let (row_dy, dy) = if self.is_reduced() {
            (None, Some(dy))
        } else {
            (Some(dy), None)
        };
        let missing =
            [0, 1].map(|i| wanted[i] && (row_dy.is_some() || saved.gradients[i].is_empty()));
        let again = missing
            .contains(&true)
            .then(|| self.sweep(row_dy, missing))
            .transpose()?;
        let incoming = Incoming {
            scale: self.boost().recip(),
            ..objective.incoming(dy, &saved.stats)
        };
        let mut gradients = [None, None];
        for (i, input) in [self.hidden, self.weight]
            .into_iter()
            .enumerate()
            .filter(|(i, _)| wanted[*i])
        {
            let parts = &again
                .as_ref()
                .filter(|_| missing[i])
                .unwrap_or(saved)
                .gradients[i];
            let count: usize = parts.iter().map(Tensor::elem_count).sum();
            if count != input.elem_count() {
                let expected =
                    format!("be from inputs of these shapes, such as {:?}", input.dims());
                return check.fail("saved", expected, format!("a gradient of {count} elements"));
            }
            gradients[i] = Some(run_kernel!(input, rescale(parts, input, incoming))?.into_tensor());
        }
        Ok(gradients)
    }

    fn is_reduced(self) -> bool {
        self.objective.options.reduction != Reduction::None
    }

    /// What the logits' gradient is multiplied by, so that small probabilities stay normal numbers
    /// in f16. Weighted and unreduced gradients have no known bound, and are left alone.
    fn boost(self) -> f32 {
        let is_bounded = self.is_reduced() && self.objective.options.class_weights.is_none();
        if self.hidden.dtype() == DType::F16 && is_bounded {
            1024.0
        } else {
            1.0
        }
    }

    /// The rows of each chunk.
    fn chunks(self) -> Vec<Range<usize>> {
        /// Each chunk adds to the whole f32 weight gradient, so chunks are as long as memory allows.
        const GPU_BYTES: usize = 840_000_000;
        const CPU_BYTES: usize = 128 << 20;
        const MOST_ROWS: usize = 8192;

        let bytes = if self.hidden.device().is_cpu() {
            CPU_BYTES
        } else {
            GPU_BYTES
        };
        let most = bytes / (self.objective.classes * self.hidden.dtype().size_in_bytes());
        // Round numbers of rows fill the GPU's last wave of tiles.
        let unit = if most >= 1024 { 1024 } else { 128 };
        let (unit, most) = match self.objective.options.chunk_rows {
            Some(rows) => (rows, 1),
            None => (unit, most.clamp(unit, MOST_ROWS) / unit),
        };
        let rows = self.objective.rows();
        let (units, count) = (rows.div_ceil(unit), rows.div_ceil(unit).div_ceil(most));
        let start = |chunk: usize| rows.min((chunk * units).div_ceil(count).saturating_mul(unit));
        (0..count)
            .map(|chunk| start(chunk)..start(chunk + 1))
            .collect()
    }

    /// One pass over the chunks. `row_dy` is the incoming gradient of an unreduced loss.
    fn sweep(self, row_dy: Option<&Tensor>, wanted: [bool; 2]) -> Result<LinearCrossEntropySaved> {
        let (objective, dtype) = (self.objective, self.hidden.dtype());
        let weight = Factor::new(self.weight, dtype)?;
        let (mut stats, mut dhidden, mut dweight) = (Vec::new(), Vec::new(), None);
        for rows in self.chunks() {
            let part = |tensor: &Tensor| tensor.detach().narrow(0, rows.start, rows.len());
            let chunk = Chunk {
                objective,
                hidden: Factor::new(&part(self.hidden)?, dtype)?,
                weight: &weight,
                rows: rows.clone(),
            };
            if wanted == [false; 2] {
                stats.push(chunk.stats()?);
                continue;
            }
            let dy = row_dy.map(part).transpose()?;
            let slopes = chunk.slopes(Incoming {
                dy: dy.as_ref(),
                scale: self.boost(),
                ..Incoming::ONE
            })?;
            let dlogits = Factor::new(&slopes.dlogits, dtype)?;
            if wanted[0] {
                let place = Place::New(vec![rows.len(), self.hidden.dim(1)?], DType::F32);
                dhidden.push(slopes.scale_rows(dlogits.times(&weight).run(place)?.into_tensor())?);
            }
            if wanted[1] {
                let hidden = Factor::new(&slopes.scale_rows(part(self.hidden)?)?, dtype)?;
                let first_place = || Place::New(self.weight.dims().to_vec(), DType::F32);
                dweight = Some(
                    dlogits
                        .t()
                        .times(&hidden)
                        .run(dweight.map_or_else(first_place, Place::Onto))?,
                );
            }
            stats.push(slopes.stats);
        }
        Ok(LinearCrossEntropySaved {
            stats: Tensor::cat(&stats, 0)?,
            gradients: [
                dhidden,
                dweight.map(Output::into_tensor).into_iter().collect(),
            ],
        })
    }
}
