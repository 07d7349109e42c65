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
    experts: Tensor,
    /// `[tokens, top_k]`: the row for each of those.
    pub rows: Tensor,
    /// The token in each row.
    pub tokens: Tensor,
    /// `[experts + 1]`: where each expert's rows begin.
    starts: Tensor,
}

/// A choice among f32 probabilities, `[tokens, experts]`.
#[derive(Clone, Copy)]
struct Choice<'a> {
    probabilities: &'a Tensor,
    top_k: usize,
    normalises: bool,
}

impl Routing {
    /// Also returns the routing weights, `[tokens, top_k]`, in the graph.
    pub fn choose(
        probabilities: &Tensor,
        top_k: usize,
        normalises: bool,
    ) -> Result<(Self, Tensor)> {
        let rows = probabilities.dim(0)? * top_k;
        if i32::try_from(rows).is_err() {
            return fail("moe", "tokens times top_k", "be below 2^31", rows);
        }
        let saved = probabilities
            .detach()
            .to_dtype(DType::F32)?
            .to_device(kernel_device(probabilities))?;
        let choice = Choice {
            probabilities: &saved,
            top_k,
            normalises,
        };
        let ([experts, rows, tokens, starts], routing_weights) = match saved.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => cuda::choose(choice)?,
            _ => cpu::choose(choice)?,
        };
        let home = |indices: Output| indices.into_tensor().to_device(probabilities.device());
        let routing = Self {
            experts: home(experts)?,
            rows: home(rows)?,
            tokens: home(tokens)?,
            starts: home(starts)?,
        };
        if lacks_kernel(probabilities) || wants_second_order(&[Some(probabilities)]) {
            // candle's gather has no second derivative.
            let (end, step) = (
                probabilities.elem_count() as i64,
                probabilities.dim(1)? as i64,
            );
            let firsts = Tensor::arange_step(0, end, step, probabilities.device())?.unsqueeze(1)?;
            let places = routing
                .experts
                .to_dtype(DType::I64)?
                .broadcast_add(&firsts)?;
            let chosen = index_select(&probabilities.flatten_all()?, &places, 0)?;
            let routing_weights = if normalises {
                chosen.broadcast_div(&chosen.sum_keepdim(1)?)?
            } else {
                chosen
            };
            return Ok((routing, routing_weights));
        }
        let experts = routing.experts.clone();
        let routing_weights = attach(
            "moe",
            routing_weights,
            [Some(probabilities)],
            move |drouting_weights, _| {
                let choice = Choice {
                    probabilities: &saved,
                    top_k,
                    normalises,
                };
                let gradient = match saved.device() {
                    #[cfg(feature = "cuda")]
                    candle_core::Device::Cuda(_) => {
                        cuda::choose_backward(choice, &experts, drouting_weights)?
                    }
                    _ => cpu::choose_backward(choice, &experts, drouting_weights)?,
                };
                Ok([Some(gradient.into_tensor())])
            },
        )?;
        Ok((routing, routing_weights))
    }

    pub fn ends(&self) -> Result<Tensor> {
        self.starts.narrow(0, 1, self.starts.elem_count() - 1)
    }

    /// The rows of each expert.
    pub fn counts(&self) -> Result<Tensor> {
        self.ends()? - self.starts.narrow(0, 0, self.starts.elem_count() - 1)?
    }

    /// For each token, the sum of its rows of `values + more`, each times its routing weight if
    /// those are given. `dims` are the result's.
    pub fn combine(
        &self,
        values: &Tensor,
        more: Option<&Tensor>,
        routing_weights: Option<&Tensor>,
        dims: &[usize],
    ) -> Result<Output> {
        run_kernel!(
            values,
            combine(&self.rows, values, more, routing_weights, dims)
        )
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
