//! candle's indexing ops, forward and backward. Their sums are deterministic, and taken in f32.

use candle_core::op::Op;
use candle_core::{DType, Result, Tensor};

use super::accumulate::Scaled;
use super::record::adopt;
use super::walk::Pending;
use super::{are_alike, is_fused, is_fused_gradient, share_device};
use crate::autograd::node::carries_gradient;
use crate::kernels::gather::{self, MOST_ELEMENTS};
use crate::kernels::index_select::{index_select, index_select_backward};

fn takes(x: &Tensor, ids: &Tensor) -> bool {
    let is_index = matches!(ids.dtype(), DType::U8 | DType::U32 | DType::I64);
    // The operator's reference for second-order gradients is candle's own op.
    is_fused_gradient(x) && is_index && ids.elem_count() > 0 && share_device(x, ids)
}

fn takes_flat(x: &Tensor, ids: &Tensor) -> bool {
    takes(x, ids) && x.elem_count().max(ids.elem_count()) < MOST_ELEMENTS
}

pub(super) fn select(x: &Tensor, ids: &Tensor, axis: usize) -> Result<Option<Tensor>> {
    takes(x, ids)
        .then(|| index_select(x, ids, axis))
        .transpose()
}

pub(super) fn index_add(
    base: &Tensor,
    ids: &Tensor,
    source: &Tensor,
    axis: usize,
) -> Result<Option<Tensor>> {
    if !takes(base, ids) || !is_fused(source) || !are_alike(base, source) {
        return Ok(None);
    }
    let sum = (index_select_backward(&source.detach(), base, ids, axis)? + base.detach())?;
    let op = || Op::IndexAdd(base.clone(), ids.clone(), source.clone(), axis);
    Ok(Some(adopt(&sum, base.shape(), &[base, source], op)))
}

pub(super) fn gather(x: &Tensor, ids: &Tensor, axis: usize) -> Result<Option<Tensor>> {
    // candle misplaces the elements where the indices are shorter than `x` on another axis.
    if let Some(other) = (0..x.rank()).find(|&i| i != axis && ids.dims()[i] < x.dims()[i]) {
        let part = x.narrow(other, 0, ids.dims()[other])?.contiguous()?;
        return part.gather(ids, axis).map(Some);
    }
    let y = takes_flat(x, ids)
        .then(|| gather::gather(x, ids, axis))
        .transpose()?;
    Ok(y.map(|y| {
        adopt(&y, ids.shape(), &[x], || {
            Op::Gather(x.clone(), ids.clone(), axis)
        })
    }))
}

pub(super) fn scatter_add(
    base: &Tensor,
    ids: &Tensor,
    source: &Tensor,
    axis: usize,
) -> Result<Option<Tensor>> {
    if !takes_flat(base, ids) || !are_alike(base, source) {
        return Ok(None);
    }
    let sum = (gather::scattered(base, ids, source, axis)? + base.detach())?;
    let op = || Op::ScatterAdd(base.clone(), ids.clone(), source.clone(), axis);
    Ok(Some(adopt(&sum, base.shape(), &[base, source], op)))
}

/// candle records its view as a reshape, so on tracked input the windows are selected instead.
pub(super) fn unfold(x: &Tensor, axis: usize, size: usize, step: usize) -> Result<Option<Tensor>> {
    if !carries_gradient(x) {
        return Ok(None);
    }
    if step == 0 {
        candle_core::bail!("unfold: step must be at least 1, got 0");
    }
    let windows = (x.dim(axis)? - size) / step + 1;
    let ids = (0..windows).flat_map(|window| (0..size).map(move |i| (window * step + i) as i64));
    let selected = x
        .contiguous()?
        .index_select(&Tensor::from_iter(ids, x.device())?, axis)?;
    let dims = [&x.dims()[..axis], &[windows, size], &x.dims()[axis + 1..]].concat();
    let order = (0..dims.len()).filter(|&i| i != axis + 1).chain([axis + 1]);
    selected
        .reshape(dims)?
        .permute(Vec::from_iter(order))
        .map(Some)
}

pub(super) fn gradients<'g>(op: &'g Op, dy: &Scaled, to: &mut Pending<'g>) -> Result<()> {
    // candle's kernels, which serve the other dtypes, need contiguous operands.
    let dy = dy.through(|dy| {
        if is_fused_gradient(dy) {
            Ok(dy.clone())
        } else {
            dy.contiguous()
        }
    })?;
    match op {
        Op::IndexSelect(x, ids, axis) => to.give(x, || {
            dy.through(|dy| x.zeros_like()?.index_add(&ids.contiguous()?, dy, *axis))
        }),
        Op::Gather(x, ids, axis) => to.give(x, || {
            dy.through(|dy| match takes_flat(dy, ids) && takes_flat(x, ids) {
                true => gather::scattered(x, ids, dy, *axis),
                false => x.zeros_like()?.scatter_add(ids, &dy.contiguous()?, *axis),
            })
        }),
        Op::IndexAdd(base, ids, source, axis) => {
            to.give(base, || Ok(dy.clone()))?;
            to.give(source, || dy.through(|dy| dy.index_select(ids, *axis)))
        }
        Op::ScatterAdd(base, ids, source, axis) => {
            to.give(base, || Ok(dy.clone()))?;
            to.give(source, || dy.through(|dy| dy.gather(ids, *axis)))
        }
        Op::Scatter(base, ids, source, axis) => {
            to.give(base, || {
                dy.through(|dy| dy.scatter(ids, &source.zeros_like()?, *axis))
            })?;
            to.give(source, || dy.through(|dy| dy.gather(ids, *axis)))
        }
        _ => unreachable!("it is an indexing op"),
    }
}
