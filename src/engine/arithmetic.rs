//! candle's arithmetic, casts, copies and reductions, on this crate's kernels. Each returns `None` for
//! arguments that no kernel takes, which candle then computes or refuses.

use candle_core::op::{BinaryOp, CmpOp, Op, ReduceOp};
use candle_core::{DType, Result, Tensor};

use super::record::{adopt, as_node};
use super::{are_alike, is_fused, share_device};
use crate::autograd::node::carries_gradient;
use crate::backend::dtype::{compute_dtype, is_kernel_dtype};
use crate::kernels::reduce::{Reduction, reduce};
use crate::kernels::strided::{self, Formula, map};

/// `formula` of inputs that have one dtype and device, as the result of `op`.
pub(super) fn elementwise(
    formula: Formula,
    inputs: &[&Tensor],
    op: impl FnOnce() -> Op,
) -> Result<Option<Tensor>> {
    let first = inputs[0];
    if !is_fused(first) || !inputs[1..].iter().all(|other| are_alike(first, other)) {
        return Ok(None);
    }
    Ok(Some(as_node(
        map(formula, inputs, first.dtype())?,
        inputs,
        op,
    )))
}

pub(super) fn binary(a: &Tensor, b: &Tensor, op: BinaryOp) -> Result<Option<Tensor>> {
    let formula = match op {
        BinaryOp::Add => Formula::sum([1.0; 4]),
        BinaryOp::Sub => Formula::sum([1.0, -1.0, 0.0, 0.0]),
        BinaryOp::Mul => Formula::Mul(1.0),
        BinaryOp::Div => Formula::Div,
        BinaryOp::Maximum => Formula::Maximum,
        BinaryOp::Minimum => Formula::Minimum,
    };
    elementwise(formula, &[a, b], || Op::Binary(a.clone(), b.clone(), op))
}

pub(super) fn compare(a: &Tensor, b: &Tensor, op: CmpOp) -> Result<Option<Tensor>> {
    let compare = || Ok(map(Formula::Compare(op), &[a, b], DType::U8)?.into_tensor());
    (is_fused(a) && are_alike(a, b)).then(compare).transpose()
}

pub(super) fn select(mask: &Tensor, a: &Tensor, b: &Tensor) -> Result<Option<Tensor>> {
    if !is_fused(a) || !are_alike(a, b) || mask.dtype() != DType::U8 || !share_device(mask, a) {
        return Ok(None);
    }
    let y = map(Formula::Select, &[mask, a, b], a.dtype())?;
    Ok(Some(as_node(y, &[a, b], || {
        Op::WhereCond(mask.clone(), a.clone(), b.clone())
    })))
}

/// At a bound the whole gradient goes to `x`, where `maximum` and `minimum` would halve it.
pub(super) fn clamp(x: &Tensor, low: &Tensor, high: &Tensor) -> Result<Option<Tensor>> {
    let clamp = || {
        let raised = x.lt(low)?.where_cond(low, x)?;
        raised.gt(high)?.where_cond(high, &raised)
    };
    let is_tracked = [x, low, high].into_iter().any(carries_gradient);
    (is_tracked && x.elem_count() > 0).then(clamp).transpose()
}

pub(super) fn cast(x: &Tensor, dtype: DType) -> Result<Option<Tensor>> {
    if !is_fused(x) || !is_kernel_dtype(dtype) {
        return Ok(None);
    }
    if x.dtype() != DType::F32 && dtype != DType::F32 {
        return x.to_dtype(DType::F32)?.to_dtype(dtype).map(Some);
    }
    Ok(Some(as_node(
        map(Formula::COPY, &[x], dtype)?,
        &[x],
        || Op::ToDType(x.clone()),
    )))
}

pub(super) fn cat(parts: &[&Tensor], axis: usize) -> Result<Option<Tensor>> {
    if !parts.iter().any(|part| is_fused(part))
        || !parts.iter().all(|part| are_alike(parts[0], part))
    {
        return Ok(None);
    }
    let op = || Op::Cat(parts.iter().copied().cloned().collect(), axis);
    // Repeats of one tensor, as of grouped heads' keys, take one launch.
    if parts.iter().all(|part| part.id() == parts[0].id()) {
        let (mut dims, one) = (parts[0].dims().to_vec(), parts[0].detach().unsqueeze(axis)?);
        let repeated = one.broadcast_as([&dims[..axis], &[parts.len()], &dims[axis..]].concat())?;
        dims[axis] *= parts.len();
        return Ok(Some(adopt(&repeated.force_contiguous()?, dims, parts, op)));
    }
    Ok(Some(as_node(strided::cat(parts, axis)?, parts, op)))
}

pub(super) fn reduction(
    x: &Tensor,
    op: ReduceOp,
    axes: &[usize],
    keeps_axes: bool,
) -> Result<Option<Tensor>> {
    match is_fused(x) {
        true => reduced(x, op, axes, keeps_axes, x.dtype()),
        false => Ok(None),
    }
}

/// A sum in half precision could overflow, and would be rounded twice.
pub(super) fn mean(x: &Tensor, axes: &[usize], keeps_axes: bool) -> Result<Option<Tensor>> {
    if !is_fused(x) {
        return Ok(None);
    }
    let count: usize = axes.iter().map(|&axis| x.dims()[axis]).product();
    let sum = reduced(x, ReduceOp::Sum, axes, keeps_axes, compute_dtype(x.dtype()))?;
    sum.map(|sum| (sum / count as f64)?.to_dtype(x.dtype()))
        .transpose()
}

fn reduced(
    x: &Tensor,
    op: ReduceOp,
    axes: &[usize],
    keeps_axes: bool,
    dtype: DType,
) -> Result<Option<Tensor>> {
    let reduction = match op {
        ReduceOp::Sum => Reduction::Sum,
        ReduceOp::Max => Reduction::Max,
        ReduceOp::Min => Reduction::Min,
        ReduceOp::ArgMax | ReduceOp::ArgMin => return Ok(None),
    };
    let values = reduce(reduction, x, axes, dtype)?;
    let kept = adopt(&values, values.shape(), &[x], || {
        Op::Reduce(x.clone(), op, values.dims().to_vec())
    });
    if keeps_axes {
        return Ok(Some(kept));
    }
    let others = (0..x.rank()).filter(|axis| !axes.contains(axis));
    kept.reshape(Vec::from_iter(others.map(|axis| x.dims()[axis])))
        .map(Some)
}
