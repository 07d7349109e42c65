//! The experts' two passes: gather, three grouped GEMMs with a gate between, and the weighted sum.

use std::sync::Arc;

use candle_core::{Context, DType, Result, Tensor};

use crate::autograd::dispatch::{lacks_kernel, wants_second_order};
use crate::autograd::mode::{Mode, detach_under_no_grad};
use crate::autograd::node::attach_many;
use crate::autograd::operator::Operator;
use crate::backend::output::Output;
use crate::kernels::activation::op::{ActivationInputs, Gate};
use crate::kernels::activation::silu_mul;
use crate::kernels::fp8::RowGroups;
use crate::kernels::fp8::operands::Fp8Operands;
use crate::kernels::grouped_gemm::fp8::{applying, quantise_rows};
use crate::kernels::grouped_gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm_on};
use crate::kernels::grouped_linear::grouped_linear;
use crate::kernels::index_select::index_select;
use crate::kernels::linear::gemms::dims_with;
use crate::kernels::matmul::Dest;
use crate::kernels::nf4::{self, Nf4Weight};
use crate::kernels::poly_norm::op::{PolyNormInputs, PolyNormOp};
use crate::kernels::routing::{Routing, Terms};
use crate::nn::poly_norm::PolyNorm;

#[derive(Clone, Debug)]
pub(crate) struct Experts {
    /// Every expert's gate projection, then every up and every down.
    pub(super) weights: Vec<Tensor>,
    /// Empty, or the same in NF4, for which those then only stand in.
    pub nf4: Vec<Arc<Nf4Weight>>,
    /// In place of SiLU, with a weight and bias for each expert.
    pub(super) poly_norm: Option<PolyNorm>,
}

/// In the order of the weights.
#[derive(Clone, Copy)]
enum Projection {
    Gate,
    Up,
    Down,
}

/// A product's first operand, and the FP8 ones that take the place of both.
type Operand<'a> = (&'a Tensor, Option<&'a Fp8Operands>);

fn projection<T>(per_weight: &[T], which: Projection) -> &[T] {
    let experts = per_weight.len() / 3;
    &per_weight[which as usize * experts..][..experts]
}

/// The methods take `x` as `[tokens, hidden]`, and `routing_weights` as `[tokens, top_k]`.
impl Experts {
    pub fn parameters(&self) -> impl Iterator<Item = &Tensor> {
        let of_gate = self
            .poly_norm
            .iter()
            .flat_map(|poly| [poly.weight(), poly.bias()]);
        self.weights.iter().chain(of_gate)
    }

    /// As one node of the graph. The result has shape `dims`.
    pub(super) fn apply(
        &self,
        x: &Tensor,
        routing_weights: &Tensor,
        routing: &Routing,
        dims: &[usize],
    ) -> Result<Tensor> {
        let inputs: Vec<&Tensor> = [x, routing_weights]
            .into_iter()
            .chain(self.parameters())
            .collect();
        if lacks_kernel(x)
            || wants_second_order(&inputs.iter().copied().map(Some).collect::<Vec<_>>())
        {
            return self
                .reference(x, routing_weights, routing)?
                .reshape(dims)
                .map(detach_under_no_grad);
        }
        let saved = self.forward(&x.detach(), &routing_weights.detach(), routing)?;
        attach_many(
            "moe",
            saved.sum(None, dims)?,
            &inputs,
            move |dy, needs_grad| {
                let gradients = saved.backward(&dy.detach(), needs_grad[0], &needs_grad[2..])?;
                let of_inputs = [gradients.x, Some(gradients.routing_weights)];
                Ok(of_inputs.into_iter().chain(gradients.parameters).collect())
            },
        )
    }

    /// All but the sum, outside the graph.
    pub fn forward(
        &self,
        x: &Tensor,
        routing_weights: &Tensor,
        routing: &Routing,
    ) -> Result<SavedExperts> {
        let dtype = if self.nf4.is_empty() {
            x.dtype()
        } else {
            self.weights[0].dtype()
        };
        let weights = self
            .weights
            .iter()
            .map(|weight| weight.detach().to_dtype(dtype));
        let detached = Self {
            weights: weights.collect::<Result<_>>()?,
            nf4: self.nf4.clone(),
            poly_norm: (self.poly_norm.as_ref()).map(|poly| {
                PolyNorm::new(poly.weight().detach(), poly.bias().detach(), poly.eps())
            }),
        };
        let rows = index_select(x, &routing.tokens, 0)?;
        let (inner, hidden) = self.weights[0].dims2()?;
        let sizes = [self.weights.len() / 3, inner, hidden];
        let fp8 = applying(Mode::current().fp8, &rows, sizes)?.filter(|_| self.nf4.is_empty());
        let groups = fp8
            .map(|_| RowGroups::new(&routing.ends()?, rows.dim(0)?))
            .transpose()?;
        let quantise = |rows: &Tensor| {
            groups
                .as_ref()
                .map(|groups| quantise_rows(rows, groups))
                .transpose()
        };
        let mut operands: [Option<Fp8Operands>; 3] = Default::default();
        let mut project = |rows: &Tensor, quantised: Option<_>, which| {
            let convert =
                |(x, options)| Fp8Operands::new(x, projection(&self.weights, which), options, true);
            let own = quantised.zip(fp8).map(convert).transpose()?;
            let y = detached.product(GemmLayout::Forward, (rows, own.as_ref()), which, routing);
            operands[which as usize] = own.map(Fp8Operands::saved);
            y
        };
        let quantised = quantise(&rows)?;
        let gate_up = [
            project(&rows, quantised.clone(), Projection::Gate)?,
            project(&rows, quantised, Projection::Up)?,
        ];
        drop(rows);
        let inner = detached.gated(&gate_up, routing)?;
        let results = project(&inner, quantise(&inner)?, Projection::Down)?;
        Ok(SavedExperts {
            x: x.clone(),
            routing: routing.clone(),
            routing_weights: routing_weights.clone(),
            experts: detached,
            weight_dtype: self.weights[0].dtype(),
            gate_up,
            results,
            fp8: operands,
        })
    }

