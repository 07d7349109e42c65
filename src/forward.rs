//! Forward passes outside the graph, which also return what [`backward`](crate::backward) needs.
//!
//! `stats` is f32 (f64 for f64 input). Its shape is the input's without the normalised axes, then
//! one short axis. An operator that is not here saves only its input or its output.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::attention::call::Call as Attention;
use crate::attention::form::Form as AttentionForm;
use crate::channel_norm::ChannelNorm;
use crate::dropout::Rate;
use crate::gemm::linear::GroupedLinear;
use crate::linear::operator::Affine;
use crate::lora::Lora;
use crate::loss::classes::Classes;
use crate::loss::head::Head;
use crate::loss::{CrossEntropyOptions, LinearCrossEntropySaved};
use crate::norm::{Inputs, Norm};
use crate::ops::{
    AttentionOptions, BatchNormOptions, GroupNormOptions, GroupedLinearOptions, LayerNormOptions,
    RmsNormOptions,
};
use crate::poly_norm::operator::Poly;
use crate::random::RandomKey;

/// `(y, stats)` of [`ops::rms_norm`](crate::ops::rms_norm). Per row: `[inv_rms]`.
pub fn rms_norm(x: &Tensor, weight: &Tensor, options: RmsNormOptions) -> Result<(Tensor, Tensor)> {
    let outputs = Norm::rms(options).forward(Inputs::new(x, Some(weight), None))?;
    Ok((outputs.y.clone(), outputs.stats()?))
}

/// `(normed, sum, stats)` of [`ops::add_rms_norm`](crate::ops::add_rms_norm). Per row: `[inv_rms]`.
pub fn add_rms_norm(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    options: RmsNormOptions,
) -> Result<(Tensor, Tensor, Tensor)> {
    let inputs = Inputs::new(x, Some(weight), None).with_residual(Some(residual));
    let outputs = Norm::add_rms(options).forward(inputs)?;
    Ok((outputs.y.clone(), outputs.sum()?, outputs.stats()?))
}

/// `(y, stats)` of [`ops::layer_norm`](crate::ops::layer_norm). Per row: `[mean, inv_std]`.
pub fn layer_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: LayerNormOptions,
) -> Result<(Tensor, Tensor)> {
    let outputs = Norm::layer(options).forward(Inputs::new(x, weight, bias))?;
    Ok((outputs.y.clone(), outputs.stats()?))
}

/// `(y, stats)` of [`ops::poly_norm`](crate::ops::poly_norm). Per row: the `inv_rms` of `x^3`,
/// `x^2` and `x`.
pub fn poly_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
    Poly::new(x, None, weight, bias, eps).forward()
}

/// `(y, stats)` of [`ops::poly_norm_mul`](crate::ops::poly_norm_mul), as for [`poly_norm`].
pub fn poly_norm_mul(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    eps: f32,
) -> Result<(Tensor, Tensor)> {
    Poly::new(gate, Some(up), weight, bias, eps).forward()
}

/// `(y, stats)` of [`ops::group_norm`](crate::ops::group_norm). Per sample and group:
/// `[mean, inv_std]`.
pub fn group_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: GroupNormOptions,
) -> Result<(Tensor, Tensor)> {
    ChannelNorm::group(options).forward([Some(x), weight, bias], None)
}

/// `(y, stats)` of [`ops::batch_norm`](crate::ops::batch_norm), which updates `running` as that
/// does. Per channel: the `[mean, inv_std]` that were used.
pub fn batch_norm(
    x: &Tensor,
    running: Option<(&Tensor, &Tensor)>,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: BatchNormOptions,
) -> Result<(Tensor, Tensor)> {
    ChannelNorm::batch(options)?.forward([Some(x), weight, bias], running)
}

/// `(y, stats)` of [`ops::weight_norm`](crate::ops::weight_norm). Per index along `dim`:
/// `[inv_norm]`.
pub fn weight_norm(v: &Tensor, g: &Tensor, dim: impl Dim) -> Result<(Tensor, Tensor)> {
    ChannelNorm::weight(v, dim)?.forward([Some(v), Some(g), None], None)
}

/// `(y, key)` of [`ops::dropout`](crate::ops::dropout).
pub fn dropout(x: &Tensor, p: f32) -> Result<(Tensor, RandomKey)> {
    let (rate, key) = (Rate::new("x", x, p)?, RandomKey::draw());
    Ok((rate.apply(&x.detach(), key, false)?.0, key))
}

/// `(y, before_gelu)` of [`ops::grouped_linear`](crate::ops::grouped_linear). The second is `None`
/// without GELU.
pub fn grouped_linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    ends: &Tensor,
    options: GroupedLinearOptions,
) -> Result<(Tensor, Option<Tensor>)> {
    GroupedLinear {
        x,
        weight,
        bias,
        ends,
        options,
    }
    .forward()
}

/// `(y, reduced)` of [`ops::lora_linear`](crate::ops::lora_linear). The second is `x a^T`.
pub fn lora_linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    lora: &Lora,
) -> Result<(Tensor, Tensor)> {
    Affine::new(x, weight, bias, Some(lora)).forward()
}

/// `(loss, stats)` of [`loss::cross_entropy_with`](crate::loss::cross_entropy_with). Per row: its
/// loss, its weight, its largest logit, the logarithm of `sum(e^(logit - largest))`, and the factor
/// of its probabilities in the gradient. A row without a target has zeros in the last three.
pub fn cross_entropy(
    logits: &Tensor,
    targets: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<(Tensor, Tensor)> {
    Classes::new(logits, targets, options)?.forward()
}

/// `(loss, saved)` of [`loss::linear_cross_entropy_with`](crate::loss::linear_cross_entropy_with).
/// The gradients of `[hidden, weight]` that will be `wanted` are computed now, while their logits
/// are at hand, unless the loss is unreduced.
pub fn linear_cross_entropy(
    hidden: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    options: &CrossEntropyOptions,
    wanted: [bool; 2],
) -> Result<(Tensor, LinearCrossEntropySaved)> {
    let (loss, saved) = Head::new(hidden, weight, targets, options)?.forward(wanted)?;
    Ok((loss.into_tensor(), saved))
}

/// `(y, lse)` of [`ops::attention_with`](crate::ops::attention_with). `lse` is
/// `[batch, heads, queries]`: the logarithm of the sum of `e^logit` over the keys that a query sees.
pub fn attention(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    options: &AttentionOptions,
) -> Result<(Tensor, Tensor)> {
    Attention::new("attention", AttentionForm::TokensFirst, &[q, k, v], options)?.forward()
}

/// `(y, lse)` of [`ops::attention_qkv`](crate::ops::attention_qkv), as for [`attention`].
pub fn attention_qkv(
    qkv: &Tensor,
    heads: usize,
    kv_heads: usize,
    options: &AttentionOptions,
) -> Result<(Tensor, Tensor)> {
    Attention::new(
        "attention_qkv",
        AttentionForm::Packed { heads, kv_heads },
        &[qkv],
        options,
    )?
    .forward()
}
