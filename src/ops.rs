//! Operators as functions: all of candle-nn's, and fused ones that `backward()` differentiates.
//!
//! They take f32, f16, bf16 or f64 input of any strides. A norm's parameters have the input's
//! dtype, or f32 under half-precision input.

use candle_core::shape::Dim;
use candle_core::{Context, D, Result, Tensor};
#[doc(no_inline)]
pub use candle_nn::ops::*;

pub use crate::activation::operator::GeluOptions;
use crate::activation::operator::{self, Function, Gate};
use crate::attention::form::Form as AttentionForm;
pub use crate::attention::options::AttentionOptions;
use crate::attention::{operator as attend, stock};
use crate::channel_norm::ChannelNorm;
pub use crate::channel_norm::options::{BatchNormOptions, GroupNormOptions};
pub use crate::dropout::Dropout;
use crate::dropout::Rate;
use crate::gemm::linear::GroupedLinear;
pub use crate::gemm::linear::GroupedLinearOptions;
pub use crate::index_select::EmbeddingOptions;
use crate::index_select::Select;
use crate::linear::operator::Affine;
use crate::lora::Lora;
pub use crate::norm::options::{LayerNormOptions, RmsNormOptions};
use crate::norm::{Inputs, Norm};
use crate::poly_norm::operator::Poly;
use crate::random::RandomKey;
use crate::softmax::Form;
pub use crate::softmax::SoftmaxOptions;

/// `xs / sqrt(mean(xs^2) + eps) * alpha` over the last axis.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
///
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let weight = Var::new(&[1f32, 1.], &Device::Cpu)?;
/// let y = candle_fused::ops::rms_norm(&x, &weight, 1e-5)?;
/// assert!(y.sum_all()?.backward()?.get(&weight).is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    rms_norm_with(xs, alpha, RmsNormOptions::new(eps.into()))
}

/// [`rms_norm`] with options.
pub fn rms_norm_with(x: &Tensor, weight: &Tensor, options: RmsNormOptions) -> Result<Tensor> {
    Ok(Norm::rms(options)
        .apply(Inputs::new(x, Some(weight), None))?
        .y)
}

/// `(rms_norm(x + residual), x + residual)` in one pass. The sum is rounded before it is
/// normalised, so the results are those of the two separate operators.
pub fn add_rms_norm(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    eps: f32,
) -> Result<(Tensor, Tensor)> {
    add_rms_norm_with(x, residual, weight, RmsNormOptions::new(eps.into()))
}

/// [`add_rms_norm`] with options.
pub fn add_rms_norm_with(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    options: RmsNormOptions,
) -> Result<(Tensor, Tensor)> {
    let inputs = Inputs::new(x, Some(weight), None).with_residual(Some(residual));
    let outputs = Norm::add_rms(options).apply(inputs)?;
    let sum = outputs.sum()?;
    Ok((outputs.y, sum))
}

/// `(xs - mean) / sqrt(variance + eps) * alpha + beta` over the last axis.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    layer_norm_with(
        xs,
        Some(alpha),
        Some(beta),
        LayerNormOptions::new(eps.into()),
    )
}

/// [`layer_norm`] with options, and with a weight and bias only if they are given.
pub fn layer_norm_with(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: LayerNormOptions,
) -> Result<Tensor> {
    Ok(Norm::layer(options).apply(Inputs::new(x, weight, bias))?.y)
}

/// `weight[0] N(x^3) + weight[1] N(x^2) + weight[2] N(x) + bias[0]`, where
/// `N(u) = u / sqrt(mean(u^2) + eps)` over the last axis.
///
/// A row whose sum of `x^6` overflows f32 gives NaN. No f16 input does.
pub fn poly_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    Poly::new(x, None, weight, bias, eps).apply()
}

/// `poly_norm(gate) * up`, rounded once.
pub fn poly_norm_mul(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    eps: f32,
) -> Result<Tensor> {
    Poly::new(gate, Some(up), weight, bias, eps).apply()
}

/// Normalises each group of channels of each sample in `x`, `[batch, channels, ...]`, then applies
/// a weight and bias for each channel. With a group for each channel it is instance norm.
pub fn group_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: GroupNormOptions,
) -> Result<Tensor> {
    ChannelNorm::group(options).apply([Some(x), weight, bias], None)
}

/// Normalises each channel of `x`, `[batch, channels, ...]`, then applies its weight and bias.
///
/// `running` is the running mean and variance, which get no gradient. Training uses the batch's
/// statistics, and blends them into `running` in place if it is given. Evaluation uses `running`.
pub fn batch_norm(
    x: &Tensor,
    running: Option<(&Tensor, &Tensor)>,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: BatchNormOptions,
) -> Result<Tensor> {
    ChannelNorm::batch(options)?.apply([Some(x), weight, bias], running)
}

