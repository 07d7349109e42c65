//! The layer: a router, the experts, and the load-balancing loss.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::config::{MoeConfig, QWEN_NAMES};
use super::experts::Experts;
use crate::autograd::node::attach_many;
use crate::backend::check::{Check, fail};
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;
use crate::kernels;
use crate::kernels::activation::{sigmoid, silu_mul};
use crate::kernels::routing::Routing;
use crate::kernels::softmax::options::SoftmaxOptions;
use crate::kernels::softmax::softmax_with;
use crate::nn::linear::{Linear, linear_no_bias, unquantised};
use crate::nn::poly_norm::PolyNorm;

/// Sends each token to its `top_k` most probable experts, which compute
/// `down(silu(gate(x)) * up(x))`, and sums their results weighed by those probabilities.
///
/// No token is dropped, results have the same bits every time, and nothing waits for the host. The
/// weights are read where they are, so updates in place take effect. They have the input's dtype, or
/// f32 under half precision.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::{MoeConfig, VarBuilder, VarMap};
///
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::moe(MoeConfig::mixtral(16, 32, 4, 2), vb.pp("block_sparse_moe"))?;
/// let output = layer.forward_with_loss(&Tensor::randn(0f32, 1., (2, 5, 16), &Device::Cpu)?)?;
/// let loss = (output.y.sqr()?.mean_all()? + (output.balance_loss * 0.01)?)?;
/// let gradients = loss.backward()?;
/// assert!(variables.all_vars().iter().all(|weight| gradients.get(weight).is_some()));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Moe {
    config: MoeConfig,
    pub(crate) router: Tensor,
    pub(crate) experts: Experts,
    /// Its three projections, and its own gate.
    shared_expert: Option<([Tensor; 3], Tensor)>,
}

/// What [`Moe::forward_with_loss`] returns.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{MoeConfig, VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::moe(MoeConfig::qwen(8, 16, 4, 2), vb.pp("mlp"))?;
/// let output = layer.forward_with_loss(&Tensor::ones((5, 8), DType::F32, &Device::Cpu)?)?;
/// assert_eq!(output.tokens_per_expert.sum_all()?.to_scalar::<u32>()?, 5 * 2);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MoeOutput {
    /// Has the input's shape and dtype.
    pub y: Tensor,
    /// The number of experts times the sum, over experts, of their rows per token times their mean
    /// probability. It is `top_k` when the load is even. A scalar in f32, or f64 for f64 input.
    pub balance_loss: Tensor,
    /// How many tokens each expert got, as u32.
    pub tokens_per_expert: Tensor,
}

/// Loads a [`Moe`], or initialises it as [`linear_no_bias`](crate::linear_no_bias) would.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{Module, MoeConfig, VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::moe(MoeConfig::qwen(8, 16, 4, 2), vb.pp("mlp"))?;
/// assert_eq!(layer.forward(&Tensor::ones((5, 8), DType::F32, &Device::Cpu)?)?.dims(), [5, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn moe(config: MoeConfig, vb: VarBuilder) -> Result<Moe> {
    config.check()?;
    let hidden = config.hidden_size;
    let without_adapter = |layer: Linear, vb: &VarBuilder| match layer.lora() {
        None => Ok(layer),
        Some(_) => fail("moe", &vb.prefix(), "have no adapter", "one"),
    };
    let weight = |inputs, outputs, vb: VarBuilder| {
        Result::Ok(
            without_adapter(unquantised(inputs, outputs, vb.clone())?, &vb)?
                .weight()
                .clone(),
        )
    };
    let widths = |which: usize, inner: usize| {
        if which == 2 {
            [inner, hidden]
        } else {
            [hidden, inner]
        }
    };
    let projection = |which: usize, inner: usize, vb: VarBuilder| {
        let [inputs, outputs] = widths(which, inner);
        weight(inputs, outputs, vb)
    };
    let mut experts = Vec::new();
    for (which, name) in config.names.into_iter().enumerate() {
        let [inputs, outputs] = widths(which, config.intermediate_size);
        for expert in 0..config.experts {
            let vb = vb.pp("experts").pp(expert).pp(name);
            experts.push(without_adapter(
                linear_no_bias(inputs, outputs, vb.clone())?,
                &vb,
            )?);
        }
    }
    // The grouped products take one format, so the experts stay quantised only if all are.
    let nf4: Option<Vec<_>> = experts.iter().map(|layer| layer.nf4().cloned()).collect();
    let weights = experts.iter().map(|layer| match nf4 {
        Some(_) => Ok(layer.like_weight().clone()),
        None => layer.params().weight_values(vb.dtype()),
    });
    let shared_expert = |inner| -> Result<_> {
        let [gate, up, down] = [0, 1, 2]
            .map(|which| projection(which, inner, vb.pp("shared_expert").pp(QWEN_NAMES[which])));
        Ok((
            [gate?, up?, down?],
            weight(hidden, 1, vb.pp("shared_expert_gate"))?,
        ))
    };
    Ok(Moe {
        config,
        router: weight(hidden, config.experts, vb.pp("gate"))?,
        experts: Experts {
            weights: weights.collect::<Result<_>>()?,
            nf4: nf4.unwrap_or_default(),
            poly_norm: None,
        },
        shared_expert: config.shared_expert_size.map(shared_expert).transpose()?,
    })
}

