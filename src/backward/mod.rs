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

mod activations;
mod attending;
mod indexing;
mod losses;
mod norms;
mod pointwise;
mod products;
mod rotations;
mod softmaxes;

pub use activations::{
    elu, hard_sigmoid, hard_swish, leaky_relu, log_sigmoid, mish, prelu, relu6, selu, softplus,
    squared_relu,
};
pub use attending::{attention, attention_qkv};
pub use indexing::{embedding, index_select};
pub use losses::{
    binary_cross_entropy_with_logit, cross_entropy, huber, linear_cross_entropy, mse,
};
pub use norms::{
    add_rms_norm, batch_norm, group_norm, layer_norm, poly_norm, poly_norm_mul, rms_norm,
    weight_norm,
};
pub use pointwise::{
    dropout, dropout_with_mask, gelu, gelu_erf, gelu_mul, relu, sigmoid, silu, silu_mul, swiglu,
    tanh, threshold,
};
pub use products::{grouped_linear, linear, lora_linear};
pub use rotations::{rope, rope_i, rope_thd};
pub use softmaxes::{log_softmax, softmax};
