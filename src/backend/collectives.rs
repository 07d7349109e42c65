//! What data parallelism needs of a library of collectives. NCCL provides it, and so does the tests'
//! stand-in, which is why it is public.

use std::time::Duration;

use candle_core::{Result, Tensor};

/// What each rank contributes to one round of [`Collectives::exchange`].
pub type Slot = [u8; SLOT_BYTES];
/// It holds an error's text.
pub const SLOT_BYTES: usize = 2048;

/// One collective on flat, contiguous tensors that are not empty. Reductions are sums.
#[derive(Debug)]
#[expect(missing_docs, reason = "NCCL's manual defines them")]
pub enum Transfer {
    ReduceScatter {
        whole: Tensor,
        part: Tensor,
    },
    /// Only the root's `to` is written, and it may be `from`.
    Reduce {
        from: Tensor,
        to: Tensor,
        root: usize,
    },
    AllReduce(Tensor),
    /// Each rank's part is in its place already.
    AllGather(Tensor),
    Broadcast {
        tensor: Tensor,
        root: usize,
    },
}

/// Transfers that may still run. Work that is launched after it is dropped comes after them.
pub type InFlight = Box<dyn Send + Sync>;

/// Every rank must make the same calls in the same order.
pub trait Collectives: Send + Sync {
    /// Starts `transfers` after the work that has been launched so far.
    fn start(&self, transfers: Vec<Transfer>) -> Result<InFlight>;

    /// Every rank's slot. It waits for all earlier transfers, and for no other work.
    fn exchange(&self, own: &Slot, timeout: Duration) -> Result<Vec<Slot>>;

    /// Ends whatever runs, and takes part in nothing more.
    fn abort(&self);
}
