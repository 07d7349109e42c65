//! Activations as layers: candle-nn's, with fused kernels.

pub(crate) mod composed;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod formulas;
mod function;
pub(crate) mod operator;
pub(crate) mod prelu;

use candle_core::{Module, Result, Tensor};
pub use prelu::layer::{PReLU, prelu};

use crate::ops;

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
    /// [`ops::gelu_erf`].
    #[default]
    Gelu,
    /// [`ops::gelu`].
    #[serde(alias = "gelu_new")]
    NewGelu,
    /// [`ops::relu`].
    Relu,
    /// [`ops::squared_relu`].
    Relu2,
    /// [`ops::relu6`].
    Relu6,
    /// [`ops::silu`].
    Silu,
    /// [`ops::sigmoid`].
    Sigmoid,
    /// [`ops::hard_sigmoid`].
    HardSigmoid,
    /// [`ops::swiglu`].
    Swiglu,
    /// Another name for [`ops::silu`].
    Swish,
    /// [`ops::mish`].
    Mish,
    /// [`ops::hard_swish`].
    HardSwish,
    /// [`ops::elu`] with this `alpha`.
    Elu(f64),
    /// [`ops::leaky_relu`] with this slope.
    LeakyRelu(f64),
    /// Another name for [`ops::gelu`].
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluPytorchTanh,
}

impl Module for Activation {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        match *self {
            Self::Relu | Self::Relu2 | Self::Relu6 if !xs.dtype().is_float() => {
                candle_nn::Activation::from(*self).forward(xs)
            }
            Self::Gelu => ops::gelu_erf(xs),
            Self::NewGelu | Self::GeluPytorchTanh => ops::gelu(xs),
            Self::Relu => ops::relu(xs),
            Self::Relu2 => ops::squared_relu(xs),
            Self::Relu6 => ops::relu6(xs),
            Self::Silu | Self::Swish => ops::silu(xs),
            Self::Sigmoid => ops::sigmoid(xs),
            Self::Swiglu => ops::swiglu(xs),
            Self::HardSigmoid => ops::hard_sigmoid(xs),
            Self::HardSwish => ops::hard_swish(xs),
            Self::Mish => ops::mish(xs),
            Self::Elu(alpha) => ops::elu(xs, alpha),
            Self::LeakyRelu(slope) => ops::leaky_relu(xs, slope),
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
