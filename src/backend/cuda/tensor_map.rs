//! Builds the `TensorMap`, TMA's descriptor, which cuda/tile/tma.cuh explains.

use std::mem::MaybeUninit;

use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys;

use super::{Address, Gpu, PACK_BYTES};

const BOX: u32 = 64;
const LOW_BITS: u32 = 34;

#[repr(C, align(128))]
#[derive(Clone, Copy)]
pub(crate) struct TensorMap {
    opaque: MaybeUninit<sys::CUtensorMap>,
    origin: Address,
}

impl Gpu<'_> {
    /// These maps' strides do not grow from axis to axis, as `cuda.h` asks. TMA does not need that, and no driver
    /// is known to check it, but one that did would get the kernels that do without.
    pub fn takes_tensor_maps(&self) -> Result<bool> {
        let origin = self.scratch(4 * super::ORIGIN_WORDS)?;
        Ok([8, 1 << 20]
            .into_iter()
            .all(|stride| self.tensor_map(stride, BOX, false, origin).is_ok()))
    }

    /// A tensor map for boxes of `rows` in half-precision matrices with this `stride`. An operand
    /// that is `read_along_rows` gets 256-byte L2 promotion.
    ///
    /// TMA reads `origin` for whatever it fills with zeros. So 256 bytes there must be allocated,
    /// and it is slow if a kernel writes them.
    pub fn tensor_map(
        &self,
        stride: usize,
        rows: u32,
        read_along_rows: bool,
        origin: Address,
    ) -> Result<TensorMap> {
        use sys::CUtensorMapL2promotion::{
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        };

        let promotion = if read_along_rows {
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B
        } else {
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B
        };
        let sizes = [
            BOX.into(),
            rows.into(),
            (1 << LOW_BITS) / PACK_BYTES as u64,
            1 << (64 - LOW_BITS),
        ];
        let byte_strides = [
            (2 * stride).max(PACK_BYTES) as u64,
            PACK_BYTES as u64,
            1 << LOW_BITS,
        ];
        let mut map = TensorMap {
            opaque: MaybeUninit::zeroed(),
            origin,
        };
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the arrays have the lengths that four axes need.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                map.opaque.as_mut_ptr(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                std::ptr::without_provenance_mut(origin as usize),
                sizes.as_ptr(),
                byte_strides.as_ptr(),
                [BOX, rows, 1, 1].as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                promotion,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()
        .w()?;
        Ok(map)
    }
}
