//! The dtypes that kernels take, and that they compute in.

use candle_core::DType;

/// The dtype of arithmetic and of saved statistics.
pub(crate) fn compute_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 {
        DType::F64
    } else {
        DType::F32
    }
}

pub(crate) fn is_kernel_dtype(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}
