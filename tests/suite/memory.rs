//! What calls allocate, and what devices keep.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use candle_core::{Device, Tensor};
use candle_fused::loss;
use rayon::ThreadPoolBuilder;
use testkit::records::{self, Saved};

use crate::harness::Case;
use crate::support::{KERNEL_DTYPES, random, variable};

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
    static FREED: Cell<usize> = const { Cell::new(0) };
    static LARGEST: Cell<usize> = const { Cell::new(0) };
    /// The most of `live_bytes`, as a signed number.
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

fn count(layout: Layout) {
    ALLOCATED.set(ALLOCATED.get() + layout.size());
    LARGEST.set(LARGEST.get().max(layout.size()));
    PEAK.set(PEAK.get().max(live_bytes() as isize));
}

/// What this thread has allocated and not freed, modulo 2^64.
pub fn live_bytes() -> usize {
    ALLOCATED.get().wrapping_sub(FREED.get())
}

/// The result of `run`, and the most that it has allocated at once on this thread.
pub fn with_peak_bytes<R>(run: impl FnOnce() -> R) -> (R, usize) {
    let before = live_bytes();
    PEAK.set(before as isize);
    (run(), (PEAK.get() as usize).wrapping_sub(before))
}

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: as for the impl.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: as for the impl.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + layout.size());
        // SAFETY: as for the impl.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn packed_and_transposed_inputs_are_not_copied() {
    const DIMS: [usize; 4] = [2, 4, 128, 256];
    let one_thread = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    for (operator, dtype) in
        records::kernels().flat_map(|op| KERNEL_DTYPES.map(|dtype| (op, dtype)))
    {
        let mut case = Case::new(operator, &DIMS, dtype, &Device::Cpu);
        // The keys of a packed `[batch, sequence, heads, qkv]`, with heads brought forward.
        let width = case.arguments[0].dims()[3];
        let packed = random(0, (2, 128, 4, 3 * width), dtype, &Device::Cpu);
        case.arguments[0] = packed
            .narrow(3, width, width)
            .unwrap()
            .transpose(1, 2)
            .unwrap();
        let is_prelu = operator.name == "prelu";
        if is_prelu
            || !operator.by_rows && (operator.forward.is_some() || operator.name == "embedding")
        {
            // These take whole planes as rows, so theirs is a slice of a tensor with more channels.
            let axis = usize::from(is_prelu || operator.axes == 2 && operator.forward.is_some());
            let twice = Tensor::cat(&[&case.arguments[0]; 2], axis)
                .unwrap()
                .contiguous()
                .unwrap();
            case.arguments[0] = twice.narrow(axis, 1, DIMS[axis]).unwrap();
        }
        let arguments = case.with_constants(&case.arguments);
        let input_bytes = case.arguments[0].elem_count() * dtype.size_in_bytes();

        one_thread.install(|| {
            let before = ALLOCATED.get();
            let (outputs, stats) = operator.run_forward(&arguments).unwrap();
            let saved = Saved {
                arguments: &arguments,
                outputs: &outputs,
                stats: stats.as_ref(),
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

#[test]
fn the_graph_saves_nothing_of_the_inputs_size() {
    let one_thread = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    for operator in records::kernels() {
        let case = Case::new(
            operator,
            &[8, 16, 2048],
            candle_core::DType::F32,
            &Device::Cpu,
        );
        let leaves: Vec<_> = case.arguments.iter().map(variable).collect();
        one_thread.install(|| {
            let before = ALLOCATED.get();
            let outputs = case.apply(&leaves).unwrap();
            let elements = outputs[0].elem_count();
            let saved = ALLOCATED.get() - before - outputs.len() * elements * size_of::<f32>();
            // Less than a mask of bits would take.
            assert!(saved < elements / 8, "{}: {saved} bytes", operator.name);
        });
    }
}

#[test]
fn convolutions_and_pooling_keep_nothing_and_unfold_by_tiles() {
    let one_thread = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    for operator in records::images::ALL {
        let case = Case::new(
            operator,
            &[16, 16, 2304],
            candle_core::DType::F32,
            &Device::Cpu,
        );
        let leaves: Vec<_> = case.arguments.iter().map(variable).collect();
        let bytes = |tensor: &Tensor| tensor.elem_count() * size_of::<f32>();
        one_thread.install(|| {
            // The GEMM library keeps a buffer from its first call on.
            drop(case.apply(&leaves));
            let before = live_bytes();
            let (y, peak) = with_peak_bytes(|| case.apply(&leaves).unwrap().remove(0));
            let kept = live_bytes().wrapping_sub(before) - bytes(&y);
            let scratch = peak - bytes(&y);
            assert!(kept < 8 << 10, "{} keeps {kept} bytes", operator.name);
            assert!(
                scratch < bytes(&leaves[0]) / 2,
                "{} takes {scratch} bytes",
                operator.name
            );
        });
    }
}

#[test]
fn losses_keep_no_probabilities_and_no_whole_logits() -> candle_core::Result<()> {
    const ROWS: usize = 2048;
    const WORDS: usize = 32_768;
    let draw =
        |dims: [usize; 2]| variable(&random(0, &dims, candle_core::DType::F32, &Device::Cpu));
    let (logits, hidden, weight) = (draw([ROWS, 512]), draw([ROWS, 8]), draw([WORDS, 8]));
    let targets = Tensor::zeros(ROWS, candle_core::DType::U32, &Device::Cpu)?;
    ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap()
        .install(|| {
            let before = ALLOCATED.get();
            let _loss = loss::cross_entropy(&logits, &targets)?;
            assert!(ALLOCATED.get() - before < 64 * ROWS);
            loss::linear_cross_entropy(&hidden, &weight, &targets)?.backward()?;
            assert_eq!(LARGEST.get(), ROWS / 2 * WORDS * size_of::<f32>());
            Ok(())
        })
}

#[test]
fn attention_stores_no_scores() -> candle_core::Result<()> {
    const TOKENS: usize = 8192;
    let leaf = variable(&random(
        0,
        (1, TOKENS, 1, 8),
        candle_core::DType::F32,
        &Device::Cpu,
    ));
    ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap()
        .install(|| {
            candle_fused::ops::attention(&leaf, &leaf, &leaf, 0.3, true)?.backward()?;
            // `gemm` takes a buffer the size of the L2 cache.
            assert!(
                LARGEST.get() < TOKENS * TOKENS / 4,
                "{} bytes",
                LARGEST.get()
            );
            Ok(())
        })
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

#[test]
fn sublayers_keep_little_and_free_it_in_the_backward_pass() -> candle_core::Result<()> {
    use crate::sublayer::case::{Case, LLAMA, Spec};

    const TOKENS: usize = 512;
    /// A layer's nodes take this at most. Its smallest packed weight would take 24 KiB.
    const GRAPH_BYTES: usize = 16 << 10;
    let (dtype, hidden, queries, keys, inner) = (candle_core::DType::F32, 48, 64, 32, 72);
    // Each norm has one for a token, and so has each head.
    let statistics = 2 + LLAMA.heads[0];
    let one_thread = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    for (checkpointing, whole_layers) in [(false, false), (true, false), (true, true)] {
        // The bytes that a layer holds after each of the two passes.
        let held = |tokens: usize| {
            let spec = Spec {
                dims: [1, tokens, hidden],
                checkpointing,
                ..LLAMA
            };
            let case = Case::new(spec, dtype, dtype, &Device::Cpu);
            one_thread.install(|| {
                // `gemm` keeps the buffer of its first call.
                case.stacked()?.backward()?;
                let before = live_bytes();
                let per_layer = || live_bytes().wrapping_sub(before) / spec.layers;
                let mut stack = case.stack();
                stack.set_layer_checkpointing(whole_layers);
                let y = stack.forward(case.x(), &case.sequences())?;
                drop(stack);
                let after_forward = per_layer();
                y.backward()?;
                candle_core::Result::Ok([after_forward, per_layer()])
            })
        };
        let (short, long) = (held(TOKENS)?, held(2 * TOKENS)?);
        let inside = 2 * (queries + keys + inner) * usize::from(!checkpointing);
        let inputs = if whole_layers { hidden } else { 2 * hidden };
        for (pass, least) in [inputs + inside, inputs].into_iter().enumerate() {
            let for_tokens = long[pass] - short[pass];
            let (per_token, graph) = (for_tokens / (4 * TOKENS), short[pass] - for_tokens);
            assert!(
                (least..=least + statistics).contains(&per_token),
                "{per_token}, not {least}"
            );
            assert!(graph < GRAPH_BYTES, "the graph takes {graph} bytes");
        }
    }
    Ok(())
}

/// Alone, because all threads share the GPU's pool.
#[test]
fn peak_memory() {
    crate::environment::rerun(&["memory::counts_tensors_on_a_gpu"], &[]);
    crate::environment::rerun(&["memory::offloading_and_chunks_lower_the_peak"], &[]);
}

#[test]
#[ignore = "run by peak_memory"]
fn offloading_and_chunks_lower_the_peak() -> candle_core::Result<()> {
    use crate::sublayer::case::{Case, LLAMA, Spec};

    let spec = Spec {
        layers: 12,
        dims: [8, 1024, 64],
        inner: 1024,
        trained: &["x"],
        ..LLAMA
    };
    let (dtype, stream) = (candle_core::DType::F32, 4 * 8 * 1024 * 64);
    for device in crate::support::gpus() {
        let case = Case::new(spec, dtype, dtype, device);
        let peak = |offloads, chunk| {
            let stack = crate::sublayer::keeping::in_chunks(&case, chunk, offloads);
            device.synchronize()?;
            candle_fused::reset_peak_memory(device)?;
            candle_fused::gradients(&stack.forward(case.x(), &case.sequences())?)?;
            let (tensors, driver) = (
                candle_fused::peak_memory(device)?,
                candle_fused::driver_memory(device)?,
            );
            assert!(driver.unwrap().used > tensors.unwrap());
            candle_core::Result::Ok(tensors.unwrap() / stream)
        };
        let [whole, chunked, offloaded] = [peak(false, 8192)?, peak(false, 512)?, peak(true, 512)?];
        // The gate's activations are as large as 64 of a layer's inputs.
        assert!(
            chunked + 40 < whole && offloaded + 8 < chunked,
            "{whole}, {chunked}, {offloaded}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "run by peak_memory"]
fn counts_tensors_on_a_gpu() -> candle_core::Result<()> {
    use candle_fused::{peak_memory, reset_peak_memory};

    for device in crate::support::devices() {
        let megabytes = |count: usize| Tensor::zeros(count << 20, candle_core::DType::U8, device);
        let peak = || peak_memory(device).unwrap().map(|bytes| bytes >> 20);
        let _kept = megabytes(3)?;
        drop(megabytes(40)?);
        device.synchronize()?;
        assert_eq!(peak(), device.is_cuda().then_some(43));
        reset_peak_memory(device)?;
        assert_eq!(peak(), device.is_cuda().then_some(3));
    }
    Ok(())
}
