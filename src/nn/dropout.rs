//! The Dropout layer.

use candle_core::{ModuleT, Result, Tensor};

use crate::kernels::dropout::dropout;

/// [`ops::dropout`](crate::ops::dropout) as a layer.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::Dropout;
/// let x = Tensor::new(&[3f32, 4.], &Device::Cpu)?;
/// let layer = Dropout::new(1.);
/// assert_eq!(layer.forward(&x, true)?.to_vec1::<f32>()?, [0., 0.]);
/// assert_eq!(layer.forward(&x, false)?.to_vec1::<f32>()?, [3., 4.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dropout {
    drop_p: f32,
}

impl Dropout {
    /// A layer that drops each element with probability `drop_p`.
    pub fn new(drop_p: f32) -> Self {
        Self { drop_p }
    }

    /// The identity unless `train`.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train {
            dropout(xs, self.drop_p)
        } else {
            Ok(xs.clone())
        }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}
