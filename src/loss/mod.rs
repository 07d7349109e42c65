//! Losses: all of candle-nn's, with a fused cross entropy.
//!
//! Targets are u8, u32 or i64. One of -100 or `u32::MAX` is ignored. Any other out of range is an
//! error, which on CUDA comes from [`check_indices`](crate::check_indices).

mod chunk;
pub(crate) mod classes;
mod composed;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod head;
mod options;
mod targets;

use candle_core::{Result, Tensor};
#[doc(no_inline)]
pub use candle_nn::loss::*;

use crate::plumbing::check::Check;
use classes::Classes;
use head::Head;
pub use head::LinearCrossEntropySaved;
pub use options::{CrossEntropyOptions, Reduction};
use targets::Objective;

/// The mean, over the rows of `inp` whose target is not ignored, of `-log_softmax(row)[target]`.
/// It has the dtype of `inp`, and is 0 if all are ignored.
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
    Classes::new(logits, targets, options)?.apply()
}

/// [`cross_entropy`] of `hidden weight^T`, whose rows are computed a chunk at a time. `hidden` is
/// `[tokens, width]` and `weight` is `[words, width]`. The loss is f32, or f64 for f64 input.
///
/// It computes the gradients of tracked inputs at once, so detach both where you only evaluate.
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
    let (check, options) = (Check::any("nll", "inp", inp), CrossEntropyOptions::new());
    let shape = targets::matrix_shape("nll", "inp", inp)?;
    let objective = Objective::new("nll", &check, inp, shape, target, &options)?;
    if shape[0] == 0 {
        return cross_entropy(inp, target);
    }
    composed::nll(objective, inp)
}