    fn product(
        &self,
        layout: GemmLayout,
        (rows, fp8): Operand,
        which: Projection,
        routing: &Routing,
    ) -> Result<Tensor> {
        let ends = routing.ends()?;
        let options = GroupedGemmOptions::new().with_ends(&ends);
        let (weights, codes) = (
            projection(&self.weights, which),
            projection(&self.nf4, which),
        );
        if layout == GemmLayout::Forward && nf4::suits_gemv(rows, codes) {
            let dest = Dest::New(dims_with(rows, weights[0].dim(0)?), rows.dtype());
            return Ok(nf4::gemv(rows, (codes, Some(&ends)), None, dest)?.into_tensor());
        }
        let values = (!codes.is_empty())
            .then(|| self.stacked(which, rows.dtype()))
            .transpose()?;
        let both = [
            rows.into(),
            values.as_ref().map_or(weights.into(), Into::into),
        ];
        let mut output = grouped_gemm_on(fp8, layout, both, options)?;
        output.product.pop().context("the product is missing")
    }

    /// All experts' weights of one projection, as `[experts, outputs, inputs]`.
    fn stacked(&self, which: Projection, dtype: DType) -> Result<Tensor> {
        let weights = projection(&self.weights, which);
        match projection(&self.nf4, which) {
            [] => Tensor::stack(weights, 0)?.to_dtype(dtype),
            codes => nf4::dequantise(codes, dtype)?.reshape((codes.len(), (), weights[0].dim(1)?)),
        }
    }

    fn poly_norm_of(&self, gate_up: &[Tensor; 2], routing: &Routing) -> Result<Option<PolyNormOp>> {
        let of = |poly: &PolyNorm| {
            PolyNormOp::grouped(
                gate_up.each_ref(),
                poly.weight(),
                poly.bias(),
                &routing.ends()?,
                poly.eps(),
            )
        };
        self.poly_norm.as_ref().map(of).transpose()
    }

    fn gated(&self, gate_up: &[Tensor; 2], routing: &Routing) -> Result<Tensor> {
        match self.poly_norm_of(gate_up, routing)? {
            Some(poly) => poly.apply(),
            None => silu_mul(&gate_up[0], &gate_up[1]),
        }
    }

    /// The reference, in differentiable operators.
    fn reference(&self, x: &Tensor, routing_weights: &Tensor, routing: &Routing) -> Result<Tensor> {
        let linear = |rows: &Tensor, which| {
            grouped_linear(
                rows,
                &self.stacked(which, x.dtype())?,
                None,
                &routing.ends()?,
            )
        };
        let rows = index_select(x, &routing.tokens, 0)?;
        let gate_up = [
            linear(&rows, Projection::Gate)?,
            linear(&rows, Projection::Up)?,
        ];
        let results = linear(&self.gated(&gate_up, routing)?, Projection::Down)?;
        let by_token =
            index_select(&results, &routing.rows, 0)?.to_dtype(routing_weights.dtype())?;
        by_token
            .broadcast_mul(&routing_weights.unsqueeze(2)?)?
            .sum(1)?
            .to_dtype(x.dtype())
    }
}

/// The gathered rows and the gate's output are cheaper to make again than to keep.
pub(crate) struct SavedExperts {
    pub x: Tensor,
    pub routing: Routing,
    routing_weights: Tensor,
    /// With the weights in the dtype of `x`.
    experts: Experts,
    weight_dtype: DType,
    gate_up: [Tensor; 2],
    results: Tensor,
    /// For each projection.
    fp8: [Option<Fp8Operands>; 3],
}

pub(crate) struct ExpertGradients {
    pub x: Option<Tensor>,
    pub routing_weights: Tensor,
    /// For each of [`Experts::parameters`].
    pub parameters: Vec<Option<Tensor>>,
}

impl SavedExperts {
    /// The output with shape `dims`, added to `residual` if there is one.
    pub fn sum(&self, residual: Option<&Tensor>, dims: &[usize]) -> Result<Output> {
        let routing_weights = Some(&self.routing_weights);
        self.routing.combine(
            Terms {
                values: &self.results,
                more: None,
                routing_weights,
                residual,
            },
            dims,
        )
    }

