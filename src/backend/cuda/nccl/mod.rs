//! Collectives on NCCL, on a stream of their own.

mod communicator;

use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, PinnedHostSlice, sys as driver};
use candle_core::cuda::cudarc::nccl::sys::ncclRedOp_t::ncclSum;
use candle_core::cuda::cudarc::nccl::sys::{
    self, ncclComm_t, ncclDataType_t as Type, ncclResult_t,
};
use candle_core::{DType, Device, Result, Tensor, bail};

use super::side_stream::SideStream;
use super::{Address, Buffer, Gpu};
use crate::backend::collectives::{Collectives, InFlight, SLOT_BYTES, Slot, Transfer};
use crate::backend::lock;
use communicator::Communicator;

/// How long each of the two stages of closing may take.
const TIME_TO_CLOSE: Duration = Duration::from_secs(3);

pub(crate) struct Nccl {
    communicator: Arc<Communicator>,
    /// Its sender is dropped when the watchdog has aborted.
    watchdog: Mutex<Receiver<()>>,
    /// All ranks' slots, on the host and on the GPU. They are there from the start, so that a rank that has
    /// run out of memory can still say so.
    slots: Mutex<(PinnedHostSlice<u8>, Buffer)>,
    stream: SideStream,
    rank: usize,
    size: usize,
}

type Call = Box<dyn Fn(ncclComm_t) -> ncclResult_t>;

fn pointer(address: Address) -> *mut c_void {
    ptr::without_provenance_mut(address as usize)
}

fn bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

fn summed_type(tensor: &Tensor) -> Result<Type> {
    Ok(match tensor.dtype() {
        DType::F32 => Type::ncclFloat32,
        DType::F16 => Type::ncclFloat16,
        DType::BF16 => Type::ncclBfloat16,
        DType::I64 => Type::ncclInt64,
        other => bail!("no collective sums {}", other.as_str()),
    })
}

impl Nccl {
    /// Returns when all ranks have joined.
    pub fn connect(device: &Device, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        let stream = SideStream::new(device)?;
        let context = stream.context().clone();
        let slots = (
            // SAFETY: an exchange reads only what it has written.
            unsafe { context.alloc_pinned_with_flags(size * SLOT_BYTES, 0) }.w()?,
            Gpu::new(device, DType::F32)?.buffer(&[size * SLOT_BYTES], DType::U8)?,
        );
        device.synchronize()?;
        let communicator = Arc::new(Communicator::new(rank, size, timeout)?);
        let ((is_watching, watchdog), watched) = (mpsc::channel(), communicator.clone());
        thread::spawn(move || {
            watched.watch(&context);
            drop(is_watching);
        });
        let nccl = Self {
            communicator,
            watchdog: Mutex::new(watchdog),
            slots: Mutex::new(slots),
            stream,
            rank,
            size,
        };
        (nccl.communicator).run(timeout, |_| ncclResult_t::ncclInProgress)?;
        Ok(nccl)
    }

    fn call(&self, gpu: &Gpu, transfer: &Transfer) -> Result<Call> {
        let (stream, place) = (self.stream.raw.cast(), |tensor| {
            gpu.updated(tensor).map(pointer)
        });
        Ok(match transfer {
            Transfer::ReduceScatter { whole, part } => {
                let (from, to, count, kind) = (
                    place(whole)?,
                    place(part)?,
                    part.elem_count(),
                    summed_type(part)?,
                );
                assert_eq!(bytes(whole), bytes(part) * self.size);
                // SAFETY: the sizes agree, and `start` holds the tensors until the transfer has ended.
                Box::new(move |comm| unsafe {
                    sys::ncclReduceScatter(from, to, count, kind, ncclSum, comm, stream)
                })
            }
            Transfer::Reduce { from, to, root } => {
                assert_eq!(bytes(from), bytes(to));
                let (count, kind, root) = (from.elem_count(), summed_type(from)?, *root as i32);
                let (from, to) = (place(from)?, place(to)?);
                // SAFETY: as above.
                Box::new(move |comm| unsafe {
                    sys::ncclReduce(from, to, count, kind, ncclSum, root, comm, stream)
                })
            }
            Transfer::AllReduce(tensor) => {
                let (data, count, kind) =
                    (place(tensor)?, tensor.elem_count(), summed_type(tensor)?);
                // SAFETY: as above.
                Box::new(move |comm| unsafe {
                    sys::ncclAllReduce(data, data, count, kind, ncclSum, comm, stream)
                })
            }
            Transfer::AllGather(whole) => {
                self.all_gather(gpu.updated(whole)?, bytes(whole) / self.size)
            }
            Transfer::Broadcast { tensor, root } => {
                let (data, count, root) = (place(tensor)?, bytes(tensor), *root as i32);
                // SAFETY: as above.
                Box::new(move |comm| unsafe {
                    sys::ncclBroadcast(data, data, count, Type::ncclUint8, root, comm, stream)
                })
            }
        })
    }

