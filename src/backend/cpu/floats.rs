//! CPU inputs and outputs whose dtype is only known at run time, read and written as f32.

use std::ops::Range;

use candle_core::{CpuStorage, DType, Result, Storage, Tensor, bail};
use half::{bf16, f16};

use super::buffers::{Buffer, Rows};
use super::{Element, convert};
use crate::backend::in_place::update_in_place;
use crate::backend::operands::Operands;
use crate::backend::output::Output;

/// Evaluates `$body` for whichever variant of `$type` `$value` is.
macro_rules! with_inner {
    ($type:ident, $value:expr, |$inner:ident| $body:expr) => {
        match $value {
            $type::F32($inner) => $body,
            $type::F16($inner) => $body,
            $type::Bf16($inner) => $body,
        }
    };
}

/// The rows of a tensor's last axis.
#[derive(Clone, Copy)]
pub(crate) enum FloatRows<'a> {
    F32(Rows<'a, f32>),
    F16(Rows<'a, f16>),
    Bf16(Rows<'a, bf16>),
}

impl<'a> FloatRows<'a> {
    pub fn of(operands: &'a Operands, tensor: &Tensor) -> Result<Self> {
        Ok(match tensor.dtype() {
            DType::F16 => Self::F16(operands.rows(tensor, 1)?),
            DType::BF16 => Self::Bf16(operands.rows(tensor, 1)?),
            _ => Self::F32(operands.rows(tensor, 1)?),
        })
    }

    /// Fills `to` from `column` on.
    pub fn read(&self, row: usize, column: usize, to: &mut [f32]) -> Result<()> {
        with_inner!(Self, self, |rows| convert_slice(
            &rows.get(row)[column..][..to.len()],
            to
        ))
    }

    /// Part of a matrix, and its row stride. It may be a copy in `scratch`, if it `is_reread`.
    pub fn window<'b>(
        &'b self,
        rows: Range<usize>,
        columns: Range<usize>,
        is_reread: bool,
        scratch: &'b mut Vec<f32>,
    ) -> Result<(&'b [f32], usize)> {
        // `gemm` reads a little of many rows at a time, which is slow if they are far apart.
        const FARTHEST_IN_PLACE: usize = 512;
        if let Self::F32(matrix) = self
            && let (values, stride) = matrix.strided_from(rows.start)
            && (stride <= FARTHEST_IN_PLACE || !is_reread)
        {
            return Ok((&values[columns.start..], stride));
        }
        let stride = padded_stride(columns.len());
        scratch.resize(scratch.len().max(rows.len() * stride), 0.0);
        for (row, to) in rows.zip(scratch.chunks_exact_mut(stride)) {
            self.read(row, columns.start, &mut to[..columns.len()])?;
        }
        Ok((scratch, stride))
    }
}

/// For f32 rows of `columns`. Rows a power of two apart would share cache sets.
pub(crate) fn padded_stride(columns: usize) -> usize {
    columns.next_multiple_of(32) + 16
}

fn convert_slice<A: Element, B: Element>(from: &[A], to: &mut [B]) -> Result<()> {
    assert_eq!(from.len(), to.len());
    // SAFETY: `to` has a place for each value.
    unsafe { convert(from, to.as_mut_ptr()) }
}

pub(crate) enum FloatBuffer {
    F32(Buffer<f32>),
    F16(Buffer<f16>),
    Bf16(Buffer<bf16>),
}

impl FloatBuffer {
    pub fn new(dims: &[usize], dtype: DType) -> Result<Self> {
        Ok(match dtype {
            DType::F16 => Self::F16(Buffer::new(dims)?),
            DType::BF16 => Self::Bf16(Buffer::new(dims)?),
            _ => Self::F32(Buffer::new(dims)?),
        })
    }

    /// `output`, to be read and written again.
    pub fn reopen(output: Output) -> Result<Self> {
        Ok(match output.storage {
            Storage::Cpu(CpuStorage::F32(values)) => Self::F32(Buffer::over(values, output.shape)),
            Storage::Cpu(CpuStorage::F16(values)) => Self::F16(Buffer::over(values, output.shape)),
            Storage::Cpu(CpuStorage::BF16(values)) => {
                Self::Bf16(Buffer::over(values, output.shape))
            }
            _ => bail!("no CPU kernel updates this tensor"),
        })
    }

    /// # Safety
    /// These elements must have been written, and no other thread may write them meanwhile.
    pub unsafe fn read(&self, offset: usize, to: &mut [f32]) -> Result<()> {
        with_inner!(Self, self, |buffer| {
            let start = buffer.part(offset, to.len());
            // SAFETY: `part` checks the bounds, and the caller vouches for the rest.
            convert_slice(unsafe { std::slice::from_raw_parts(start, to.len()) }, to)
        })
    }

    /// # Safety
    /// No other thread may use these elements meanwhile.
    pub unsafe fn write(&self, offset: usize, values: &[f32]) -> Result<()> {
        // SAFETY: `part` checks the bounds, and the caller vouches for the rest.
        with_inner!(Self, self, |buffer| unsafe {
            convert(values, buffer.part(offset, values.len()))
        })
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn finish(self) -> Output {
        // SAFETY: the caller vouches for the elements.
        with_inner!(Self, self, |buffer| unsafe { buffer.finish() })
    }
}

/// Rounds `values` as storing them in `dtype` would.
pub(crate) fn round_to(dtype: DType, values: &mut [f32]) -> Result<()> {
    fn through<T: Element>(values: &mut [f32]) -> Result<()> {
        let mut rounded = [T::default(); 256];
        values.chunks_mut(rounded.len()).try_for_each(|values| {
            convert_slice(values, &mut rounded[..values.len()])?;
            convert_slice(&rounded[..values.len()], values)
        })
    }
    match dtype {
        DType::F16 => through::<f16>(values),
        DType::BF16 => through::<bf16>(values),
        _ => Ok(()),
    }
}

/// Writes each run of values at its offset in the contiguous `tensor`, or `adds` it there.
pub(crate) fn update<'a>(
    tensor: &Tensor,
    adds: bool,
    runs: impl Iterator<Item = (usize, &'a [f32])>,
) -> Result<()> {
    fn typed<'a, T: Element>(
        data: &mut [T],
        adds: bool,
        mut runs: impl Iterator<Item = (usize, &'a [f32])>,
    ) -> Result<()> {
        let mut sums = Vec::new();
        runs.try_for_each(|(offset, values)| {
            let to = &mut data[offset..][..values.len()];
            if !adds {
                return convert_slice(values, to);
            }
            sums.resize(values.len(), 0f32);
            convert_slice(to, &mut sums)?;
            sums.iter_mut()
                .zip(values)
                .for_each(|(sum, value)| *sum += value);
            convert_slice(&sums, to)
        })
    }
    update_in_place("an update", &[tensor], |mut held| {
        let held = held.remove(0);
        match tensor.dtype() {
            DType::F16 => typed::<f16>(held.into_slice()?, adds, runs),
            DType::BF16 => typed::<bf16>(held.into_slice()?, adds, runs),
            _ => typed::<f32>(held.into_slice()?, adds, runs),
        }
    })
}
