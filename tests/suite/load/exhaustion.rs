//! A GPU that runs out of memory in the middle of a step.

use candle_core::cuda::cudarc::driver::sys;
use candle_core::{DType, Device, Result, Tensor};
use candle_fused::Optimizer;

use super::model::Model;
use crate::environment::rerun;

/// Gives this process a small pool, so that the other tests keep their memory.
fn limit_memory(device: &Device, bytes: usize) -> Result<()> {
    let gpu = device.as_cuda_device()?.cuda_stream().context().cu_device();
    let (mut pool, mut properties) = (
        std::ptr::null_mut(),
        std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed(),
    );
    // SAFETY: zeros are valid for every field, and the driver gets pointers to live values.
    unsafe {
        let fields = properties.assume_init_mut();
        fields.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        fields.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        fields.maxSize = bytes;
        sys::cuMemPoolCreate(&mut pool, fields).result().unwrap();
        sys::cuDeviceSetMemPool(gpu, pool).result().unwrap();
    }
    candle_fused::retain_freed_memory(device)
}

#[test]
fn running_out_of_memory_is_an_error_that_loses_nothing() {
    rerun(&["load::exhaustion::a_step_can_be_taken_again"], &[]);
}

#[test]
#[ignore = "run by running_out_of_memory_is_an_error_that_loses_nothing"]
fn a_step_can_be_taken_again() -> Result<()> {
    const POOL: usize = 256 << 20;
    const PIECE: usize = 256 << 10;
    const BATCH: [usize; 2] = [4, 256];
    let device = &Device::new_cuda(0)?;
    limit_memory(device, POOL)?;
    let [expected, model] = [(); 2].map(|()| Model::new(2, 256, DType::BF16, device).unwrap());
    // Each has a batch waiting, which a failed step must neither lose nor add to.
    let [mut unbroken, mut optimizer] = [&expected, &model].map(|model| {
        let (mut optimizer, loss) = (model.optimizer().unwrap(), model.loss(1, [1, 8]).unwrap());
        optimizer
            .accumulate(&loss.backward().unwrap(), 1.0)
            .unwrap();
        optimizer
    });
    unbroken.step(&expected.loss(0, BATCH)?.backward()?)?;

    let piece = || Tensor::zeros(PIECE, DType::U8, device).ok();
    let mut ballast: Vec<_> = std::iter::from_fn(piece).take(2 * POOL / PIECE).collect();
    assert!(ballast.len() <= POOL / PIECE);
    // With a little more room each time, the forward pass fails, then the backward pass and the step.
    let mut failures = [0; 3];
    let mut kept = None;
    loop {
        let mut stage = 0;
        let mut attempt = || {
            if kept.is_none() {
                let loss = model.loss(0, BATCH)?;
                stage = 1;
                kept = Some(loss.backward()?);
                // Fills what the passes have freed.
                drop(loss);
                ballast.extend(std::iter::from_fn(piece));
            }
            stage = 2;
            optimizer.step(kept.as_ref().unwrap())
        };
        let Err(error) = attempt() else { break };
        assert!(error.to_string().contains("OUT_OF_MEMORY"), "{error}");
        failures[stage] += 1;
        ballast.pop().expect("the step never fits");
    }
    assert!(!failures.contains(&0), "{failures:?}");
    drop(ballast);
    assert_eq!(optimizer.last_step()?, unbroken.last_step()?);
    assert!(optimizer.steps() == 1 && model.values() == expected.values());
    Ok(())
}
