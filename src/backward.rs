//! Gradients as plain functions, for chaining by hand without the cost of candle's graph.
//!
//! Each takes the incoming gradient `dy` and what its forward saved, such as the `stats` from
//! [`forward`](crate::forward). Gradients are untracked, with their argument's shape and dtype.
//! Where there are several, a mask says which are wanted, and the others are `None`.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use candle_fused::{backward, forward, ops::RmsNormOptions};
//!
//! let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
//! let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
//! let options = RmsNormOptions::new(1e-5);
//! let (y, stats) = forward::rms_norm(&x, &weight, options)?;
//! let dy = y.ones_like()?;
//! let [dx, dweight] = backward::rms_norm(&dy, &x, &weight, &stats, options, [true, false])?;
//! assert!(dx.is_some() && dweight.is_none());
//! # Ok::<(), candle_core::Error>(())
//! ```

use candle_core::shape::Dim;
use candle_core::{Context, DType, Result, Tensor};

use crate::activation::operator::{Function, Gate, swiglu_backward};
use crate::attention::call::Call as Attention;
use crate::attention::form::Form as AttentionForm;
use crate::channel_norm::ChannelNorm;
use crate::dropout::{Choice, Rate};
use crate::gemm::linear::GroupedLinear;
use crate::index_select::Select;
use crate::linear::operator::Affine;
use crate::lora::Lora;
use crate::loss::classes::Classes;
use crate::loss::head::Head;
use crate::loss::{CrossEntropyOptions, LinearCrossEntropySaved};
use crate::norm::{Inputs, Norm};
use crate::ops::{
    AttentionOptions, BatchNormOptions, EmbeddingOptions, GeluOptions, GroupNormOptions,
    GroupedLinearOptions, LayerNormOptions, RmsNormOptions,
};
use crate::poly_norm::operator::Poly;
use crate::random::RandomKey;
use crate::rotary_emb::operator::Rotation;
use crate::softmax::Form;

/// `[dx, dweight]` of [`ops::rms_norm`](crate::ops::rms_norm).
pub fn rms_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    stats: &Tensor,
    options: RmsNormOptions,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let (inputs, wanted) = (
        Inputs::new(x, Some(weight), None),
        [wanted[0], wanted[1], false],
    );
    let [dx, dweight, _] = Norm::rms(options).backward(dy, inputs, stats, wanted)?;
    Ok([dx, dweight])
}

/// `[dx, dweight]` of [`ops::add_rms_norm`](crate::ops::add_rms_norm); `dx` is also the residual's
/// gradient. `dy` belongs to the normed output, and `dsum` to `sum`, if that was used.
pub fn add_rms_norm(
    dy: &Tensor,
    dsum: Option<&Tensor>,
    sum: &Tensor,
    weight: &Tensor,
    stats: &Tensor,
    options: RmsNormOptions,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let inputs = Inputs::new(sum, Some(weight), None).with_residual(dsum);
    let wanted = [wanted[0], wanted[1], false];
    let [dx, dweight, _] = Norm::add_rms(options).backward(dy, inputs, stats, wanted)?;
    Ok([dx, dweight])
}

/// `[dx, dweight, dbias]` of [`ops::layer_norm`](crate::ops::layer_norm). An absent parameter has
/// no gradient.
pub fn layer_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: LayerNormOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    Norm::layer(options).backward(dy, Inputs::new(x, weight, bias), stats, wanted)
}

/// `[dx, dweight, dbias]` of [`ops::poly_norm`](crate::ops::poly_norm).
pub fn poly_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    stats: &Tensor,
    eps: f32,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let wanted = [wanted[0], false, wanted[1], wanted[2]];
    let [dx, _, dweight, dbias] =
        Poly::new(x, None, weight, bias, eps).backward(dy, stats, wanted)?;
    Ok([dx, dweight, dbias])
}

/// `[dgate, dup, dweight, dbias]` of [`ops::poly_norm_mul`](crate::ops::poly_norm_mul).
#[expect(
    clippy::too_many_arguments,
    reason = "the forward's own, as for every operator"
)]
pub fn poly_norm_mul(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    stats: &Tensor,
    eps: f32,
    wanted: [bool; 4],
) -> Result<[Option<Tensor>; 4]> {
    Poly::new(gate, Some(up), weight, bias, eps).backward(dy, stats, wanted)
}

