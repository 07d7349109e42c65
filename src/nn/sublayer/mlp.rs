//! The gated MLP sublayer.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::common::{Sublayer, SublayerKind};
use super::node;
use crate::backend::check::fail;
use crate::kernels::activation::op::{Function, Gate};
use crate::nn::activation::Activation;
use crate::nn::layer_norm::{RmsNorm, rms_norm};
use crate::nn::linear::Linear;

const NAME: &str = "gated_mlp";
const WITH_SILU: SublayerKind = SublayerKind::Gate(Gate {
    name: NAME,
    function: Function::Silu,
});

/// Describes a [`GatedMlp`] for [`gated_mlp`].
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{sublayer, VarBuilder, VarMap, sublayer::GatedMlpConfig};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// sublayer::gated_mlp(GatedMlpConfig::new(8, 16, 1e-5).with_bias(true), vb)?;
/// assert!(variables.data().lock().unwrap().contains_key("mlp.up_proj.bias"));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct GatedMlpConfig {
    /// The width of the input and output.
    pub hidden_size: usize,
    /// The width of the gate and up projections.
    pub intermediate_size: usize,
    /// The RMSNorm's epsilon.
    pub eps: f64,
    /// Whether the projections have biases.
    pub bias: bool,
}

impl GatedMlpConfig {
    /// A configuration without biases.
    pub fn new(hidden_size: usize, intermediate_size: usize, eps: f64) -> Self {
        Self {
            hidden_size,
            intermediate_size,
            eps,
            bias: false,
        }
    }

    /// Gives the projections biases, as Llama's `mlp_bias` does.
    #[must_use]
    pub fn with_bias(mut self, bias: bool) -> Self {
        self.bias = bias;
        self
    }
}

/// `x + down(silu(gate(n)) * up(n))` with `n = norm(x)`, over the last axis, as one node of the graph.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::{Linear, RmsNorm, sublayer::GatedMlp, Module};
/// let x = Tensor::new(&[[2f32]], &Device::Cpu)?;
/// let one = Linear::new(x.ones_like()?, None);
/// let norm = RmsNorm::new(Tensor::new(&[1f32], &Device::Cpu)?, 0.);
/// let layer = GatedMlp::new(norm, [one.clone(), one.clone(), one])?;
/// // 2 + silu(1)
/// assert_eq!(to_vec2_round(&layer.forward(&x)?, 3)?, [[2.731]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GatedMlp(pub(super) Sublayer);

/// Loads `post_attention_layernorm` and `mlp.{gate,up,down}_proj` from a decoder layer's `vb`, such as
/// `model.layers.0`, with any adapters that it has for them.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{sublayer, VarBuilder, VarMap, sublayer::GatedMlpConfig, Module};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = sublayer::gated_mlp(GatedMlpConfig::new(8, 16, 1e-5), vb)?;
/// let x = Tensor::ones((1, 3, 8), DType::F32, &Device::Cpu)?;
/// assert_eq!(layer.with_checkpointing(true).forward(&x)?.dims(), [1, 3, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gated_mlp(config: GatedMlpConfig, vb: VarBuilder) -> Result<GatedMlp> {
    let sizes = [config.hidden_size, config.intermediate_size];
    let projections = WITH_SILU.load(sizes, &[config.bias; 3], &vb.pp("mlp"))?;
    let norm = rms_norm(sizes[0], config.eps, vb.pp("post_attention_layernorm"))?;
    Sublayer::new(norm, projections, WITH_SILU).map(GatedMlp)
}

impl GatedMlp {
    /// From its norm, and the projections `[gate, up, down]`.
    pub fn new(norm: RmsNorm, projections: [Linear; 3]) -> Result<Self> {
        Sublayer::new(norm, projections.into(), WITH_SILU).map(Self)
    }

    /// Gates with this in place of SiLU. It must be that, or a form of GELU.
    pub fn with_activation(mut self, activation: Activation) -> Result<Self> {
        let function = match activation {
            Activation::Silu | Activation::Swish => Function::Silu,
            Activation::Gelu => Function::GeluErf,
            Activation::NewGelu | Activation::GeluPytorchTanh => Function::Gelu,
            other => return fail(NAME, "activation", "be SiLU or GELU", format!("{other:?}")),
        };
        self.0.kind = SublayerKind::Gate(Gate {
            name: NAME,
            function,
        });
        Ok(self)
    }

    /// Turns on activation checkpointing: only the input is kept, and the backward pass recomputes
    /// the rest.
    #[must_use]
    pub fn with_checkpointing(mut self, checkpointing: bool) -> Self {
        self.0.checkpointing = checkpointing;
        self
    }
}

impl Module for GatedMlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        node::apply(std::slice::from_ref(&self.0), x, None)
    }
}
