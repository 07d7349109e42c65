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
use crate::loss::classes::{self, Classes, Flattened};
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
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{forward, RmsNormOptions};
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = RmsNormOptions::new(0.);
/// let (_, stats) = forward::rms_norm(&x, &weight, options)?;
/// assert_eq!(to_vec1_round(&stats, 3)?, [0.283]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm(x: &Tensor, weight: &Tensor, options: RmsNormOptions) -> Result<(Tensor, Tensor)> {
    let outputs = Norm::rms(options).forward(Inputs::new(x, Some(weight), None))?;
    Ok((outputs.y.clone(), outputs.stats()?))
}

/// `(normed, sum, stats)` of [`ops::add_rms_norm`](crate::ops::add_rms_norm). Per row: `[inv_rms]`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{forward, RmsNormOptions};
/// let x = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let residual = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = RmsNormOptions::new(0.);
/// let (_, sum, stats) = forward::add_rms_norm(&x, &residual, &weight, options)?;
/// assert_eq!(sum.to_vec1::<f32>()?, [3., 4.]);
/// assert_eq!(to_vec1_round(&stats, 3)?, [0.283]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{forward, LayerNormOptions};
/// let x = Tensor::new(&[1f32, 5.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = LayerNormOptions::new(0.);
/// let (_, stats) = forward::layer_norm(&x, Some(&weight), None, options)?;
/// assert_eq!(to_vec1_round(&stats, 3)?, [3.0, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::forward;
/// let x = Tensor::new(&[2f32, -2.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32], &Device::Cpu)?;
/// let (_, stats) = forward::poly_norm(&x, &weight, &bias, 0.)?;
/// assert_eq!(to_vec1_round(&stats, 3)?, [0.125, 0.25, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn poly_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
    Poly::new(x, None, weight, bias, eps).forward()
}

/// `(y, stats)` of [`ops::poly_norm_mul`](crate::ops::poly_norm_mul), as for [`poly_norm`].
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::forward;
/// let x = Tensor::new(&[2f32, -2.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32], &Device::Cpu)?;
/// let up = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
/// let (_, stats) = forward::poly_norm_mul(&x, &up, &weight, &bias, 0.)?;
/// assert_eq!(to_vec1_round(&stats, 3)?, [0.125, 0.25, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec3_round};
/// # use candle_fused::{forward, GroupNormOptions};
/// let x = Tensor::new(&[[1f32, 5.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let options = GroupNormOptions::new(1, 0.);
/// let (_, stats) = forward::group_norm(&x, Some(&weight), None, options)?;
/// assert_eq!(to_vec3_round(&stats, 3)?, [[[3.0, 0.5]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::{forward, BatchNormOptions};
/// let x = Tensor::new(&[[1f32], [5.]], &Device::Cpu)?;
/// let bias = Tensor::new(&[0f32], &Device::Cpu)?;
/// let options = BatchNormOptions::new(0., true);
/// let (_, stats) = forward::batch_norm(&x, None, None, Some(&bias), options)?;
/// assert_eq!(to_vec2_round(&stats, 3)?, [[3.0, 0.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::forward;
/// let v = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let g = Tensor::new(&[[10f32]], &Device::Cpu)?;
/// let (_, stats) = forward::weight_norm(&v, &g, 0)?;
/// assert_eq!(to_vec2_round(&stats, 3)?, [[0.2]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn weight_norm(v: &Tensor, g: &Tensor, dim: impl Dim) -> Result<(Tensor, Tensor)> {
    ChannelNorm::weight(v, dim)?.forward([Some(v), Some(g), None], None)
}

/// `(y, key)` of [`ops::dropout`](crate::ops::dropout).
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{ops, forward};
/// let x = Tensor::ones(8, DType::F32, &Device::Cpu)?;
/// let (y, key) = forward::dropout(&x, 0.5)?;
/// assert_eq!(ops::dropout_with_key(&x, 0.5, key)?.to_vec1::<f32>()?, y.to_vec1::<f32>()?);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn dropout(x: &Tensor, p: f32) -> Result<(Tensor, RandomKey)> {
    let (rate, key) = (Rate::new("x", x, p)?, RandomKey::draw());
    Ok((rate.apply(&x.detach(), key, false)?.0, key))
}

