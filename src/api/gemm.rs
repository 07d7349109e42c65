//! Matrix products for many groups of rows at once, with fused epilogues.
//!
//! [`ops::grouped_linear`](crate::ops::grouped_linear) is the differentiable form.

pub use crate::kernels::grouped_gemm::{
    GemmLayout, GroupedGemmOptions, GroupedGemmOutput, Groups, grouped_gemm,
};
