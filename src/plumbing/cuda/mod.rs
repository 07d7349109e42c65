//! Inputs, outputs and launches of CUDA kernels. All work goes on candle's stream.

mod rows;
mod sums;

use std::cell::Cell;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use candle_core::cuda::cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, LaunchConfig, PushKernelArg,
};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Shape, Storage, Tensor, bail};

use super::operands::Operands;
use super::output::Output;
pub(crate) use rows::RowKernel;

/// The widest access of one thread.
const PACK_BYTES: usize = 16;

/// A device address; 0 stands for an absent tensor.
pub(crate) type Address = u64;

/// One `.cu` file's PTX, by dtype, each with a name for candle's module cache.
pub(crate) struct Module {
    pub f32: (&'static str, &'static str),
    pub f16: (&'static str, &'static str),
    pub bf16: (&'static str, &'static str),
}

macro_rules! include_module {
    ($file:literal) => {
        $crate::plumbing::cuda::Module {
            f32: include_module!($file, "f32"),
            f16: include_module!($file, "f16"),
            bf16: include_module!($file, "bf16"),
        }
    };
    ($file:literal, $dtype:literal) => {
        (
            concat!(
                "candle-fused/",
                env!("CARGO_PKG_VERSION"),
                "/",
                $dtype,
                "/",
                $file
            ),
            include_str!(concat!(env!("OUT_DIR"), "/", $dtype, "/", $file, ".ptx")),
        )
    };
}
pub(crate) use include_module;

/// Mirrors `Rows` in cuda/common/rows.cuh.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Rows {
    data: Address,
    allocation_end: Address,
    strides: [usize; 3],
    sizes: [u32; 2],
}

/// Mirrors `Parameter` in cuda/common/span.cuh and `Destination` in cuda/sum_rows.cu.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Parameter {
    data: Address,
    is_f32: i32,
}

/// Evaluates `$body` with `$slice` bound to the typed slice.
macro_rules! with_slice {
    ($storage:expr, |$slice:ident| $body:expr) => {
        match $storage {
            CudaStorageSlice::F32($slice) => Ok($body),
            CudaStorageSlice::F16($slice) => Ok($body),
            CudaStorageSlice::BF16($slice) => Ok($body),
            CudaStorageSlice::U8($slice) => Ok($body),
            CudaStorageSlice::U32($slice) => Ok($body),
            CudaStorageSlice::I64($slice) => Ok($body),
            _ => Err(candle_core::Error::msg("no CUDA kernel takes this dtype")),
        }
    };
}

/// One operator call on the GPU: it collects the operands, then launches on them.
pub(crate) struct Gpu<'a> {
    device: &'a CudaDevice,
    stream: Arc<CudaStream>,
    dtype: DType,
    operands: Operands,
    /// Whether every row and parameter so far starts on a 16-byte boundary.
    aligned: Cell<bool>,
}

impl<'a> Gpu<'a> {
    /// Takes the device and the kernels' dtype from `x`.
    pub fn of(x: &'a Tensor) -> Result<Self> {
        let device = x.device().as_cuda_device()?;
        Ok(Self {
            stream: device.cuda_stream(),
            device,
            dtype: x.dtype(),
            operands: Operands::default(),
            aligned: Cell::new(true),
        })
    }

    pub fn rows(&self, tensor: Option<&Tensor>, axes: usize) -> Result<Rows> {
        let Some(tensor) = tensor else {
            return Ok(Rows::default());
        };
        let rows = self.read(tensor, axes)?;
        let bytes = tensor.dtype().size_in_bytes();
        let mut steps = rows.strides.iter().map(|stride| stride * bytes);
        let aligned = (rows.data as usize).is_multiple_of(PACK_BYTES)
            && steps.all(|step| step.is_multiple_of(PACK_BYTES));
        self.aligned.set(self.aligned.get() && aligned);
        Ok(rows)
    }

    /// A parameter that is read a span at a time.
    pub fn parameter(&self, tensor: Option<&Tensor>) -> Result<Parameter> {
        Ok(Parameter {
            data: self.rows(tensor, tensor.map_or(0, Tensor::rank))?.data,
            is_f32: tensor.is_some_and(|t| t.dtype() == DType::F32).into(),
        })
    }

    /// A parameter that is read a value at a time, at any alignment.
    pub fn scalars(&self, tensor: &Tensor) -> Result<Parameter> {
        Ok(Parameter {
            data: self.contiguous(tensor)?,
            is_f32: (tensor.dtype() == DType::F32).into(),
        })
    }

    pub fn contiguous(&self, tensor: &Tensor) -> Result<Address> {
        Ok(self.read(tensor, tensor.rank())?.data)
    }

    fn read(&self, tensor: &Tensor, axes: usize) -> Result<Rows> {
        let (storage, layout) = self.operands.read(tensor, axes)?;
        let offset = layout.offset * tensor.dtype().size_in_bytes();
        let (start, bytes) = self.mark_read(storage)?;
        Ok(Rows {
            data: start + offset as Address,
            allocation_end: start + bytes as Address,
            strides: layout.strides,
            sizes: layout.sizes,
        })
    }

