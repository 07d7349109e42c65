//! The experts as one node of the graph: gather, three grouped products, and the weighted sum.

use candle_core::{Context, DType, Result, Tensor};

use crate::autograd::dispatch::{lacks_kernel, wants_second_order};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach_many;
use crate::kernels::activation::{silu_mul, silu_mul_backward};
use crate::kernels::grouped_gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm};
use crate::kernels::grouped_linear::grouped_linear;
use crate::kernels::index_select::index_select;
use crate::kernels::routing::Routing;

/// `x` is `[tokens, hidden]` and `shares` `[tokens, top_k]`. `weights` has every expert's gate
/// projection, then every up and every down. The result has shape `dims`.
pub(super) fn apply(
    x: &Tensor,
    shares: &Tensor,
    weights: &[Tensor],
    routing: &Routing,
    dims: &[usize],
) -> Result<Tensor> {
    let inputs: Vec<&Tensor> = [x, shares].into_iter().chain(weights).collect();
    if lacks_kernel(x) || wants_second_order(&inputs.iter().copied().map(Some).collect::<Vec<_>>())
    {
        return composed(x, shares, weights, routing)?
            .reshape(dims)
            .map(detach_under_no_grad);
    }
    let (x, shares) = (x.detach(), shares.detach());
    let cast: Vec<Tensor> = weights
        .iter()
        .map(|w| w.detach().to_dtype(x.dtype()))
        .collect::<Result<_>>()?;
    let forward = |rows: &Tensor, which| {
        product(GemmLayout::Forward, rows, projection(&cast, which), routing)
    };
    let rows = index_select(&x, &routing.tokens, 0)?;
    let (gate, up) = (forward(&rows, 0)?, forward(&rows, 1)?);
    drop(rows);
    let results = forward(&silu_mul(&gate, &up)?, 2)?;
    let y = routing.combine(&results, None, Some(&shares), dims)?;

    // The gathered rows and the activations are cheaper to make again than to keep.
    let saved = Saved {
        x,
        shares,
        weights: cast,
        weight_dtype: weights[0].dtype(),
        routing: routing.clone(),
        gate,
        up,
        results,
    };
    attach_many("moe", y, &inputs, move |dy, _, wanted| {
        saved.backward(dy, wanted)
    })
}

fn projection<T>(per_weight: &[T], which: usize) -> &[T] {
    let experts = per_weight.len() / 3;
    &per_weight[which * experts..][..experts]
}

fn product(
    layout: GemmLayout,
    rows: &Tensor,
    weights: &[Tensor],
    routing: &Routing,
) -> Result<Tensor> {
    let ends = routing.ends()?;
    let mut output = grouped_gemm(
        layout,
        rows,
        weights,
        GroupedGemmOptions::new().with_ends(&ends),
    )?;
    output.product.pop().context("the product is missing")
}

struct Saved {
    x: Tensor,
    shares: Tensor,
    /// In the dtype of `x`.
    weights: Vec<Tensor>,
    weight_dtype: DType,
    routing: Routing,
    gate: Tensor,
    up: Tensor,
    results: Tensor,
}

impl Saved {
    /// For `x`, the shares and each weight.
    fn backward(&self, dy: &Tensor, wanted: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let (routing, wants_dx) = (&self.routing, wanted[0]);
        let wants = |which| projection(&wanted[2..], which).contains(&true);
        let input_gradient = |dy: &Tensor, which| {
            product(
                GemmLayout::InputGradient,
                dy,
                projection(&self.weights, which),
                routing,
            )
        };
        let mut gradients = vec![None; wanted.len()];
        let mut weight_gradients = |which: usize, dy: &Tensor, x: &Tensor| {
            let ends = routing.ends()?;
            let options = GroupedGemmOptions::new()
                .with_ends(&ends)
                .with_output_dtype(self.weight_dtype)
                .with_one_per_group(true);
            let each = grouped_gemm(GemmLayout::WeightGradient, dy, x, options)?.product;
            let places = &mut gradients[2 + which * each.len()..];
            places
                .iter_mut()
                .zip(each)
                .for_each(|(place, gradient)| *place = Some(gradient));
            Ok::<_, candle_core::Error>(())
        };

        let (dresults, dshares) = routing.spread(&dy.detach(), &self.results, &self.shares)?;
        if wants(2) {
            weight_gradients(2, &dresults, &silu_mul(&self.gate, &self.up)?)?;
        }
        let mut dx = None;
        if wants_dx || wants(0) || wants(1) {
            let dinner = input_gradient(&dresults, 2)?;
            drop(dresults);
            let both = silu_mul_backward(
                &dinner,
                &self.gate,
                &self.up,
                [0, 1].map(|which| wants_dx || wants(which)),
            )?;
            if wants(0) || wants(1) {
                let rows = index_select(&self.x, &routing.tokens, 0)?;
                for (which, dprojected) in
                    both.iter().enumerate().filter(|(which, _)| wants(*which))
                {
                    weight_gradients(
                        which,
                        dprojected.as_ref().context("a gradient is missing")?,
                        &rows,
                    )?;
                }
            }
            if let (true, [Some(dgate), Some(dup)]) = (wants_dx, &both) {
                let (by_gate, by_up) = (input_gradient(dgate, 0)?, input_gradient(dup, 1)?);
                dx = Some(
                    routing
                        .combine(&by_gate, Some(&by_up), None, self.x.dims())?
                        .into_tensor(),
                );
            }
        }
        (gradients[0], gradients[1]) = (dx, Some(dshares));
        Ok(gradients)
    }
}

/// The specification, in differentiable operators.
fn composed(x: &Tensor, shares: &Tensor, weights: &[Tensor], routing: &Routing) -> Result<Tensor> {
    let linear = |rows: &Tensor, which| {
        let stacked = Tensor::stack(projection(weights, which), 0)?.to_dtype(x.dtype())?;
        grouped_linear(rows, &stacked, None, &routing.ends()?)
    };
    let rows = index_select(x, &routing.tokens, 0)?;
    let results = linear(&silu_mul(&linear(&rows, 0)?, &linear(&rows, 1)?)?, 2)?;
    let by_token = index_select(&results, &routing.rows, 0)?.to_dtype(shares.dtype())?;
    by_token
        .broadcast_mul(&shares.unsqueeze(2)?)?
        .sum(1)?
        .to_dtype(x.dtype())
}
