//! Gradients as plain functions, for chaining by hand without the cost of candle's graph.
//!
//! Each takes the incoming gradient `dy` and what its forward saved, such as the `stats` from
//! [`forward`](crate::forward). Gradients are untracked, with their argument's shape and dtype.
//! Where there are several, a mask says which are wanted, and the others are `None`.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use candle_fused::{backward, forward, ops::RmsNormOptions};
//!
//! let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
//! let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
//! let options = RmsNormOptions::new(1e-5);
//! let (y, stats) = forward::rms_norm(&x, &weight, options)?;
//! let dy = y.ones_like()?;
//! let [dx, dweight] = backward::rms_norm(&dy, &x, &weight, &stats, options, [true, false])?;
//! assert!(dx.is_some() && dweight.is_none());
//! # Ok::<(), candle_core::Error>(())
//! ```

pub use crate::kernels::activation::{
    elu_backward as elu, gelu_backward as gelu, gelu_erf_backward as gelu_erf,
    gelu_mul_backward as gelu_mul, hard_sigmoid_backward as hard_sigmoid,
    hard_swish_backward as hard_swish, leaky_relu_backward as leaky_relu,
    log_sigmoid_backward as log_sigmoid, mish_backward as mish, relu_backward as relu,
    relu6_backward as relu6, selu_backward as selu, sigmoid_backward as sigmoid,
    silu_backward as silu, silu_mul_backward as silu_mul, softplus_backward as softplus,
    squared_relu_backward as squared_relu, swiglu_backward as swiglu, tanh_backward as tanh,
    threshold_backward as threshold,
};
pub use crate::kernels::attention::{
    attention_backward as attention, attention_qkv_backward as attention_qkv,
};
pub use crate::kernels::channel_norm::{
    batch_norm_backward as batch_norm, group_norm_backward as group_norm,
    weight_norm_backward as weight_norm,
};
pub use crate::kernels::conv::{
    conv_transpose1d_backward as conv_transpose1d, conv_transpose2d_backward as conv_transpose2d,
    conv1d_backward as conv1d, conv2d_backward as conv2d,
};
pub use crate::kernels::cross_entropy::{
    cross_entropy_backward as cross_entropy, linear_cross_entropy_backward as linear_cross_entropy,
};
pub use crate::kernels::dropout::{
    dropout_backward as dropout, dropout_with_mask_backward as dropout_with_mask,
};
pub use crate::kernels::elementwise_loss::{
    binary_cross_entropy_with_logit_backward as binary_cross_entropy_with_logit,
    huber_backward as huber, kl_div_backward as kl_div, mse_backward as mse,
};
pub use crate::kernels::grouped_linear::grouped_linear_backward as grouped_linear;
pub use crate::kernels::head_loss::{
    linear_divergence_backward as linear_divergence, linear_log_probs_backward as linear_log_probs,
};
pub use crate::kernels::index_select::{
    embedding_backward as embedding, index_select_backward as index_select,
};
pub use crate::kernels::linear::{linear_backward as linear, lora_linear_backward as lora_linear};
pub use crate::kernels::norm::{
    add_rms_norm_backward as add_rms_norm, layer_norm_backward as layer_norm,
    rms_norm_backward as rms_norm,
};
pub use crate::kernels::poly_norm::grouped::grouped_poly_norm_mul_backward as grouped_poly_norm_mul;
pub use crate::kernels::poly_norm::{
    poly_norm_backward as poly_norm, poly_norm_mul_backward as poly_norm_mul,
};
pub use crate::kernels::pool::resize::{
    upsample_bilinear2d_backward as upsample_bilinear2d,
    upsample_linear1d_backward as upsample_linear1d,
    upsample_nearest1d_backward as upsample_nearest1d,
    upsample_nearest2d_backward as upsample_nearest2d,
};
pub use crate::kernels::pool::{
    adaptive_avg_pool1d_backward as adaptive_avg_pool1d,
    adaptive_avg_pool2d_backward as adaptive_avg_pool2d, avg_pool1d_backward as avg_pool1d,
    avg_pool2d_backward as avg_pool2d, max_pool1d_backward as max_pool1d,
    max_pool2d_backward as max_pool2d,
};
pub use crate::kernels::prelu::prelu_backward as prelu;
pub use crate::kernels::rope::{
    rope_backward as rope, rope_i_backward as rope_i, rope_thd_backward as rope_thd,
};
pub use crate::kernels::softmax::{
    log_softmax_backward as log_softmax, softmax_backward as softmax,
};