    /// The storage's address and size. With several streams, cudarc orders their accesses by
    /// events that taking an address records.
    fn mark_read(&self, storage: &Storage) -> Result<(Address, usize)> {
        let Storage::Cuda(storage) = storage else {
            bail!("a CUDA kernel got a tensor from another device")
        };
        with_slice!(&storage.slice, |slice| (
            slice.device_ptr(&self.stream).0,
            slice.num_bytes()
        ))
    }

    /// Uninitialised memory.
    pub fn buffer(&self, dims: &[usize], dtype: DType) -> Result<Buffer> {
        use candle_core::backend::BackendDevice;
        let shape = Shape::from(dims);
        // SAFETY: the memory is only ever read after a kernel has written it.
        let mut storage = unsafe { self.device.alloc_uninit(&shape, dtype)? };
        let address = mark_written(&mut storage)?;
        Ok(Buffer {
            storage,
            shape,
            address,
        })
    }

    pub fn buffer_when(
        &self,
        wanted: bool,
        dims: &[usize],
        dtype: DType,
    ) -> Result<Option<Buffer>> {
        wanted.then(|| self.buffer(dims, dtype)).transpose()
    }

    /// A buffer of the shape and dtype of `tensor`, if there is one.
    pub fn buffer_like(&self, tensor: Option<&Tensor>) -> Result<Option<Buffer>> {
        tensor.map(|t| self.buffer(t.dims(), t.dtype())).transpose()
    }

    fn attribute(&self, attribute: CUdevice_attribute) -> Result<usize> {
        Ok(self.stream.context().attribute(attribute).w()? as usize)
    }

    /// The most dynamic shared memory that a block can have.
    fn shared_memory_limit(&self) -> Result<usize> {
        use CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as LIMIT;
        Ok(self.attribute(LIMIT)? - STATIC_SHARED_MEMORY)
    }

    /// # Safety
    /// `op` and `geometry` must be the kernel's arguments, and describe live memory.
    unsafe fn launch<Op, Geometry>(
        &self,
        module: &Module,
        kernel: &str,
        config: LaunchConfig,
        (op, geometry): (&Op, &Geometry),
    ) -> Result<()> {
        use CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as DYNAMIC;

        let (name, ptx) = match self.dtype {
            DType::F16 => module.f16,
            DType::BF16 => module.bf16,
            _ => module.f32,
        };
        let function = self.device.get_or_load_custom_func(kernel, name, ptx)?;
        if config.shared_mem_bytes as usize > SHARED_MEMORY_WITHOUT_OPT_IN {
            // Always the limit, so that threads that launch other widths cannot lower it.
            let limit = self.shared_memory_limit()? as i32;
            function.set_attribute(DYNAMIC, limit).w()?;
        }
        let (op, geometry) = (ByValue::of(op), ByValue::of(geometry));
        // SAFETY: the caller vouches for the arguments.
        unsafe { function.builder().arg(op).arg(geometry).launch(config) }.w()?;
        if self.stream.context().is_managing_stream_synchronization() {
            self.operands
                .for_each(|storage| drop(self.mark_read(storage)));
        }
        Ok(())
    }
}

/// Room for the scratch of `reduce_row` in cuda/common/reduce.cuh.
const STATIC_SHARED_MEMORY: usize = 1 << 10;
const SHARED_MEMORY_WITHOUT_OPT_IN: usize = (48 << 10) - STATIC_SHARED_MEMORY;

/// A `#[repr(C)]` struct as a kernel argument.
#[repr(transparent)]
struct ByValue<T>(T);

impl<T> ByValue<T> {
    fn of(value: &T) -> &Self {
        // SAFETY: the wrapper is transparent.
        unsafe { &*std::ptr::from_ref(value).cast() }
    }
}

// SAFETY: only `Gpu::launch` uses it, whose caller vouches for the layout.
unsafe impl<T> DeviceRepr for ByValue<T> {}

pub(crate) struct Buffer {
    storage: CudaStorage,
    shape: Shape,
    pub address: Address,
}

impl Buffer {
    pub fn address_of(buffer: &Option<Self>) -> Address {
        buffer.as_ref().map_or(0, |buffer| buffer.address)
    }

    /// Call after the launch that writes it.
    pub fn finish(mut self) -> Result<Output> {
        mark_written(&mut self.storage)?;
        Ok(Output {
            storage: Storage::Cuda(self.storage),
            shape: self.shape,
        })
    }

    pub fn finish_optional(buffer: Option<Self>) -> Result<Option<Output>> {
        buffer.map(Self::finish).transpose()
    }
}

fn mark_written(storage: &mut CudaStorage) -> Result<Address> {
    let stream = storage.device.cuda_stream();
    with_slice!(&mut storage.slice, |slice| slice.device_ptr_mut(&stream).0)
}
