//! Threads that end while the GPU is still at their work.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::ops;

use crate::sampling::by_size;

#[test]
fn a_thread_that_ran_an_operator_waits_for_its_work() -> Result<()> {
    // Its own, because threads must not share a device's cuBLAS handle.
    let gpu = &Device::new_cuda(0)?;
    let stream = gpu.as_cuda_device()?.cuda_stream();
    let size = by_size([8192, 8192, 1024]);
    // Keeping the tensors comes first, because then a failure is not a deadlock.
    for frees_tensors in [false, true] {
        let work = || -> Result<_> {
            let mut tensors = vec![Tensor::ones((size, size), DType::F32, gpu)?];
            tensors.push(ops::relu(&tensors[0])?);
            for _ in 0..4 {
                tensors.push(tensors[0].matmul(&tensors[1])?);
            }
            if frees_tensors {
                tensors.clear();
            }
            Ok((stream.record_event(None).unwrap(), tensors))
        };
        let (end, _tensors) = std::thread::scope(|scope| scope.spawn(work).join().unwrap())?;
        assert!(end.is_complete());
    }
    Ok(())
}
