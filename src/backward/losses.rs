//! Losses.

use candle_core::{Result, Tensor};

use crate::loss::classes::{self, Classes, Flattened};
use crate::loss::elementwise::Criterion;
use crate::loss::head::Head;
use crate::loss::{CrossEntropyOptions, LinearCrossEntropySaved};

/// `dlogits` of [`loss::cross_entropy_with`](crate::loss::cross_entropy_with).
///
/// Without options, that is `dy (softmax(logits) - one_hot(targets)) / rows`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::{forward, backward, CrossEntropyOptions};
/// let logits = Tensor::zeros((1, 2), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new();
/// let (loss, stats) = forward::cross_entropy(&logits, &targets, &options)?;
/// let dlogits = backward::cross_entropy(&loss.ones_like()?, &logits, &targets, &stats, &options)?;
/// assert_eq!(to_vec2_round(&dlogits, 3)?, [[0.5, -0.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn cross_entropy(
    dy: &Tensor,
    logits: &Tensor,
    targets: &Tensor,
    stats: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<Tensor> {
    let flat = Flattened::new(classes::NAME, "logits", &logits.detach(), targets)?;
    let classes = Classes::new(&flat.logits, &flat.targets, options)?;
    flat.gradient(classes.backward(&flat.incoming(dy)?, stats)?)
}

/// `[dhidden, dweight]` of
/// [`loss::linear_cross_entropy_with`](crate::loss::linear_cross_entropy_with). If the forward did
/// not save a wanted gradient, the logits are computed again.
///
/// With the `dlogits` of [`cross_entropy`], they are `dlogits weight` and `dlogits^T hidden`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{forward, backward, CrossEntropyOptions};
/// let hidden = Tensor::new(&[[4f32]], &Device::Cpu)?;
/// let weight = Tensor::zeros((2, 1), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new();
/// let wanted = [false, true];
/// let (loss, saved) =
///     forward::linear_cross_entropy(&hidden, &weight, &targets, &options, wanted)?;
/// let dy = loss.ones_like()?;
/// let [_, dweight] =
///     backward::linear_cross_entropy(&dy, &hidden, &weight, &targets, &saved, &options, wanted)?;
/// assert_eq!(dweight.unwrap().to_vec2::<f32>()?, [[2.], [-2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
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

/// `[dinp, dtarget]` of [`loss::mse`](crate::loss::mse).
///
/// `dinp` is `2 dy (inp - target) / count`, and `dtarget` its negative.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let inp = Tensor::new(&[0f32, 3.], &Device::Cpu)?;
/// let target = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let dy = Tensor::new(1f32, &Device::Cpu)?;
/// let [dinp, _] = backward::mse(&dy, &inp, &target, [true, false])?;
/// assert_eq!(to_vec1_round(&dinp.unwrap(), 3)?, [-1., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn mse(
    dy: &Tensor,
    inp: &Tensor,
    target: &Tensor,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Criterion::Mse.backward(dy, inp, target, wanted)
}

/// `[dinp, dtarget]` of [`loss::huber`](crate::loss::huber).
///
/// `dinp` is `dy clamp(inp - target, -delta, delta) / count`, and `dtarget` its negative.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let inp = Tensor::new(&[0f32, 3.], &Device::Cpu)?;
/// let target = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let dy = Tensor::new(1f32, &Device::Cpu)?;
/// let [dinp, _] = backward::huber(&dy, &inp, &target, 1.5, [true, false])?;
/// assert_eq!(to_vec1_round(&dinp.unwrap(), 3)?, [-0.5, 0.75]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn huber(
    dy: &Tensor,
    inp: &Tensor,
    target: &Tensor,
    delta: f64,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Criterion::Huber { delta }.backward(dy, inp, target, wanted)
}

/// `[dinp, dtarget]` of
/// [`loss::binary_cross_entropy_with_logit`](crate::loss::binary_cross_entropy_with_logit).
///
/// `dinp` is `dy (sigmoid(inp) - target) / count`, and `dtarget` is `-dy inp / count`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::backward;
/// let inp = Tensor::new(&[0f32, 3.], &Device::Cpu)?;
/// let target = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// let dy = Tensor::new(1f32, &Device::Cpu)?;
/// let [dinp, _] = backward::binary_cross_entropy_with_logit(&dy, &inp, &target, [true, false])?;
/// assert_eq!(to_vec1_round(&dinp.unwrap(), 3)?, [-0.25, -0.024]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn binary_cross_entropy_with_logit(
    dy: &Tensor,
    inp: &Tensor,
    target: &Tensor,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    Criterion::BinaryCrossEntropy.backward(dy, inp, target, wanted)
}
