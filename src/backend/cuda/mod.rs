//! Inputs, outputs and launches of CUDA kernels. All work goes on candle's stream.

mod add;
mod amax;
mod cublas;
#[cfg(feature = "cudnn")]
pub(crate) mod cudnn;
mod divisor;
mod elementwise;
pub(crate) mod graph;
mod ids;
mod instruction;
mod launch;
#[cfg(hopper)]
mod mainloop;
mod matrices;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
pub(crate) mod pinned;
pub(crate) mod ptx;
mod row_reduce;
mod segment;
pub(crate) mod side_stream;
mod sort;
mod strided_reduce;
mod sum_rows;
#[cfg(hopper)]
mod tensor_map;
#[cfg(test)]
pub(crate) mod tests;
mod thread_exit;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use candle_core::{CudaDevice, CudaStorage, DType, Device, Result, Shape, Storage, Tensor, bail};

use super::in_place::Writable;
use super::operands::Operands;
use super::output::Output;
use super::rows::RowLayout;
pub(crate) use add::add;
pub(crate) use amax::ScaleTarget;
pub(crate) use cublas::{Batch, Fp8Scale, Gemm, MOST_WORKSPACE, Matrix};
pub(crate) use divisor::Divisor;
pub(crate) use elementwise::ElementwiseGeometry;
pub(crate) use ids::{Ids, take_index_error};
pub(crate) use instruction::Instruction;
pub(crate) use launch::{CAPABILITY, config, even_share, variant};
pub(crate) use matrices::{Matrices, kind};
pub(crate) use ptx::{PtxModule, ptx_module};
pub(crate) use row_reduce::{ChannelSums, Chunks, RowGeometry, RowReduceKernel};
pub(crate) use segment::Cut;
pub(crate) use strided_reduce::{
    Accumulation, Format, GroupView, StridedGeometry, StridedPlan, StridedReduceKernel,
};
#[cfg(hopper)]
pub(crate) use tensor_map::TensorMap;

/// The widest access of one thread.
const PACK_BYTES: usize = 16;
pub(crate) const WARP: usize = 32;
/// The kernels run only on a GPU that is at least what they were built for.
pub(crate) const HAS_FP8: bool = CAPABILITY >= 89;

/// The memory that the origin of a tensor map needs.
pub(crate) const ORIGIN_WORDS: usize = 64;

/// A device address; 0 stands for an absent tensor.
pub(crate) type Address = u64;

/// Mirrors `Rows` in cuda/common/layout.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Rows {
    data: Address,
    allocation_end: Address,
    strides: [usize; 3],
    sizes: [u32; 2],
}

/// Mirrors `Parameter` and `Destination` in cuda/common/layout.cuh.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Parameter {
    data: Address,
    is_f32: i32,
}

impl Parameter {
    pub fn address(&self) -> Address {
        self.data
    }

    pub fn at(data: Address, dtype: DType) -> Self {
        Self {
            data,
            is_f32: (dtype == DType::F32).into(),
        }
    }

    /// Where a kernel writes `buffer`, if there is one.
    pub fn to_buffer(buffer: Option<&Buffer>) -> Self {
        buffer.map_or_else(Self::default, |buffer| {
            Self::at(buffer.address, buffer.dtype())
        })
    }

    /// The same, from element `offset` on.
    pub fn to_part(buffer: &Buffer, offset: usize) -> Self {
        let whole = Self::to_buffer(Some(buffer));
        Self {
            data: whole.data + (offset * buffer.dtype().size_in_bytes()) as Address,
            ..whole
        }
    }

    /// Where a kernel updates a contiguous tensor. With several streams, call it after the launch
    /// again, so that later readers wait.
    pub fn to_update(tensor: &mut Writable) -> Result<Self> {
        Ok(Self {
            data: address_to_update(tensor)?,
            is_f32: matches!(tensor, Writable::Cuda(storage, _) if storage.dtype() == DType::F32)
                .into(),
        })
    }
}

fn address_to_update(tensor: &mut Writable) -> Result<Address> {
    let Writable::Cuda(storage, layout) = tensor else {
        bail!("a CUDA kernel got a tensor from another device")
    };
    let offset = layout.start_offset() * storage.dtype().size_in_bytes();
    Ok(mark_written(storage)? + offset as Address)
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
    /// Tensors that launches write in place.
    updates: RefCell<Vec<Tensor>>,
    scratch: RefCell<Vec<Buffer>>,
    /// Whether every row and parameter so far starts on a 16-byte boundary.
    aligned: Cell<bool>,
    skews: Cell<strided_reduce::Skews>,
}

impl<'a> Gpu<'a> {
    /// Takes the device and the kernels' dtype from `x`.
    pub fn of(x: &'a Tensor) -> Result<Self> {
        Self::new(x.device(), x.dtype())
    }

