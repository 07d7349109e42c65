//! Loads kernels and launches them.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use candle_core::cuda::cudarc::driver::{CudaFunction, DeviceRepr, LaunchConfig, PushKernelArg};
use candle_core::{DType, Result, bail};

use super::{Gpu, Module};

/// What every GPU gives a block without being asked.
const DEFAULT_SHARED_MEMORY: usize = 48 << 10;
/// No kernel that has dynamic shared memory has more static than this.
pub(super) const MOST_STATIC_SHARED_MEMORY: usize = 6 << 10;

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

/// The ending of a kernel's name.
pub(crate) fn variant(aligned: bool) -> &'static str {
    if aligned { "_aligned" } else { "_unaligned" }
}

/// Whether all of a launch's blocks are sure to run at the same time.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Blocks {
    Independent,
    Cooperative,
}

impl Gpu<'_> {
    fn attribute(&self, attribute: CUdevice_attribute) -> Result<usize> {
        Ok(self.stream.context().attribute(attribute).w()? as usize)
    }

    pub(super) fn sm_count(&self) -> Result<usize> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    pub(super) fn can_cooperate(&self) -> Result<bool> {
        Ok(self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0)
    }

    /// The most shared memory that a block can have, static and dynamic together.
    pub(super) fn shared_memory_limit(&self) -> Result<usize> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    }

    pub(super) fn has_shared_memory(&self, bytes: usize) -> Result<bool> {
        Ok(bytes <= DEFAULT_SHARED_MEMORY || bytes <= self.shared_memory_limit()?)
    }

    /// `kernel`, allowed at least `shared_bytes` of dynamic shared memory.
    pub(super) fn function(
        &self,
        module: &Module,
        kernel: &str,
        shared_bytes: usize,
    ) -> Result<CudaFunction> {
        use CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as DYNAMIC;

        let (name, ptx) = match self.dtype {
            DType::F16 => module.f16,
            DType::BF16 => module.bf16,
            _ => module.f32,
        };
        let function = self.device.get_or_load_custom_func(kernel, name, ptx)?;
        if shared_bytes + MOST_STATIC_SHARED_MEMORY > DEFAULT_SHARED_MEMORY {
            // Always the limit, so that threads that launch other shapes cannot lower it.
            let limit = self.shared_memory_limit()? as i32 - function.shared_size_bytes().w()?;
            function.set_attribute(DYNAMIC, limit).w()?;
        }
        Ok(function.into_cuda_function())
    }

    /// # Safety
    /// `arguments` must mirror the kernel's two, and describe live memory.
    pub unsafe fn launch<First, Second>(
        &self,
        module: &Module,
        kernel: &str,
        config: LaunchConfig,
        arguments: (&First, &Second),
    ) -> Result<()> {
        let function = self.function(module, kernel, config.shared_mem_bytes as usize)?;
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.launch_function(&function, config, Blocks::Independent, arguments) }
    }

    /// # Safety
    /// As for [`Self::launch`].
    pub(super) unsafe fn launch_function<First, Second>(
        &self,
        function: &CudaFunction,
        config: LaunchConfig,
        blocks: Blocks,
        (first, second): (&First, &Second),
    ) -> Result<()> {
        let mut builder = self.stream.launch_builder(function);
        builder.arg(ByValue::of(first)).arg(ByValue::of(second));
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            match blocks {
                Blocks::Independent => builder.launch(config),
                Blocks::Cooperative => builder.launch_cooperative(config),
            }
        }
        .w()?;
        if self.stream.context().is_managing_stream_synchronization() {
            self.operands
                .for_each(|storage| drop(self.mark_read(storage)));
        }
        Ok(())
    }
}

/// A `#[repr(C)]` struct as a kernel argument.
#[repr(transparent)]
struct ByValue<T>(T);

impl<T> ByValue<T> {
    fn of(value: &T) -> &Self {
        // SAFETY: the wrapper is transparent.
        unsafe { &*std::ptr::from_ref(value).cast() }
    }
}

// SAFETY: only `Gpu::launch_function` uses it, whose caller vouches for the layout.
unsafe impl<T> DeviceRepr for ByValue<T> {}