/// `[dx, dweight, dbias]` of [`ops::group_norm`](crate::ops::group_norm). An absent parameter has
/// no gradient.
pub fn group_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: GroupNormOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    ChannelNorm::group(options).backward(dy, [Some(x), weight, bias], stats, wanted)
}

/// `[dx, dweight, dbias]` of [`ops::batch_norm`](crate::ops::batch_norm), in training or in
/// evaluation as `options` says. An absent parameter has no gradient.
pub fn batch_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: BatchNormOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    ChannelNorm::batch(options)?.backward(dy, [Some(x), weight, bias], stats, wanted)
}

/// `[dv, dg]` of [`ops::weight_norm`](crate::ops::weight_norm).
pub fn weight_norm(
    dy: &Tensor,
    v: &Tensor,
    g: &Tensor,
    stats: &Tensor,
    dim: impl Dim,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let (inputs, wanted) = ([Some(v), Some(g), None], [wanted[0], wanted[1], false]);
    let [dv, dg, _] = ChannelNorm::weight(v, dim)?.backward(dy, inputs, stats, wanted)?;
    Ok([dv, dg])
}

/// `dx` of [`ops::gelu`](crate::ops::gelu).
pub fn gelu(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Gelu.backward(dy, x)
}

/// `dx` of [`ops::gelu_erf`](crate::ops::gelu_erf).
pub fn gelu_erf(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::GeluErf.backward(dy, x)
}

/// `dx` of [`ops::silu`](crate::ops::silu).
pub fn silu(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Silu.backward(dy, x)
}

/// `dx` of [`ops::sigmoid`](crate::ops::sigmoid), from its output `y`.
pub fn sigmoid(dy: &Tensor, y: &Tensor) -> Result<Tensor> {
    Function::Sigmoid.backward(dy, y)
}

/// `dx` of [`ops::tanh`](crate::ops::tanh), from its output `y`.
pub fn tanh(dy: &Tensor, y: &Tensor) -> Result<Tensor> {
    Function::Tanh.backward(dy, y)
}

/// `dx` of [`ops::relu`](crate::ops::relu). Its output serves as `x` too.
pub fn relu(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    Function::Relu.backward(dy, x)
}

/// `dx` of [`ops::threshold`](crate::ops::threshold).
pub fn threshold(dy: &Tensor, x: &Tensor, threshold: f64) -> Result<Tensor> {
    let value = 0.0;
    Function::Threshold { threshold, value }.backward(dy, x)
}

/// `[dgate, dup]` of [`ops::silu_mul`](crate::ops::silu_mul).
pub fn silu_mul(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Gate::SILU.backward(dy, gate, up, wanted)
}

/// `[dgate, dup]` of [`ops::gelu_mul`](crate::ops::gelu_mul).
pub fn gelu_mul(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    options: GeluOptions,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Gate::gelu(options).backward(dy, gate, up, wanted)
}

/// `dx` of [`ops::swiglu`](crate::ops::swiglu), packed as `x` is.
pub fn swiglu(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    swiglu_backward(dy, x)
}

/// `dx` of [`ops::softmax`](crate::ops::softmax), from its output `y`. `dtype` is the input's.
pub fn softmax(dy: &Tensor, y: &Tensor, dim: impl Dim, dtype: DType) -> Result<Tensor> {
    Form::Plain.backward(dy, y, dim, dtype)
}

/// `dx` of [`ops::log_softmax`](crate::ops::log_softmax), from its output `y`. `dtype` is the
/// input's.
pub fn log_softmax(dy: &Tensor, y: &Tensor, dim: impl Dim, dtype: DType) -> Result<Tensor> {
    Form::Log.backward(dy, y, dim, dtype)
}

/// `dx` of [`ops::dropout`](crate::ops::dropout), whose mask it draws again from `key`.
pub fn dropout(dy: &Tensor, p: f32, key: RandomKey) -> Result<Tensor> {
    Rate::new("dy", dy, p)?.backward(dy, Choice::Key(key))
}

/// `dx` of [`ops::dropout_with_mask`](crate::ops::dropout_with_mask). `mask` is u8, and zero where
/// an element was dropped.
pub fn dropout_with_mask(dy: &Tensor, p: f32, mask: &Tensor) -> Result<Tensor> {
    Rate::new("dy", dy, p)?.backward(dy, Choice::Mask(mask))
}

