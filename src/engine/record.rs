//! Decides what the graph keeps of a new node: only the values that its derivative reads.

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_core::{Layout, Shape, Tensor, seams};

use super::needs_grad;
use crate::autograd::graph::without_values;
use crate::autograd::mode::Mode;
use crate::autograd::node::carries_gradient;
use crate::backend::output::Output;

/// Calls `$visit` on each input of an op, by shared or by mutable reference.
macro_rules! for_inputs {
    ($op:expr, $visit:expr) => {
        match $op {
            Op::Cat(parts, _) => parts.into_iter().for_each($visit),
            Op::Scatter(a, b, c, _)
            | Op::ScatterAdd(a, b, c, _)
            | Op::IndexAdd(a, b, c, _)
            | Op::WhereCond(a, b, c)
            | Op::CustomOp3(a, b, c, _) => [a, b, c].into_iter().for_each($visit),
            Op::Binary(a, b, _)
            | Op::Matmul(a, b)
            | Op::Gather(a, b, _)
            | Op::IndexSelect(a, b, _)
            | Op::SliceScatter0(a, b, _)
            | Op::Conv1D {
                arg: a, kernel: b, ..
            }
            | Op::Conv2D {
                arg: a, kernel: b, ..
            }
            | Op::ConvTranspose1D {
                arg: a, kernel: b, ..
            }
            | Op::ConvTranspose2D {
                arg: a, kernel: b, ..
            }
            | Op::CustomOp2(a, b, _) => [a, b].into_iter().for_each($visit),
            Op::Unary(a, _)
            | Op::Cmp(a, _)
            | Op::Reduce(a, ..)
            | Op::AvgPool2D { arg: a, .. }
            | Op::MaxPool2D { arg: a, .. }
            | Op::UpsampleNearest1D { arg: a, .. }
            | Op::UpsampleNearest2D { arg: a, .. }
            | Op::UpsampleBilinear2D { arg: a, .. }
            | Op::Affine { arg: a, .. }
            | Op::ToDType(a)
            | Op::Copy(a)
            | Op::Broadcast(a)
            | Op::Narrow(a, ..)
            | Op::Reshape(a)
            | Op::ToDevice(a)
            | Op::Transpose(a, ..)
            | Op::Permute(a, _)
            | Op::Elu(a, _)
            | Op::Powf(a, _)
            | Op::CustomOp1(a, _) => [a].into_iter().for_each($visit),
        }
    };
}

/// The inputs of the op that made `node`.
pub(super) fn inputs(node: &Tensor) -> Vec<&Tensor> {
    let mut inputs = Vec::new();
    if let Some(op) = seams::op(node) {
        for_inputs!(op, |input| inputs.push(input));
    }
    inputs
}

/// Whether the derivative reads each of the first three inputs. It reads no later one.
fn reads(op: &Op) -> [bool; 3] {
    use UnaryOp::{Abs, Cos, Erf, Log, Sin, Sqr};
    match op {
        Op::Binary(a, b, BinaryOp::Mul) | Op::Matmul(a, b) => [needs_grad(b), needs_grad(a), false],
        Op::Binary(_, b, BinaryOp::Div) => [needs_grad(b), true, false],
        Op::Gather(..)
        | Op::IndexSelect(..)
        | Op::Scatter(..)
        | Op::ScatterAdd(..)
        | Op::IndexAdd(..) => [false, true, false],
        Op::WhereCond(..) => [true, false, false],
        Op::Binary(.., BinaryOp::Maximum | BinaryOp::Minimum)
        | Op::Unary(_, Abs | Cos | Erf | Log | Sin | Sqr)
        | Op::Powf(..)
        | Op::Reduce(_, ReduceOp::Max | ReduceOp::Min, _)
        | Op::CustomOp1(..)
        | Op::CustomOp2(..)
        | Op::CustomOp3(..) => [true; 3],
        _ => [false; 3],
    }
}

pub(super) fn record(mut op: Op) -> Option<Op> {
    let mut is_tracked = false;
    for_inputs!(&op, |input| is_tracked |= needs_grad(input));
    if !is_tracked || !Mode::current().grad_enabled || matches!(op, Op::Cmp(..)) {
        return None;
    }
    let mut reads = reads(&op).into_iter();
    for_inputs!(&mut op, |input: &mut Tensor| {
        if reads.next() != Some(true) {
            *input = without_values(input);
        }
    });
    Some(op)
}

/// What the graph keeps of `op`, if any of its `inputs` is tracked.
pub(super) fn node_for(inputs: &[&Tensor], op: impl FnOnce() -> Op) -> Option<Op> {
    let is_tracked = inputs.iter().any(|input| carries_gradient(input));
    is_tracked.then(op).and_then(record)
}

/// A kernel's `output`, as the result of candle's own `op` on `inputs`.
pub(super) fn as_node(output: Output, inputs: &[&Tensor], op: impl FnOnce() -> Op) -> Tensor {
    let (storage, shape) = output.into_parts();
    seams::node(storage, shape, node_for(inputs, op))
}

/// The same for contiguous `values` that were computed outside the graph, in a new `shape`.
pub(super) fn adopt(
    values: &Tensor,
    shape: impl Into<Shape>,
    inputs: &[&Tensor],
    op: impl FnOnce() -> Op,
) -> Tensor {
    let layout = Layout::contiguous_with_offset(shape, values.layout().start_offset());
    assert!(values.is_contiguous() && layout.shape().elem_count() == values.elem_count());
    // SAFETY: the layout covers the same elements.
    unsafe { seams::view(values, layout, node_for(inputs, op)) }
}
