//! A tensor's memory in any kernel dtype or as a u8 mask, read and written as f32 at any offset.

use candle_core::{DType, Result, Storage, Tensor, WithDType, bail};
use half::{bf16, f16};

use super::buffers::Buffer;
use super::floats::FloatBuffer;
use super::{Element, convert};
use crate::backend::operands::Operands;
use crate::backend::output::Output;

/// A tensor's storage, from its first element on.
#[derive(Clone, Copy)]
pub(crate) enum AnyValues<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
    U8(&'a [u8]),
}

impl<'a> AnyValues<'a> {
    pub fn of(operands: &'a Operands, tensor: &Tensor) -> Result<Self> {
        fn from<'a, T: WithDType>(storage: &'a Storage, tensor: &Tensor) -> Result<&'a [T]> {
            let Storage::Cpu(storage) = storage else {
                bail!("a CPU kernel got a tensor from another device")
            };
            Ok(&storage.as_slice()?[tensor.layout().start_offset()..])
        }
        let storage = operands.hold(tensor.clone());
        Ok(match tensor.dtype() {
            DType::F16 => Self::F16(from(storage, tensor)?),
            DType::BF16 => Self::Bf16(from(storage, tensor)?),
            DType::U8 => Self::U8(from(storage, tensor)?),
            _ => Self::F32(from(storage, tensor)?),
        })
    }

    /// Fills `to` with the elements from `start` on, `stride` apart.
    pub fn read(&self, start: usize, stride: usize, to: &mut [f32]) -> Result<()> {
        fn gather<T: Copy>(from: &[T], stride: usize, to: &mut [f32], widen: impl Fn(T) -> f32) {
            match stride {
                0 => to.fill(widen(from[0])),
                1 => to
                    .iter_mut()
                    .zip(from)
                    .for_each(|(to, &from)| *to = widen(from)),
                _ => (to.iter_mut().zip(from.iter().step_by(stride)))
                    .for_each(|(to, &from)| *to = widen(from)),
            }
        }
        fn halves<T: Element>(from: &[T], stride: usize, to: &mut [f32]) -> Result<()> {
            if stride == 1 {
                // SAFETY: `to` has a place for each value.
                return unsafe { convert(&from[..to.len()], to.as_mut_ptr()) };
            }
            gather(from, stride, to, T::widen);
            Ok(())
        }
        match self {
            Self::F32(from) => gather(&from[start..], stride, to, f32::widen),
            Self::U8(from) => gather(&from[start..], stride, to, f32::from),
            Self::F16(from) => halves(&from[start..], stride, to)?,
            Self::Bf16(from) => halves(&from[start..], stride, to)?,
        }
        Ok(())
    }

    /// As many adjacent elements as `room` takes. They are copied there unless they are f32.
    pub fn window<'b>(&self, start: usize, room: &'b mut [f32]) -> Result<&'b [f32]>
    where
        'a: 'b,
    {
        if let Self::F32(values) = self {
            return Ok(&values[start..][..room.len()]);
        }
        self.read(start, 1, room)?;
        Ok(room)
    }
}

pub(crate) enum AnyBuffer {
    Float(FloatBuffer),
    U8(Buffer<u8>),
}

impl AnyBuffer {
    pub fn new(dims: &[usize], dtype: DType) -> Result<Self> {
        Ok(match dtype {
            DType::U8 => Self::U8(Buffer::new(dims)?),
            _ => Self::Float(FloatBuffer::new(dims, dtype)?),
        })
    }

    /// # Safety
    /// No other thread may use these elements meanwhile.
    pub unsafe fn write(&self, offset: usize, values: &[f32]) -> Result<()> {
        // SAFETY: `part` checks the bounds, and the caller vouches for the rest.
        unsafe {
            match self {
                Self::Float(FloatBuffer::F32(buffer)) => (buffer.part(offset, values.len()))
                    .copy_from_nonoverlapping(values.as_ptr(), values.len()),
                Self::Float(buffer) => buffer.write(offset, values)?,
                Self::U8(buffer) => {
                    let start = buffer.part(offset, values.len());
                    for (i, &value) in values.iter().enumerate() {
                        start.add(i).write(u8::from(value != 0.0));
                    }
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn finish(self) -> Output {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            match self {
                Self::Float(buffer) => buffer.finish(),
                Self::U8(buffer) => buffer.finish(),
            }
        }
    }
}
