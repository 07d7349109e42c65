//! The losses of post-training, fused with the LM head so that they never hold all logits.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod divergence;
mod log_probs;
pub(crate) mod options;
mod reference;

use candle_core::{Result, Tensor};

use crate::autograd::operator::Operator;
use crate::kernels::cross_entropy::LinearCrossEntropySaved;
use divergence::LinearDivergence;
use log_probs::LinearLogProbs;
use options::{DivergenceOptions, LogProbOptions};

/// What [`linear_log_probs_with`] returns. Both have a value for each row, in f32, or f64 for f64.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogProbs {
    /// The log-probability of the row's target.
    pub log_probs: Tensor,
    /// The entropy of the row's distribution in nats, if it was asked for.
    pub entropy: Option<Tensor>,
}

/// `log_softmax(hidden weight^T)[target]` for each row, which DPO and GRPO are built from. It is 0
/// where the target is ignored.
///
/// The arguments are those of [`linear_cross_entropy`](crate::loss::linear_cross_entropy).
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::loss;
/// let hidden = Tensor::ones((2, 3), DType::F32, &Device::Cpu)?;
/// let weight = Tensor::zeros((4, 3), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1i64, -100], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&loss::linear_log_probs(&hidden, &weight, &targets)?, 3)?, [-1.386, 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_log_probs(hidden: &Tensor, weight: &Tensor, targets: &Tensor) -> Result<Tensor> {
    Ok(linear_log_probs_with(hidden, weight, targets, LogProbOptions::new())?.log_probs)
}

/// [`linear_log_probs`] with options. The entropy is 0 too where the target is ignored.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::loss::{self, LogProbOptions};
/// let hidden = Tensor::ones((1, 3), DType::F32, &Device::Cpu)?;
/// let weight = Tensor::zeros((2, 3), DType::F32, &Device::Cpu)?;
/// let targets = Tensor::new(&[1u32], &Device::Cpu)?;
/// let options = LogProbOptions::new().with_temperature(0.7).with_entropy(true);
/// let output = loss::linear_log_probs_with(&hidden, &weight, &targets, options)?;
/// assert_eq!(to_vec1_round(&output.entropy.unwrap(), 3)?, [0.693]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_log_probs_with(
    hidden: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    options: LogProbOptions,
) -> Result<LogProbs> {
    LinearLogProbs::new(hidden, weight, targets, options)?.outputs()
}

/// `[dhidden, dweight]` of [`loss::linear_log_probs_with`](crate::loss::linear_log_probs_with). It
/// recomputes the logits, and takes a `dentropy` exactly if the options ask for the entropy.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{backward, loss::LogProbOptions};
/// let hidden = Tensor::new(&[[4f32]], &Device::Cpu)?;
/// let weight = Tensor::zeros((2, 1), DType::F32, &Device::Cpu)?;
/// let (targets, dy) = (Tensor::new(&[1u32], &Device::Cpu)?, Tensor::new(&[1f32], &Device::Cpu)?);
/// let options = LogProbOptions::new();
/// let [_, dweight] =
///     backward::linear_log_probs(&dy, None, &hidden, &weight, &targets, options, [false, true])?;
/// assert_eq!(dweight.unwrap().to_vec2::<f32>()?, [[-2.], [2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_log_probs_backward(
    dlog_probs: &Tensor,
    dentropy: Option<&Tensor>,
    hidden: &Tensor,
    weight: &Tensor,
    targets: &Tensor,
    options: LogProbOptions,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = LinearLogProbs::new(hidden, weight, targets, options)?;
    Ok(op
        .backward(&op.stacked(dlog_probs, dentropy)?, None, needs_grad.into())?
        .into())
}

/// A divergence between the softmax of a student's LM head and that of a teacher's, by default
/// averaged over the rows. It is f32, or f64 for f64.
///
/// Each model is `[hidden, weight]`, as `[rows, width]` and `[vocabulary, width]`; their widths may
/// differ. The teacher gets no gradient, so it must not be tracked.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::loss::{self, DivergenceOptions};
/// let hidden = Tensor::new(&[[1f32]], &Device::Cpu)?;
/// let student = Tensor::new(&[[0f32], [0.]], &Device::Cpu)?;
/// let teacher = Tensor::new(&[[0f32], [100.]], &Device::Cpu)?;
/// let options = DivergenceOptions::kl().with_temperature(2.);
/// let kl = loss::linear_divergence([&hidden, &student], [&hidden, &teacher], &options)?;
/// assert_eq!(to_vec0_round(&kl, 3)?, 0.693);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_divergence(
    student: [&Tensor; 2],
    teacher: [&Tensor; 2],
    options: &DivergenceOptions,
) -> Result<Tensor> {
    LinearDivergence::new(student, teacher, options)?.apply()
}

/// `(loss, saved)` of [`loss::linear_divergence`](crate::loss::linear_divergence). As for
/// [`linear_cross_entropy`](crate::forward::linear_cross_entropy), a reduced loss computes the
/// student's gradients in `needs_grad` on the way.
pub fn linear_divergence_forward(
    student: [&Tensor; 2],
    teacher: [&Tensor; 2],
    options: &DivergenceOptions,
    needs_grad: [bool; 2],
) -> Result<(Tensor, LinearCrossEntropySaved)> {
    let (loss, saved) =
        LinearDivergence::new(student, teacher, options)?.forward_for(needs_grad.into())?;
    Ok((loss.into_tensor(), saved))
}

/// The student's `[dhidden, dweight]` of [`loss::linear_divergence`](crate::loss::linear_divergence).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{backward, forward, loss::DivergenceOptions};
/// let hidden = Tensor::new(&[[1f32]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[0f32], [0.]], &Device::Cpu)?;
/// let other = Tensor::new(&[[0f32], [100.]], &Device::Cpu)?;
/// let (student, teacher, kl) = ([&hidden, &weight], [&hidden, &other], DivergenceOptions::kl());
/// let (loss, saved) = forward::linear_divergence(student, teacher, &kl, [false, true])?;
/// let [_, dweight] =
///     backward::linear_divergence(&loss.ones_like()?, student, teacher, &saved, &kl, [false, true])?;
/// assert_eq!(dweight.unwrap().to_vec2::<f32>()?, [[0.5], [-0.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_divergence_backward(
    dy: &Tensor,
    student: [&Tensor; 2],
    teacher: [&Tensor; 2],
    saved: &LinearCrossEntropySaved,
    options: &DivergenceOptions,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = LinearDivergence::new(student, teacher, options)?;
    Ok(op.backward(dy, saved, needs_grad.into())?.into())
}
