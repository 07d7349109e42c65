//! What an optimizer says of its last step.

use candle_core::{Result, Tensor};

use super::step::Status;

/// What [`last_step`](super::FusedOptimizer::last_step) returns.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::{AdamW, AdamWOptions, Optimizer};
/// let weight = Var::new(1f32, &Device::Cpu)?;
/// let options = AdamWOptions::new().with_skip_non_finite(true);
/// let mut optimizer = AdamW::new_with(vec![weight.clone()], Default::default(), options)?;
/// optimizer.backward_step(&weight.affine(f64::NAN, 0.)?)?;
/// assert!(optimizer.last_step()?.unwrap().skipped);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The norm of all gradients, without the loss scale and before clipping, if an option needed it.
    pub grad_norm: Option<f64>,
    /// Whether the step was left out.
    pub skipped: bool,
    /// The scale of the next step's loss; 1 without loss scaling.
    pub loss_scale: f64,
}

/// A [`StepReport`] that is still on the device, from
/// [`last_step_deferred`](super::FusedOptimizer::last_step_deferred).
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::{AdamW, AdamWOptions, Optimizer};
/// let weight = Var::new(1f32, &Device::Cpu)?;
/// let options = AdamWOptions::new().with_max_grad_norm(1.0);
/// let mut optimizer = AdamW::new_with(vec![weight.clone()], Default::default(), options)?;
/// optimizer.backward_step(&weight.affine(3., 0.)?)?;
/// let first = optimizer.last_step_deferred()?.unwrap();
/// optimizer.backward_step(&weight.affine(7., 0.)?)?;
/// assert_eq!(first.read()?.grad_norm, Some(3.0));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DeferredReport {
    pub(super) status: Tensor,
    pub(super) has_norm: bool,
}

impl DeferredReport {
    /// This waits for the GPU.
    pub fn read(&self) -> Result<StepReport> {
        let status = Status::of(&self.status)?;
        Ok(StepReport {
            grad_norm: self.has_norm.then_some(status.norm.into()),
            skipped: status.skipped,
            loss_scale: status.loss_scale.into(),
        })
    }
}