    pub fn new(device: &'a Device, dtype: DType) -> Result<Self> {
        let device = device.as_cuda_device()?;
        let stream = device.cuda_stream();
        thread_exit::finish_before_thread_ends(&stream);
        Ok(Self {
            stream,
            device,
            dtype,
            operands: Operands::default(),
            updates: RefCell::default(),
            scratch: RefCell::default(),
            aligned: Cell::new(true),
            skews: Cell::default(),
        })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn rows(&self, tensor: Option<&Tensor>, axes: usize) -> Result<Rows> {
        let Some(tensor) = tensor else {
            return Ok(Rows::default());
        };
        let rows = self.read(tensor, axes)?;
        self.note_alignment(rows.data, &rows.strides);
        Ok(rows)
    }

    /// `strides` count elements of the kernels' dtype.
    fn note_alignment(&self, data: Address, strides: &[usize]) {
        let aligned = (data as usize).is_multiple_of(PACK_BYTES)
            && strides.iter().all(|step| step.is_multiple_of(self.pack()));
        self.aligned.set(self.aligned.get() && aligned);
    }

    /// The elements in one access.
    pub fn pack(&self) -> usize {
        PACK_BYTES / self.dtype.size_in_bytes()
    }

    /// The widest access, in elements, for lines of `width` that start at `address`.
    pub fn vector(&self, address: Address, width: usize) -> usize {
        let start = address as usize / self.dtype.size_in_bytes();
        1 << (start | width | self.pack()).trailing_zeros()
    }

    /// The address `elements` after `address`.
    pub fn advance(&self, address: Address, elements: usize) -> Address {
        address + (elements * self.dtype.size_in_bytes()) as Address
    }

    /// Whether the operands so far, in lines of `width`, can be moved in whole packs.
    pub fn is_aligned(&self, width: usize) -> bool {
        self.aligned.get() && width.is_multiple_of(self.pack())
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

    /// The same for a tensor of any strides, which the kernel must be told.
    pub fn strided(&self, tensor: &Tensor) -> Result<Parameter> {
        Ok(Parameter {
            data: self.address(tensor)?,
            is_f32: (tensor.dtype() == DType::F32).into(),
        })
    }

    pub fn optional_scalars(&self, tensor: Option<&Tensor>) -> Result<Parameter> {
        tensor.map_or(Ok(Parameter::default()), |tensor| self.scalars(tensor))
    }

    pub fn contiguous(&self, tensor: &Tensor) -> Result<Address> {
        Ok(self.read(tensor, tensor.rank())?.data)
    }

    /// Contiguous, in the kernels' dtype and on a 16-byte boundary. It is copied only if it is not.
    pub fn in_packs(&self, tensor: &Tensor) -> Result<Address> {
        let tensor = tensor.detach().to_dtype(self.dtype)?;
        match tensor.layout().start_offset().is_multiple_of(self.pack()) {
            true => self.contiguous(&tensor),
            false => self.contiguous(&tensor.force_contiguous()?),
        }
    }

    fn read(&self, tensor: &Tensor, axes: usize) -> Result<Rows> {
        let (storage, layout) = self.operands.read(tensor, axes)?;
        self.locate(storage, layout)
    }

    fn locate(&self, storage: &Storage, layout: RowLayout) -> Result<Rows> {
        let offset = layout.offset * storage.dtype().size_in_bytes();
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
        let shape = Shape::from(dims);
        // SAFETY: the memory is only ever read after a kernel has written it.
        Buffer::new(unsafe { self.device.alloc_uninit(&shape, dtype)? }, shape)
    }

    /// Uninitialised memory that lasts as long as this call.
    pub fn scratch(&self, bytes: usize) -> Result<Address> {
        let buffer = self.buffer(&[bytes], DType::U8)?;
        let address = buffer.address;
        self.scratch.borrow_mut().push(buffer);
        Ok(address)
    }

    pub fn zeros(&self, dims: &[usize], dtype: DType) -> Result<Buffer> {
        let shape = Shape::from(dims);
        Buffer::new(self.device.zeros_impl(&shape, dtype)?, shape)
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
}

pub(crate) struct Buffer {
    storage: CudaStorage,
    shape: Shape,
    pub address: Address,
}

impl Buffer {
    fn new(mut storage: CudaStorage, shape: Shape) -> Result<Self> {
        let address = mark_written(&mut storage)?;
        Ok(Self {
            storage,
            shape,
            address,
        })
    }

    /// `output`, to be read and written again.
    pub fn reopen(output: Output) -> Result<Self> {
        let Storage::Cuda(storage) = output.storage else {
            bail!("a CUDA kernel got a tensor from another device")
        };
        Self::new(storage, output.shape)
    }

    pub fn dtype(&self) -> DType {
        self.storage.dtype()
    }

    pub fn dims(&self) -> &[usize] {
        self.shape.dims()
    }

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
