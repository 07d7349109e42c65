//! Control over the allocators behind candle's devices.

use candle_core::{Device, Result};

/// Lets a device keep freed memory for reuse. Call it once, before training.
///
/// By default CUDA hands freed memory back at every synchronisation, such as reading a loss, and
/// glibc as soon as a large tensor is dropped, so each training step pays to get it again. After
/// this call the process holds on to its peak use, which other processes then cannot have.
///
/// For the CPU it changes `malloc` for the whole process. It does nothing for Metal, or for the
/// CPU without glibc.
///
/// ```
/// # use candle_core::Device;
/// let device = Device::cuda_if_available(0)?;
/// candle_fused::retain_freed_memory(&device)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn retain_freed_memory(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => pool::set(device, pool::RELEASE_THRESHOLD, u64::MAX),
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        Device::Cpu => {
            // SAFETY: both only set malloc's policy. A refusal only costs speed.
            unsafe {
                libc::mallopt(libc::M_MMAP_MAX, 0);
                libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// The most bytes that tensors have taken at once on a CUDA GPU, like PyTorch's
/// `max_memory_allocated`. It counts all devices of this process on that GPU, and is `None` elsewhere.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// let device = Device::cuda_if_available(0)?;
/// drop(Tensor::zeros(1000, DType::F32, &device)?);
/// assert!(candle_fused::peak_memory(&device)?.is_none_or(|bytes| bytes >= 4000));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn peak_memory(device: &Device) -> Result<Option<usize>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => pool::peak(device),
        _ => Ok(None),
    }
}

/// Starts [`peak_memory`] again, from what is in use now.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// let device = Device::cuda_if_available(0)?;
/// drop(Tensor::zeros(1000, DType::F32, &device)?);
/// device.synchronize()?;
/// candle_fused::reset_peak_memory(&device)?;
/// assert!(candle_fused::peak_memory(&device)?.is_none_or(|bytes| bytes < 4000));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn reset_peak_memory(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => pool::set(device, pool::MOST_IN_USE, 0),
        _ => Ok(()),
    }
}

/// What [`driver_memory`] returns, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DriverMemory {
    /// All that is not free.
    pub used: usize,
    /// The GPU's size.
    pub total: usize,
}

/// A CUDA GPU's memory as `nvidia-smi` shows it now, and `None` elsewhere. Unlike [`peak_memory`] it
/// counts CUDA graphs, the context, what the allocator holds back, and other processes, so it decides
/// what fits. After [`retain_freed_memory`] it falls only when a graph is recorded.
///
/// ```
/// # use candle_core::Device;
/// let memory = candle_fused::driver_memory(&Device::cuda_if_available(0)?)?;
/// assert!(memory.is_none_or(|memory| memory.used < memory.total));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn driver_memory(device: &Device) -> Result<Option<DriverMemory>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => {
            use candle_core::cuda::WrapErr;
            let (free, total) = device.cuda_stream().context().mem_get_info().w()?;
            Ok(Some(DriverMemory {
                used: total - free,
                total,
            }))
        }
        _ => Ok(None),
    }
}

/// The driver's pool, from which candle allocates.
#[cfg(feature = "cuda")]
pub(super) mod pool {
    use candle_core::cuda::WrapErr;
    use candle_core::cuda::cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
    use candle_core::{CudaDevice, Result};

    pub const RELEASE_THRESHOLD: Attribute = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    pub const MOST_IN_USE: Attribute = Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH;
    const IN_USE: Attribute = Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;

    fn of(device: &CudaDevice) -> Result<Option<sys::CUmemoryPool>> {
        let (stream, mut pool) = (device.cuda_stream(), std::ptr::null_mut());
        let has_pools = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        if stream.context().attribute(has_pools).w()? == 0 {
            return Ok(None);
        }
        // SAFETY: it gets a pointer to a live handle.
        unsafe { sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()) }
            .result()
            .w()?;
        Ok(Some(pool))
    }

    /// Gives back what has been freed, and says whether the GPU has a pool.
    pub fn trim(device: &CudaDevice) -> Result<bool> {
        let Some(pool) = of(device)? else {
            return Ok(false);
        };
        device.cuda_stream().synchronize().w()?;
        // SAFETY: the pool is the GPU's own.
        unsafe { sys::cuMemPoolTrimTo(pool, 0) }
            .result()
            .w()
            .map(|()| true)
    }

    pub fn set(device: &CudaDevice, attribute: Attribute, mut value: u64) -> Result<()> {
        let Some(pool) = of(device)? else {
            return Ok(());
        };
        // SAFETY: this module's attributes are all u64.
        unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut value).cast()) }
            .result()
            .w()
    }

    fn get(device: &CudaDevice, attribute: Attribute) -> Result<Option<usize>> {
        let (Some(pool), mut value) = (of(device)?, 0u64) else {
            return Ok(None);
        };
        // SAFETY: as in `set`.
        unsafe { sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut value).cast()) }
            .result()
            .w()?;
        Ok(Some(value as usize))
    }

    /// A mark that has been reset stays zero until the next allocation.
    pub fn peak(device: &CudaDevice) -> Result<Option<usize>> {
        Ok(get(device, MOST_IN_USE)?.max(get(device, IN_USE)?))
    }
}
