//! Vector code for the CPU, with the instruction set chosen at run time.
//!
//! Everything between a dispatch and its intrinsics must be `#[inline(always)]`, closures too:
//! a function that is not inlined is compiled without the chosen instruction set.

mod bypass;
mod dispatch;
mod lanes;
mod line;
mod map;
mod math;
mod row;
mod sets;
mod span;
mod tail;
mod threads;
mod widen;

use dispatch::{InstructionSet, apart_if_scalar, is_fallback};
pub(crate) use lanes::{Element, Lanes};
pub(crate) use line::{LineKernel, convert, on_line};
pub(crate) use macerator::Simd;
pub(crate) use map::{MapKernel, SumKernel, map, map_and_sum};
pub(crate) use math::Curve;
pub(crate) use row::{Row, inverse_sqrt};
pub(crate) use sets::{SetKernel, Sets, reduce_sets};
pub(crate) use span::Span;
pub(crate) use threads::{RowKernel, for_ranges, reduce_rows};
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
