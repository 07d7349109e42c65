//! The public paths, which are candle-nn's. Nothing in the crate imports them.

pub mod activation;
pub mod attention;
pub mod backward;
mod compat;
pub mod cpu_flash_attention;
pub mod forward;
pub mod gemm;
pub mod loss;
pub mod moe;
pub mod ops;
pub mod rotary_emb;

/// The older path of [`attention::varlen`].
pub mod varlen_attention {
    pub use crate::api::attention::varlen::*;
}
