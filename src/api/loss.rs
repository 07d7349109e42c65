//! Losses: all of candle-nn's, fused.
//!
//! Targets are u8, u32 or i64. One of -100 or `u32::MAX` is ignored. Any other out of range is an
//! error, which on CUDA comes from [`check_indices`](crate::check_indices).

#[doc(no_inline)]
#[allow(unused_imports, reason = "for any loss that a later candle-nn adds")]
pub use candle_nn::loss::*;

pub use crate::kernels::cross_entropy::options::{CrossEntropyOptions, Reduction};
pub use crate::kernels::cross_entropy::{
    LinearCrossEntropySaved, cross_entropy, cross_entropy_with, linear_cross_entropy,
    linear_cross_entropy_with, nll,
};
pub use crate::kernels::elementwise_loss::{
    KlDivOptions, binary_cross_entropy_with_logit, huber, kl_div, kl_div_with, mse,
};
pub use crate::kernels::head_loss::options::{DivergenceOptions, LogProbOptions};
pub use crate::kernels::head_loss::{
    LogProbs, linear_divergence, linear_log_probs, linear_log_probs_with,
};
