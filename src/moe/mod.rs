//! A mixture-of-experts layer that trains, and candle-nn's kernels for inference.

mod config;
mod experts;
mod inference;
mod layer;
mod routing;

pub use config::MoeConfig;
pub use inference::*;
pub use layer::{Moe, MoeOutput, moe};