/// `g * v / |v|`, with a norm for each index along `dim`. `g` has size 1 along every other axis.
/// A slice of zeros gives NaN.
pub fn weight_norm(v: &Tensor, g: &Tensor, dim: impl Dim) -> Result<Tensor> {
    ChannelNorm::weight(v, dim)?.apply([Some(v), Some(g), None], None)
}

/// `x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2`, as [`Tensor::gelu`].
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    Function::Gelu.apply(x)
}

/// `x (1 + erf(x / sqrt(2))) / 2`.
pub fn gelu_erf(x: &Tensor) -> Result<Tensor> {
    Function::GeluErf.apply(x)
}

/// `xs * sigmoid(xs)`.
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    Function::Silu.apply(xs)
}

/// `1 / (1 + e^-xs)`.
pub fn sigmoid(xs: &Tensor) -> Result<Tensor> {
    Function::Sigmoid.apply(xs)
}

/// The hyperbolic tangent.
pub fn tanh(x: &Tensor) -> Result<Tensor> {
    Function::Tanh.apply(x)
}

/// `max(x, 0)`. Its gradient at 0 is 0.
pub fn relu(x: &Tensor) -> Result<Tensor> {
    Function::Relu.apply(x)
}

/// `value` where `x <= threshold`, and `x` elsewhere.
pub fn threshold(x: &Tensor, threshold: f64, value: f64) -> Result<Tensor> {
    Function::Threshold { threshold, value }.apply(x)
}

/// `silu(gate) * up`, rounded once.
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    Gate::SILU.apply(gate, up)
}

/// `gelu(gate) * up`, rounded once.
pub fn gelu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    gelu_mul_with(gate, up, GeluOptions::new())
}

/// [`gelu_mul`] with options.
pub fn gelu_mul_with(gate: &Tensor, up: &Tensor, options: GeluOptions) -> Result<Tensor> {
    Gate::gelu(options).apply(gate, up)
}

/// [`silu_mul`] of the first and second half of the last axis.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    operator::swiglu(xs)
}

/// `e^xs / sum(e^xs)` along `dim`. A row of only `-inf` gives NaN.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    softmax_with(xs, dim, SoftmaxOptions::new())
}

/// [`softmax`] along the last axis.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    softmax(xs, D::Minus1)
}

/// [`softmax`] with options.
pub fn softmax_with(x: &Tensor, dim: impl Dim, options: SoftmaxOptions) -> Result<Tensor> {
    Form::Plain.apply(x, dim, options)
}

/// `xs - ln(sum(e^xs))` along `dim`. A row of only `-inf` gives NaN.
pub fn log_softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    log_softmax_with(xs, dim, SoftmaxOptions::new())
}

/// [`log_softmax`] with options.
pub fn log_softmax_with(x: &Tensor, dim: impl Dim, options: SoftmaxOptions) -> Result<Tensor> {
    Form::Log.apply(x, dim, options)
}

/// Zeroes each element with probability `drop_p`, and divides the others by `1 - drop_p`.
/// Each call draws another mask, from the seed of [`set_seed`](crate::set_seed), and stores none.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
///
/// let x = Tensor::ones(64, DType::F32, &Device::Cpu)?;
/// let draw = || candle_fused::ops::dropout(&x, 0.5)?.to_vec1::<f32>();
/// candle_fused::set_seed(7);
/// let (first, second) = (draw()?, draw()?);
/// candle_fused::set_seed(7);
/// assert!(draw()? == first && first != second);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    Ok(Rate::new("x", xs, drop_p)?
        .apply(xs, RandomKey::draw(), false)?
        .0)
}

/// [`dropout`] with the mask that `key` gives. It leaves the process's seed alone.
pub fn dropout_with_key(x: &Tensor, p: f32, key: RandomKey) -> Result<Tensor> {
    Ok(Rate::new("x", x, p)?.apply(x, key, false)?.0)
}

/// [`dropout`], and its mask: u8, 1 where an element is kept.
pub fn dropout_with_mask(x: &Tensor, p: f32) -> Result<(Tensor, Tensor)> {
    let (y, mask) = Rate::new("x", x, p)?.apply(x, RandomKey::draw(), true)?;
    Ok((y, mask.context("no mask was recorded")?))
}

/// The slices of `x` along `dim` that `ids` names. The axes of `ids` take the place of `dim`.
///
/// `ids` is u8, u32 or i64, and its type's maximum selects zeros. Any other index out of range is
/// an error, which on CUDA comes from [`check_indices`](crate::check_indices).
pub fn index_select(x: &Tensor, ids: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Select::along(x, ids, dim)?.apply()
}

