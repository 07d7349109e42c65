//! Measures the GPU's memory pool.

use candle_core::{Device, Result};
use candle_fused::{peak_memory, reset_peak_memory};

/// The most GPU memory that `run` has in use, beyond what was in use before.
pub fn peak_bytes<T>(device: &Device, run: impl Fn() -> Result<T>) -> Result<Option<usize>> {
    device.synchronize()?;
    reset_peak_memory(device)?;
    let Some(before) = peak_memory(device)? else {
        return Ok(None);
    };
    run()?;
    device.synchronize()?;
    Ok(peak_memory(device)?.map(|peak| peak - before))
}
