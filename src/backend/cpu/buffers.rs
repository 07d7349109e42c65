//! Inputs and outputs of CPU kernels.

use std::any::Any;

use candle_core::{Context, CpuStorage, DType, Result, Shape, Storage, Tensor, WithDType, bail};

use crate::backend::in_place::Writable;
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::{RowLayout, RowShape};

#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, T> {
    data: &'a [T],
    layout: RowLayout,
    width: usize,
}

impl<'a, T> Rows<'a, T> {
    #[inline(always)]
    pub fn get(&self, row: usize) -> &'a [T] {
        &self.data[self.layout.start(row)..][..self.width]
    }

    /// For a matrix: its memory from `row` on, and the distance between rows.
    pub fn strided_from(&self, row: usize) -> (&'a [T], usize) {
        (&self.data[self.layout.start(row)..], self.layout.strides[0])
    }
}

impl Operands {
    pub fn rows<T: WithDType>(&self, tensor: &Tensor, axes: usize) -> Result<Rows<'_, T>> {
        let (Storage::Cpu(storage), layout) = self.read(tensor, axes)? else {
            bail!(
                "no kernel for {:?}: build with its feature",
                tensor.device()
            )
        };
        Ok(Rows {
            data: storage.as_slice()?,
            layout,
            width: RowShape::of(tensor, axes).width,
        })
    }

    pub fn optional_rows<T: WithDType>(
        &self,
        tensor: Option<&Tensor>,
        axes: usize,
    ) -> Result<Option<Rows<'_, T>>> {
        tensor.map(|tensor| self.rows(tensor, axes)).transpose()
    }

    /// All of `tensor`, as one row.
    pub fn flat<T: WithDType>(&self, tensor: &Tensor) -> Result<&[T]> {
        Ok(self.rows(tensor, tensor.rank())?.get(0))
    }
}

impl<'a> Writable<'a> {
    /// The elements of a contiguous tensor.
    pub fn into_slice<T: WithDType>(self) -> Result<&'a mut [T]> {
        let Self::Cpu(storage, layout) = self else {
            bail!("a CPU kernel got a tensor from another device")
        };
        let data: &mut dyn Any = match storage {
            CpuStorage::F32(data) => data,
            CpuStorage::F16(data) => data,
            CpuStorage::BF16(data) => data,
            CpuStorage::U8(data) => data,
            _ => bail!("no CPU kernel updates this dtype"),
        };
        let data = data
            .downcast_mut::<Vec<T>>()
            .context("an unexpected dtype")?;
        let (start, end) = layout
            .contiguous_offsets()
            .context("an unexpected layout")?;
        Ok(&mut data[start..end])
    }
}

/// Uninitialised memory that threads fill in disjoint parts. It is never zeroed, so each page is
/// first touched by the thread that writes it.
pub(crate) struct Buffer<T> {
    memory: Vec<T>,
    start: *mut T,
    shape: Shape,
    len: usize,
    written_slowly: bool,
}

// SAFETY: a shared `Buffer` gives out nothing but raw pointers.
unsafe impl<T: Send> Sync for Buffer<T> {}

impl<T: WithDType> Buffer<T> {
    pub fn new(dims: &[usize]) -> Result<Self> {
        let shape = Shape::from(dims);
        let len = shape.elem_count();
        let mut memory = Vec::<T>::new();
        if let Err(error) = memory.try_reserve_exact(len) {
            bail!("cannot allocate an output of shape {dims:?}: {error}");
        }
        let start = memory.as_mut_ptr();
        advise_huge_pages(start.cast(), len * size_of::<T>());
        Ok(Self {
            memory,
            start,
            shape,
            len,
            written_slowly: false,
        })
    }

    /// Keeps `values`, for a kernel that updates them.
    pub(super) fn over(mut values: Vec<T>, shape: Shape) -> Self {
        assert_eq!(values.len(), shape.elem_count());
        Self {
            start: values.as_mut_ptr(),
            len: values.len(),
            memory: values,
            shape,
            written_slowly: false,
        }
    }

    pub fn when(wanted: bool, dims: &[usize]) -> Result<Option<Self>> {
        wanted.then(|| Self::new(dims)).transpose()
    }

    /// Says whether the kernel computes much between stores. Non-temporal ones would then send many
    /// cache lines to memory half written.
    #[must_use]
    pub fn written_slowly(self, written_slowly: bool) -> Self {
        Self {
            written_slowly,
            ..self
        }
    }

    /// The buffer's size if it may take non-temporal stores, and otherwise 0.
    pub fn non_temporal_bytes(&self) -> usize {
        if self.written_slowly {
            0
        } else {
            self.len * size_of::<T>()
        }
    }

    /// Where to write `len` elements from `offset` on.
    #[inline(always)]
    pub fn part(&self, offset: usize, len: usize) -> *mut T {
        assert!(offset + len <= self.len);
        self.start.wrapping_add(offset)
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn into_vec(mut self) -> Vec<T> {
        // SAFETY: `len` elements were reserved, and the caller wrote them.
        unsafe { self.memory.set_len(self.len) };
        self.memory
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn finish(self) -> Output {
        Output {
            shape: self.shape.clone(),
            // SAFETY: the caller vouches for the elements.
            storage: Storage::Cpu(T::to_cpu_storage_owned(unsafe { self.into_vec() })),
        }
    }
}

/// The gradient of `parameter`, rounded once from f64 totals.
pub(crate) fn parameter_gradient<T: WithDType>(totals: &[f64], parameter: &Tensor) -> Output {
    fn round<P: WithDType>(totals: &[f64]) -> Storage {
        let values = totals.iter().map(|&total| P::from_f64(total));
        Storage::Cpu(P::to_cpu_storage_owned(values.collect()))
    }
    Output {
        storage: match parameter.dtype() {
            DType::F32 => round::<f32>(totals),
            _ => round::<T>(totals),
        },
        shape: parameter.shape().clone(),
    }
}

/// Faulting in a fresh output 4 KB at a time costs more than computing it.
#[cfg(target_os = "linux")]
fn advise_huge_pages(start: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    if bytes >= 2 * HUGE_PAGE {
        let skipped = start.align_offset(HUGE_PAGE);
        let whole_pages = (bytes - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies inside the allocation, and the advice leaves its contents alone.
        // A refusal only costs speed.
        unsafe { libc::madvise(start.add(skipped).cast(), whole_pages, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn advise_huge_pages(_: *mut u8, _: usize) {}
