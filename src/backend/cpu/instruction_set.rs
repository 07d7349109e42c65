//! Chooses the instruction set, and enters code that is compiled for it.

use std::marker::PhantomData;
use std::sync::LazyLock;

use candle_core::{Error, Result};
use macerator::{Arch, Simd, WithSimd};

/// Whether `S` is only there for CPUs without a modern one: scalar code, or SSE. Inlining everything
/// into those, twice over for tails, would be most of this crate's compile time.
pub(super) const fn is_fallback<S: Simd>() -> bool {
    size_of::<S::Register>() < if cfg!(target_arch = "x86_64") { 32 } else { 16 }
}

pub(super) const fn is_scalar<S: Simd>() -> bool {
    size_of::<S::Register>() < 16
}

/// Runs `step` in a function of its own, which has the target features of `S`.
///
/// LLVM optimises that function once and then inlines the few instructions that are left, whereas
/// `#[inline(always)]` pastes the unoptimised code into every kernel. So `step` must be a few
/// instructions, or handle a row's tail. Scalar code calls it instead; see [`is_fallback`].
#[inline(always)]
pub(super) fn primitive<S: Simd, R>(step: impl FnOnce() -> R) -> R {
    #[inline(never)]
    fn scalar<R>(step: impl FnOnce() -> R) -> R {
        step()
    }
    if const { is_scalar::<S>() } {
        return scalar(step);
    }
    #[cfg(target_arch = "x86_64")]
    // SAFETY: registers of these sizes are only chosen on a CPU with these features.
    unsafe {
        if const { size_of::<S::Register>() == 64 } {
            primitives::avx512(step)
        } else if const { size_of::<S::Register>() == 32 } {
            primitives::avx2(step)
        } else {
            primitives::sse4(step)
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    step()
}

/// Their features are those of [`EntryPoints`], or they could not be inlined there.
#[cfg(target_arch = "x86_64")]
mod primitives {
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")]
    pub fn avx512<R>(step: impl FnOnce() -> R) -> R {
        step()
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt")]
    pub fn avx2<R>(step: impl FnOnce() -> R) -> R {
        step()
    }

    #[inline]
    #[target_feature(enable = "sse4.2,popcnt")]
    pub fn sse4<R>(step: impl FnOnce() -> R) -> R {
        step()
    }
}

const SETTING: &str = "CANDLE_FUSED_SIMD";

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(super) struct InstructionSet(Arch);

impl InstructionSet {
    /// The widest, unless the environment names another.
    pub fn chosen() -> Result<Self> {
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

    /// Whether the environment names none, so that instructions beyond these sets may be used too.
    #[cfg(target_arch = "x86_64")]
    pub fn is_detected() -> bool {
        std::env::var_os(SETTING).is_none_or(|name| name.is_empty())
    }

    /// Runs `op`, which belongs to `Kernel`.
    pub fn run<Kernel, Op: WithSimd>(self, op: Op) -> Op::Output {
        // SAFETY: `chosen` only picks what the CPU has.
        unsafe { self.0.dispatch(Homed::<Kernel, Op>(op, PhantomData)) }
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

struct Homed<Kernel, Op>(Op, PhantomData<Kernel>);

impl<Kernel, Op: WithSimd> WithSimd for Homed<Kernel, Op> {
    type Output = Op::Output;

    #[inline(always)]
    fn with_simd<S: Simd>(self) -> Op::Output {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: macerator has found these features, which are its own for such registers.
        unsafe {
            if const { size_of::<S::Register>() == 64 } {
                Kernel::avx512::<S, Op>(self.0)
            } else if const { size_of::<S::Register>() == 32 } {
                Kernel::avx2::<S, Op>(self.0)
            } else if const { size_of::<S::Register>() == 16 } {
                Kernel::sse4::<S, Op>(self.0)
            } else {
                Kernel::scalar::<S, Op>(self.0)
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        self.0.with_simd::<S>()
    }
}

/// rustc compiles a trait's method with the module of `Self`, and modules in parallel. Inlined into
/// macerator's entry points instead, every kernel would be compiled on one thread.
#[cfg(target_arch = "x86_64")]
trait EntryPoints {
    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")]
    unsafe fn avx512<S: Simd, Op: WithSimd>(op: Op) -> Op::Output {
        op.with_simd::<S>()
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt")]
    unsafe fn avx2<S: Simd, Op: WithSimd>(op: Op) -> Op::Output {
        op.with_simd::<S>()
    }

    #[inline(never)]
    #[target_feature(enable = "sse4.2,popcnt")]
    unsafe fn sse4<S: Simd, Op: WithSimd>(op: Op) -> Op::Output {
        op.with_simd::<S>()
    }

    #[inline(never)]
    fn scalar<S: Simd, Op: WithSimd>(op: Op) -> Op::Output {
        op.with_simd::<S>()
    }
}

#[cfg(target_arch = "x86_64")]
impl<Kernel> EntryPoints for Kernel {}
