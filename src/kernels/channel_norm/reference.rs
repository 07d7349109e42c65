//! The specification, in plain candle ops.

use candle_core::{D, Result, Tensor};

use super::op::{Call, broadcast_dims};
use crate::backend::dtype::compute_dtype;
use crate::backend::in_place::check_apart;
use crate::backend::reduction::Grouping;

/// The output and the statistics. It also updates the running ones.
pub(super) fn forward(call: Call) -> Result<(Tensor, Tensor)> {
    let sets = as_rows(call)?;
    let [mean, variance] = match call.given_stats() {
        Some((mean, variance)) => {
            let column = |stat: &Tensor| stat.detach().to_dtype(sets.dtype())?.unsqueeze(1);
            [column(mean)?, column(variance)?]
        }
        None => moments(call, &sets)?,
    };
    let inv_std = (&variance + call.norm.eps)?.sqrt()?.recip()?;
    let y = normalise(call, &sets, &mean, &inv_std)?;
    let stats = [mean.detach(), inv_std.detach()];
    let stats = Tensor::cat(&stats[2 - call.stats_per_set()..], 1)?.reshape(call.stats_dims())?;

    if let Some((running, blend)) = call.update() {
        check_apart(call.norm.name, &running)?;
        let moments = [mean, variance].into_iter().zip(blend.taken);
        for (stat, (moment, taken)) in running.into_iter().rev().zip(moments.rev()) {
            let kept = (stat.detach().to_dtype(sets.dtype())? * blend.kept)?;
            let new = (kept + moment.detach().squeeze(1)? * taken)?;
            stat.slice_set(&new.to_dtype(stat.dtype())?, 0, 0)?;
        }
    }
    Ok((y, stats))
}

/// The output, for the backward: given statistics are read from the saved `stats`.
pub(super) fn forward_again(call: Call, stats: &Tensor) -> Result<Tensor> {
    if !call.norm.given_stats {
        return Ok(forward(call)?.0);
    }
    let column = |k| stats.detach().narrow(1, k, 1);
    normalise(call, &as_rows(call)?, &column(0)?, &column(1)?)
}

/// The axis that `as_rows` moves to the front.
fn leading_axis(call: Call) -> usize {
    match call.norm.grouping {
        Grouping::Channel(axis) => axis,
        _ => 0,
    }
}

/// `[sets, elements]`.
fn as_rows(call: Call) -> Result<Tensor> {
    let x = call.x.to_dtype(compute_dtype(call.x.dtype()))?;
    x.transpose(0, leading_axis(call))?
        .reshape((call.shape.sets(), ()))
}

fn moments(call: Call, sets: &Tensor) -> Result<[Tensor; 2]> {
    let mean = sets.mean_keepdim(D::Minus1)?;
    let mean = if call.norm.centered {
        mean
    } else {
        mean.zeros_like()?
    };
    let squares = sets.broadcast_sub(&mean)?.sqr()?.sum_keepdim(D::Minus1)?;
    Ok([mean, (squares * call.per_count())?])
}

fn normalise(call: Call, sets: &Tensor, mean: &Tensor, inv_std: &Tensor) -> Result<Tensor> {
    let (x, axis) = (call.x, leading_axis(call));
    let y = sets.broadcast_sub(mean)?.broadcast_mul(inv_std)?;
    let mut y = y
        .reshape(x.transpose(0, axis)?.shape())?
        .transpose(0, axis)?
        .contiguous()?;
    let per_channel = broadcast_dims(x, call.groups().map_or(axis, |_| 1));
    let spread = |parameter: &Tensor| parameter.to_dtype(sets.dtype())?.reshape(&per_channel[..]);
    if let Some(weight) = call.weight {
        y = y.broadcast_mul(&spread(weight)?)?;
    }
    if let Some(bias) = call.bias {
        y = y.broadcast_add(&spread(bias)?)?;
    }
    y.to_dtype(x.dtype())
}
