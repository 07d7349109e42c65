//! A mixture-of-experts layer that trains.

mod config;
pub(crate) mod experts;
mod layer;

pub use config::MoeConfig;
pub use layer::{Moe, MoeOutput, moe};
