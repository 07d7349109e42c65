//! The kernels' code, and a compile-time check of the host-to-kernel ABI.
//!
//! Every kernel takes two arguments, which `#[repr(C)]` structs mirror by hand. build.rs reads their
//! sizes from the PTX, and [`ptx_module`] compares them with the mirrors'.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaModule};
use candle_core::cuda::cudarc::nvrtc::Ptx;

use crate::backend::lock;

/// One `.cu` file, by dtype.
pub(crate) struct PtxModule {
    pub f32: Fatbin,
    pub f16: Fatbin,
    pub bf16: Fatbin,
}

/// Machine code for the build's capability, and PTX that the driver compiles for a later one.
pub(crate) struct Fatbin {
    pub name: &'static str,
    pub bytes: &'static [u8],
}

impl Fatbin {
    /// It stays loaded, for all devices on that GPU. candle's own cache takes PTX alone.
    pub fn load(&self, context: &Arc<CudaContext>) -> Result<Arc<CudaModule>> {
        static LOADED: Mutex<BTreeMap<(usize, &str), Arc<CudaModule>>> =
            Mutex::new(BTreeMap::new());
        let key = (context.cu_ctx().addr(), self.name);
        if let Some(module) = lock(&LOADED).get(&key) {
            return Ok(module.clone());
        }
        // Loading may wait for the GPU, so other threads' launches must not wait for the lock meanwhile.
        let module = context
            .load_module(Ptx::from_binary(self.bytes.to_vec()))
            .w()?;
        Ok(lock(&LOADED).entry(key).or_insert(module).clone())
    }
}

/// A name, and the sizes in bytes of two arguments. A struct that kernels reach through a pointer
/// has its own size, and 0.
pub(crate) type Signature = (&'static str, [usize; 2]);

/// Includes the code of a `.cu` file, and states what the host passes to its kernels.
///
/// Each kernel belongs to the first rule whose text is part of its name. Compilation fails for one
/// that has no rule, or whose arguments differ in size from its rule's types.
macro_rules! ptx_module {
    ($file:literal $(in $only:literal)?, { $($part:literal => ($first:ty, $second:ty)),+ $(,)? }) => {{
        const RULES: &[$crate::backend::cuda::ptx::Signature] =
            &[$(($part, [size_of::<$first>(), size_of::<$second>()])),+];
        const _: () = {
            let kernels = include!(concat!(env!("OUT_DIR"), "/abi/", $file, ".rs"));
            if let Some(kernel) = $crate::backend::cuda::ptx::first_mismatch(kernels, RULES) {
                // A constant's panic can show one string, so that is the kernel's name.
                panic!("{}", kernel);
            }
        };
        $crate::backend::cuda::PtxModule {
            f32: ptx_module!(@include $file, $($only,)? "f32"),
            f16: ptx_module!(@include $file, $($only,)? "f16"),
            bf16: ptx_module!(@include $file, $($only,)? "bf16"),
        }
    }};
    (@include $file:literal, $dtype:literal $(, $unused:literal)?) => {
        $crate::backend::cuda::ptx::Fatbin {
            name: concat!($dtype, "/", $file),
            bytes: include_bytes!(concat!(env!("OUT_DIR"), "/", $dtype, "/", $file, ".fatbin")),
        }
    };
}
pub(crate) use ptx_module;

/// The first of the `kernels` that has no rule, or that its rule gives other sizes.
pub(crate) const fn first_mismatch(
    mut kernels: &[Signature],
    rules: &[Signature],
) -> Option<&'static str> {
    while let [(name, sizes), later @ ..] = kernels {
        match sizes_for(name, rules) {
            Some([first, second]) if first == sizes[0] && second == sizes[1] => kernels = later,
            _ => return Some(name),
        }
    }
    None
}

const fn sizes_for(kernel: &str, mut rules: &[Signature]) -> Option<[usize; 2]> {
    while let [(part, sizes), later @ ..] = rules {
        if contains(kernel.as_bytes(), part.as_bytes()) {
            return Some(*sizes);
        }
        rules = later;
    }
    None
}

/// `str::contains` is not available in constants.
const fn contains(text: &[u8], part: &[u8]) -> bool {
    let mut matched = 0;
    while matched < part.len() && matched < text.len() && text[matched] == part[matched] {
        matched += 1;
    }
    match text {
        _ if matched == part.len() => true,
        [_, rest @ ..] => contains(rest, part),
        [] => false,
    }
}

// The check itself is checked wherever it is compiled, since no test runs without a GPU.
const _: () = {
    let rules: &[Signature] = &[("forward", [8, 4]), ("ward", [16, 4])];
    assert!(first_mismatch(&[("norm_forward", [8, 4]), ("backward", [16, 4])], rules).is_none());
    assert!(first_mismatch(&[("forward", [8, 4]), ("forward", [16, 4])], rules).is_some());
    assert!(first_mismatch(&[("forward", [8, 8])], rules).is_some());
    assert!(first_mismatch(&[("war", [8, 4])], rules).is_some());
};
