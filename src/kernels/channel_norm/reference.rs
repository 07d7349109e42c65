//! The reference, in plain candle ops.

use candle_core::{D, Result, Tensor};

use super::op::{ChannelNormOp, broadcast_dims};
use crate::backend::dtype::compute_dtype;
use crate::backend::in_place::check_apart;
use crate::backend::reduction::Grouping;

/// The output and the statistics. It also updates the running ones.
pub(super) fn forward(op: &ChannelNormOp) -> Result<(Tensor, Tensor)> {
    let groups = as_rows(op)?;
    let [mean, variance] = match op.given_stats() {
        Some((mean, variance)) => {
            let column = |stat: &Tensor| stat.detach().to_dtype(groups.dtype())?.unsqueeze(1);
            [column(mean)?, column(variance)?]
        }
        None => moments(op, &groups)?,
    };
    let inv_std = (&variance + op.norm.eps)?.sqrt()?.recip()?;
    let y = normalise(op, &groups, &mean, &inv_std)?;
    let stats = [mean.detach(), inv_std.detach()];
    let stats = Tensor::cat(&stats[2 - op.stats_per_group()..], 1)?.reshape(op.stats_dims())?;

    if let Some((running, blend)) = op.update() {
        check_apart(op.norm.name, &running)?;
        let moments = [mean, variance].into_iter().zip(blend.taken);
        for (stat, (moment, taken)) in running.into_iter().rev().zip(moments.rev()) {
            let kept = (stat.detach().to_dtype(groups.dtype())? * blend.kept)?;
            let new = (kept + moment.detach().squeeze(1)? * taken)?;
            stat.slice_set(&new.to_dtype(stat.dtype())?, 0, 0)?;
        }
    }
    Ok((y, stats))
}

/// The output from saved statistics, which are constants.
pub(super) fn from_stats(op: &ChannelNormOp, stats: &Tensor) -> Result<Tensor> {
    let column = |k| stats.narrow(1, k, 1);
    normalise(op, &as_rows(op)?, &column(0)?, &column(1)?)
}

/// The axis that `as_rows` moves to the front.
fn leading_axis(op: &ChannelNormOp) -> usize {
    match op.norm.grouping {
        Grouping::Channel(axis) => axis,
        _ => 0,
    }
}

/// `[groups, elements]`.
fn as_rows(op: &ChannelNormOp) -> Result<Tensor> {
    let x = op.x.to_dtype(compute_dtype(op.x.dtype()))?;
    x.transpose(0, leading_axis(op))?
        .reshape((op.shape.groups(), ()))
}

fn moments(op: &ChannelNormOp, groups: &Tensor) -> Result<[Tensor; 2]> {
    let mean = groups.mean_keepdim(D::Minus1)?;
    let mean = if op.norm.centered {
        mean
    } else {
        mean.zeros_like()?
    };
    let squares = groups.broadcast_sub(&mean)?.sqr()?.sum_keepdim(D::Minus1)?;
    Ok([mean, (squares * op.per_count())?])
}

fn normalise(
    op: &ChannelNormOp,
    groups: &Tensor,
    mean: &Tensor,
    inv_std: &Tensor,
) -> Result<Tensor> {
    let (x, axis) = (&op.x, leading_axis(op));
    let y = groups.broadcast_sub(mean)?.broadcast_mul(inv_std)?;
    let mut y = y
        .reshape(x.transpose(0, axis)?.shape())?
        .transpose(0, axis)?
        .contiguous()?;
    let per_channel = broadcast_dims(x, op.num_groups().map_or(axis, |_| 1));
    let spread = |parameter: &Tensor| {
        parameter
            .to_dtype(groups.dtype())?
            .reshape(&per_channel[..])
    };
    if let Some(weight) = op.weight.as_ref() {
        y = y.broadcast_mul(&spread(weight)?)?;
    }
    if let Some(bias) = op.bias.as_ref() {
        y = y.broadcast_add(&spread(bias)?)?;
    }
    y.to_dtype(x.dtype())
}
