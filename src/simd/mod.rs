//! Vector code for the CPU, with the instruction set chosen at run time.
//!
//! Everything between a dispatch and its intrinsics must be `#[inline(always)]`, closures too:
//! a function that is not inlined is compiled without the chosen instruction set.

mod bypass;
mod lanes;
mod row;
mod threads;
mod widen;

use std::sync::LazyLock;

use candle_core::{Error, Result};
use macerator::{Arch, WithSimd};

pub(crate) use lanes::{Element, Lanes};
pub(crate) use macerator::Simd;
pub(crate) use row::{Row, Span, inverse_sqrt};
pub(crate) use threads::{RowKernel, reduce_rows};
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

const SETTING: &str = "CANDLE_FUSED_SIMD";

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
struct InstructionSet(Arch);

impl InstructionSet {
    /// The widest, unless the environment names another.
    fn chosen() -> Result<Self> {
        static CHOSEN: LazyLock<std::result::Result<Arch, String>> = LazyLock::new(|| {
            let name = std::env::var(SETTING).unwrap_or_default();
            if name.is_empty() {
                return Ok(Arch::detect());
            }
            let known = available();
            let found = known.iter().find(|(known, _)| *known == name);
            found.map(|(_, arch)| *arch).ok_or_else(|| {
                let names: Vec<_> = known.iter().map(|(name, _)| *name).collect();
                let names = names.join(", ");
                format!("{SETTING} must be one of {names} on this CPU, got {name}")
            })
        });
        CHOSEN.clone().map(Self).map_err(Error::Msg)
    }

    fn run<Op: WithSimd>(self, op: Op) -> Op::Output {
        // SAFETY: `chosen` only picks what the CPU has.
        unsafe { self.0.dispatch(op) }
    }
}

/// Each instruction set implies those before it, so the list ends at the detected one.
fn available() -> Vec<(&'static str, Arch)> {
    let mut sets = vec![
        ("scalar", Arch::Scalar),
        #[cfg(target_arch = "x86_64")]
        ("sse4", Arch::V2),
        #[cfg(target_arch = "x86_64")]
        ("avx2", Arch::V3),
        #[cfg(target_arch = "x86_64")]
        ("avx512", Arch::V4),
        #[cfg(target_arch = "aarch64")]
        ("neon", Arch::NeonFma),
    ];
    sets.retain(|(_, arch)| *arch as u8 <= Arch::detect() as u8);
    sets
}