/// [`index_select`] of the rows of a `[words, width]` table, with options for its gradient.
pub fn embedding(weight: &Tensor, ids: &Tensor, options: EmbeddingOptions) -> Result<Tensor> {
    Select::embedding(weight, ids, options)?.apply()
}

/// `x weight^T + bias` over the last axis, as one node of the graph. `weight` is
/// `[outputs, inputs]`.
///
/// Under half-precision input the parameters may be f32. They are rounded to the input's dtype on
/// each call, and their gradients are f32.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    Affine::new(x, weight, bias, None).apply()
}

/// [`linear`] plus `scale * x a^T b^T`, as one node of the graph.
pub fn lora_linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    lora: &Lora,
) -> Result<Tensor> {
    Affine::new(x, weight, bias, Some(lora)).apply()
}

/// `x weight[g]^T + bias[g]` for the rows of each group `g`, from `ends[g - 1]` up to `ends[g]`.
///
/// `x` is `[rows, K]`, `weight` `[groups, N, K]`, `bias` `[groups, N]`, and `ends` u32 on their
/// device. There are at most 1024 groups, and any may be empty. Rows past the last end give zeros.
/// Ends that decrease or pass the rows are an error, which on CUDA comes from
/// [`check_indices`](crate::check_indices).
///
/// ```
/// use candle_core::{DType, Device, Tensor, Var};
///
/// let x = Tensor::ones((3, 8), DType::F32, &Device::Cpu)?;
/// let weight = Var::ones((2, 4, 8), DType::F32, &Device::Cpu)?;
/// let ends = Tensor::new(&[2u32, 3], &Device::Cpu)?;
/// let y = candle_fused::ops::grouped_linear(&x, &weight, None, &ends)?;
/// let gradients = y.backward()?;
/// assert_eq!(gradients.get(&weight).unwrap().mean((1, 2))?.to_vec1::<f32>()?, [2., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn grouped_linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    ends: &Tensor,
) -> Result<Tensor> {
    grouped_linear_with(x, weight, bias, ends, GroupedLinearOptions::new())
}

/// [`grouped_linear`] with options.
pub fn grouped_linear_with(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    ends: &Tensor,
    options: GroupedLinearOptions,
) -> Result<Tensor> {
    GroupedLinear {
        x,
        weight,
        bias,
        ends,
        options,
    }
    .apply()
}

/// `softmax(scale * q k^T) v` for each head, in memory that is linear in the tokens.
///
/// `q` and the output are `[batch, queries, heads, head size]`. `k` and `v` are
/// `[batch, keys, kv heads, head size]`, and each of their heads serves `heads / kv heads` adjacent
/// ones of `q`. If `causal`, the last query sees every key, the one before it all but the last, and
/// so on. A query that sees no key gives zeros.
///
/// ```
/// use candle_core::{DType, Device, Tensor, Var};
///
/// let q = Tensor::zeros((1, 2, 4, 8), DType::F32, &Device::Cpu)?;
/// let k = Tensor::zeros((1, 2, 1, 8), DType::F32, &Device::Cpu)?;
/// let v = Var::ones((1, 2, 1, 8), DType::F32, &Device::Cpu)?;
/// let gradients = candle_fused::ops::attention(&q, &k, &v, 0.35, true)?.backward()?;
/// // In each of four heads, the first query sees one key and the second both.
/// assert_eq!(gradients.get(&v).unwrap().mean((0, 2, 3))?.to_vec1::<f32>()?, [6., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, scale: f32, causal: bool) -> Result<Tensor> {
    attention_with(q, k, v, &AttentionOptions::new(scale).with_causal(causal))
}

/// [`attention`] with options.
pub fn attention_with(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    options: &AttentionOptions,
) -> Result<Tensor> {
    attend::apply("attention", AttentionForm::TokensFirst, &[q, k, v], options)
}

/// [`attention_with`] on one projection, which gets one gradient. Each token has its `heads` of q,
/// then its `kv_heads` of k and those of v.
///
/// `qkv` is `[batch, tokens, all heads * head size]` or `[batch, tokens, all heads, head size]`, and
/// the output has the same form, with `heads`.
pub fn attention_qkv(
    qkv: &Tensor,
    heads: usize,
    kv_heads: usize,
    options: &AttentionOptions,
) -> Result<Tensor> {
    attend::apply(
        "attention_qkv",
        AttentionForm::Packed { heads, kv_heads },
        &[qkv],
        options,
    )
}

/// [`attention_with`] on `[batch, heads, tokens, head size]`, with candle-nn's arguments: `mask` is
/// additive, and a `softcapping` of 1 is none. Unlike candle-nn's, it runs on every device.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    stock::sdpa([q, k, v], mask, do_causal, scale, softcapping)
}
