//! What every operator stands on. Only this module touches candle's storage and graph.

pub(crate) mod captures;
pub(crate) mod check;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod deferred;
mod fan_in;
pub(crate) mod floats;
pub(crate) mod graph;
pub(crate) mod host;
pub(crate) mod in_place;
pub(crate) mod mode;
pub(crate) mod node;
pub(crate) mod operands;
pub(crate) mod output;
pub(crate) mod route;
pub(crate) mod rows;
pub(crate) mod sets;
pub(crate) mod shortcut;
pub(crate) mod versions;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, even if another thread panicked while it held it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
fn test_devices() -> Vec<candle_core::Device> {
    vec![
        candle_core::Device::Cpu,
        #[cfg(feature = "cuda")]
        candle_core::Device::new_cuda(0).expect("the cuda feature needs a GPU"),
    ]
}
