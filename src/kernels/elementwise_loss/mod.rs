//! Losses that sum over pairs of elements: MSE, Huber's, binary cross entropy and KL divergence.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod op;
mod reference;

use candle_core::{Result, Tensor};

use crate::autograd::operator::Operator;
use op::Criterion;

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
    Criterion::Mse.of(inp, target)?.apply()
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
pub fn mse_backward(
    dy: &Tensor,
    inp: &Tensor,
    target: &Tensor,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = Criterion::Mse.of(inp, target)?;
    Ok(op.backward(dy, needs_grad.into())?.into())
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
    Criterion::Huber { delta }.of(inp, target)?.apply()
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
pub fn huber_backward(
    dy: &Tensor,
    inp: &Tensor,
    target: &Tensor,
    delta: f64,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = Criterion::Huber { delta }.of(inp, target)?;
    Ok(op.backward(dy, needs_grad.into())?.into())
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
    Criterion::BinaryCrossEntropy.of(inp, target)?.apply()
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
pub fn binary_cross_entropy_with_logit_backward(
    dy: &Tensor,
    inp: &Tensor,
    target: &Tensor,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = Criterion::BinaryCrossEntropy.of(inp, target)?;
    Ok(op.backward(dy, needs_grad.into())?.into())
}

/// Options for [`kl_div_with`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KlDivOptions {
    /// Whether the target holds log-probabilities too.
    pub log_target: bool,
}

impl KlDivOptions {
    /// The options of the plain call.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the target as log-probabilities.
    #[must_use]
    pub fn with_log_target(mut self, log_target: bool) -> Self {
        self.log_target = log_target;
        self
    }
}

/// `KL(target || e^inp)`: the sum of `target (ln(target) - inp)`, over the size of the first axis. That
/// is PyTorch's `batchmean`. A target of 0 adds nothing, whatever `inp` is there.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec0_round};
/// # use candle_fused::loss;
/// let inp = Tensor::new(&[[0.5f32, 0.5]], &Device::Cpu)?.log()?;
/// let target = Tensor::new(&[[1f32, 0.]], &Device::Cpu)?;
/// assert_eq!(to_vec0_round(&loss::kl_div(&inp, &target)?, 3)?, 0.693);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn kl_div(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    kl_div_with(inp, target, KlDivOptions::new())
}

/// [`kl_div`] with options.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::loss::{self, KlDivOptions};
/// let inp = Tensor::new(&[[0.25f32, 0.75]], &Device::Cpu)?.log()?;
/// let options = KlDivOptions::new().with_log_target(true);
/// assert_eq!(loss::kl_div_with(&inp, &inp, options)?.to_scalar::<f32>()?, 0.);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn kl_div_with(inp: &Tensor, target: &Tensor, options: KlDivOptions) -> Result<Tensor> {
    Criterion::KlDiv(options).of(inp, target)?.apply()
}

/// `[dinp, dtarget]` of [`loss::kl_div_with`](crate::loss::kl_div_with). Both are 0 where the target's
/// probability is.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{backward, loss::KlDivOptions};
/// let target = Tensor::new(&[[0.25f32, 0.75]], &Device::Cpu)?;
/// let dy = Tensor::new(1f32, &Device::Cpu)?;
/// let [dinp, _] = backward::kl_div(&dy, &target.log()?, &target, KlDivOptions::new(), [true, false])?;
/// assert_eq!(dinp.unwrap().to_vec2::<f32>()?, [[-0.25, -0.75]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn kl_div_backward(
    dy: &Tensor,
    inp: &Tensor,
    target: &Tensor,
    options: KlDivOptions,
    needs_grad: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let op = Criterion::KlDiv(options).of(inp, target)?;
    Ok(op.backward(dy, needs_grad.into())?.into())
}
