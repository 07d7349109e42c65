//! Activations as layers: candle-nn's, with fused kernels.

use candle_core::{Module, Result, Tensor};

use crate::kernels::activation::{
    elu, gelu, gelu_erf, hard_sigmoid, hard_swish, leaky_relu, mish, relu, relu6, sigmoid, silu,
    squared_relu, swiglu,
};

/// An activation, under the name that model configurations give it.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{Activation, Module};
/// let x = Tensor::new(&[-1f32, 2.], &Device::Cpu)?;
/// assert_eq!(Activation::Relu2.forward(&x)?.to_vec1::<f32>()?, [0., 4.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    /// [`ops::gelu_erf`](crate::ops::gelu_erf).
    #[default]
    Gelu,
    /// [`ops::gelu`](crate::ops::gelu).
    #[serde(alias = "gelu_new")]
    NewGelu,
    /// [`ops::relu`](crate::ops::relu).
    Relu,
    /// [`ops::squared_relu`](crate::ops::squared_relu).
    Relu2,
    /// [`ops::relu6`](crate::ops::relu6).
    Relu6,
    /// [`ops::silu`](crate::ops::silu).
    Silu,
    /// [`ops::sigmoid`](crate::ops::sigmoid).
    Sigmoid,
    /// [`ops::hard_sigmoid`](crate::ops::hard_sigmoid).
    HardSigmoid,
    /// [`ops::swiglu`](crate::ops::swiglu).
    Swiglu,
    /// Another name for [`ops::silu`](crate::ops::silu).
    Swish,
    /// [`ops::mish`](crate::ops::mish).
    Mish,
    /// [`ops::hard_swish`](crate::ops::hard_swish).
    HardSwish,
    /// [`ops::elu`](crate::ops::elu) with this `alpha`.
    Elu(f64),
    /// [`ops::leaky_relu`](crate::ops::leaky_relu) with this slope.
    LeakyRelu(f64),
    /// Another name for [`ops::gelu`](crate::ops::gelu).
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluPytorchTanh,
}

impl Module for Activation {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        match *self {
            Self::Relu | Self::Relu2 | Self::Relu6 if !xs.dtype().is_float() => {
                candle_nn::Activation::from(*self).forward(xs)
            }
            Self::Gelu => gelu_erf(xs),
            Self::NewGelu | Self::GeluPytorchTanh => gelu(xs),
            Self::Relu => relu(xs),
            Self::Relu2 => squared_relu(xs),
            Self::Relu6 => relu6(xs),
            Self::Silu | Self::Swish => silu(xs),
            Self::Sigmoid => sigmoid(xs),
            Self::Swiglu => swiglu(xs),
            Self::HardSigmoid => hard_sigmoid(xs),
            Self::HardSwish => hard_swish(xs),
            Self::Mish => mish(xs),
            Self::Elu(alpha) => elu(xs, alpha),
            Self::LeakyRelu(slope) => leaky_relu(xs, slope),
        }
    }
}

/// Crates that stay on candle-nn have its type in their configurations.
macro_rules! convert {
    ($from:ty => $to:ty) => {
        convert!($from => $to: Gelu, NewGelu, Relu, Relu2, Relu6, Silu, Sigmoid, HardSigmoid, Swiglu,
            Swish, Mish, HardSwish, Elu(alpha), LeakyRelu(slope), GeluPytorchTanh);
    };
    ($from:ty => $to:ty: $($variant:ident $(($field:ident))?),+) => {
        impl From<$from> for $to {
            fn from(activation: $from) -> Self {
                type Source = $from;
                match activation {
                    $(Source::$variant $(($field))? => Self::$variant $(($field))?,)+
                }
            }
        }
    };
}
convert!(Activation => candle_nn::Activation);
convert!(candle_nn::Activation => Activation);
