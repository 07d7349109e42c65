//! The Linear layer: candle-nn's, as one node of the graph, and with an optional LoRA adapter.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::operator::Operator;
use crate::kernels::linear::Lora;
use crate::kernels::linear::gemms::LinearParams;
use crate::kernels::linear::op::LinearOp;
use crate::nn::builder::offered_adapter;

/// `x weight^T + bias` over the last axis; see [`ops::linear`](crate::ops::linear).
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{Linear, Module};
/// let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[1f32, 10.]], &Device::Cpu)?;
/// assert_eq!(Linear::new(weight, None).forward(&x)?.to_vec2::<f32>()?, [[43.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    lora: Option<Lora>,
}

impl Linear {
    /// A layer from its `[outputs, inputs]` weight, and its bias.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self {
            weight,
            bias,
            lora: None,
        }
    }

    /// The weight, without any adapter.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The layer with this adapter, in place of any other. Its shapes must fit the weight.
    pub fn with_lora(self, lora: Lora) -> Result<Self> {
        lora.check_fits(&self.weight)?;
        Ok(Self {
            lora: Some(lora),
            ..self
        })
    }

    /// The adapter, if there is one.
    pub fn lora(&self) -> Option<&Lora> {
        self.lora.as_ref()
    }

    /// A frozen layer without an adapter, whose weight has the adapter added, rounded once.
    pub fn merged(&self) -> Result<Self> {
        let weight = match &self.lora {
            Some(lora) => lora.merge_into(&self.weight)?,
            None => self.weight.detach(),
        };
        Ok(Self::new(weight, self.bias.as_ref().map(Tensor::detach)))
    }

    pub(crate) fn params(&self) -> LinearParams<'_> {
        LinearParams {
            weight: &self.weight,
            bias: self.bias(),
            lora: self.lora(),
            fp8: None,
        }
    }

    /// The layer with its adapter as one call applies it.
    pub(crate) fn for_call(&self) -> Result<Self> {
        Ok(Self {
            lora: self.lora().map(Lora::for_call).transpose()?.flatten(),
            ..Self::new(self.weight.clone(), self.bias.clone())
        })
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let affine = |bias| {
            LinearOp::new(x, &self.weight, bias, self.lora())?
                .for_call()?
                .with_autocast()?
                .apply()
        };
        match self.bias() {
            // candle-nn takes any bias that broadcasts.
            Some(bias) if Some(bias.dims()) != self.weight.dims().get(..1) => {
                affine(None)?.broadcast_add(bias).map(detach_under_no_grad)
            }
            bias => affine(bias),
        }
    }
}

/// Loads `weight` and `bias`, or initialises them as candle-nn does. If `vb` is from a
/// [`Pretrained`](crate::Pretrained) that has an adapter for this layer, the layer gets it.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::linear(3, 2, vb)?;
/// assert_eq!(layer.weight().dims(), [2, 3]);
/// assert!(layer.bias().is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// [`linear()`] without a bias.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::linear_no_bias(3, 2, vb)?;
/// assert_eq!(layer.weight().dims(), [2, 3]);
/// assert!(layer.bias().is_none());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// [`linear()`], with a bias only if `bias` is true.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::{VarBuilder, VarMap};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = candle_fused::linear_b(3, 2, true, vb)?;
/// assert_eq!(layer.weight().dims(), [2, 3]);
/// assert!(layer.bias().is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    // First, because a builder refuses the weight of a layer whose adapter has not been taken.
    let lora = offered_adapter(&vb)?;
    let stock = candle_nn::linear_b(in_dim, out_dim, bias, vb)?;
    let layer = Linear::new(stock.weight().clone(), stock.bias().cloned());
    match lora {
        Some(lora) => layer.with_lora(lora),
        None => Ok(layer),
    }
}
