//! Pooling and resizing in plain candle ops, an axis at a time. candle's own have wrong gradients,
//! or none.

use candle_core::{D, DType, Device, Result, Tensor};

use super::op::{PoolOp, Reduction};
use super::windows::{Axis, Rule, Window};
use crate::backend::dtype::compute_dtype;

/// Marks the first of the largest values along the last axis, or else the last NaN.
fn is_maximum(values: &Tensor) -> Result<Tensor> {
    let (shape, taps) = (values.shape(), values.dim(D::Minus1)? as u32);
    let largest = |t: &Tensor| t.max_keepdim(D::Minus1)?.broadcast_as(shape);
    let ranks = |ranks: Vec<u32>| Tensor::new(ranks, values.device())?.broadcast_as(shape);
    let falling = ranks((1..=taps).rev().collect())?;
    let of_numbers = values
        .eq(&largest(values)?)?
        .where_cond(&falling, &falling.zeros_like()?)?;
    let ranks = values
        .ne(values)?
        .where_cond(&ranks((taps + 1..=2 * taps).collect())?, &of_numbers)?;
    ranks.eq(&largest(&ranks)?)
}

/// Of `[planes, lines, inputs]`.
fn along_last_axis(x: &Tensor, axis: &Axis, reduction: Reduction) -> Result<Tensor> {
    if *axis == Axis::identity(axis.input) {
        return Ok(x.clone());
    }
    let (windows, (planes, lines, _)) = (Vec::from_iter(axis.windows()), x.dims3()?);
    let taps = windows
        .iter()
        .map(|window| window.inputs.len())
        .max()
        .unwrap_or(0);
    // A shorter window repeats its last input, with a weight of zero.
    let of_tap = |window: &Window, tap: usize| match window.inputs.start + tap {
        input if input < window.inputs.end => (input as u32, window.weight(input)),
        _ => (window.inputs.end as u32 - 1, 0.0),
    };
    let all_taps = windows
        .iter()
        .flat_map(|window| (0..taps).map(move |tap| of_tap(window, tap)));
    let (inputs, weights): (Vec<u32>, Vec<f64>) = all_taps.unzip();
    let values = x
        .contiguous()?
        .index_select(&Tensor::new(inputs, x.device())?, 2)?;
    if axis.rule == Rule::Nearest {
        return Ok(values);
    }
    let values = values.reshape((planes, lines, axis.output, taps))?;
    // Masks, unlike factors of zero, keep an infinite input to itself.
    let only = |mask: Tensor| mask.where_cond(&values, &values.zeros_like()?);
    if reduction == Reduction::Max {
        return only(is_maximum(&values.detach())?)?.sum(3);
    }
    let weights = Tensor::from_vec(weights, (axis.output, taps), &Device::Cpu)?;
    let weights = weights
        .to_dtype(x.dtype())?
        .to_device(x.device())?
        .broadcast_as(values.shape())?;
    (only(weights.ne(0.0)?)? * weights)?.sum(3)
}

pub(super) fn forward(op: &PoolOp) -> Result<Tensor> {
    let ([down, across], dtype) = (&op.axes, op.x.dtype());
    let only_selects =
        op.reduction == Reduction::Max || op.axes.iter().any(|axis| axis.rule == Rule::Nearest);
    let wide = match dtype.is_float() {
        true => compute_dtype(dtype),
        false if only_selects => dtype,
        false => DType::F64,
    };
    let x =
        op.x.to_dtype(wide)?
            .reshape((op.planes(), down.input, across.input))?;
    // Across first, so that of equal maxima the first in a plane's order wins.
    let y = along_last_axis(&x, across, op.reduction)?;
    let y = along_last_axis(&y.t()?, down, op.reduction)?.t()?;
    y.reshape(op.y_dims())?.to_dtype(dtype)
}
