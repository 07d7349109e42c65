//! The experts as one node of the graph: gather, three grouped GEMMs, and the weighted sum.

use candle_core::{Context, DType, Result, Tensor, bail};

use crate::autograd::dispatch::{lacks_kernel, wants_second_order};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach_many;
use crate::kernels::activation::op::{ActivationInputs, Gate};
use crate::kernels::activation::silu_mul;
use crate::kernels::grouped_gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm};
use crate::kernels::grouped_linear::grouped_linear;
use crate::kernels::index_select::index_select;
use crate::kernels::routing::Routing;

/// `x` is `[tokens, hidden]` and `routing_weights` `[tokens, top_k]`. `weights` has every expert's gate
/// projection, then every up and every down. The result has shape `dims`.
pub(super) fn apply(
    x: &Tensor,
    routing_weights: &Tensor,
    weights: &[Tensor],
    routing: &Routing,
    dims: &[usize],
) -> Result<Tensor> {
    let inputs: Vec<&Tensor> = [x, routing_weights].into_iter().chain(weights).collect();
    if lacks_kernel(x) || wants_second_order(&inputs.iter().copied().map(Some).collect::<Vec<_>>())
    {
        return reference(x, routing_weights, weights, routing)?
            .reshape(dims)
            .map(detach_under_no_grad);
    }
    let (x, routing_weights) = (x.detach(), routing_weights.detach());
    let cast: Vec<Tensor> = weights
        .iter()
        .map(|w| w.detach().to_dtype(x.dtype()))
        .collect::<Result<_>>()?;
    let forward = |rows: &Tensor, which| {
        product(GemmLayout::Forward, rows, projection(&cast, which), routing)
    };
    let rows = index_select(&x, &routing.tokens, 0)?;
    let (gate, up) = (
        forward(&rows, Projection::Gate)?,
        forward(&rows, Projection::Up)?,
    );
    drop(rows);
    let results = forward(&silu_mul(&gate, &up)?, Projection::Down)?;
    let y = routing.combine(&results, None, Some(&routing_weights), dims)?;

    // The gathered rows and the activations are cheaper to make again than to keep.
    let saved = Saved {
        x,
        routing_weights,
        weights: cast,
        weight_dtype: weights[0].dtype(),
        routing: routing.clone(),
        gate,
        up,
        results,
    };
    attach_many("moe", y, &inputs, move |dy, needs_grad| {
        saved.backward(dy, needs_grad)
    })
}

/// In the order of the weights.
#[derive(Clone, Copy)]
enum Projection {
    Gate,
    Up,
    Down,
}

fn projection<T>(per_weight: &[T], which: Projection) -> &[T] {
    let experts = per_weight.len() / 3;
    &per_weight[which as usize * experts..][..experts]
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
    routing_weights: Tensor,
    /// The weights, in the dtype of `x`.
    weights: Vec<Tensor>,
    weight_dtype: DType,
    routing: Routing,
    gate: Tensor,
    up: Tensor,
    results: Tensor,
}

impl Saved {
    /// The gradients of `x`, the routing weights and each expert's weights.
    fn backward(&self, dy: &Tensor, needs_grad: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let [needs_dx, _, of_weights @ ..] = needs_grad else {
            bail!("moe: an input is missing")
        };
        let (routing, needs_dx) = (&self.routing, *needs_dx);
        let needs = |which| projection(of_weights, which).contains(&true);
        let input_gradient = |dy: &Tensor, which| {
            product(
                GemmLayout::InputGradient,
                dy,
                projection(&self.weights, which),
                routing,
            )
        };
        let mut dweights = vec![None; of_weights.len()];
        let mut weight_gradients = |which: Projection, dy: &Tensor, x: &Tensor| {
            let ends = routing.ends()?;
            let options = GroupedGemmOptions::new()
                .with_ends(&ends)
                .with_output_dtype(self.weight_dtype)
                .with_one_per_group(true);
            let each = grouped_gemm(GemmLayout::WeightGradient, dy, x, options)?.product;
            let places = dweights[which as usize * each.len()..].iter_mut();
            places
                .zip(each)
                .for_each(|(place, gradient)| *place = Some(gradient));
            Ok::<_, candle_core::Error>(())
        };

        let (dresults, drouting_weights) =
            routing.spread(&dy.detach(), &self.results, &self.routing_weights)?;
        if needs(Projection::Down) {
            weight_gradients(
                Projection::Down,
                &dresults,
                &silu_mul(&self.gate, &self.up)?,
            )?;
        }
        let (needs_gate, needs_up, mut dx) = (needs(Projection::Gate), needs(Projection::Up), None);
        if needs_dx || needs_gate || needs_up {
            let dinner = input_gradient(&dresults, Projection::Down)?;
            drop(dresults);
            let needs_grad = ActivationInputs {
                x: needs_dx || needs_gate,
                up: needs_dx || needs_up,
            };
            let ActivationInputs { x: dgate, up: dup } =
                Gate::SILU.backward(&dinner, &self.gate, &self.up, needs_grad)?;
            if needs_gate || needs_up {
                let rows = index_select(&self.x, &routing.tokens, 0)?;
                for (which, dprojected) in [(Projection::Gate, &dgate), (Projection::Up, &dup)] {
                    if let Some(dprojected) = dprojected.as_ref().filter(|_| needs(which)) {
                        weight_gradients(which, dprojected, &rows)?;
                    }
                }
            }
            if let (true, Some(dgate), Some(dup)) = (needs_dx, &dgate, &dup) {
                let by_gate = input_gradient(dgate, Projection::Gate)?;
                let by_up = input_gradient(dup, Projection::Up)?;
                let sum = routing.combine(&by_gate, Some(&by_up), None, self.x.dims())?;
                dx = Some(sum.into_tensor());
            }
        }
        Ok([dx, Some(drouting_weights)]
            .into_iter()
            .chain(dweights)
            .collect())
    }
}

/// The reference, in differentiable operators.
fn reference(
    x: &Tensor,
    routing_weights: &Tensor,
    weights: &[Tensor],
    routing: &Routing,
) -> Result<Tensor> {
    let linear = |rows: &Tensor, which| {
        let stacked = Tensor::stack(projection(weights, which), 0)?.to_dtype(x.dtype())?;
        grouped_linear(rows, &stacked, None, &routing.ends()?)
    };
    let rows = index_select(x, &routing.tokens, 0)?;
    let results = linear(
        &silu_mul(
            &linear(&rows, Projection::Gate)?,
            &linear(&rows, Projection::Up)?,
        )?,
        Projection::Down,
    )?;
    let by_token = index_select(&results, &routing.rows, 0)?.to_dtype(routing_weights.dtype())?;
    by_token
        .broadcast_mul(&routing_weights.unsqueeze(2)?)?
        .sum(1)?
        .to_dtype(x.dtype())
}
