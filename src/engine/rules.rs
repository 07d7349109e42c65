//! The derivative of each of candle's ops. At ties and kinks they are PyTorch's.
//!
//! Rules are written in `Tensor`'s own methods, which run this crate's kernels, and which build a
//! graph of their own for second-order gradients.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::op::{BinaryOp, Op, ReduceOp};
use candle_core::{Result, Tensor, bail, seams};

use super::accumulate::{Scaled, Slice, Term};
use super::walk::Pending;
use super::{indexing, matmul, record, unary};
use crate::autograd::dispatch::keeps_graph_of_gradients;
use crate::autograd::mode::Mode;
use crate::backend::dtype::compute_dtype;

/// What an error calls `node`.
pub(super) fn name(node: &Tensor) -> &'static str {
    match seams::op(node) {
        Some(Op::CustomOp1(_, op)) => op.name(),
        Some(Op::CustomOp2(.., op)) => op.name(),
        Some(Op::CustomOp3(.., op)) => op.name(),
        _ => "backward",
    }
}

/// Hands the gradient `dy` of `y`, the result of `op`, on to the inputs.
pub(super) fn apply<'g>(op: &'g Op, y: &'g Tensor, dy: Scaled, to: &mut Pending<'g>) -> Result<()> {
    match op {
        Op::CustomOp1(..) | Op::CustomOp2(..) | Op::CustomOp3(..) => custom(op, y, dy, to),
        // candle's kernels do not all take empty tensors.
        _ if y.elem_count() == 0 => {
            (record::inputs(y).into_iter()).try_for_each(|x| to.give(x, || x.zeros_like()))
        }
        Op::Binary(a, b, binary_op) => binary(*binary_op, a, b, &dy, to),
        Op::Unary(x, unary_op) => to.give(x, || unary::gradient(*unary_op, &dy, x, y)),
        Op::Powf(x, exponent) => to.give(x, || unary::power_gradient(*exponent, &dy, x)),
        Op::Affine { arg, mul, .. } => to.give(arg, || dy.times(*mul)),
        Op::WhereCond(mask, on_true, on_false) => {
            let zeros = zeros_like(y)?;
            to.give(on_true, || dy.through(|dy| mask.where_cond(dy, &zeros)))?;
            to.give(on_false, || dy.through(|dy| mask.where_cond(&zeros, dy)))
        }
        Op::Matmul(a, b) => matmul::gradients(a, b, &dy, to),
        Op::Reduce(x, ReduceOp::Sum, _) => {
            // The mean of half-precision values sums into f32.
            to.give(x, || {
                dy.value()?.to_dtype(x.dtype())?.broadcast_as(x.shape())
            })
        }
        Op::Reduce(x, ReduceOp::Max | ReduceOp::Min, _) => to.give(x, || extremum(&dy, x, y)),
        Op::Broadcast(x) => to.give(x, || dy.through(|dy| sum_to(dy, x))),

        Op::Copy(x) => to.give(x, || Ok(dy)),
        Op::ToDType(x) => to.give(x, || dy.value()?.to_dtype(x.dtype())),
        Op::ToDevice(x) => to.give(x, || dy.contiguous()?.to_device(x.device())),
        Op::Reshape(x) => to.give(x, || reshaped(&dy, x)),
        Op::Transpose(x, i, j) => to.give(x, || dy.through(|dy| dy.transpose(*i, *j))),
        Op::Permute(x, axes) => {
            let mut back = vec![0; axes.len()];
            axes.iter()
                .enumerate()
                .for_each(|(place, &axis)| back[axis] = place);
            to.give(x, || dy.through(|dy| dy.permute(back)))
        }
        &Op::Narrow(ref x, axis, start, _) => to.give(x, || {
            Ok(Term::Slice(Slice {
                axis,
                start,
                values: dy.value()?,
            }))
        }),
        Op::Cat(parts, axis) => {
            let mut start = 0;
            parts.iter().try_for_each(|part| {
                let len = part.dim(*axis)?;
                start += len;
                to.give(part, || dy.through(|dy| dy.narrow(*axis, start - len, len)))
            })
        }
        Op::SliceScatter0(base, source, start) => {
            to.give(source, || {
                dy.through(|dy| dy.narrow(0, *start, source.dim(0)?))
            })?;
            to.give(base, || {
                dy.through(|dy| dy.slice_scatter0(&source.zeros_like()?, *start))
            })
        }
        Op::Gather(..)
        | Op::IndexSelect(..)
        | Op::Scatter(..)
        | Op::ScatterAdd(..)
        | Op::IndexAdd(..) => indexing::gradients(op, &dy, to),

        // The first two give integers. On tracked input, the rest become this crate's operators.
        Op::Cmp(..)
        | Op::Reduce(_, ReduceOp::ArgMax | ReduceOp::ArgMin, _)
        | Op::Elu(..)
        | Op::Conv1D { .. }
        | Op::Conv2D { .. }
        | Op::ConvTranspose1D { .. }
        | Op::ConvTranspose2D { .. }
        | Op::AvgPool2D { .. }
        | Op::MaxPool2D { .. }
        | Op::UpsampleNearest1D { .. }
        | Op::UpsampleNearest2D { .. }
        | Op::UpsampleBilinear2D { .. } => {
            bail!("backward: a node was built before the engine was in place")
        }
    }
}

/// One zero, broadcast.
pub(super) fn zeros_like(x: &Tensor) -> Result<Tensor> {
    Tensor::zeros((), x.dtype(), x.device())?.broadcast_as(x.shape())
}

