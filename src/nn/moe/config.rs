//! The sizes of a mixture-of-experts layer, and its checkpoint's conventions.

use candle_core::Result;

use crate::backend::check::fail;
use crate::kernels::grouped_gemm::MAX_GROUPS;

/// Describes a [`Moe`](super::Moe).
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{MoeConfig, VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let config = MoeConfig::qwen(8, 16, 4, 2).with_norm_topk_prob(true).with_shared_expert(32);
/// candle_fused::moe(config, vb)?;
/// assert!(variables.data().lock().unwrap().contains_key("shared_expert_gate.weight"));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MoeConfig {
    /// The width of the input and output.
    pub hidden_size: usize,
    /// The width inside each expert.
    pub intermediate_size: usize,
    /// From 1 to 1024.
    pub experts: usize,
    /// How many experts each token goes to.
    pub top_k: usize,
    /// Whether a token's chosen probabilities are scaled to sum to 1.
    pub norm_topk_prob: bool,
    /// The width inside an expert that every token also goes to, if there is one.
    pub shared_expert_size: Option<usize>,
    /// The checkpoint's names for an expert's gate, up and down projections.
    pub(super) names: [&'static str; 3],
}

pub(super) const QWEN_NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

impl MoeConfig {
    /// With the weights `gate.weight` and `experts.{i}.{gate_proj,up_proj,down_proj}.weight`.
    /// As in Qwen's configurations, `norm_topk_prob` starts false.
    pub fn qwen(
        hidden_size: usize,
        intermediate_size: usize,
        experts: usize,
        top_k: usize,
    ) -> Self {
        Self {
            hidden_size,
            intermediate_size,
            experts,
            top_k,
            norm_topk_prob: false,
            shared_expert_size: None,
            names: QWEN_NAMES,
        }
    }

    /// With the weights `gate.weight` and `experts.{i}.{w1,w3,w2}.weight`, and `norm_topk_prob`.
    pub fn mixtral(
        hidden_size: usize,
        intermediate_size: usize,
        experts: usize,
        top_k: usize,
    ) -> Self {
        Self {
            names: ["w1", "w3", "w2"],
            ..Self::qwen(hidden_size, intermediate_size, experts, top_k).with_norm_topk_prob(true)
        }
    }

    /// Says whether a token's chosen probabilities are scaled to sum to 1.
    #[must_use]
    pub fn with_norm_topk_prob(mut self, norm_topk_prob: bool) -> Self {
        self.norm_topk_prob = norm_topk_prob;
        self
    }

    /// Adds Qwen2-MoE's `shared_expert`, weighed by the sigmoid of `shared_expert_gate`.
    #[must_use]
    pub fn with_shared_expert(mut self, intermediate_size: usize) -> Self {
        self.shared_expert_size = Some(intermediate_size);
        self
    }

    pub(super) fn check(self) -> Result<()> {
        let ranges = [
            ("experts", self.experts, Some(MAX_GROUPS)),
            ("top_k", self.top_k, Some(self.experts)),
            ("hidden_size", self.hidden_size, None),
            ("intermediate_size", self.intermediate_size, None),
            (
                "shared_expert_size",
                self.shared_expert_size.unwrap_or(1),
                None,
            ),
        ];
        ranges
            .into_iter()
            .try_for_each(|(name, value, most)| match most {
                Some(most) if !(1..=most).contains(&value) => {
                    fail("moe", name, format!("be in 1..={most}"), value)
                }
                None if value == 0 => fail("moe", name, "be at least 1", value),
                _ => Ok(()),
            })
    }
}
