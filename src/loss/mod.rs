//! Losses: all of candle-nn's, fused.
//!
//! Targets are u8, u32 or i64. One of -100 or `u32::MAX` is ignored. Any other out of range is an
//! error, which on CUDA comes from [`check_indices`](crate::check_indices).

mod chunk;
pub(crate) mod classes;
mod composed;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod elementwise;
pub(crate) mod head;
mod options;
mod targets;

use candle_core::{Result, Tensor};
#[doc(no_inline)]
#[allow(unused_imports, reason = "for any loss that a later candle-nn adds")]
pub use candle_nn::loss::*;

use crate::plumbing::check::Check;
use crate::plumbing::mode::detach_under_no_grad;
use classes::{Classes, Flattened};
use elementwise::Criterion;
use head::Head;
pub use head::LinearCrossEntropySaved;
pub use options::{CrossEntropyOptions, Reduction};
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
    let flat = Flattened::new(classes::NAME, "logits", logits, targets)?;
    flat.loss(Classes::new(&flat.logits, &flat.targets, options)?.apply()?)
}

/// [`cross_entropy`] of `hidden weight^T`, whose rows are computed a chunk at a time. `hidden` is
/// `[tokens, width]` and `weight` is `[words, width]`. The loss is f32, or f64 for f64 input.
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
    Head::new(hidden, weight, targets, options)?.apply()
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
    composed::nll(objective, inp).map(detach_under_no_grad)
}

/// The mean of `(inp - target)^2`, summed in f32.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::loss;
/// let inp = Tensor::new(&[0f32, 3.], &Device::Cpu)?;
/// let target = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// assert_eq!(to_vec0_round(&loss::mse(&inp, &target)?, 3)?, 2.5);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn mse(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    Criterion::Mse.apply(inp, target)
}

/// The mean of `d^2 / 2` where `d = |inp - target|` is at most `delta`, and of `delta (d - delta / 2)`
/// elsewhere, summed in f32.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::loss;
/// let inp = Tensor::new(&[0f32, 3.], &Device::Cpu)?;
/// let target = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// assert_eq!(to_vec0_round(&loss::huber(&inp, &target, 1.5)?, 3)?, 1.188);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn huber(inp: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    Criterion::Huber { delta }.apply(inp, target)
}

/// The mean of `-target log_sigmoid(inp) - (1 - target) log_sigmoid(-inp)`, summed in f32. It is finite
/// for every finite logit.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::loss;
/// let inp = Tensor::new(&[0f32, 3.], &Device::Cpu)?;
/// let target = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
/// assert_eq!(to_vec0_round(&loss::binary_cross_entropy_with_logit(&inp, &target)?, 3)?, 0.371);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn binary_cross_entropy_with_logit(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    Criterion::BinaryCrossEntropy.apply(inp, target)
}
