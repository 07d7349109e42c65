//! Keeps tensors in pinned host memory between the two passes. The copies overlap the kernels, and the
//! host waits for none. A tensor that is not on a CUDA GPU stays where it is.

use candle_core::{Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda::{
    pinned::{CopyStream, HostCopy},
    side_stream::Event,
};

/// It holds on to the pinned memory for the next pass, since pinning is slow.
#[derive(Debug, Default)]
pub(crate) struct Offloader {
    #[cfg(feature = "cuda")]
    stream: std::sync::Mutex<Option<std::sync::Arc<CopyStream>>>,
}

pub(crate) enum Stored {
    InPlace(Tensor),
    #[cfg(feature = "cuda")]
    OnHost(HostCopy),
}

/// A tensor that a copy reads or writes. When this ends, later kernels wait for that copy.
pub(crate) struct InFlight {
    /// It goes first, so that the wait comes before the tensor's memory is freed.
    #[cfg(feature = "cuda")]
    _copied: Option<Event>,
    tensor: Tensor,
}

impl Offloader {
    /// Hold the second result while the kernels that the copy should overlap are launched.
    pub fn store(&self, tensor: &Tensor) -> Result<(Stored, InFlight)> {
        #[cfg(feature = "cuda")]
        if tensor.device().is_cuda() && tensor.elem_count() > 0 {
            let tensor = tensor.contiguous()?;
            let stream = CopyStream::for_device(&mut super::lock(&self.stream), tensor.device())?;
            let (copy, copied) = stream.store(&tensor)?;
            return Ok((
                Stored::OnHost(copy),
                InFlight {
                    _copied: Some(copied),
                    tensor,
                },
            ));
        }
        let stored = Stored::InPlace(tensor.clone());
        let in_flight = stored.fetch()?;
        Ok((stored, in_flight))
    }
}

impl Stored {
    /// Starts to bring the tensor back.
    pub fn fetch(&self) -> Result<InFlight> {
        match self {
            Self::InPlace(tensor) => Ok(InFlight {
                #[cfg(feature = "cuda")]
                _copied: None,
                tensor: tensor.clone(),
            }),
            #[cfg(feature = "cuda")]
            Self::OnHost(copy) => copy.fetch().map(|(tensor, copied)| InFlight {
                _copied: Some(copied),
                tensor,
            }),
        }
    }
}

impl InFlight {
    pub fn arrived(self) -> Tensor {
        self.tensor
    }
}
