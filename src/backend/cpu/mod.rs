//! Vector code for the CPU, with the instruction set chosen at run time.
//!
//! Everything between a dispatch and its intrinsics must be `#[inline(always)]`, closures too:
//! a function that is not inlined is compiled without the chosen instruction set.

#[cfg(patched)]
pub(crate) mod any;
pub(crate) mod buffers;
mod elementwise;
pub(crate) mod floats;
pub(crate) mod gemm;
mod instruction_set;
mod lanes;
mod math;
mod non_temporal;
mod row;
mod row_reduce;
mod slice;
mod span;
mod strided_reduce;
mod tail;
mod threads;
mod transpose;
mod widen;

pub(crate) use macerator::Simd;

pub(crate) use elementwise::{
    ElementwiseKernel, ElementwiseSumKernel, elementwise, elementwise_sum,
};
use instruction_set::{InstructionSet, is_fallback, is_scalar, primitive};
pub(crate) use lanes::{Element, Lanes};
pub(crate) use math::Curve;
pub(crate) use row::{Row, inverse_sqrt};
pub(crate) use row_reduce::{RowReduceKernel, row_reduce};
pub(crate) use slice::{SliceKernel, convert, convert_slice, lane_count, on_slice};
pub(crate) use span::Span;
pub(crate) use strided_reduce::{ReductionGroups, StridedReduceKernel, strided_reduce};
#[cfg(patched)]
pub(crate) use threads::try_for_ranges;
pub(crate) use threads::{Grain, for_ranges, parallel_consume, parallel_for, parallel_map};
pub(crate) use transpose::transpose;
pub(crate) use widen::widened;

/// A derive would ask that `S` be `Copy`, which macerator does not promise.
macro_rules! copy_for_any_simd {
    ($($type:ident),+) => {$(
        impl<S: Simd> Copy for $type<S> {}

        impl<S: Simd> Clone for $type<S> {
            #[inline(always)]
            fn clone(&self) -> Self {
                *self
            }
        }
    )+};
}
copy_for_any_simd!(Lanes, Row, Span);
