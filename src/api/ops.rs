//! Operators as functions: all of candle-nn's, and fused ones that `backward()` differentiates.
//!
//! They take f32, f16, bf16 or f64 input of any strides. A norm's parameters have the input's
//! dtype, or f32 under half-precision input.

#[doc(no_inline)]
pub use candle_nn::ops::*;

pub use crate::api::compat::attention::sdpa;
pub use crate::api::compat::ops::{layer_norm_slow, replication_pad2d, rms_norm_slow};
pub use crate::kernels::activation::options::GeluOptions;
pub use crate::kernels::activation::{
    elu, gelu, gelu_erf, gelu_mul, gelu_mul_with, hard_sigmoid, hard_swish, leaky_relu,
    log_sigmoid, mish, relu, relu6, selu, sigmoid, silu, silu_mul, softplus, squared_relu, swiglu,
    tanh, threshold,
};
pub use crate::kernels::attention::options::AttentionOptions;
pub use crate::kernels::attention::{attention, attention_qkv, attention_with};
pub use crate::kernels::channel_norm::options::{BatchNormOptions, GroupNormOptions};
pub use crate::kernels::channel_norm::{batch_norm, group_norm, weight_norm};
pub use crate::kernels::conv::options::ConvOptions;
pub use crate::kernels::conv::{conv_transpose1d, conv_transpose2d, conv1d, conv2d};
pub use crate::kernels::dropout::{dropout, dropout_with_key, dropout_with_mask};
pub use crate::kernels::grouped_linear::options::GroupedLinearOptions;
pub use crate::kernels::grouped_linear::{grouped_linear, grouped_linear_with};
pub use crate::kernels::index_select::options::EmbeddingOptions;
pub use crate::kernels::index_select::{embedding, index_select};
pub use crate::kernels::linear::{linear, lora_linear};
pub use crate::kernels::norm::options::{LayerNormOptions, RmsNormOptions};
pub use crate::kernels::norm::{
    add_rms_norm, add_rms_norm_with, layer_norm, layer_norm_with, rms_norm, rms_norm_with,
};
pub use crate::kernels::poly_norm::grouped::grouped_poly_norm_mul;
pub use crate::kernels::poly_norm::{poly_norm, poly_norm_mul};
pub use crate::kernels::pool::options::{PoolOptions, ResizeOptions};
pub use crate::kernels::pool::resize::{
    upsample_bilinear2d, upsample_linear1d, upsample_nearest1d, upsample_nearest2d,
};
pub use crate::kernels::pool::{
    adaptive_avg_pool1d, adaptive_avg_pool2d, avg_pool1d, avg_pool2d, max_pool1d, max_pool2d,
};
pub use crate::kernels::prelu::prelu;
pub use crate::kernels::softmax::options::SoftmaxOptions;
pub use crate::kernels::softmax::{
    log_softmax, log_softmax_with, softmax, softmax_last_dim, softmax_with,
};
pub use crate::nn::dropout::Dropout;
