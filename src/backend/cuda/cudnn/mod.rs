//! Convolutions by cuDNN, on channels-last tensors.
//!
//! It uses the graph API, whose plans can be kept; the older one spends some 100 microseconds of the
//! host's time on every call. A plan has the first engine of cuDNN's heuristic that is deterministic and
//! sums plain products in f32. Nothing is autotuned, so every process gets the same bits.

mod descriptor;
mod plan;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock, Mutex};

use candle_core::cuda::cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t::*,
    cudnnBackendDescriptorType_t::*,
};
use candle_core::cuda::cudarc::cudnn::{CudnnError, result};
use candle_core::cuda::{WrapErr, gemm_reduced_precision_f32};
use candle_core::{DType, Error, Result, bail};

use super::{Address, Buffer, Gpu};
use crate::backend::lock;
use descriptor::{Descriptor, Outcome};
use plan::Plan;

/// Inputs of ever new sizes must not fill the memory with plans.
const MOST_PLANS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    /// `y` from `x` and the filter.
    Fprop,
    /// `x` from the filter and `y`.
    Dgrad,
    /// The filter from `x` and `y`.
    Wgrad,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub pass: Pass,
    /// Those of `x`, the filter and `y`, in NCHW's order although the channels are stored last.
    pub shapes: [[usize; 4]; 3],
    pub padding: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    /// Whether the result is added to what is in its place, before it is rounded.
    pub accumulates: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Problem {
    convolution: Convolution,
    dtype: DType,
    allows_tensor_cores: bool,
}

/// One for each GPU, which lasts as long as the process.
struct Library {
    handle: usize,
    /// The one that the handle was last given.
    stream: usize,
    /// `None` for what cuDNN does not take.
    plans: HashMap<Problem, Option<Arc<Plan>>>,
}

/// Whether the environment leaves cuDNN on.
fn is_enabled() -> Result<bool> {
    const SETTING: &str = "CANDLE_FUSED_CUDNN";
    static TEXT: LazyLock<String> = LazyLock::new(|| std::env::var(SETTING).unwrap_or_default());
    match TEXT.as_str() {
        "" | "1" => Ok(true),
        "0" => Ok(false),
        other => bail!("{SETTING} must be 0 or 1, got {other}"),
    }
}

impl Gpu<'_> {
    /// A handle takes one thread at a time, for as long as that needs to queue its work.
    fn with_cudnn<T>(
        &self,
        problem: &Problem,
        call: impl FnOnce(&mut Library) -> Outcome<T>,
    ) -> Result<T> {
        static LIBRARIES: LazyLock<Mutex<HashMap<usize, Library>>> = LazyLock::new(Mutex::default);
        let context = self.stream.context();
        context.bind_to_thread().w()?;
        let run = || {
            let mut libraries = lock(&LIBRARIES);
            let library = match libraries.entry(context.ordinal()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert(Library {
                    handle: result::create_handle()? as usize,
                    stream: 0,
                    plans: HashMap::new(),
                }),
            };
            let stream = self.stream.cu_stream();
            if library.stream != stream.addr() {
                // SAFETY: both are live.
                unsafe { result::set_stream(library.handle as _, stream.cast())? };
                library.stream = stream.addr();
            }
            call(library)
        };
        run().map_err(|error| Error::msg(format!("cuDNN failed on {problem:?}: {:?}", error.0)))
    }

    /// `None` if cuDNN is switched off, or has no acceptable engine.
    pub fn plan_convolution(&self, convolution: Convolution) -> Result<Option<Arc<Plan>>> {
        /// The statuses that say that something is not supported.
        const UNSUPPORTED: std::ops::Range<u32> = 3000..4000;
        let is_counted = |dims: &[usize; 4]| i32::try_from(dims.iter().product::<usize>()).is_ok();
        if !(is_enabled()? && convolution.shapes.iter().all(is_counted)) {
            return Ok(None);
        }
        let problem = Problem {
            convolution,
            dtype: self.dtype,
            allows_tensor_cores: self.dtype != DType::F32 || gemm_reduced_precision_f32(),
        };
        self.with_cudnn(&problem, |library| {
            if let Some(plan) = library.plans.get(&problem) {
                return Ok(plan.clone());
            }
            if library.plans.len() >= MOST_PLANS {
                library.plans.clear();
            }
            let plan = match Plan::new(library.handle as _, &problem) {
                Err(CudnnError(status)) if UNSUPPORTED.contains(&(status as u32)) => None,
                plan => plan?.map(Arc::new),
            };
            library.plans.insert(problem, plan.clone());
            Ok(plan)
        })
    }

    /// # Safety
    /// The `tensors` must be `x`, the filter and `y`, with the plan's shapes and on 16-byte boundaries.
    pub unsafe fn convolve(&self, plan: &Plan, tensors: [Address; 3]) -> Result<()> {
        let bytes = plan.workspace_bytes;
        let workspace = self.buffer_when(bytes > 0, &[bytes], DType::U8)?;
        self.with_cudnn(&plan.problem, |library| {
            let pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
                .with_numbers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, [1, 2, 3])?
                .with(
                    CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                    CUDNN_TYPE_VOID_PTR,
                    &tensors,
                )?
                .with(
                    CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                    CUDNN_TYPE_VOID_PTR,
                    &[Buffer::address_of(&workspace)],
                )?
                .finalized()?;
            // SAFETY: the caller vouches for the tensors, and the workspace is what cuDNN asked for.
            unsafe { sys::cudnnBackendExecute(library.handle as _, plan.execution.0, pack.0) }
                .result()
        })?;
        self.mark_operands()
    }
}
