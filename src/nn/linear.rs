//! The Linear layer: candle-nn's, as one node of the graph, and with an optional LoRA adapter.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::operator::Operator;
use crate::kernels::linear::Lora;
use crate::kernels::linear::gemms::LinearParams;
use crate::kernels::linear::op::LinearOp;
use crate::kernels::nf4::Nf4Weight;
use crate::nn::builder::{offered_adapter, offered_nf4};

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
    /// `weight` only stands in for it.
    nf4: Option<Arc<Nf4Weight>>,
}

impl Linear {
    /// A layer from its `[outputs, inputs]` weight, and its bias.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self {
            weight,
            bias,
            lora: None,
            nf4: None,
        }
    }

    /// The weight, without any adapter.
    ///
    /// A [quantised](Self::is_quantised) layer makes its values at the first call, and keeps them beside the
    /// codes, which takes as much memory as an unquantised layer. It panics if that runs out.
    pub fn weight(&self) -> &Tensor {
        match &self.nf4 {
            Some(nf4) => nf4
                .kept_values()
                .expect("there is memory for a quantised weight's values"),
            None => &self.weight,
        }
    }

    /// Whether the weight is stored in NF4; see [`Pretrained::with_nf4`](crate::Pretrained::with_nf4).
    pub fn is_quantised(&self) -> bool {
        self.nf4.is_some()
    }

    pub(crate) fn nf4(&self) -> Option<&Arc<Nf4Weight>> {
        self.nf4.as_ref()
    }

    /// It has the weight's shape, dtype and device, but if that is quantised not its values.
    pub(crate) fn like_weight(&self) -> &Tensor {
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
        let weight = self.params().weight_values(self.weight.dtype())?;
        let weight = match &self.lora {
            Some(lora) => lora.merge_into(&weight)?,
            None => weight.detach(),
        };
        Ok(Self::new(weight, self.bias.as_ref().map(Tensor::detach)))
    }

    pub(crate) fn params(&self) -> LinearParams<'_> {
        LinearParams {
            weight: &self.weight,
            bias: self.bias(),
            lora: self.lora(),
            fp8: None,
            nf4: self.nf4.as_slice(),
        }
    }

    /// The layer with its adapter as one call applies it.
    pub(crate) fn for_call(&self) -> Result<Self> {
        Ok(Self {
            lora: self.lora().map(Lora::for_call).transpose()?.flatten(),
            ..self.clone()
        })
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let affine = |bias| {
            LinearOp::new(x, &self.weight, bias, self.lora())?
                .with_nf4(self.nf4.clone())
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
/// [`Pretrained`](crate::Pretrained) that has an adapter or an NF4 weight for this layer, the layer gets it.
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
    load([out_dim, in_dim], bias, true, vb)
}

/// [`linear_no_bias`] for a caller that needs the weight's values.
pub(crate) fn unquantised(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    load([out_dim, in_dim], false, false, vb)
}

fn load(dims: [usize; 2], bias: bool, takes_nf4: bool, vb: VarBuilder) -> Result<Linear> {
    // First, because a builder refuses the weight of a layer whose adapter has not been taken.
    let lora = offered_adapter(&vb)?;
    let layer = match takes_nf4
        .then(|| offered_nf4(&vb, dims))
        .transpose()?
        .flatten()
    {
        Some(nf4) => {
            let bound = (dims[1] as f64).sqrt().recip();
            let start = Init::Uniform {
                lo: -bound,
                up: bound,
            };
            let bias = bias
                .then(|| vb.get_with_hints(dims[0], "bias", start))
                .transpose()?;
            Linear {
                weight: nf4.stand_in().clone(),
                bias,
                lora: None,
                nf4: Some(nf4),
            }
        }
        None => {
            let stock = candle_nn::linear_b(dims[1], dims[0], bias, vb)?;
            Linear::new(stock.weight().clone(), stock.bias().cloned())
        }
    };
    match lora {
        Some(lora) => layer.with_lora(lora),
        None => Ok(layer),
    }
}
