//! What calls allocate, and what devices keep.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use candle_core::{Device, Tensor};
use rayon::ThreadPoolBuilder;

use crate::harness::Case;
use crate::records::{KERNELS, Saved};
use crate::support::{KERNEL_DTYPES, random};

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn packed_and_transposed_inputs_are_not_copied() {
    const DIMS: [usize; 4] = [2, 4, 128, 256];
    let one_thread = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    for (operator, dtype) in KERNELS
        .iter()
        .flat_map(|op| KERNEL_DTYPES.map(|dtype| (op, dtype)))
    {
        let mut case = Case::new(operator, &DIMS, dtype, &Device::Cpu);
        // The keys of a packed `[batch, sequence, heads, qkv]`, with heads brought forward.
        let packed = random(0, (2, 128, 4, 3 * 256), dtype, &Device::Cpu);
        case.arguments[0] = packed.narrow(3, 256, 256).unwrap().transpose(1, 2).unwrap();
        let input_bytes = case.arguments[0].elem_count() * dtype.size_in_bytes();

        one_thread.install(|| {
            let before = ALLOCATED.get();
            let (outputs, stats) = (operator.forward)(&case.arguments).unwrap();
            let saved = Saved {
                arguments: &case.arguments,
                outputs: &outputs,
                stats: &stats,
                dys: &case.dys,
            };
            let gradients = (operator.backward)(saved, &case.everything()).unwrap();
            let allocated = ALLOCATED.get() - before;

            let mut results: Vec<&Tensor> =
                outputs.iter().chain(gradients.iter().flatten()).collect();
            results.dedup_by_key(|t| t.id());
            let needed: usize = results
                .iter()
                .map(|t| t.elem_count() * dtype.size_in_bytes())
                .sum();
            let scratch = allocated - needed;
            assert!(
                scratch < input_bytes / 4,
                "{}: {scratch} bytes",
                operator.name
            );
        });
    }
}

#[cfg(feature = "cuda")]
#[test]
fn the_gpu_keeps_freed_memory_on_request() -> candle_core::Result<()> {
    use candle_core::cuda::cudarc::driver::sys;

    let device = Device::new_cuda(0)?;
    candle_fused::retain_freed_memory(&device)?;
    let gpu = device.as_cuda_device()?.cuda_stream().context().cu_device();
    let (mut pool, mut threshold) = (std::ptr::null_mut(), 0u64);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: both calls get pointers to live values of the types that the driver documents.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, gpu).result().unwrap();
        sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut threshold).cast())
            .result()
            .unwrap();
    }
    assert_eq!(threshold, u64::MAX);
    Ok(())
}
