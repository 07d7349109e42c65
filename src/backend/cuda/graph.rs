//! Stream capture into a CUDA graph.

use std::mem::MaybeUninit;
use std::ptr;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaGraph, DriverError, sys};
use candle_core::{Context, Device, Result};

use crate::backend::memory::pool;

/// Records what `run` launches, in place of running it. `None` if it uploads values, which a launch
/// would look for in freed memory, or if the GPU has no memory pools, without which nothing can be
/// allocated during a capture.
pub(crate) fn capture<R>(
    device: &Device,
    run: impl FnOnce() -> Result<R>,
) -> Result<Option<(CudaGraph, R)>> {
    use sys::CUgraphInstantiate_flags as Flags;

    let stream = device.as_cuda_device()?.cuda_stream();
    // A graph has memory of its own, so the pool's would lie idle.
    if !pool::trim(device.as_cuda_device()?)? {
        return Ok(None);
    }
    stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        .w()?;
    let results = run().context("while recording a CUDA graph");
    let graph = stream
        .end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
        .w();
    let (results, graph) = (results?, graph?.context("nothing was recorded")?);
    Ok((!uploads(&graph).w()?).then_some((graph, results)))
}

pub(crate) fn launch(graph: &CudaGraph) -> Result<()> {
    graph.launch().w()
}

fn uploads(graph: &CudaGraph) -> std::result::Result<bool, DriverError> {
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
