//! PReLU as a layer.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use crate::kernels;

/// [`ops::prelu`](crate::ops::prelu) with its weight.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{Module, PReLU};
/// let layer = PReLU::new(Tensor::new(&[0.25f32], &Device::Cpu)?, true);
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x)?.to_vec1::<f32>()?, [-0.25, 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PReLU {
    weight: Tensor,
    is_scalar: bool,
}

impl PReLU {
    /// A layer with one slope if `is_scalar`, and otherwise one for each channel or element.
    pub fn new(weight: Tensor, is_scalar: bool) -> Self {
        Self { weight, is_scalar }
    }

    /// The slopes below zero.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// Whether all elements share one slope.
    pub fn is_scalar(&self) -> bool {
        self.is_scalar
    }
}

impl Module for PReLU {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        // candle-nn takes the slopes of channels in any shape.
        let weight = match self.weight.dims() {
            dims if self.is_scalar && dims != [1] => self.weight.reshape(1)?,
            dims if dims == xs.dims() => self.weight.clone(),
            _ => self.weight.flatten_all()?,
        };
        kernels::prelu::prelu(xs, &weight)
    }
}

/// Loads `weight`, initially 0.25: one slope for each channel, or with `None` one for all.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// assert_eq!(candle_fused::prelu(Some(2), vb)?.weight().to_vec1::<f32>()?, [0.25, 0.25]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn prelu(num_channels: Option<usize>, vs: VarBuilder) -> Result<PReLU> {
    let stock = candle_nn::prelu(num_channels, vs)?;
    Ok(PReLU::new(stock.weight().clone(), stock.is_scalar()))
}
