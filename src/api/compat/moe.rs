//! candle-nn's mixture-of-experts kernels. They have no gradient, so `backward()` through them is
//! an error instead of a silent cut.

use candle_core::quantized::QTensor;
use candle_core::{DType, Result, Tensor};
use candle_nn::moe as stock;

use crate::autograd::node::refuse_backward;

/// [`candle_nn::moe::moe_gemm`]; `backward()` through it is an error.
pub fn moe_gemm(
    input: &Tensor,
    weights: &Tensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
) -> Result<Tensor> {
    let (tokens, experts) = (sorted_token_ids, experts_ids);
    let result = stock::moe_gemm(
        input,
        weights,
        topk_weights,
        tokens,
        experts,
        topk,
        is_prefill,
    )?;
    refuse_backward(
        "moe_gemm",
        result,
        &[Some(input), Some(weights), topk_weights.as_ref()],
    )
}

/// [`candle_nn::moe::moe_gemm_gguf`]; `backward()` through it is an error.
#[expect(clippy::too_many_arguments, reason = "candle-nn's signature")]
pub fn moe_gemm_gguf(
    input: &Tensor,
    weights: &QTensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
    dtype: DType,
) -> Result<Tensor> {
    let (run, tokens, experts) = (stock::moe_gemm_gguf, sorted_token_ids, experts_ids);
    let result = run(
        input,
        weights,
        topk_weights,
        tokens,
        experts,
        topk,
        is_prefill,
        dtype,
    )?;
    refuse_backward(
        "moe_gemm_gguf",
        result,
        &[Some(input), topk_weights.as_ref()],
    )
}

/// candle-nn's cuTile kernels.
#[cfg(feature = "cutile")]
pub mod cutile {
    #[doc(no_inline)]
    pub use candle_nn::moe::cutile::*;

    use super::{Result, Tensor, refuse_backward, stock};

    /// candle-nn's function of this name; `backward()` through it is an error.
    pub fn routed_grouped_matmul(
        input: &Tensor,
        expert_weights: &Tensor,
        routing: &MoeRouting,
        input_mode: MoeInputMode,
        route_weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let run = stock::cutile::routed_grouped_matmul;
        let result = run(input, expert_weights, routing, input_mode, route_weights)?;
        let inputs = [Some(input), Some(expert_weights), route_weights];
        refuse_backward("routed_grouped_matmul", result, &inputs)
    }
}
