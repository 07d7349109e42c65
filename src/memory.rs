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
pub fn retain_freed_memory(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => raise_release_threshold(device),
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

#[cfg(feature = "cuda")]
fn raise_release_threshold(device: &candle_core::CudaDevice) -> Result<()> {
    use candle_core::cuda::WrapErr;
    use candle_core::cuda::cudarc::driver::sys;

    let stream = device.cuda_stream();
    let context = stream.context();
    let has_pools = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    if context.attribute(has_pools).w()? == 0 {
        return Ok(());
    }
    let (mut pool, mut threshold) = (std::ptr::null_mut(), u64::MAX);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: both calls get pointers to live values of the types that the driver documents.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, context.cu_device())
            .result()
            .w()?;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast())
            .result()
            .w()
    }
}
