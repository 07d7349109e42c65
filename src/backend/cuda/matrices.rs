//! Operands that have a matrix or a vector for each group, packed or listed.

use candle_core::backend::BackendStorage;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::memcpy_htod_async;
use candle_core::cuda::cudarc::driver::sys;
use candle_core::{DType, Layout, Result, Tensor};

use super::{Address, Buffer, Gpu, PACK_BYTES, address_to_update};
use crate::backend::in_place::update_in_place;

/// Mirrors `Operand` in cuda/grouped_gemm/job.cuh. Strides count elements.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Matrices {
    data: Address,
    table: Address,
    group_stride: usize,
    start_stride: usize,
    pub stride: usize,
    kind: i32,
    /// Only the host reads it. It lies in the kernel's padding.
    is_ragged: bool,
}

/// Tensor cores take rows in pieces of this many elements.
const PIECE: usize = 8;

impl Matrices {
    /// `rows` says whether the first axis counts rows or groups.
    fn packed(data: Address, dims: &[usize], strides: &[usize], dtype: DType, rows: bool) -> Self {
        let (stride, first) = (
            row_stride(dims, strides),
            if dims[0] > 1 { strides[0] } else { 0 },
        );
        Self {
            data,
            table: 0,
            group_stride: if rows { 0 } else { first },
            start_stride: if rows { first } else { 0 },
            stride,
            kind: kind(dtype),
            is_ragged: is_ragged(&[data], &[stride, first, dims[dims.len() - 1]]),
        }
    }

    /// FP8 codes, as half-precision elements of two each. The strides count those.
    #[cfg(hopper)]
    pub fn of_code_pairs(data: Address, [group_stride, start_stride, stride]: [usize; 3]) -> Self {
        Self {
            data,
            group_stride,
            start_stride,
            stride,
            kind: kind(DType::BF16),
            ..Self::default()
        }
    }

    /// Whether every row is whole pieces on 16-byte boundaries.
    pub fn is_in_whole_pieces(&self) -> bool {
        !self.is_ragged
    }
}

/// How kernels that take any float dtype are told which.
pub(crate) fn kind(dtype: DType) -> i32 {
    match dtype {
        DType::F16 => 1,
        DType::BF16 => 2,
        _ => 0,
    }
}

fn is_ragged(addresses: &[Address], lengths: &[usize]) -> bool {
    !(addresses
        .iter()
        .all(|address| address.is_multiple_of(PACK_BYTES as Address))
        && lengths.iter().all(|length| length.is_multiple_of(PIECE)))
}

fn row_stride(dims: &[usize], strides: &[usize]) -> usize {
    match (dims, strides) {
        (&[.., rows, _], &[.., stride, _]) if rows > 1 => stride,
        _ => dims[dims.len() - 1],
    }
}

/// `tensor`, or a copy if its rows are not adjacent elements, or overlap.
fn in_rows(tensor: &Tensor) -> Result<Tensor> {
    let (dims, strides, last) = (tensor.dims(), tensor.stride(), tensor.rank() - 1);
    if tensor.elem_count() == 0
        || ((dims[last] == 1 || strides[last] == 1) && row_stride(dims, strides) >= dims[last])
    {
        return Ok(tensor.clone());
    }
    tensor.detach().force_contiguous()
}

impl Buffer {
    pub fn packed(&self, rows: bool) -> Matrices {
        let layout = Layout::contiguous(&self.shape);
        Matrices::packed(
            self.address,
            layout.dims(),
            layout.stride(),
            self.storage.dtype(),
            rows,
        )
    }
}

