//! What the losses of an LM head share: its logits and its gradients, a chunk of rows at a time.
//!
//! A reduced loss has one incoming gradient for all rows. So the forward pass computes the gradients
//! for an incoming 1 while it has each chunk's logits, and the backward pass only scales them.

use std::ops::Range;
use std::sync::Mutex;

use candle_core::{DType, Result, Tensor};

use super::chunk::LogitGrads;
use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use super::options::Reduction;
use super::targets::Incoming;
use crate::autograd::dispatch::run_kernel;
use crate::autograd::operator::per_input;
use crate::backend::check::fail;
use crate::backend::lock;
use crate::backend::output::Output;
use crate::kernels::matmul::{Dest, Operand};

per_input!(HeadInputs { hidden, weight });

/// What [`forward::linear_cross_entropy`](crate::forward::linear_cross_entropy) and
/// [`forward::linear_divergence`](crate::forward::linear_divergence) hand to their backward passes.
/// It holds the wanted gradients in f32, so drop it after that.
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
    pub(crate) stats: Tensor,
    /// The f32 gradients for an incoming gradient of [`HeadLoss::boost`], each in
    /// consecutive parts. One that was not computed has no parts.
    pub(crate) gradients: HeadInputs<Vec<Tensor>>,
}

impl LinearCrossEntropySaved {
    pub(crate) fn without_gradients(stats: Tensor) -> Self {
        Self {
            stats,
            gradients: HeadInputs::default(),
        }
    }

    /// Moves the early gradients out, so that they are freed before candle copies the results. A
    /// second `backward()` does without.
    pub(crate) fn take(kept: &Mutex<Self>) -> Self {
        let mut kept = lock(kept);
        Self {
            stats: kept.stats.clone(),
            gradients: std::mem::take(&mut kept.gradients),
        }
    }
}

/// One pass over an LM head's rows.
pub(crate) struct Head {
    hidden: Tensor,
    pub(super) weight: Operand,
    vocab_size: usize,
    dhidden: Vec<Tensor>,
    dweight: Option<Output>,
}

impl Head {
    pub fn new(hidden: &Tensor, weight: &Tensor) -> Result<Self> {
        Ok(Self {
            hidden: hidden.detach(),
            weight: Operand::new(weight, hidden.dtype())?,
            vocab_size: weight.dim(0)?,
            dhidden: Vec::new(),
            dweight: None,
        })
    }

    /// The rows of each chunk, if so many `heads` have their logits at once.
    pub fn chunks(&self, heads: usize, chunk_rows: Option<usize>) -> Vec<Range<usize>> {
        /// Each chunk adds to the whole f32 weight gradient, so chunks are as long as memory allows.
        const GPU_BYTES: usize = 840_000_000;
        /// With fewer rows that addition is bound by memory, so a large vocabulary gets more room.
        const FEW_ROWS: usize = 2048;
        const MOST_GPU_BYTES: usize = 1_100_000_000;
        const CPU_BYTES: usize = 128 << 20;
        const MOST_ROWS: usize = 8192;

        let row_bytes = heads * self.vocab_size * self.hidden.dtype().size_in_bytes();
        let most = match self.hidden.device().is_cpu() {
            true => CPU_BYTES / row_bytes,
            false => (GPU_BYTES / row_bytes)
                .max(FEW_ROWS)
                .min(MOST_GPU_BYTES / row_bytes),
        };
        // Round numbers of rows fill the GPU's last wave of tiles.
        let unit = if most >= 1024 { 1024 } else { 128 };
        let (unit, most) = match chunk_rows {
            Some(rows) => (rows, 1),
            None => (unit, most.clamp(unit, MOST_ROWS) / unit),
        };
        let rows = self.hidden.dims()[0];
        let (units, count) = (rows.div_ceil(unit), rows.div_ceil(unit).div_ceil(most));
        let start = |chunk: usize| rows.min((chunk * units).div_ceil(count).saturating_mul(unit));
        (0..count)
            .map(|chunk| start(chunk)..start(chunk + 1))
            .collect()
    }

    pub(super) fn hidden(&self, rows: &Range<usize>) -> Result<Tensor> {
        self.hidden.narrow(0, rows.start, rows.len())
    }

    /// On a GPU their rows are padded: cuBLAS is several times slower on those that do not start on
    /// 16-byte boundaries.
    pub fn logits(&self, rows: &Range<usize>) -> Result<Output> {
        let (dtype, unit) = (
            self.hidden.dtype(),
            if self.hidden.device().is_cpu() { 1 } else { 8 },
        );
        let dims = vec![rows.len(), self.vocab_size.next_multiple_of(unit)];
        Operand::new(&self.hidden(rows)?, dtype)?
            .times(&self.weight.t())
            .run(Dest::New(dims, dtype))
    }

