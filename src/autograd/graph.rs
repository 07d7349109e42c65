//! What the graph keeps of a tensor. Under `cargo fused` an edge can hold a tensor's identity, shape
//! and history without its values. On the published candle-core it holds all of it.

use candle_core::Tensor;
#[cfg(patched)]
use candle_core::{op, seams};

/// `tensor`, for a node whose derivative does not read it.
#[cfg(patched)]
pub(crate) fn without_values(tensor: &Tensor) -> Tensor {
    let is_needed = !seams::has_values(tensor) || seams::is_cut(tensor);
    match is_needed || reads_own_output(tensor) || is_view_of_variable(tensor) {
        true => tensor.clone(),
        false => seams::without_values(tensor),
    }
}

#[cfg(not(patched))]
pub(crate) fn without_values(tensor: &Tensor) -> Tensor {
    tensor.clone()
}

pub(crate) fn has_values(_tensor: &Tensor) -> bool {
    #[cfg(patched)]
    return seams::has_values(_tensor);
    #[cfg(not(patched))]
    true
}

/// Says that the backward pass of `node`, one of this crate's, does not read its output.
pub(super) fn mark_unread(_node: &Tensor) {
    #[cfg(patched)]
    (seams::notes(_node).is_unread).store(true, std::sync::atomic::Ordering::Relaxed);
}

#[cfg(patched)]
fn reads_own_output(tensor: &Tensor) -> bool {
    use op::Op::{CustomOp1, CustomOp2, CustomOp3, Reduce, Unary};
    use op::UnaryOp::{Exp, Recip, Sqrt, Tanh};
    match seams::op(tensor) {
        Some(CustomOp1(..) | CustomOp2(..) | CustomOp3(..)) => {
            !(seams::notes(tensor).is_unread).load(std::sync::atomic::Ordering::Relaxed)
        }
        Some(Unary(_, Exp | Recip | Sqrt | Tanh)) => true,
        Some(Reduce(_, reduction, _)) => *reduction != op::ReduceOp::Sum,
        _ => false,
    }
}

/// A variable counts as a view of itself.
#[cfg(patched)]
pub(crate) fn is_view_of_variable(mut tensor: &Tensor) -> bool {
    use op::Op::{Broadcast, Narrow, Permute, Reshape, Transpose};
    while let Some(
        Broadcast(base) | Narrow(base, ..) | Permute(base, _) | Reshape(base) | Transpose(base, ..),
    ) = seams::op(tensor)
    {
        if !shares_storage(base, tensor) {
            return false;
        }
        tensor = base;
    }
    tensor.is_variable()
}

#[cfg(patched)]
pub(crate) fn shares_storage(a: &Tensor, b: &Tensor) -> bool {
    seams::has_values(a) && seams::storage_address(a) == seams::storage_address(b)
}
