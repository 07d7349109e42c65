//! A second stream, for transfers that overlap candle's kernels.
//!
//! It is the driver's own: a second one of cudarc's would have it record events for every tensor.

use std::ptr;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaEvent, CudaStream, result, sys};
use candle_core::{Device, Result};

#[derive(Debug)]
pub(super) struct SideStream {
    pub device: Device,
    pub raw: sys::CUstream,
    main: Arc<CudaStream>,
}

// SAFETY: the driver's handles serve any thread.
unsafe impl Send for SideStream {}
// SAFETY: as above.
unsafe impl Sync for SideStream {}

/// The end of a transfer. When it is dropped, candle's stream waits for that.
pub(crate) struct Event(pub(super) Arc<CudaEvent>, Arc<CudaStream>);

impl Drop for Event {
    fn drop(&mut self) {
        self.1.context().record_err(self.1.wait(&self.0));
    }
}

impl SideStream {
    /// It has the highest priority, so that its kernels get the first SMs that come free.
    pub fn new(device: &Device) -> Result<Self> {
        let (main, mut raw) = (device.as_cuda_device()?.cuda_stream(), ptr::null_mut());
        main.context().bind_to_thread().w()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it fills the handle, and clamps the priority to the GPU's range.
        unsafe { sys::cuStreamCreateWithPriority(&mut raw, flags, i32::MIN) }
            .result()
            .w()?;
        Ok(Self {
            device: device.clone(),
            raw,
            main,
        })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.main.context()
    }

    /// Has `enqueue` add work, which starts after all that candle has launched so far.
    pub fn start(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Event> {
        let launched = self.main.record_event(None).w()?;
        // SAFETY: the stream and the event are live.
        unsafe { sys::cuStreamWaitEvent(self.raw, launched.cu_event(), 0) }
            .result()
            .w()?;
        enqueue()?;
        Ok(Event(Arc::new(self.record()?), self.main.clone()))
    }

    pub fn record(&self) -> Result<CudaEvent> {
        let event = self.context().new_event(None).w()?;
        // SAFETY: the stream and the event are live.
        unsafe { result::event::record(event.cu_event(), self.raw) }.w()?;
        Ok(event)
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // Nothing could be done about a failure here.
        _ = self.context().bind_to_thread();
        // SAFETY: nothing else has the stream.
        _ = unsafe { result::stream::destroy(self.raw) };
    }
}