/// `(y, before_gelu)` of [`ops::grouped_linear`](crate::ops::grouped_linear). The second is `None`
/// without GELU.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{forward, GeluOptions, GroupedLinearOptions};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[-1f32]], [[2.]]], &Device::Cpu)?;
/// let ends = Tensor::new(&[1u32, 2], &Device::Cpu)?;
/// let options = GroupedLinearOptions::new().with_gelu(GeluOptions::new());
/// let (_, before_gelu) = forward::grouped_linear(&x, &weight, None, &ends, options)?;
/// assert_eq!(before_gelu.unwrap().to_vec2::<f32>()?, [[-1.], [2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{forward, Lora};
/// let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[1f32, 10.]], &Device::Cpu)?;
/// let a = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// let lora = Lora::new(a, Tensor::new(&[[2f32]], &Device::Cpu)?, 0.5)?;
/// let (_, reduced) = forward::lora_linear(&x, &weight, None, &lora)?;
/// assert_eq!(reduced.to_vec2::<f32>()?, [[7.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::{forward, CrossEntropyOptions};
/// let logits = Tensor::zeros((1, 2), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new();
/// let (loss, stats) = forward::cross_entropy(&logits, &targets, &options)?;
/// assert_eq!(to_vec0_round(&loss, 3)?, 0.693);
/// assert_eq!(stats.dims(), [1, 5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn cross_entropy(
    logits: &Tensor,
    targets: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<(Tensor, Tensor)> {
    let flat = Flattened::new(classes::NAME, "logits", &logits.detach(), targets)?;
    let (loss, stats) = Classes::new(&flat.logits, &flat.targets, options)?.forward()?;
    Ok((flat.loss(loss)?, stats))
}

/// `(loss, saved)` of [`loss::linear_cross_entropy_with`](crate::loss::linear_cross_entropy_with).
/// The gradients of `[hidden, weight]` that will be `wanted` are computed now, while their logits
/// are at hand, unless the loss is unreduced.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::{forward, CrossEntropyOptions};
/// let hidden = Tensor::new(&[[4f32]], &Device::Cpu)?;
/// let weight = Tensor::zeros((2, 1), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new();
/// let wanted = [false, true];
/// let (loss, _saved) =
///     forward::linear_cross_entropy(&hidden, &weight, &targets, &options, wanted)?;
/// assert_eq!(to_vec0_round(&loss, 3)?, 0.693);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec3_round};
/// # use candle_fused::{forward, AttentionOptions};
/// let q = Tensor::zeros((1, 3, 1, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::new(&[2f32, 4., 8.], &Device::Cpu)?.reshape(q.shape())?;
/// let options = AttentionOptions::new(1.).with_causal(true);
/// let (_, lse) = forward::attention(&q, &q, &v, &options)?;
/// assert_eq!(to_vec3_round(&lse, 3)?, [[[0., 0.693, 1.099]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn attention(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    options: &AttentionOptions,
) -> Result<(Tensor, Tensor)> {
    Attention::new("attention", AttentionForm::TokensFirst, &[q, k, v], options)?.forward()
}

/// `(y, lse)` of [`ops::attention_qkv`](crate::ops::attention_qkv), as for [`attention`].
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec3_round};
/// # use candle_fused::{forward, AttentionOptions};
/// let qkv = Tensor::new(&[[[0f32, 0., 2.], [0., 0., 4.]]], &Device::Cpu)?;
/// let options = AttentionOptions::new(1.).with_causal(true);
/// let (_, lse) = forward::attention_qkv(&qkv, 1, 1, &options)?;
/// assert_eq!(to_vec3_round(&lse, 3)?, [[[0., 0.693]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
