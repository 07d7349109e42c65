//! Makes a thread wait for its GPU work before it ends.
//!
//! candle gives each thread a stream of its own, and frees memory on it. NVIDIA's driver 580
//! deadlocks if the thread ends while such a free is queued behind unfinished work.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use candle_core::cuda::cudarc::driver::CudaStream;

/// `CU_STREAM_PER_THREAD`, which cudarc does not name.
const PER_THREAD_STREAM: usize = 2;

/// Weak, so that a dropped device is still released.
struct UsedStreams(RefCell<Vec<Weak<CudaStream>>>);

thread_local! {
    /// Rust drops it before the driver cleans up after the thread.
    static USED: UsedStreams = const { UsedStreams(RefCell::new(Vec::new())) };
}

impl Drop for UsedStreams {
    fn drop(&mut self) {
        for stream in self.0.get_mut().iter().filter_map(Weak::upgrade) {
            // cudarc returns it from the device's next call.
            stream.context().record_err(stream.synchronize());
        }
    }
}

pub(super) fn finish_before_thread_ends(stream: &Arc<CudaStream>) {
    if stream.cu_stream().addr() != PER_THREAD_STREAM {
        return;
    }
    // It fails only in another thread-local's destructor, when nothing more can be registered.
    let _ = USED.try_with(|UsedStreams(used)| {
        let mut used = used.borrow_mut();
        if !used
            .iter()
            .any(|known| known.as_ptr() == Arc::as_ptr(stream))
        {
            used.retain(|known| known.strong_count() > 0);
            used.push(Arc::downgrade(stream));
        }
    });
}
