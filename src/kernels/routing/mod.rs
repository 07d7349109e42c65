//! Which experts each token goes to, and the moves between tokens and the experts' rows.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Result, Tensor};

use crate::autograd::dispatch::{kernel_device, lacks_kernel, run_kernel, wants_second_order};
use crate::autograd::node::attach;
use crate::backend::check::fail;
use crate::backend::output::Output;
use crate::kernels::index_select::index_select;

/// Each token has a row for each of its experts. Rows are ordered by expert, then by token.
/// The tensors are contiguous u32, and only this module's kernels make them, so they are in range.
#[derive(Clone)]
pub(crate) struct Routing {
    /// `[tokens, top_k]`: from the most probable, and of equals the lowest first.
    pub experts: Tensor,
    /// `[tokens, top_k]`: the row for each of those.
    pub rows: Tensor,
    /// The token in each row.
    pub tokens: Tensor,
    /// `[experts + 1]`: where each expert's rows begin.
    starts: Tensor,
}

/// A choice among f32 probabilities, `[tokens, experts]`.
#[derive(Clone, Copy)]
pub(crate) struct Choice<'a> {
    pub probabilities: &'a Tensor,
    pub top_k: usize,
    pub normalises: bool,
}

/// What [`Routing::combine`] adds up for a token: its rows of `values + more`, each times its routing
/// weight, and its own row of `residual`.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub values: &'a Tensor,
    pub more: Option<&'a Tensor>,
    pub routing_weights: Option<&'a Tensor>,
    pub residual: Option<&'a Tensor>,
}

impl Choice<'_> {
    /// The routing, and its weights as `[tokens, top_k]`.
    pub fn forward(self) -> Result<(Routing, Output)> {
        let rows = self.probabilities.dim(0)? * self.top_k;
        if i32::try_from(rows).is_err() {
            return fail("moe", "tokens times top_k", "be below 2^31", rows);
        }
        let (indices, routing_weights) = match self.probabilities.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => cuda::choose(self)?,
            _ => cpu::choose(self)?,
        };
        let [experts, rows, tokens, starts] = indices.map(Output::into_tensor);
        Ok((
            Routing {
                experts,
                rows,
                tokens,
                starts,
            },
            routing_weights,
        ))
    }

    /// The gradient of the probabilities.
    pub fn backward(self, routing: &Routing, drouting_weights: &Tensor) -> Result<Tensor> {
        let gradient = match self.probabilities.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => {
                cuda::choose_backward(self, &routing.experts, drouting_weights)
            }
            _ => cpu::choose_backward(self, &routing.experts, drouting_weights),
        };
        gradient.map(Output::into_tensor)
    }
}

impl Routing {
    /// [`Choice::forward`] in the graph, for any dtype and device.
    pub fn choose(
        probabilities: &Tensor,
        top_k: usize,
        normalises: bool,
    ) -> Result<(Self, Tensor)> {
        let saved = probabilities
            .detach()
            .to_dtype(DType::F32)?
            .to_device(kernel_device(probabilities))?;
        let (routing, routing_weights) = Choice {
            probabilities: &saved,
            top_k,
            normalises,
        }
        .forward()?;
        if lacks_kernel(probabilities) || wants_second_order(&[Some(probabilities)]) {
            let home = |indices: Tensor| indices.to_device(probabilities.device());
            let routing = Self {
                experts: home(routing.experts)?,
                rows: home(routing.rows)?,
                tokens: home(routing.tokens)?,
                starts: home(routing.starts)?,
            };
            return routing
                .weights(probabilities, normalises)
                .map(|weights| (routing, weights));
        }
        let kept = routing.clone();
        let routing_weights = attach(
            "moe",
            routing_weights,
            [Some(probabilities)],
            move |dy, _| {
                let choice = Choice {
                    probabilities: &saved,
                    top_k,
                    normalises,
                };
                Ok([Some(choice.backward(&kept, dy)?)])
            },
        )?;
        Ok((routing, routing_weights))
    }

    /// The reference for the routing weights. candle's gather has no second derivative.
    fn weights(&self, probabilities: &Tensor, normalises: bool) -> Result<Tensor> {
        let (end, step) = (
            probabilities.elem_count() as i64,
            probabilities.dim(1)? as i64,
        );
        let firsts = Tensor::arange_step(0, end, step, probabilities.device())?.unsqueeze(1)?;
        let places = self.experts.to_dtype(DType::I64)?.broadcast_add(&firsts)?;
        let chosen = index_select(&probabilities.flatten_all()?, &places, 0)?;
        match normalises {
            true => chosen.broadcast_div(&chosen.sum_keepdim(1)?),
            false => Ok(chosen),
        }
    }

    pub fn ends(&self) -> Result<Tensor> {
        self.starts.narrow(0, 1, self.starts.elem_count() - 1)
    }

    /// The rows of each expert.
    pub fn counts(&self) -> Result<Tensor> {
        self.ends()? - self.starts.narrow(0, 0, self.starts.elem_count() - 1)?
    }

    /// The sum of each token's terms. `dims` are the result's.
    pub fn combine(&self, terms: Terms, dims: &[usize]) -> Result<Output> {
        run_kernel!(terms.values, combine(&self.rows, terms, dims))
    }

    /// The gradients of `values` and `routing_weights` in [`Self::combine`].
    pub fn spread(
        &self,
        dy: &Tensor,
        values: &Tensor,
        routing_weights: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let [dvalues, drouting_weights] =
            run_kernel!(values, spread(&self.rows, dy, values, routing_weights))?;
        Ok((dvalues.into_tensor(), drouting_weights.into_tensor()))
    }
}
