//! Measures the GPU's memory pool.

use candle_core::{Device, Result};

/// The most GPU memory that `run` has in use, beyond what was in use before.
#[cfg(feature = "cuda")]
pub fn peak_bytes<T>(device: &Device, run: impl Fn() -> Result<T>) -> Result<Option<usize>> {
    use candle_core::cuda::WrapErr;
    use candle_core::cuda::cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};

    let gpu = device.as_cuda_device()?.cuda_stream().context().cu_device();
    let (mut pool, mut before, mut peak) = (std::ptr::null_mut(), 0u64, 0u64);
    device.synchronize()?;
    // SAFETY: the calls get pointers to live values of the types that the driver documents.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, gpu).result().w()?;
        sys::cuMemPoolGetAttribute(
            pool,
            Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
            (&raw mut before).cast(),
        )
        .result()
        .w()?;
        sys::cuMemPoolSetAttribute(
            pool,
            Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH,
            (&raw mut peak).cast(),
        )
        .result()
        .w()?;
        run()?;
        device.synchronize()?;
        sys::cuMemPoolGetAttribute(
            pool,
            Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH,
            (&raw mut peak).cast(),
        )
        .result()
        .w()?;
    }
    Ok(Some((peak - before) as usize))
}

#[cfg(not(feature = "cuda"))]
pub fn peak_bytes<T>(_: &Device, _: impl Fn() -> Result<T>) -> Result<Option<usize>> {
    Ok(None)
}
