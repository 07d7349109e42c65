//! Storage, layouts, random numbers and kernel launches on each device. Only this layer touches
//! candle's storage.

pub(crate) mod check;
pub(crate) mod clock;
pub mod collectives;
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod dtype;
pub(crate) mod fp8;
pub(crate) mod in_place;
pub(crate) mod index_error;
pub(crate) mod memory;
pub(crate) mod offload;
pub(crate) mod operands;
pub(crate) mod output;
pub(crate) mod reduction;
pub(crate) mod rng;
pub(crate) mod rows;
pub(crate) mod task_local;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, even if another thread panicked while it held it.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
pub(crate) fn test_devices() -> Vec<candle_core::Device> {
    vec![
        candle_core::Device::Cpu,
        #[cfg(feature = "cuda")]
        candle_core::Device::new_cuda(0).expect("the cuda feature needs a GPU"),
    ]
}
