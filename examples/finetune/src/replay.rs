//! Both passes of a batch as one CUDA graph. With small batches the host otherwise takes longer to
//! launch the kernels than the GPU to run them.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr;

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::{CudaGraph, CudaStream, sys};

use crate::inputs::Inputs;
use crate::trainer::Passes;

pub struct Recording {
    /// Each launch writes the same tensors again.
    passes: Passes,
    inputs: Inputs,
    graph: CudaGraph,
}

impl Recording {
    /// `run` must have run before, and may read only its inputs and tensors that outlive this.
    /// `None` if it uploads values, which a launch would look for in freed memory.
    pub fn new(inputs: Inputs, run: impl Fn(&Inputs) -> Result<Passes>) -> Result<Option<Self>> {
        use sys::CUgraphInstantiate_flags as Flags;

        let stream = inputs.tokens.device().as_cuda_device()?.cuda_stream();
        release_freed_memory(&stream)?;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        // They have no memory to free until the first launch.
        let passes = run(&inputs).map(ManuallyDrop::new);
        let graph = stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        let (passes, graph) = (passes?, graph?.context("nothing was recorded")?);
        if uploads(&graph)? {
            return Ok(None);
        }
        graph.launch()?;
        let passes = ManuallyDrop::into_inner(passes);
        Ok(Some(Self {
            passes,
            inputs,
            graph,
        }))
    }

    pub fn takes(&self, inputs: &Inputs) -> bool {
        self.inputs.has_shapes_of(inputs)
    }

    /// The gradients last until the next call.
    pub fn replay(&self, inputs: &Inputs) -> Result<Passes> {
        self.inputs.overwrite(inputs)?;
        self.graph.launch()?;
        Ok(Passes {
            loss: self.passes.loss.copy()?,
            gradients: self.passes.gradients.clone(),
        })
    }
}

/// A graph has memory of its own, so the pool's would lie idle.
fn release_freed_memory(stream: &CudaStream) -> Result<()> {
    stream.synchronize()?;
    let mut pool = ptr::null_mut();
    // SAFETY: the first call fills the handle that the second takes.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()).result()?;
        Ok(sys::cuMemPoolTrimTo(pool, 0).result()?)
    }
}

fn uploads(graph: &CudaGraph) -> Result<bool> {
    let mut count = 0;
    // SAFETY: the graph is live, and each call gets room for what it writes.
    unsafe {
        sys::cuGraphGetNodes(graph.cu_graph(), ptr::null_mut(), &mut count).result()?;
        let mut nodes = vec![ptr::null_mut(); count];
        sys::cuGraphGetNodes(graph.cu_graph(), nodes.as_mut_ptr(), &mut count).result()?;
        for node in nodes {
            let mut kind = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
            sys::cuGraphNodeGetType(node, &mut kind).result()?;
            if kind == sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY {
                let mut copy = MaybeUninit::zeroed();
                sys::cuGraphMemcpyNodeGetParams(node, copy.as_mut_ptr()).result()?;
                if copy.assume_init().srcMemoryType == sys::CUmemorytype::CU_MEMORYTYPE_HOST {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}
