//! The load-balancing loss of a stack's routers. As in transformers, it pools all layers, and leaves
//! padding out.

use candle_core::{DType, Result, Tensor};

use super::sequences::Sequences;
use crate::autograd::mode::detach_under_no_grad;
use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::kernels::index_select::index_select_backward;
use crate::kernels::linear::linear;
use crate::kernels::routing::Routing;

pub(super) struct Balance {
    /// `[tokens, 1]`, which is 0 for padding and otherwise 1.
    pub counted: Tensor,
    /// Each expert's probability, summed over all layers' tokens.
    pub probability_sums: Option<Tensor>,
    /// How many of those each expert got.
    counts: Option<Tensor>,
    layers: usize,
}

impl Balance {
    pub fn new(x: &Tensor, sequences: &Sequences) -> Result<Self> {
        let (tokens, dtype) = (
            x.dims()[..x.rank() - 1].iter().product(),
            compute_dtype(x.dtype()),
        );
        let mut counted = Tensor::zeros((tokens, 1), dtype, x.device())?;
        if tokens > 0 {
            counted = counted.ones_like()?;
            if let Some(mask) = &sequences.key_mask {
                counted = mask.ne(0u8)?.reshape((tokens, 1))?.to_dtype(dtype)?;
            }
            if let Some(offsets) = &sequences.offsets {
                let places = Tensor::arange(0, tokens as i64, x.device())?.unsqueeze(1)?;
                let offsets = offsets.to_dtype(DType::I64)?;
                let is_inside = (places.broadcast_ge(&offsets.min_all()?)?
                    * places.broadcast_lt(&offsets.max_all()?)?)?;
                counted = (counted * is_inside.to_dtype(dtype)?)?;
            }
        }
        Ok(Self {
            counted,
            probability_sums: None,
            counts: None,
            layers: 0,
        })
    }

    /// Adds a layer, from its `[tokens, experts]`.
    pub fn add(&mut self, probabilities: &Tensor, routing: &Routing) -> Result<()> {
        let sums = linear(&self.counted.flatten_all()?, &probabilities.t()?, None)?;
        if let Some(earlier) = self
            .counts
            .as_ref()
            .filter(|counts| counts.dims() != sums.dims())
        {
            let got = format!("{} and {}", earlier.elem_count(), sums.elem_count());
            return fail(
                "Stack",
                "a balance loss",
                "be over layers with equally many experts",
                got,
            );
        }
        let of_choices = self.counted.broadcast_as(routing.experts.shape())?;
        let counts = index_select_backward(&of_choices, &sums.detach(), &routing.experts, 0)?;
        for (total, term) in [
            (&mut self.probability_sums, sums),
            (&mut self.counts, counts),
        ] {
            *total = Some(
                total
                    .as_ref()
                    .map_or(Ok(term.clone()), |total| total + term)?,
            );
        }
        self.layers += 1;
        Ok(())
    }

    /// The number of experts times the sum, over them, of their choices per token times their mean
    /// probability. It is 0 without routers or tokens.
    pub fn loss(self) -> Result<Tensor> {
        let Some((sums, counts)) = self.probability_sums.zip(self.counts) else {
            return Tensor::zeros((), self.counted.dtype(), self.counted.device());
        };
        let tokens = (self.counted.sum_all()? * self.layers as f64)?.maximum(1.0)?;
        let factors = (&counts * counts.elem_count() as f64)?.broadcast_div(&tokens.sqr()?)?;
        (sums * factors)?.sum_all().map(detach_under_no_grad)
    }
}
