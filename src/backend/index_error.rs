//! Indices out of range, which a GPU can only report later.

use std::ops::Range;

use candle_core::{Device, Error, Result, Tensor};

use super::check::fail;

pub(crate) struct IndexError {
    pub operator: &'static str,
    pub argument: &'static str,
    pub index: i64,
    /// Counted through the indices in row-major order.
    pub position: usize,
    pub allowed: Range<usize>,
}

impl From<IndexError> for Error {
    fn from(bad: IndexError) -> Self {
        let IndexError {
            operator,
            argument,
            index,
            position,
            allowed,
        } = bad;
        let message = format!(
            "{operator}: {argument} must be in {allowed:?}, got {index} at position {position}"
        );
        Self::Msg(message).bt()
    }
}

/// Fetches u32 `ends`, which must neither decrease nor pass `most`.
pub(crate) fn read_ends(
    operator: &'static str,
    argument: &'static str,
    ends: &Tensor,
    most: usize,
) -> Result<Vec<usize>> {
    let mut lowest = 0;
    let check = |(position, end): (usize, u32)| {
        let allowed = lowest..most + 1;
        lowest = end as usize;
        if allowed.contains(&lowest) {
            return Ok(lowest);
        }
        Err(IndexError {
            operator,
            argument,
            index: end.into(),
            position,
            allowed,
        }
        .into())
    };
    let ends = ends.detach().contiguous()?.to_vec1()?;
    ends.into_iter().enumerate().map(check).collect()
}

/// Returns an error if a kernel on `device` has met an index out of range since the last call.
///
/// On CUDA such an index reads and writes nothing, and selects NaN. Groups' ends that decrease or
/// pass the rows count too, as do attention's offsets: the results are NaN, and nothing is
/// accumulated. So does a [`checkpoint`](crate::checkpoint) whose function has changed its output.
/// This call waits for the GPU and names one such index with its position; the device
/// stays usable. Make it wherever you wait anyway, such as after reading the loss. On other devices
/// the operator itself returns the error, and this does nothing.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let device = &Device::cuda_if_available(0)?;
/// let (x, ids) = (Tensor::new(&[1f32], device)?, Tensor::new(&[5u32], device)?);
/// let outcome = ops::index_select(&x, &ids, 0).and_then(|_| candle_fused::check_indices(device));
/// assert!(outcome.unwrap_err().to_string().contains("got 5 at position 0"));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn check_indices(device: &Device) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => match super::cuda::take_index_error(device)? {
            Some(bad) if [bad.operator, bad.argument] == CHANGED_OUTPUT => changed_output(),
            bad => bad.map_or(Ok(()), |bad| Err(bad.into())),
        },
        _ => Ok(()),
    }
}

/// The operator and the argument under which a GPU reports that a checkpoint's output has changed.
#[cfg(feature = "cuda")]
pub(crate) const CHANGED_OUTPUT: [&str; 2] = ["checkpoint", "output"];

pub(crate) fn changed_output<T>() -> Result<T> {
    not_repeatable("other values in an output, as from `Tensor::rand` or a KV cache")
}

/// The error of a checkpointed function whose recomputation differs from its first run.
pub(crate) fn not_repeatable<T>(got: &str) -> Result<T> {
    let expected = "do the same when it is called again";
    fail("checkpoint", "the function", expected, got)
}
