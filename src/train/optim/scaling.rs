//! Scales a loss, and tells its gradients from those of a loss that was not scaled.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor};

use crate::autograd::node::attach;
use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;

#[derive(Debug)]
pub(crate) struct Scaler {
    optimizer: &'static str,
    /// A variable that every scaled loss depends on, so its `GradStore` shows where it came from.
    marker: Tensor,
    /// Backward passes of scaled losses that no step has used. They vouch for stores made by hand.
    passes: Arc<AtomicUsize>,
}

impl Scaler {
    pub fn new(optimizer: &'static str, device: &Device) -> Result<Self> {
        Ok(Self {
            optimizer,
            marker: Output::zeros(&[], DType::F32, device)?.into_variable(),
            passes: Arc::default(),
        })
    }

    /// `scale` is an f32 scalar on the scaler's device.
    pub fn scale(&self, loss: &Tensor, scale: &Tensor) -> Result<Tensor> {
        let (passes, dtype) = (Arc::clone(&self.passes), compute_dtype(loss.dtype()));
        let marker = Some(&self.marker).filter(|_| loss.track_op());
        let scale = attach(
            self.optimizer,
            Output::copy_of(scale)?,
            [marker],
            move |dy, _| {
                passes.fetch_add(1, Relaxed);
                Ok([Some(dy.zeros_like()?)])
            },
        )?;
        let scale = scale.to_device(loss.device())?.to_dtype(dtype)?;
        loss.to_dtype(dtype)?.broadcast_mul(&scale)
    }

    pub fn check(&self, grads: &GradStore) -> Result<()> {
        if grads.get(&self.marker).is_some() || self.passes.load(Relaxed) > 0 {
            return Ok(());
        }
        let expected = "be those of `scale_loss(&loss)` under a loss scale";
        fail(
            self.optimizer,
            "the gradients",
            expected,
            "those of another loss",
        )
    }

    /// After gradients have been accumulated.
    pub fn use_one_pass(&self) {
        let passes = self.passes.load(Relaxed);
        self.passes.store(passes.saturating_sub(1), Relaxed);
    }

    /// After a step.
    pub fn use_all_passes(&self) {
        self.passes.store(0, Relaxed);
    }
}
