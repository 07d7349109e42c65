//! The operators, a folder for each family.
//!
//! `mod.rs` has a family's public functions with their forward and backward passes, `op.rs` its
//! checks and dispatch, `reference.rs` its definition in plain candle ops, and `cpu.rs` and
//! `cuda.rs` its kernels.

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod channel_norm;
pub(crate) mod compare;
pub(crate) mod conv;
pub(crate) mod cross_entropy;
pub(crate) mod dropout;
pub(crate) mod elementwise_loss;
pub(crate) mod fp8;
#[cfg(hopper)]
pub(crate) mod gated_gemm;
#[cfg(patched)]
pub(crate) mod gather;
pub(crate) mod grouped_gemm;
pub(crate) mod grouped_linear;
pub(crate) mod head_loss;
pub(crate) mod index_select;
pub(crate) mod linear;
pub(crate) mod matmul;
pub(crate) mod nf4;
pub(crate) mod norm;
pub(crate) mod pack;
pub(crate) mod poly_norm;
pub(crate) mod pool;
pub(crate) mod prelu;
pub(crate) mod qk_norm;
#[cfg(patched)]
pub(crate) mod reduce;
pub(crate) mod rope;
pub(crate) mod routing;
pub(crate) mod softmax;
#[cfg(patched)]
pub(crate) mod strided;
