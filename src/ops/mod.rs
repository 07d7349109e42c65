//! Operators as functions: all of candle-nn's, and fused ones that `backward()` differentiates.
//!
//! They take f32, f16, bf16 or f64 input of any strides. A norm's parameters have the input's
//! dtype, or f32 under half-precision input.

mod activations;
mod attending;
mod composed;
mod indexing;
mod norms;
mod pointwise;
mod products;
mod softmaxes;

#[doc(no_inline)]
pub use candle_nn::ops::*;

pub use crate::activation::operator::GeluOptions;
pub use crate::attention::options::AttentionOptions;
pub use crate::channel_norm::options::{BatchNormOptions, GroupNormOptions};
pub use crate::dropout::Dropout;
pub use crate::gemm::linear::GroupedLinearOptions;
pub use crate::index_select::EmbeddingOptions;
pub use crate::norm::options::{LayerNormOptions, RmsNormOptions};
pub use crate::softmax::SoftmaxOptions;
pub use activations::{
    elu, hard_sigmoid, hard_swish, leaky_relu, log_sigmoid, mish, prelu, relu6, selu, softplus,
    squared_relu,
};
pub use attending::{attention, attention_qkv, attention_with, sdpa};
pub use composed::{layer_norm_slow, replication_pad2d, rms_norm_slow};
pub use indexing::{embedding, index_select};
pub use norms::{
    add_rms_norm, add_rms_norm_with, batch_norm, group_norm, layer_norm, layer_norm_with,
    poly_norm, poly_norm_mul, rms_norm, rms_norm_with, weight_norm,
};
pub use pointwise::{
    dropout, dropout_with_key, dropout_with_mask, gelu, gelu_erf, gelu_mul, gelu_mul_with, relu,
    sigmoid, silu, silu_mul, swiglu, tanh, threshold,
};
pub use products::{grouped_linear, grouped_linear_with, linear, lora_linear};
pub use softmaxes::{log_softmax, log_softmax_with, softmax, softmax_last_dim, softmax_with};
