//! The mixture-of-experts sublayer.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};

use super::kind::{Backward, Call, SublayerKind, Wanted};
use super::node;
use super::passes::{BackwardPass, Sublayer};
use crate::autograd::node::carries_gradient;
use crate::backend::check::fail;
use crate::backend::output::Output;
use crate::kernels::linear::linear;
use crate::kernels::matmul::{Dest, Operand};
use crate::kernels::nf4::Nf4Weight;
use crate::kernels::routing::Choice;
use crate::kernels::softmax::options::SoftmaxOptions;
use crate::kernels::softmax::{softmax_backward, softmax_with};
use crate::nn::layer_norm::RmsNorm;
use crate::nn::moe::Moe;
use crate::nn::moe::experts::SavedExperts;

const NAME: &str = "mixture_of_experts";

/// `x + moe(norm(x))` over the last axis, as one node of the graph. A [`Stack`](super::Stack) also gives
/// its balance loss.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_fused::{MoeConfig, VarBuilder, VarMap, sublayer::MixtureOfExperts};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let norm = candle_fused::rms_norm(8, 1e-5, vb.pp("post_attention_layernorm"))?;
/// let experts = candle_fused::moe(MoeConfig::qwen(8, 16, 4, 2), vb.pp("mlp"))?;
/// let layer = MixtureOfExperts::new(norm, experts)?;
/// assert_eq!(layer.forward(&Tensor::ones((3, 8), DType::F32, &Device::Cpu)?)?.dims(), [3, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MixtureOfExperts(pub(super) Sublayer<Moe>);

impl MixtureOfExperts {
    /// From its norm, and experts without a shared one.
    pub fn new(norm: RmsNorm, experts: Moe) -> Result<Self> {
        let config = experts.config();
        if let Some(size) = config.shared_expert_size {
            return fail(
                NAME,
                "the experts",
                "have no shared expert",
                format!("one of width {size}"),
            );
        }
        Sublayer::new(norm, experts, config.hidden_size).map(Self)
    }

    /// Applies `norm` to the experts' sum, before the input is added.
    pub fn with_post_norm(self, norm: RmsNorm) -> Result<Self> {
        self.0.with_post_norm(norm).map(Self)
    }

    /// Turns on activation checkpointing: only the input is kept, and the backward pass recomputes
    /// the rest.
    #[must_use]
    pub fn with_checkpointing(mut self, checkpointing: bool) -> Self {
        self.0.checkpointing = checkpointing;
        self
    }
}

impl Module for MixtureOfExperts {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        node::apply(self.0.erased(), x, None)
    }
}

impl SublayerKind for Moe {
    fn name(&self) -> &'static str {
        NAME
    }

    fn parameters(&self) -> Vec<(&'static str, &Tensor)> {
        let experts = self
            .experts
            .parameters()
            .map(|parameter| ("the experts", parameter));
        [("the router", &self.router)]
            .into_iter()
            .chain(experts)
            .collect()
    }

    fn nf4(&self) -> Vec<&Arc<Nf4Weight>> {
        self.experts.nf4.iter().collect()
    }

    fn for_call(&self) -> Result<Arc<dyn SublayerKind>> {
        Ok(Arc::new(self.clone()))
    }

    fn reference(&self, normed: &Tensor, call: &mut Call) -> Result<Tensor> {
        let (y, routed) = self.run(normed)?;
        if let Some((balance, (probabilities, routing))) = call.balance.as_mut().zip(routed) {
            balance.add(&probabilities, &routing)?;
        }
        Ok(y)
    }

    fn forward(
        self: Arc<Self>,
        normed: Tensor,
        wanted: Wanted,
        call: &mut Call,
    ) -> Result<(Option<Output>, Backward)> {
        let x = normed.reshape(((), self.config().hidden_size))?;
        let logits = linear(&x, &self.router.detach(), None)?;
        let probabilities = softmax_with(&logits, 1, SoftmaxOptions::new().with_f32_output(true))?;
        let (routing, routing_weights) = choice(&self, &probabilities).forward()?;
        if let Some(balance) = &mut call.balance {
            balance.add(&probabilities, &routing)?;
        }
        let experts = self
            .experts
            .forward(&x, &routing_weights.into_tensor(), &routing)?;
        let y = wanted.make(|residual| experts.sum(residual, normed.dims()))?;
        Ok((
            y,
            Box::new(move |dy, pass| backward(&self, dy, probabilities, experts, pass)),
        ))
    }
}

fn choice<'a>(moe: &Moe, probabilities: &'a Tensor) -> Choice<'a> {
    Choice {
        probabilities,
        top_k: moe.config().top_k,
        normalises: moe.config().norm_topk_prob,
    }
}

fn backward(
    moe: &Moe,
    dy: &Tensor,
    probabilities: Tensor,
    experts: SavedExperts,
    pass: &mut BackwardPass,
) -> Result<()> {
    let needs_grad: Vec<bool> = moe.experts.parameters().map(carries_gradient).collect();
    let of_experts = experts.backward(
        &dy.reshape(experts.x.shape())?,
        pass.needs_dnormed(),
        &needs_grad,
    )?;
    for (parameter, gradient) in moe.experts.parameters().zip(of_experts.parameters) {
        pass.gradients.give(parameter, gradient);
    }

    let mut dprobabilities =
        choice(moe, &probabilities).backward(&experts.routing, &of_experts.routing_weights)?;
    if let Some(of_balance) = pass.incoming.dprobabilities {
        dprobabilities = (dprobabilities + of_balance)?;
    }
    let operand = |tensor: &Tensor| Operand::new(tensor, dy.dtype());
    let dlogits = operand(&softmax_backward(
        &dprobabilities,
        &probabilities,
        1,
        dy.dtype(),
    )?)?;
    if carries_gradient(&moe.router) {
        let drouter = dlogits
            .t()
            .times(&operand(&experts.x)?)
            .run(Dest::like(&moe.router))?;
        pass.gradients
            .give(&moe.router, Some(drouter.into_tensor()));
    }
    drop(experts);

    if let Some(through_experts) = of_experts.x {
        let dnormed = dlogits
            .times(&operand(&moe.router)?)
            .run(Dest::AddResidual(through_experts))?;
        pass.through_norm(Some(dnormed.into_tensor().reshape(dy.shape())?), false)?;
    }
    Ok(())
}
