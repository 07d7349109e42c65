//! The reference, in plain candle ops. They only ever see indices in range.

use candle_core::{DType, Result, Tensor};

use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use super::op::IndexSelectOp;
use super::options::EmbeddingOptions;
use crate::autograd::dispatch::{kernel_device, run_kernel};
use crate::autograd::mode::is_tracked;
use crate::autograd::node::attach;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;

pub(super) fn forward(select: &IndexSelectOp) -> Result<Tensor> {
    let (x, axis, options) = (&select.x, select.axis, select.options);
    let ids = select.ids.detach().flatten_all()?.contiguous()?;
    let mut along_axis = vec![1; x.rank()];
    along_axis[axis] = select.count();
    let found = probe(select, &ids)?;
    let in_range = found.eq(1f32)?;
    // An index that is not in range gives zero, or NaN if it is bad.
    let fill = found.reshape(&along_axis[..])?.to_dtype(x.dtype())?;
    let mut dims = x.dims().to_vec();
    dims[axis] = select.count();
    let fill = fill.broadcast_as(&dims[..])?;
    if select.size() == 0 {
        // candle cannot select from nothing, but `x` must still get its empty gradient.
        let (y, zeros) = (fill.reshape(select.result_dims())?, x.zeros_like()?);
        return attach(select.name, Output::copy_of(&y)?, [Some(x)], move |_, _| {
            Ok([Some(zeros.clone())])
        });
    }

    let ids = widened(&in_range.where_cond(&ids, &ids.zeros_like()?)?)?;
    let mut y = x.contiguous()?.index_select(&ids, axis)?;
    if is_tracked(x) && options != EmbeddingOptions::new() {
        y = weigh_gradient(select, &y, &ids, &in_range, &along_axis)?;
    }
    let in_range = in_range.reshape(along_axis)?.broadcast_as(dims)?;
    in_range
        .where_cond(&y, &fill)?
        .reshape(select.result_dims())
}

/// candle's kernel alone, as in candle-nn. Unlike [`forward`] it leaves Metal's indices on the device.
pub(super) fn unchecked(select: &IndexSelectOp) -> Result<Tensor> {
    let mut ids = select.ids.detach().flatten_all()?.contiguous()?;
    if select.size() > u8::MAX.into() {
        ids = widened(&ids)?;
    }
    let x = select.x.detach().contiguous()?;
    x.index_select(&ids, select.axis)?
        .reshape(select.result_dims())
}

/// candle takes a u8 index of 255 for no index at all.
fn widened(ids: &Tensor) -> Result<Tensor> {
    match ids.dtype() {
        DType::U8 => ids.to_dtype(DType::U32),
        _ => Ok(ids.clone()),
    }
}

/// The kernel's result on a table of ones, so that it reports bad indices as it always does.
fn probe(select: &IndexSelectOp, ids: &Tensor) -> Result<Tensor> {
    let device = kernel_device(ids);
    let ones = Tensor::ones((), DType::F32, device)?.broadcast_as(select.size())?;
    let probe = IndexSelectOp {
        x: ones,
        ids: ids.to_device(device)?,
        axis: 0,
        ..*select
    };
    run_kernel!(probe.x, forward(&probe))?
        .into_tensor()
        .to_device(ids.device())
}

/// `y`, with the options applied to the gradient that flows through it.
fn weigh_gradient(
    select: &IndexSelectOp,
    y: &Tensor,
    ids: &Tensor,
    in_range: &Tensor,
    along_axis: &[usize],
) -> Result<Tensor> {
    let dtype = compute_dtype(y.dtype());
    let mut weights = Tensor::ones(select.count(), dtype, y.device())?;
    if select.options.scale_grad_by_freq {
        let counts = Tensor::zeros(select.size(), dtype, y.device())?;
        let counts = counts.index_add(ids, &in_range.to_dtype(dtype)?, 0)?;
        weights = (counts.index_select(ids, 0)?.broadcast_maximum(&weights)?).recip()?;
    }
    if let Some(padding) = select.options.padding_idx {
        weights = (weights
            * ids
                .to_dtype(DType::I64)?
                .ne(padding as i64)?
                .to_dtype(dtype)?)?;
    }
    let weights = weights.reshape(along_axis)?.to_dtype(y.dtype())?;
    attach(select.name, Output::copy_of(y)?, [Some(y)], move |dy, _| {
        Ok([Some(dy.broadcast_mul(&weights)?)])
    })
}