    /// `needs_grad` is for each of [`Experts::parameters`].
    pub fn backward(
        &self,
        dy: &Tensor,
        needs_dx: bool,
        needs_grad: &[bool],
    ) -> Result<ExpertGradients> {
        let Self {
            experts,
            routing,
            gate_up,
            ..
        } = self;
        let (of_weights, of_gate) = needs_grad.split_at(experts.weights.len());
        let needs = |which| projection(of_weights, which).contains(&true);
        let input_gradient =
            |dy: Operand, which| experts.product(GemmLayout::InputGradient, dy, which, routing);
        let in_fp8 = |dy: &Tensor, which: Projection, needs_dx| {
            let with_gradient = |fp8: Fp8Operands| fp8.with_gradient(dy, needs_dx, needs(which));
            self.fp8[which as usize]
                .clone()
                .map(with_gradient)
                .transpose()
        };

        let (dresults, drouting_weights) =
            routing.spread(dy, &self.results, &self.routing_weights)?;
        let mut gradients = ExpertGradients {
            x: None,
            routing_weights: drouting_weights,
            parameters: vec![None; needs_grad.len()],
        };
        let of_down = in_fp8(&dresults, Projection::Down, true)?;
        if needs(Projection::Down) {
            let inner = experts.gated(gate_up, routing)?;
            self.weight_gradients(
                Projection::Down,
                (&dresults, of_down.as_ref()),
                &inner,
                &mut gradients,
            )?;
        }
        let needs_rows = needs(Projection::Gate) || needs(Projection::Up);
        if !needs_dx && !needs_rows && !of_gate.contains(&true) {
            return Ok(gradients);
        }
        let dinner = input_gradient((&dresults, of_down.as_ref()), Projection::Down)?;
        drop((dresults, of_down));
        let [dgate, dup] =
            self.through_gate(&dinner, &mut gradients.parameters[of_weights.len()..])?;
        drop(dinner);
        let fp8 = [
            in_fp8(&dgate, Projection::Gate, needs_dx)?,
            in_fp8(&dup, Projection::Up, needs_dx)?,
        ];
        let (dgate, dup) = ((&dgate, fp8[0].as_ref()), (&dup, fp8[1].as_ref()));
        if needs_rows {
            let rows = index_select(&self.x, &routing.tokens, 0)?;
            // Both projections read the same rows, so one transposed copy serves them.
            let transposed = (fp8[0].as_ref())
                .map(|fp8| fp8.x.or_transposed_from(std::slice::from_ref(&rows)))
                .transpose()?;
            for (which, (dy, fp8)) in [(Projection::Gate, dgate), (Projection::Up, dup)] {
                if needs(which) {
                    let fp8 =
                        (fp8.cloned().zip(transposed.clone())).map(|(fp8, x)| fp8.with_input(x));
                    self.weight_gradients(which, (dy, fp8.as_ref()), &rows, &mut gradients)?;
                }
            }
        }
        if needs_dx {
            let terms = Terms {
                values: &input_gradient(dgate, Projection::Gate)?,
                more: Some(&input_gradient(dup, Projection::Up)?),
                routing_weights: None,
                residual: None,
            };
            gradients.x = Some(routing.combine(terms, self.x.dims())?.into_tensor());
        }
        Ok(gradients)
    }

    /// `dgate` and `dup`. Those of PolyNorm's weight and bias go to `of_gate`.
    fn through_gate(&self, dinner: &Tensor, of_gate: &mut [Option<Tensor>]) -> Result<[Tensor; 2]> {
        let [gate, up] = &self.gate_up;
        let both = match self.experts.poly_norm_of(&self.gate_up, &self.routing)? {
            Some(poly) => {
                let stats = poly.clone().forward()?.1;
                let PolyNormInputs {
                    x,
                    up,
                    weight,
                    bias,
                } = poly.backward(dinner, &stats, [true; 4].into())?;
                of_gate.clone_from_slice(&[weight, bias]);
                x.zip(up)
            }
            None => {
                let ActivationInputs { x, up } =
                    Gate::SILU.backward(dinner, gate, up, [true; 2].into())?;
                x.zip(up)
            }
        };
        both.map(Into::into).context("a gradient is missing")
    }

    fn weight_gradients(
        &self,
        which: Projection,
        (dy, fp8): Operand,
        x: &Tensor,
        gradients: &mut ExpertGradients,
    ) -> Result<()> {
        let ends = self.routing.ends()?;
        let options = GroupedGemmOptions::new()
            .with_ends(&ends)
            .with_output_dtype(self.weight_dtype)
            .with_one_per_group(true);
        let each = grouped_gemm_on(
            fp8,
            GemmLayout::WeightGradient,
            [dy.into(), x.into()],
            options,
        )?
        .product;
        let places = gradients.parameters[which as usize * each.len()..].iter_mut();
        places
            .zip(each)
            .for_each(|(place, gradient)| *place = Some(gradient));
        Ok(())
    }
}
