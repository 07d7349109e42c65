//! A mixture-of-experts layer that trains, and candle-nn's kernels for inference.

pub use crate::api::compat::moe::*;
pub use crate::nn::moe::{Moe, MoeConfig, MoeOutput, moe};
