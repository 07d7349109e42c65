//! Control over the device's memory pool.

use candle_core::{Device, Result};

/// Lets a CUDA device keep freed memory for reuse. Does nothing on other devices.
///
/// By default the driver hands freed memory back at every synchronisation, such as reading a loss,
/// and each training step pays to get it again. After this call the process holds on to its peak
/// use, which other processes then cannot have.
pub fn retain_freed_memory(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => raise_release_threshold(device),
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