fn binary<'g>(
    op: BinaryOp,
    a: &'g Tensor,
    b: &'g Tensor,
    dy: &Scaled,
    to: &mut Pending<'g>,
) -> Result<()> {
    match op {
        BinaryOp::Add | BinaryOp::Sub => {
            to.give(a, || Ok(dy.clone()))?;
            to.give(b, || dy.times(if op == BinaryOp::Add { 1.0 } else { -1.0 }))
        }
        BinaryOp::Mul => {
            to.give(a, || dy.mul(b))?;
            to.give(b, || dy.mul(a))
        }
        BinaryOp::Div => {
            to.give(a, || dy.through(|dy| dy.div(b)))?;
            to.give(b, || {
                // The quotient by b twice can leave half precision where the gradient does not.
                let wide = |t: &Tensor| t.to_dtype(compute_dtype(t.dtype()));
                let divisor = wide(b)?;
                let slope = wide(a)?.div(&divisor)?.div(&divisor)?;
                dy.through(wide)?
                    .times(-1.0)?
                    .mul(&slope)?
                    .to_dtype(b.dtype())
            })
        }
        BinaryOp::Maximum | BinaryOp::Minimum => {
            let shared = a
                .eq(b)?
                .where_cond(&dy.times(0.5)?.value()?, &dy.value()?)?;
            let unless_beaten = |x: &Tensor, other: &Tensor| {
                let is_beaten = if op == BinaryOp::Maximum {
                    x.lt(other)
                } else {
                    x.gt(other)
                };
                is_beaten?.where_cond(&zeros_like(x)?, &shared)
            };
            to.give(a, || unless_beaten(a, b))?;
            to.give(b, || unless_beaten(b, a))
        }
    }
}

/// Equal extremes share the gradient, as in PyTorch's `amax`.
fn extremum(dy: &Scaled, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let (is_extreme, wide) = (x.eq(&y.broadcast_as(x.shape())?)?, compute_dtype(x.dtype()));
    let count = sum_to(&is_extreme.to_dtype(wide)?, y)?;
    let share = dy
        .value()?
        .to_dtype(wide)?
        .div(&count)?
        .to_dtype(x.dtype())?;
    is_extreme.where_cond(&share.broadcast_as(x.shape())?, &zeros_like(x)?)
}

/// Sums `dy` over the axes along which `x` was broadcast.
fn sum_to(dy: &Tensor, x: &Tensor) -> Result<Tensor> {
    let added = dy.rank() - x.rank();
    let was_broadcast = |&axis: &usize| axis < added || dy.dims()[axis] != x.dims()[axis - added];
    let axes = Vec::from_iter(
        (0..dy.rank())
            .filter(was_broadcast)
            .filter(|&axis| dy.dims()[axis] != 1),
    );
    let sum = if axes.is_empty() {
        dy.clone()
    } else {
        dy.sum_keepdim(axes)?
    };
    (0..added).try_fold(sum, |sum, _| sum.squeeze(0))
}

/// It is a view where only axes of size 1 come or go. A copy applies the factor on the way.
fn reshaped(dy: &Scaled, x: &Tensor) -> Result<Scaled> {
    let units = |t: &Tensor| Vec::from_iter((0..t.rank()).filter(|&axis| t.dims()[axis] == 1));
    let others = |t: &Tensor| Vec::from_iter(t.dims().iter().copied().filter(|&size| size != 1));
    if dy.tensor.is_contiguous() {
        dy.through(|dy| dy.reshape(x.shape()))
    } else if others(&dy.tensor) == others(x) {
        dy.through(|dy| {
            let bare = units(dy)
                .into_iter()
                .try_rfold(dy.clone(), |t, axis| t.squeeze(axis))?;
            units(x)
                .into_iter()
                .try_fold(bare, |t, axis| t.unsqueeze(axis))
        })
    } else {
        dy.value()?.reshape(x.shape()).map(Scaled::from)
    }
}

fn custom<'g>(op: &'g Op, y: &'g Tensor, dy: Scaled, to: &mut Pending<'g>) -> Result<()> {
    // Other crates' ops count on a contiguous gradient, which candle's engine always gave them.
    let is_foreign = seams::has_values(y) && !seams::notes(y).is_fused.load(Relaxed);
    let dy = if is_foreign {
        dy.contiguous()?
    } else {
        dy.value()?
    };
    let gradients = Mode::DEFAULT.run(|| match op {
        Op::CustomOp1(a, op) => op.bwd(a, y, &dy).map(|da| [da, None, None]),
        Op::CustomOp2(a, b, op) => op.bwd(a, b, y, &dy).map(|(da, db)| [da, db, None]),
        Op::CustomOp3(a, b, c, op) => op.bwd(a, b, c, y, &dy).map(Into::into),
        _ => unreachable!("it is a custom op"),
    })?;
    drop(dy);
    for (x, dx) in record::inputs(y).into_iter().zip(gradients) {
        let Some(dx) = dx else { continue };
        to.give(x, || {
            if (dx.dims(), dx.dtype()) != (x.dims(), x.dtype()) || !super::share_device(&dx, x) {
                let describe = |t: &Tensor| {
                    format!(
                        "{:?} {:?} on {:?}",
                        t.dtype(),
                        t.dims(),
                        t.device().location()
                    )
                };
                bail!(
                    "{}: its backward pass must give {}, got {}",
                    name(y),
                    describe(x),
                    describe(&dx)
                );
            }
            Ok(if keeps_graph_of_gradients() {
                dx
            } else {
                dx.detach()
            })
        })?;
    }
    Ok(())
}
