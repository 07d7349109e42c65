//! Copies to and from pinned host memory, on a stream of their own.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{result, sys};
use candle_core::{DType, Device, Error, Result, Shape, Tensor};

use super::Gpu;
use super::side_stream::{Event, SideStream};
use crate::backend::lock;

#[derive(Debug)]
struct Pinned {
    data: *mut c_void,
    bytes: usize,
}

/// All copies go in order on it, so a buffer can be used again as soon as its last copy has been started.
#[derive(Debug)]
pub(crate) struct CopyStream {
    stream: SideStream,
    unused: Mutex<Vec<Pinned>>,
}

// SAFETY: the host never touches the pinned memory.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

pub(crate) struct HostCopy {
    stream: Arc<CopyStream>,
    buffer: Option<Pinned>,
    shape: Shape,
    dtype: DType,
}

impl CopyStream {
    /// The one in `slot`, or a new one if that is for another device.
    pub fn for_device(slot: &mut Option<Arc<Self>>, device: &Device) -> Result<Arc<Self>> {
        if let Some(known) = slot
            .as_ref()
            .filter(|known| known.stream.device.same_device(device))
        {
            return Ok(known.clone());
        }
        let new = Self {
            stream: SideStream::new(device)?,
            unused: Mutex::default(),
        };
        Ok(slot.insert(Arc::new(new)).clone())
    }

    /// `tensor` is contiguous and not empty, and must outlive the event.
    pub fn store(self: Arc<Self>, tensor: &Tensor) -> Result<(HostCopy, Event)> {
        let (gpu, bytes) = (
            Gpu::of(tensor)?,
            tensor.elem_count() * tensor.dtype().size_in_bytes(),
        );
        let (from, buffer) = (gpu.address(tensor)?, self.buffer(&gpu, bytes)?);
        let to = buffer.data;
        let copy = HostCopy {
            stream: self,
            buffer: Some(buffer),
            shape: tensor.shape().clone(),
            dtype: tensor.dtype(),
        };
        // SAFETY: both have so many bytes.
        let copied = copy
            .stream
            .start(|stream| unsafe { sys::cuMemcpyDtoHAsync_v2(to, from, bytes, stream) })?;
        Ok((copy, copied))
    }

    /// Unused buffers that are too small are freed, so that batches of many sizes do not pile them up.
    fn buffer(&self, gpu: &Gpu, bytes: usize) -> Result<Pinned> {
        gpu.stream.context().bind_to_thread().w()?;
        while let Some(buffer) = lock(&self.unused).pop() {
            if buffer.bytes >= bytes {
                return Ok(buffer);
            }
            self.free(&buffer)?;
        }
        // SAFETY: only copies read the memory, and only what one has written.
        let data = unsafe { result::malloc_host(bytes, 0) }.map_err(|_| {
            Error::msg(format!(
                "offloading: the host cannot pin another {bytes} bytes"
            ))
        })?;
        Ok(Pinned { data, bytes })
    }

    fn free(&self, buffer: &Pinned) -> Result<()> {
        // SAFETY: the stream is live, and once it is idle nothing uses the buffer.
        unsafe {
            result::stream::synchronize(self.stream.raw)
                .and_then(|()| result::free_host(buffer.data))
        }
        .w()
    }

    fn start(&self, copy: impl FnOnce(sys::CUstream) -> sys::CUresult) -> Result<Event> {
        self.stream.start(|| copy(self.stream.raw).result().w())
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        // Nothing could be done about a failure here.
        _ = self.stream.context().bind_to_thread();
        lock(&self.unused)
            .iter()
            .for_each(|buffer| _ = self.free(buffer));
    }
}

impl HostCopy {
    /// The tensor must outlive the event, and has its values after that.
    pub fn fetch(&self) -> Result<(Tensor, Event)> {
        let gpu = Gpu::new(&self.stream.stream.device, self.dtype)?;
        let (buffer, bytes) = (
            gpu.buffer(self.shape.dims(), self.dtype)?,
            self.shape.elem_count() * self.dtype.size_in_bytes(),
        );
        let (to, from) = (
            buffer.address,
            self.buffer
                .as_ref()
                .expect("it is there until the drop")
                .data,
        );
        let tensor = buffer.finish()?.into_tensor();
        // SAFETY: both have so many bytes.
        let copied = self
            .stream
            .start(|stream| unsafe { sys::cuMemcpyHtoDAsync_v2(to, from, bytes, stream) })?;
        Ok((tensor, copied))
    }
}

impl Drop for HostCopy {
    fn drop(&mut self) {
        lock(&self.stream.unused).extend(self.buffer.take());
    }
}
