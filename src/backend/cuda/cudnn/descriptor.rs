//! The one kind of object in cuDNN's graph API, which is set and read by attribute.

use std::ptr;

use candle_core::cuda::cudarc::cudnn::CudnnError;
use candle_core::cuda::cudarc::cudnn::sys::cudnnBackendAttributeType_t::{
    CUDNN_TYPE_BACKEND_DESCRIPTOR, CUDNN_TYPE_INT64,
};
use candle_core::cuda::cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
};

pub(super) type Outcome<T> = std::result::Result<T, CudnnError>;

#[repr(transparent)]
pub(super) struct Descriptor(pub sys::cudnnBackendDescriptor_t);

// SAFETY: a finalized descriptor is only read, and only under the lock of its GPU's library.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is live, and destroyed once.
        let _ = unsafe { sys::cudnnBackendDestroyDescriptor(self.0) };
    }
}

impl Descriptor {
    pub(super) fn new(kind: sys::cudnnBackendDescriptorType_t) -> Outcome<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: it writes one pointer.
        unsafe { sys::cudnnBackendCreateDescriptor(kind, &raw mut raw) }.result()?;
        Ok(Self(raw))
    }

    /// `T` must be the type that `kind` names.
    pub(super) fn with<T>(self, name: Name, kind: Type, values: &[T]) -> Outcome<Self> {
        // SAFETY: the descriptor is live, and the values are read at once.
        unsafe {
            sys::cudnnBackendSetAttribute(
                self.0,
                name,
                kind,
                values.len() as i64,
                values.as_ptr().cast(),
            )
        }
        .result()?;
        Ok(self)
    }

    pub(super) fn with_numbers<const N: usize>(
        self,
        name: Name,
        values: [usize; N],
    ) -> Outcome<Self> {
        self.with(name, CUDNN_TYPE_INT64, &values.map(|value| value as i64))
    }

    pub(super) fn with_part(self, name: Name, part: &Self) -> Outcome<Self> {
        self.with(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &[part.0])
    }

    pub(super) fn finalized(self) -> Outcome<Self> {
        // SAFETY: it is live.
        unsafe { sys::cudnnBackendFinalize(self.0) }.result()?;
        Ok(self)
    }

    /// Fills as many of the `values` as there are. `T` must be the type that `kind` names.
    pub(super) fn read<T>(&self, name: Name, kind: Type, mut values: Vec<T>) -> Outcome<Vec<T>> {
        let (room, mut count) = (values.len() as i64, 0);
        // SAFETY: the descriptor is live, and cuDNN is told the room.
        unsafe {
            sys::cudnnBackendGetAttribute(
                self.0,
                name,
                kind,
                room,
                &raw mut count,
                values.as_mut_ptr().cast(),
            )
        }
        .result()?;
        values.truncate(count as usize);
        Ok(values)
    }

    pub(super) fn parts(
        &self,
        name: Name,
        kind: sys::cudnnBackendDescriptorType_t,
        most: usize,
    ) -> Outcome<Vec<Self>> {
        let parts = (0..most).map(|_| Self::new(kind)).collect::<Outcome<_>>()?;
        self.read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, parts)
    }
}