/// `dx` of [`ops::index_select`](crate::ops::index_select). It does not read the values of `x`.
pub fn index_select(dy: &Tensor, x: &Tensor, ids: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Select::along(x, ids, dim)?.backward(dy)
}

/// `dweight` of [`ops::embedding`](crate::ops::embedding). It does not read the values of `weight`.
pub fn embedding(
    dy: &Tensor,
    weight: &Tensor,
    ids: &Tensor,
    options: EmbeddingOptions,
) -> Result<Tensor> {
    Select::embedding(weight, ids, options)?.backward(dy)
}

/// `[dx, dweight, dbias]` of [`ops::grouped_linear`](crate::ops::grouped_linear). An absent bias has
/// no gradient.
#[expect(
    clippy::too_many_arguments,
    reason = "the forward's own, as for every operator"
)]
pub fn grouped_linear(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    ends: &Tensor,
    before_gelu: Option<&Tensor>,
    options: GroupedLinearOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    GroupedLinear {
        x,
        weight,
        bias,
        ends,
        options,
    }
    .backward(dy, before_gelu, wanted)
}

/// `[dx, dweight, dbias]` of [`ops::linear`](crate::ops::linear). An absent bias has no gradient.
pub fn linear(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let wanted = [wanted[0], wanted[1], wanted[2], false, false];
    let [dx, dweight, dbias, ..] = Affine::new(x, weight, bias, None).backward(dy, None, wanted)?;
    Ok([dx, dweight, dbias])
}

/// `[dx, dweight, dbias, da, db]` of [`ops::lora_linear`](crate::ops::lora_linear).
pub fn lora_linear(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    lora: &Lora,
    reduced: &Tensor,
    wanted: [bool; 5],
) -> Result<[Option<Tensor>; 5]> {
    Affine::new(x, weight, bias, Some(lora)).backward(dy, Some(reduced), wanted)
}

/// `dx` of [`rotary_emb::rope`](crate::rotary_emb::rope).
pub fn rope(dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HALVES.backward(dy, cos, sin)
}

/// `dx` of [`rotary_emb::rope_i`](crate::rotary_emb::rope_i).
pub fn rope_i(dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::INTERLEAVED.backward(dy, cos, sin)
}

/// `dx` of [`rotary_emb::rope_thd`](crate::rotary_emb::rope_thd).
pub fn rope_thd(dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HEADS_LAST.backward(dy, cos, sin)
}

/// `dlogits` of [`loss::cross_entropy_with`](crate::loss::cross_entropy_with).
pub fn cross_entropy(
    dy: &Tensor,
    logits: &Tensor,
    targets: &Tensor,
    stats: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<Tensor> {
    Classes::new(logits, targets, options)?.backward(dy, stats)
}

/// `[dhidden, dweight]` of
/// [`loss::linear_cross_entropy_with`](crate::loss::linear_cross_entropy_with). If the forward did
/// not save a wanted gradient, the logits are computed again.
pub fn linear_cross_entropy(
    dy: &Tensor,
    hidden: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    saved: &LinearCrossEntropySaved,
    options: &CrossEntropyOptions,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Head::new(hidden, weight, targets, options)?.backward(dy, saved, wanted)
}

/// `[dq, dk, dv]` of [`ops::attention_with`](crate::ops::attention_with), from `[q, k, v]`. An
/// additive mask gets its gradient only in the graph.
pub fn attention(
    dy: &Tensor,
    inputs: [&Tensor; 3],
    y: &Tensor,
    lse: &Tensor,
    options: &AttentionOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let call = Attention::new("attention", AttentionForm::TokensFirst, &inputs, options)?;
    let mut gradients = call.backward(dy, y, lse, &wanted)?;
    Ok(std::array::from_fn(|i| gradients[i].take()))
}

/// `dqkv` of [`ops::attention_qkv`](crate::ops::attention_qkv).
pub fn attention_qkv(
    dy: &Tensor,
    qkv: &Tensor,
    heads: usize,
    kv_heads: usize,
    y: &Tensor,
    lse: &Tensor,
    options: &AttentionOptions,
) -> Result<Tensor> {
    let call = Attention::new(
        "attention_qkv",
        AttentionForm::Packed { heads, kv_heads },
        &[qkv],
        options,
    )?;
    call.backward(dy, y, lse, &[true])?
        .remove(0)
        .context("attention_qkv: the gradient is missing")
}
