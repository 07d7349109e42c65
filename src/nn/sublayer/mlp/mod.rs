//! The gated MLP sublayer.

mod fp8;
mod kind;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::node;
use super::passes::Sublayer;
use super::projection::{Projection, check_widths, refuse};
use crate::backend::check::fail;
use crate::kernels::activation::op::{Function, Gate};
use crate::kernels::norm::options::RmsNormOptions;
use crate::nn::activation::Activation;
use crate::nn::layer_norm::{RmsNorm, rms_norm_with};
use crate::nn::linear::Linear;
use crate::nn::poly_norm::PolyNorm;
use kind::{Gating, Mlp};

const NAME: &str = "gated_mlp";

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
    /// Whether `gate_up_proj` stands for `gate_proj` and `up_proj`.
    pub fused_gate_up: bool,
    /// Whether the norms are `pre_feedforward_layernorm` and, after `down_proj`,
    /// `post_feedforward_layernorm`.
    pub post_norm: bool,
    /// Whether the norms scale by `1 + weight`.
    pub unit_offset: bool,
}

impl GatedMlpConfig {
    /// A configuration without biases.
    pub fn new(hidden_size: usize, intermediate_size: usize, eps: f64) -> Self {
        Self {
            hidden_size,
            intermediate_size,
            eps,
            bias: false,
            fused_gate_up: false,
            post_norm: false,
            unit_offset: false,
        }
    }

    /// Gives the projections biases, as Llama's `mlp_bias` does.
    #[must_use]
    pub fn with_bias(mut self, bias: bool) -> Self {
        self.bias = bias;
        self
    }

    /// Loads one `gate_up_proj`, as in Phi-3.
    #[must_use]
    pub fn with_fused_gate_up(mut self, fused_gate_up: bool) -> Self {
        self.fused_gate_up = fused_gate_up;
        self
    }

    /// Loads a norm of the output too, under the names of Gemma 2 and 3.
    #[must_use]
    pub fn with_post_norm(mut self, post_norm: bool) -> Self {
        self.post_norm = post_norm;
        self
    }

    /// Makes every norm scale by `1 + weight`, as in Gemma.
    #[must_use]
    pub fn with_unit_offset(mut self, unit_offset: bool) -> Self {
        self.unit_offset = unit_offset;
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
pub struct GatedMlp(pub(super) Sublayer<Mlp>);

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
    let (hidden, inner, within) = (config.hidden_size, config.intermediate_size, vb.pp("mlp"));
    check_widths(NAME, hidden, inner)?;
    let gate_up = Projection::load(
        NAME,
        hidden,
        &parts(inner, config.fused_gate_up),
        config.bias,
        &within,
    )?;
    let down =
        Projection::load(NAME, inner, &[("down_proj", hidden)], config.bias, &within)?.remove(0);
    let options = RmsNormOptions::new(config.eps).with_unit_offset(config.unit_offset);
    let norm = |name| rms_norm_with(hidden, options, vb.pp(name));
    if config.post_norm {
        let sublayer = GatedMlp::of(norm("pre_feedforward_layernorm")?, gate_up, down)?;
        return sublayer.with_post_norm(norm("post_feedforward_layernorm")?);
    }
    refuse(NAME, &vb, "post_feedforward_layernorm.weight")?;
    GatedMlp::of(norm("post_attention_layernorm")?, gate_up, down)
}

fn parts(inner: usize, is_fused: bool) -> Vec<(&'static str, usize)> {
    match is_fused {
        true => vec![("gate_up_proj", inner.saturating_mul(2))],
        false => vec![("gate_proj", inner), ("up_proj", inner)],
    }
}

fn elementwise(function: Function) -> Gating {
    Gating::Elementwise(Gate {
        name: NAME,
        function,
    })
}

impl GatedMlp {
    /// From its norm, and the projections `[gate, up, down]`.
    pub fn new(norm: RmsNorm, projections: [Linear; 3]) -> Result<Self> {
        let [gate, up, down] = projections;
        Self::of(norm, vec![gate, up], down)
    }

    /// From its norm, and the projections `[gate_up, down]`. The first has the gate's rows, then up's.
    pub fn new_fused(norm: RmsNorm, projections: [Linear; 2]) -> Result<Self> {
        let [gate_up, down] = projections;
        Self::of(norm, vec![gate_up], down)
    }

    fn of(norm: RmsNorm, gate_up: Vec<Linear>, down: Linear) -> Result<Self> {
        let (down, [hidden, inner]) = Projection::last(NAME, "down_proj", down)?;
        let gate_up = Projection::new(NAME, hidden, &parts(inner, gate_up.len() == 1), gate_up)?;
        let mlp = Mlp {
            gate_up,
            gating: elementwise(Function::Silu),
            down,
            inner,
            chunk_tokens: None,
        };
        Sublayer::new(norm, mlp, hidden).map(Self)
    }

    /// Applies `norm` to the output of `down`, before the input is added.
    pub fn with_post_norm(self, norm: RmsNorm) -> Result<Self> {
        self.0.with_post_norm(norm).map(Self)
    }

    /// Gates with `poly_norm` in place of SiLU, as Motif does.
    pub fn with_poly_norm(mut self, poly_norm: PolyNorm) -> Result<Self> {
        poly_norm.check(NAME, &[])?;
        self.0.kind.gating = Gating::PolyNorm(poly_norm);
        Ok(self)
    }

    /// Gates with this in place of SiLU. It must be that, or a form of GELU.
    pub fn with_activation(mut self, activation: Activation) -> Result<Self> {
        let function = match activation {
            Activation::Silu | Activation::Swish => Function::Silu,
            Activation::Gelu => Function::GeluErf,
            Activation::NewGelu | Activation::GeluPytorchTanh => Function::Gelu,
            other => return fail(NAME, "activation", "be SiLU or GELU", format!("{other:?}")),
        };
        self.0.kind.gating = elementwise(function);
        Ok(self)
    }

    /// Turns on activation checkpointing: only the input is kept, and the backward pass recomputes
    /// the rest.
    #[must_use]
    pub fn with_checkpointing(mut self, checkpointing: bool) -> Self {
        self.0.checkpointing = checkpointing;
        self
    }

    /// When it is checkpointed it works through so many tokens at a time, and at least one. By default a
    /// chunk's activations take about 0.6 GB, and more if the weights are trained.
    #[must_use]
    pub fn with_chunk_tokens(mut self, tokens: usize) -> Self {
        self.0.kind.chunk_tokens = Some(tokens.max(1));
        self
    }
}

impl Module for GatedMlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        node::apply(self.0.erased(), x, None)
    }
}
