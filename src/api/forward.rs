//! Forward passes outside the graph, which also return what [`backward`](crate::backward) needs.
//!
//! `stats` is f32 (f64 for f64 input). Its shape is the input's without the normalised axes, then
//! one short axis. An operator that is not here saves only its input or its output.

pub use crate::kernels::attention::{
    attention_forward as attention, attention_qkv_forward as attention_qkv,
};
pub use crate::kernels::channel_norm::{
    batch_norm_forward as batch_norm, group_norm_forward as group_norm,
    weight_norm_forward as weight_norm,
};
pub use crate::kernels::cross_entropy::{
    cross_entropy_forward as cross_entropy, linear_cross_entropy_forward as linear_cross_entropy,
};
pub use crate::kernels::dropout::dropout_forward as dropout;
pub use crate::kernels::grouped_linear::grouped_linear_forward as grouped_linear;
pub use crate::kernels::head_loss::linear_divergence_forward as linear_divergence;
pub use crate::kernels::linear::lora_linear_forward as lora_linear;
pub use crate::kernels::norm::{
    add_rms_norm_forward as add_rms_norm, layer_norm_forward as layer_norm,
    rms_norm_forward as rms_norm,
};
pub use crate::kernels::poly_norm::grouped::grouped_poly_norm_mul_forward as grouped_poly_norm_mul;
pub use crate::kernels::poly_norm::{
    poly_norm_forward as poly_norm, poly_norm_mul_forward as poly_norm_mul,
};