impl Gpu<'_> {
    pub fn packed(&self, tensor: &Tensor, rows: bool) -> Result<Matrices> {
        let t = in_rows(tensor)?;
        Ok(Matrices::packed(
            self.address(&t)?,
            t.dims(),
            t.stride(),
            t.dtype(),
            rows,
        ))
    }

    /// `tensor` must be contiguous.
    pub fn packed_to_update(&self, t: &Tensor, rows: bool) -> Result<Matrices> {
        Ok(Matrices::packed(
            self.updated(t)?,
            t.dims(),
            t.stride(),
            t.dtype(),
            rows,
        ))
    }

    /// The tensors must have one dtype and width.
    pub fn listed(&self, tensors: &[Tensor]) -> Result<Matrices> {
        let mut tensors = tensors.iter().map(in_rows).collect::<Result<Vec<_>>>()?;
        let with_rows = tensors.iter().filter(|t| t.rank() == 2 && t.dims()[0] > 1);
        let mut strides: Vec<usize> = with_rows.map(|t| t.stride()[0]).collect();
        strides.dedup();
        if strides.len() > 1 {
            tensors = tensors
                .iter()
                .map(|t| t.detach().contiguous())
                .collect::<Result<_>>()?;
            strides.clear();
        }
        self.table(&tensors, strides.pop(), |tensor| self.address(tensor))
    }

    /// The tensors must also be contiguous.
    pub fn listed_to_update(&self, tensors: &[Tensor]) -> Result<Matrices> {
        self.table(tensors, None, |tensor| self.updated(tensor))
    }

    fn table(
        &self,
        tensors: &[Tensor],
        stride: Option<usize>,
        address: impl Fn(&Tensor) -> Result<Address>,
    ) -> Result<Matrices> {
        let addresses = tensors.iter().map(address).collect::<Result<Vec<_>>>()?;
        let width = tensors[0].dims()[tensors[0].rank() - 1];
        let stride = stride.unwrap_or(width);
        Ok(Matrices {
            table: self.upload(&addresses)?,
            stride,
            kind: kind(tensors[0].dtype()),
            is_ragged: is_ragged(&addresses, &[stride, width]),
            ..Matrices::default()
        })
    }

    /// The address of the first element, whatever the strides.
    pub fn address(&self, tensor: &Tensor) -> Result<Address> {
        let offset = tensor.layout().start_offset() * tensor.dtype().size_in_bytes();
        Ok(self.mark_read(self.operands.hold(tensor.clone()))?.0 + offset as Address)
    }

    /// Unlike a lock, which could not be held on a thousand tensors, the stream orders the update.
    pub fn updated(&self, tensor: &Tensor) -> Result<Address> {
        if tensor.elem_count() == 0 {
            return Ok(0);
        }
        self.updates.borrow_mut().push(tensor.clone());
        mark_updated(tensor)
    }

    /// As [`Self::upload`]. A single word travels inside its command, so a CUDA graph can record it.
    pub fn upload_words(&self, words: &[u32]) -> Result<Address> {
        let &[word] = words else {
            return self.upload(words);
        };
        let address = self.scratch(size_of_val(words))?;
        // SAFETY: the buffer has one word.
        unsafe { sys::cuMemsetD32Async(address, word, 1, self.stream.cu_stream()) }
            .result()
            .w()?;
        Ok(address)
    }

    /// A copy of `values` that lasts as long as this call.
    pub fn upload<T>(&self, values: &[T]) -> Result<Address> {
        /// This much travels with the stream's commands, so the host does not wait.
        const PIECE_BYTES: usize = 64 << 10;
        let address = self.scratch(size_of_val(values))?;
        let mut to = address;
        for piece in values.chunks(PIECE_BYTES / size_of::<T>()) {
            // SAFETY: the buffer has their size, and the driver has read them when it returns.
            unsafe { memcpy_htod_async(to, piece, self.stream.cu_stream()) }.w()?;
            to += size_of_val(piece) as Address;
        }
        Ok(address)
    }
}

pub(super) fn mark_updated(tensor: &Tensor) -> Result<Address> {
    let mut address = 0;
    update_in_place("an update", &[tensor], |mut held| {
        address = address_to_update(&mut held[0])?;
        Ok(())
    })?;
    Ok(address)
}