impl Moe {
    /// The configuration that the layer was built from.
    pub fn config(&self) -> MoeConfig {
        self.config
    }

    /// The routed experts gate with [`grouped_poly_norm_mul`](crate::ops::grouped_poly_norm_mul) in
    /// place of SiLU, as Motif's do. The weight is `[experts, 3]`, and the bias `[experts, 1]`.
    pub fn with_poly_norm(mut self, poly_norm: PolyNorm) -> Result<Self> {
        poly_norm.check("moe", &[self.config.experts])?;
        self.experts.poly_norm = Some(poly_norm);
        Ok(self)
    }

    /// The output for `xs`, `[..., hidden_size]`, with the loss that spreads tokens over the experts.
    pub fn forward_with_loss(&self, xs: &Tensor) -> Result<MoeOutput> {
        let (y, routed) = self.run(xs)?;
        let Some((probabilities, routing)) = routed else {
            return Ok(MoeOutput {
                y,
                balance_loss: self.zeros(xs, &[], compute_dtype(xs.dtype()))?,
                tokens_per_expert: Tensor::zeros(self.config.experts, DType::U32, xs.device())?,
            });
        };
        let (counts, tokens) = (routing.counts()?, probabilities.dim(0)? as f64);
        let total = (probabilities.sum(0)? * counts.to_dtype(probabilities.dtype())?)?.sum_all()?;
        Ok(MoeOutput {
            y,
            balance_loss: (total * (self.config.experts as f64 / (tokens * tokens)))?,
            tokens_per_expert: counts,
        })
    }

    /// The output, and unless there are no tokens, their probabilities and routing.
    pub(crate) fn run(&self, xs: &Tensor) -> Result<(Tensor, Option<(Tensor, Routing)>)> {
        let (check, config) = (Check::new("moe", "xs", xs, 1)?, self.config);
        if xs.dim(D::Minus1)? != config.hidden_size {
            let expected = format!("have a last axis of {}", config.hidden_size);
            return check.fail("xs", expected, format!("shape {:?}", xs.dims()));
        }
        check.parameter("the weights", Some(&self.router), self.router.dims())?;
        if xs.elem_count() == 0 {
            return Ok((self.zeros(xs, xs.dims(), xs.dtype())?, None));
        }
        let x = &if xs.rank() == 2 {
            xs.clone()
        } else {
            xs.reshape(((), config.hidden_size))?
        };
        let to_wide = SoftmaxOptions::new().with_f32_output(x.dtype() != DType::F64);
        let linear = |x: &Tensor, weight| kernels::linear::linear(x, weight, None);
        let probabilities = softmax_with(&linear(x, &self.router)?, 1, to_wide)?;
        let (routing, routing_weights) =
            Routing::choose(&probabilities, config.top_k, config.norm_topk_prob)?;
        let mut y = self
            .experts
            .apply(x, &routing_weights, &routing, xs.dims())?;
        if let Some(([gate, up, down], own_gate)) = &self.shared_expert {
            let inner = silu_mul(&linear(x, gate)?, &linear(x, up)?)?;
            // In f32, because the gradient of the share is a sum along each row.
            let wide = |t: Tensor| t.to_dtype(probabilities.dtype());
            let shared = wide(linear(&inner, down)?)?
                .broadcast_mul(&sigmoid(&wide(linear(x, own_gate)?)?)?)?;
            y = (y + shared.to_dtype(x.dtype())?.reshape(xs.shape())?)?;
        }
        Ok((y, Some((probabilities, routing))))
    }

    /// A result for no tokens, which gives everything a zero gradient.
    fn zeros(&self, xs: &Tensor, dims: &[usize], dtype: DType) -> Result<Tensor> {
        let shared = self
            .shared_expert
            .iter()
            .flat_map(|(projections, gate)| projections.iter().chain([gate]));
        let inputs: Vec<&Tensor> = [xs, &self.router]
            .into_iter()
            .chain(self.experts.parameters())
            .chain(shared)
            .collect();
        let saved: Vec<Tensor> = inputs.iter().map(|input| input.detach()).collect();
        attach_many(
            "moe",
            Output::zeros(dims, dtype, xs.device())?,
            &inputs,
            move |_, needs_grad| {
                let zeros = |(input, needs_grad): (&Tensor, &bool)| {
                    needs_grad.then(|| input.zeros_like()).transpose()
                };
                saved.iter().zip(needs_grad).map(zeros).collect()
            },
        )
    }
}

impl Module for Moe {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        Ok(self.run(xs)?.0)
    }
}