    /// In place, with so many `bytes` from each rank.
    fn all_gather(&self, whole: Address, bytes: usize) -> Call {
        let (own, stream) = (
            whole + (self.rank * bytes) as Address,
            self.stream.raw.cast(),
        );
        // SAFETY: both callers have room for every rank's part, and hold it until the transfer has ended.
        Box::new(move |comm| unsafe {
            sys::ncclAllGather(
                pointer(own),
                pointer(whole),
                bytes,
                Type::ncclUint8,
                comm,
                stream,
            )
        })
    }
}

impl Collectives for Nccl {
    fn start(&self, transfers: Vec<Transfer>) -> Result<InFlight> {
        let gpu = Gpu::new(&self.stream.device, DType::F32)?;
        let calls = transfers.iter().map(|transfer| self.call(&gpu, transfer));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let end = self.stream.start(|| {
            (self.communicator).run_group(|comm| calls.iter().map(|call| call(comm)).collect())
        })?;
        self.communicator.expect(end.0.clone());
        // The event goes first, so that the tensors are freed after the transfers.
        Ok(Box::new((end, transfers)))
    }

    fn exchange(&self, own: &Slot, timeout: Duration) -> Result<Vec<Slot>> {
        self.stream.context().bind_to_thread().w()?;
        let (mut slots, stream) = (lock(&self.slots), self.stream.raw);
        let (on_gpu, on_host) = (slots.1.address, slots.0.as_mut_slice().w()?);
        on_host[..SLOT_BYTES].copy_from_slice(own);
        let (own_place, all) = (
            on_gpu + (self.rank * SLOT_BYTES) as Address,
            on_host.as_mut_ptr().cast(),
        );
        // SAFETY: both buffers have every rank's slot, and no copy outlasts a call that succeeds.
        unsafe { driver::cuMemcpyHtoDAsync_v2(own_place, all, SLOT_BYTES, stream) }
            .result()
            .w()?;
        self.communicator
            .run(timeout, self.all_gather(on_gpu, SLOT_BYTES))?;
        // SAFETY: as above.
        unsafe { driver::cuMemcpyDtoHAsync_v2(all, on_gpu, on_host.len(), stream) }
            .result()
            .w()?;
        let end = self.stream.record()?;
        self.communicator.wait_until(timeout, || is_over(&end))?;
        Ok(on_host.as_chunks().0.to_vec())
    }

    fn abort(&self) {
        self.communicator.fail("this rank has left".into());
    }
}

/// Unlike `is_complete`, it tells a fault on the GPU from work that still runs.
fn is_over(event: &CudaEvent) -> Result<bool> {
    // SAFETY: the event is live.
    match unsafe { driver::cuEventQuery(event.cu_event()) } {
        driver::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        code => code.result().w().map(|()| true),
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // This flushes what the other ranks still wait for.
        // SAFETY: the handle is live during the call.
        _ = (self.communicator).run(TIME_TO_CLOSE, |comm| unsafe { sys::ncclCommFinalize(comm) });
        self.abort();
        _ = lock(&self.watchdog).recv_timeout(TIME_TO_CLOSE);
    }
}
