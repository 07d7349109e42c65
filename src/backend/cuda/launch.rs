//! Loads kernels and launches them.

use std::ffi::c_void;
use std::ptr;
use std::sync::LazyLock;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};
use candle_core::cuda::cudarc::driver::{CudaFunction, LaunchConfig};
use candle_core::{DType, Result, bail};

use super::matrices::mark_updated;
use super::{Gpu, PtxModule};

/// What every GPU gives a block without being asked.
const DEFAULT_SHARED_MEMORY: usize = 48 << 10;
/// No kernel that has dynamic shared memory has more static than this.
pub(super) const MOST_STATIC_SHARED_MEMORY: usize = 6 << 10;

/// What the PTX was built for, which may be older than the GPU.
pub(crate) const CAPABILITY: usize = include!(concat!(env!("OUT_DIR"), "/capability"));
/// As in cuda/common/kernel.cuh.
const KERNELS_AWAIT_EARLIER_ONES: bool = CAPABILITY >= 90;

/// Lets a test run the launch plans of a GPU that has less.
pub(super) fn allowed_shared_memory() -> Result<usize> {
    const SETTING: &str = "CANDLE_FUSED_SHARED_MEMORY_KB";
    static TEXT: LazyLock<Option<String>> = LazyLock::new(|| std::env::var(SETTING).ok());
    let Some(text) = TEXT.as_deref().filter(|text| !text.is_empty()) else {
        return Ok(usize::MAX);
    };
    match text.parse::<u16>() {
        Ok(kilobytes @ 64..) => Ok(usize::from(kilobytes) << 10),
        _ => bail!("{SETTING} must be a number from 64 on, got {text}"),
    }
}

/// A line of `blocks`, each of `threads`.
pub(crate) fn config(blocks: usize, threads: (usize, usize)) -> Result<LaunchConfig> {
    if i32::try_from(blocks).is_err() {
        bail!("the input is too large for one launch: it needs {blocks} blocks");
    }
    Ok(LaunchConfig {
        grid_dim: (blocks as u32, 1, 1),
        block_dim: (threads.0 as u32, threads.1 as u32, 1),
        shared_mem_bytes: 0,
    })
}

/// A size that cuts `whole` into the fewest even parts that are at most `most` and `fit`; or else 1.
pub(crate) fn even_share(whole: usize, most: usize, fits: &dyn Fn(usize) -> bool) -> usize {
    let mut fitting = 1;
    for bit in (0..=most.max(1).ilog2()).rev() {
        if fitting + (1 << bit) <= most && fits(fitting + (1 << bit)) {
            fitting += 1 << bit;
        }
    }
    whole.div_ceil(whole.div_ceil(fitting))
}

/// The ending of a kernel's name.
pub(crate) fn variant(aligned: bool) -> &'static str {
    if aligned { "_aligned" } else { "_unaligned" }
}

impl Gpu<'_> {
    fn attribute(&self, attribute: CUdevice_attribute) -> Result<usize> {
        Ok(self.stream.context().attribute(attribute).w()? as usize)
    }

    pub fn sm_count(&self) -> Result<usize> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// How many blocks of `function` run at once on an idle GPU.
    pub fn resident_blocks(
        &self,
        function: &CudaFunction,
        threads: usize,
        shared_bytes: usize,
    ) -> Result<usize> {
        let per_sm = function
            .occupancy_max_active_blocks_per_multiprocessor(threads as u32, shared_bytes, None)
            .w()?;
        Ok(per_sm.max(1) as usize * self.sm_count()?)
    }

    /// The most shared memory that a block can have, static and dynamic together.
    pub fn shared_memory_limit(&self) -> Result<usize> {
        use CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as MOST;
        Ok(self.attribute(MOST)?.min(allowed_shared_memory()?))
    }

    pub(super) fn has_shared_memory(&self, bytes: usize) -> Result<bool> {
        Ok(bytes <= DEFAULT_SHARED_MEMORY || bytes <= self.shared_memory_limit()?)
    }

    /// `kernel`, allowed at least `shared_bytes` of dynamic shared memory.
    pub fn function(
        &self,
        module: &PtxModule,
        kernel: &str,
        shared_bytes: usize,
    ) -> Result<CudaFunction> {
        use CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as DYNAMIC;

        let code = match self.dtype {
            DType::F16 => &module.f16,
            DType::BF16 => &module.bf16,
            _ => &module.f32,
        };
        let function = code
            .load(self.stream.context())?
            .load_function(kernel)
            .w()?;
        if shared_bytes + MOST_STATIC_SHARED_MEMORY > DEFAULT_SHARED_MEMORY {
            // Always the limit, so that threads that launch other shapes cannot lower it.
            let limit = self.shared_memory_limit()? as i32 - function.shared_size_bytes().w()?;
            function.set_attribute(DYNAMIC, limit).w()?;
        }
        Ok(function)
    }

    /// # Safety
    /// `arguments` must mirror the kernel's two, and describe live memory.
    pub unsafe fn launch<First, Second>(
        &self,
        module: &PtxModule,
        kernel: &str,
        config: LaunchConfig,
        arguments: (&First, &Second),
    ) -> Result<()> {
        let function = self.function(module, kernel, config.shared_mem_bytes as usize)?;
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.launch_function(&function, config, arguments) }
    }

    /// # Safety
    /// As for [`Self::launch`].
    pub(super) unsafe fn launch_function<First, Second>(
        &self,
        function: &CudaFunction,
        config: LaunchConfig,
        (first, second): (&First, &Second),
    ) -> Result<()> {
        // Programmatic dependent launch lets this kernel start while the one before it ends; see
        // cuda/common/kernel.cuh.
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue {
                programmaticStreamSerializationAllowed: 1,
            },
        };
        let launch = sys::CUlaunchConfig {
            gridDimX: config.grid_dim.0,
            gridDimY: config.grid_dim.1,
            gridDimZ: config.grid_dim.2,
            blockDimX: config.block_dim.0,
            blockDimY: config.block_dim.1,
            blockDimZ: config.block_dim.2,
            sharedMemBytes: config.shared_mem_bytes,
            hStream: self.stream.cu_stream(),
            attrs: &raw mut overlap,
            numAttrs: KERNELS_AWAIT_EARLIER_ONES.into(),
        };
        let mut arguments: [*const c_void; 2] =
            [ptr::from_ref(first).cast(), ptr::from_ref(second).cast()];
        let (function, arguments) = (function.cu_function(), arguments.as_mut_ptr().cast());
        let context = self.stream.context();
        context.bind_to_thread().w()?;
        // SAFETY: the caller vouches for the arguments, which the driver only reads.
        unsafe { sys::cuLaunchKernelEx(&launch, function, arguments, ptr::null_mut()) }
            .result()
            .w()?;
        self.mark_operands()
    }

    /// After a launch, so that other streams wait for it.
    pub(super) fn mark_operands(&self) -> Result<()> {
        if self.stream.context().is_managing_stream_synchronization() {
            self.operands
                .for_each(|storage| drop(self.mark_read(storage)));
            for tensor in self.updates.borrow().iter() {
                mark_updated(tensor)?;
            }
        }
        Ok(())
    }
}
