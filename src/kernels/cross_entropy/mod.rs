//! Cross entropy, of given logits or fused with the LM head.

pub(crate) mod chunk;
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod head;
mod linear;
pub(crate) mod op;
pub(crate) mod options;
pub(crate) mod reference;
pub(crate) mod targets;

use candle_core::{Result, Tensor};

use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::operator::Operator;
use crate::backend::check::Check;
pub use head::LinearCrossEntropySaved;
use linear::LinearCrossEntropy;
use op::{CrossEntropy, Flattened};
use options::CrossEntropyOptions;
use targets::Objective;

/// The mean, over the rows of `inp` whose target is not ignored, of `-log_softmax(row)[target]`.
/// It has the dtype of `inp`, and is 0 if all are ignored.
///
/// `inp` is `[N, classes]` and `target` is `[N]`, or both have the same further axes, as in PyTorch.
///
/// ```
/// use candle_core::{DType, Device, Tensor, Var};
///
/// let logits = Var::zeros((2, 2), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1i64, -100], &Device::Cpu)?;
/// let gradients = candle_fused::loss::cross_entropy(&logits, &targets)?.backward()?;
/// assert_eq!(gradients.get(&logits).unwrap().to_vec2::<f32>()?, [[0.5, -0.5], [0., 0.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    cross_entropy_with(inp, target, &CrossEntropyOptions::new())
}

/// [`cross_entropy`] with options.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{loss, CrossEntropyOptions, loss::Reduction};
/// let logits = Tensor::zeros((2, 2), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1i64, -100], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new().with_reduction(Reduction::None);
/// assert_eq!(to_vec1_round(&loss::cross_entropy_with(&logits, &targets, &options)?, 3)?, [0.693, 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn cross_entropy_with(
    logits: &Tensor,
    targets: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<Tensor> {
    let flat = Flattened::new(op::NAME, "logits", logits, targets)?;
    flat.loss(CrossEntropy::new(&flat, options)?.apply()?)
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
pub fn cross_entropy_forward(
    logits: &Tensor,
    targets: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<(Tensor, Tensor)> {
    let flat = Flattened::new(op::NAME, "logits", &logits.detach(), targets)?;
    let (loss, stats) = CrossEntropy::new(&flat, options)?.forward()?;
    Ok((flat.loss(loss)?, stats))
}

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
pub fn cross_entropy_backward(
    dy: &Tensor,
    logits: &Tensor,
    targets: &Tensor,
    stats: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<Tensor> {
    let flat = Flattened::new(op::NAME, "logits", &logits.detach(), targets)?;
    let op = CrossEntropy::new(&flat, options)?;
    flat.gradient(op.backward(&flat.incoming(dy)?, stats)?)
}

/// [`cross_entropy`] of `hidden weight^T`, whose rows are computed a chunk at a time. `hidden` is
/// `[tokens, width]` and `weight` is `[vocab_size, width]`. The loss is f32, or f64 for f64 input.
///
/// It computes the gradients of tracked inputs at once, so evaluate under [`no_grad`](crate::no_grad).
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::loss;
/// let hidden = Tensor::new(&[[4f32]], &Device::Cpu)?;
/// let weight = Tensor::zeros((2, 1), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// assert_eq!(to_vec0_round(&loss::linear_cross_entropy(&hidden, &weight, &targets)?, 3)?, 0.693);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_cross_entropy(hidden: &Tensor, weight: &Tensor, targets: &Tensor) -> Result<Tensor> {
    linear_cross_entropy_with(hidden, weight, targets, &CrossEntropyOptions::new())
}

/// [`linear_cross_entropy`] with options.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::{loss, CrossEntropyOptions};
/// let hidden = Tensor::new(&[[4f32]], &Device::Cpu)?;
/// let weight = Tensor::zeros((2, 1), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new().with_soft_cap(30.).with_chunk_rows(1024);
/// assert_eq!(to_vec0_round(&loss::linear_cross_entropy_with(&hidden, &weight, &targets, &options)?, 3)?, 0.693);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_cross_entropy_with(
    hidden: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<Tensor> {
    LinearCrossEntropy::new(hidden, weight, targets, options)?.apply()
}

/// `(loss, saved)` of [`loss::linear_cross_entropy_with`](crate::loss::linear_cross_entropy_with).
/// The gradients of `[hidden, weight]` that will be `needs_grad` are computed now, while their logits
/// are at hand, unless the loss is unreduced.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::{forward, CrossEntropyOptions};
/// let hidden = Tensor::new(&[[4f32]], &Device::Cpu)?;
/// let weight = Tensor::zeros((2, 1), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new();
/// let needs_grad = [false, true];
/// let (loss, _saved) =
///     forward::linear_cross_entropy(&hidden, &weight, &targets, &options, needs_grad)?;
/// assert_eq!(to_vec0_round(&loss, 3)?, 0.693);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_cross_entropy_forward(
    hidden: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    options: &CrossEntropyOptions,
    needs_grad: [bool; 2],
) -> Result<(Tensor, LinearCrossEntropySaved)> {
    let (loss, saved) = LinearCrossEntropy::new(hidden, weight, targets, options)?
        .forward_for(needs_grad.into())?;
    Ok((loss.into_tensor(), saved))
}

/// `[dhidden, dweight]` of
/// [`loss::linear_cross_entropy_with`](crate::loss::linear_cross_entropy_with). If the forward did
/// not save a wanted gradient, the logits are computed again.
///
/// With the `dlogits` of [`cross_entropy`](crate::backward::cross_entropy), they are `dlogits
/// weight` and `dlogits^T hidden`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{forward, backward, CrossEntropyOptions};
/// let hidden = Tensor::new(&[[4f32]], &Device::Cpu)?;
/// let weight = Tensor::zeros((2, 1), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = CrossEntropyOptions::new();
/// let needs_grad = [false, true];
/// let (loss, saved) =
///     forward::linear_cross_entropy(&hidden, &weight, &targets, &options, needs_grad)?;
/// let dy = loss.ones_like()?;
/// let [_, dweight] =
///     backward::linear_cross_entropy(&dy, &hidden, &weight, &targets, &saved, &options, needs_grad)?;
/// assert_eq!(dweight.unwrap().to_vec2::<f32>()?, [[2.], [-2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_cross_entropy_backward(
    dy: &Tensor,
    hidden: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    saved: &LinearCrossEntropySaved,
    options: &CrossEntropyOptions,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = LinearCrossEntropy::new(hidden, weight, targets, options)?;
    Ok(op.backward(dy, saved, needs_grad.into())?.into())
}

/// The mean of `-inp[row, target]`, for log-probabilities. Targets are as for [`cross_entropy`].
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::loss;
/// let log_probabilities = Tensor::new(&[[-1f32, -2.]], &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// assert_eq!(loss::nll(&log_probabilities, &targets)?.to_vec0::<f32>()?, 2.);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn nll(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    let flat = Flattened::new("nll", "inp", inp, target)?;
    let (inp, target) = (&flat.logits, &flat.targets);
    let (check, options) = (Check::any("nll", "inp", inp), CrossEntropyOptions::new());
    let shape = targets::matrix_shape("nll", "inp", inp)?;
    let objective = Objective::new("nll", &check, inp, shape, target, &options)?;
    if shape[0] == 0 {
        return cross_entropy(inp, target);
    }
    reference::nll(objective, inp).map(detach_under_no_grad)
}
