//! Activations as layers: candle-nn's, with fused kernels.

pub use crate::nn::activation::Activation;
pub use crate::nn::prelu::{PReLU, prelu};