    /// Takes the next chunk's gradient through both products.
    pub fn add_gradients(
        &mut self,
        rows: &Range<usize>,
        logit_grads: &LogitGrads,
        needs_grad: HeadInputs<bool>,
    ) -> Result<()> {
        let (dtype, width) = (self.hidden.dtype(), self.hidden.dim(1)?);
        let dlogits = Operand::new(&logit_grads.dlogits.narrow(1, 0, self.vocab_size)?, dtype)?;
        if needs_grad.hidden {
            let dhidden = dlogits
                .times(&self.weight)
                .run(Dest::New(vec![rows.len(), width], DType::F32))?;
            self.dhidden
                .push(logit_grads.scale_rows(dhidden.into_tensor())?);
        }
        if needs_grad.weight {
            let hidden = Operand::new(&logit_grads.scale_rows(self.hidden(rows)?)?, dtype)?;
            let first_place = || Dest::New(vec![self.vocab_size, width], DType::F32);
            let place = self
                .dweight
                .take()
                .map_or_else(first_place, Dest::Accumulate);
            self.dweight = Some(dlogits.t().times(&hidden).run(place)?);
        }
        Ok(())
    }

    /// The f32 gradients, each in consecutive parts.
    pub fn into_gradients(self) -> HeadInputs<Vec<Tensor>> {
        HeadInputs {
            hidden: self.dhidden,
            weight: self.dweight.map(Output::into_tensor).into_iter().collect(),
        }
    }
}

/// The f32 `parts`, one after another, times their factor, as a gradient of `input`.
pub(crate) fn rescale(
    name: &str,
    parts: &[Tensor],
    input: &Tensor,
    incoming: Incoming,
) -> Result<Output> {
    let count: usize = parts.iter().map(Tensor::elem_count).sum();
    if count != input.elem_count() {
        let expected = format!("be from inputs of these shapes, such as {:?}", input.dims());
        return fail(
            name,
            "saved",
            expected,
            format!("a gradient of {count} elements"),
        );
    }
    run_kernel!(input, rescale(parts, input, incoming))
}

/// The rows' incoming gradients over the largest finite one, which comes second. They then leave room
/// for a boost, whatever the loss scale.
pub(crate) fn normalised(dy: &Tensor) -> Result<(Tensor, Tensor)> {
    let sizes = dy.detach().abs()?;
    let largest = sizes
        .lt(f32::INFINITY)?
        .where_cond(&sizes, &sizes.zeros_like()?)?
        .max_all()?;
    let largest = largest.maximum(f32::MIN_POSITIVE)?;
    Ok((dy.detach().broadcast_div(&largest)?, largest))
}

/// A loss that is a reduction of one value for each row.
pub(crate) trait HeadLoss {
    const NAME: &str;

    fn head(&self) -> HeadInputs<&Tensor>;

    fn reduction(&self) -> Reduction;

    /// What the logits' gradient is multiplied by, so that small probabilities stay normal numbers
    /// in f16.
    fn boost(&self) -> f32;

    /// One pass over the chunks. `row_dy` is the incoming gradient of an unreduced loss.
    fn sweep(
        &self,
        row_dy: Option<&Tensor>,
        needs_grad: HeadInputs<bool>,
    ) -> Result<LinearCrossEntropySaved>;

    /// The forward pass's sweep, which for a reduced loss also computes the gradients.
    fn first_sweep(&self, needs_grad: HeadInputs<bool>) -> Result<LinearCrossEntropySaved> {
        match self.reduction() {
            Reduction::None => self.sweep(None, HeadInputs::default()),
            _ => self.sweep(None, needs_grad),
        }
    }

    /// Multiplies the early gradients by `dy`, after recomputing those that were not saved.
    fn scale_gradients(
        &self,
        dy: &Tensor,
        saved: &LinearCrossEntropySaved,
        needs_grad: HeadInputs<bool>,
    ) -> Result<HeadInputs<Option<Output>>> {
        let (row_dy, dy) = match self.reduction() {
            Reduction::None if self.boost() == 1.0 => (Some(dy.clone()), None),
            Reduction::None => normalised(dy).map(|(rows, common)| (Some(rows), Some(common)))?,
            _ => (None, Some(dy.clone())),
        };
        let lacks = |parts: &[Tensor]| row_dy.is_some() || parts.is_empty();
        let missing = HeadInputs {
            hidden: needs_grad.hidden && lacks(&saved.gradients.hidden),
            weight: needs_grad.weight && lacks(&saved.gradients.weight),
        };
        let recomputed = match missing.hidden || missing.weight {
            true => self.sweep(row_dy.as_ref(), missing)?.gradients,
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
            ..Incoming::of(self.reduction(), dy.as_ref(), &saved.stats)
        };
        let scale = |is_needed: bool, input, parts: &[Tensor]| {
            is_needed
                .then(|| rescale(Self::NAME, parts, input, incoming))
                .transpose()
        };
        Ok(HeadInputs {
            hidden: scale(
                needs_grad.hidden,
                self.head().hidden,
                &source(missing.hidden).hidden,
            )?,
            weight: scale(
                needs_grad.weight,
                self.head().weight,
                &source(missing.weight).weight,
            )?,
        })
    }
}
