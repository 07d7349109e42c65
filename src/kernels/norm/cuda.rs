//! Launches the kernels of cuda/norm/norm.cuh, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use super::op::{Inputs, Norm, Outputs};
use crate::backend::cuda::{
    Address, Buffer, Gpu, Module, Parameter, RowKernel, Rows, include_module,
};
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

static RMS_NORM: Module = include_module!("rms_norm");
static LAYER_NORM: Module = include_module!("layer_norm");

#[repr(C)]
struct Forward {
    x: Rows,
    residual: Rows,
    weight: Parameter,
    bias: Parameter,
    y: Address,
    sum: Address,
    stats: Address,
    eps: f32,
    weight_offset: f32,
}

pub(super) fn forward(norm: Norm, inputs: Inputs, keep_stats: bool) -> Result<Outputs<Output>> {
    let x = inputs.x;
    let gpu = Gpu::of(x)?;
    let y = gpu.buffer(x.dims(), x.dtype())?;
    let sum = gpu.buffer_like(inputs.residual)?;
    let stats = gpu.buffer_when(keep_stats, &norm.stats_dims(x), DType::F32)?;
    let op = Forward {
        x: gpu.rows(Some(x), norm.axes)?,
        residual: gpu.rows(inputs.residual, norm.axes)?,
        weight: gpu.parameter(inputs.weight)?,
        bias: gpu.parameter(inputs.bias)?,
        y: y.address,
        sum: Buffer::address_of(&sum),
        stats: Buffer::address_of(&stats),
        eps: norm.eps as f32,
        weight_offset: norm.weight_offset,
    };
    let (module, name, rows_read) = match (norm.centered, inputs.residual) {
        (true, _) => (&LAYER_NORM, "layer_norm_forward", 1),
        (false, None) => (&RMS_NORM, "rms_norm_forward", 1),
        (false, Some(_)) => (&RMS_NORM, "add_rms_norm_forward", 2),
    };
    let kernel = RowKernel {
        module,
        name,
        inputs: rows_read,
        shape: RowShape::of(x, norm.axes),
    };
    // SAFETY: the operands were checked against `x`, and the buffers sized from it.
    unsafe { gpu.reduce_rows(&kernel, &op)? };
    Ok(Outputs {
        y: y.finish()?,
        sum: Buffer::finish_optional(sum)?,
        stats: Buffer::finish_optional(stats)?,
    })
}

#[repr(C)]
struct Backward {
    x: Rows,
    dy: Rows,
    dsum: Rows,
    weight: Parameter,
    stats: Address,
    dx: Address,
    y: Address,
    partials: Address,
    weight_offset: f32,
}

pub(super) fn backward(
    norm: Norm,
    dy: &Tensor,
    inputs: Inputs,
    stats: &Tensor,
    [wants_dx, wants_dweight, wants_dbias]: [bool; 3],
) -> Result<[Option<Output>; 3]> {
    let wanted = [wants_dx, wants_dweight, wants_dbias, false];
    let [dx, dweight, dbias, _] = backward_and_output(norm, dy, inputs, stats, wanted)?;
    Ok([dx, dweight, dbias])
}

/// The output comes only with a residual and with `dx`.
pub(super) fn backward_and_output(
    norm: Norm,
    dy: &Tensor,
    inputs: Inputs,
    stats: &Tensor,
    [wants_dx, wants_dweight, wants_dbias, wants_y]: [bool; 4],
) -> Result<[Option<Output>; 4]> {
    let x = inputs.x;
    let gpu = Gpu::of(x)?;
    let dx = gpu.buffer_when(wants_dx, x.dims(), x.dtype())?;
    let y = gpu.buffer_when(wants_y, x.dims(), x.dtype())?;
    let op = Backward {
        x: gpu.rows(Some(x), norm.axes)?,
        dy: gpu.rows(Some(dy), norm.axes)?,
        dsum: gpu.rows(inputs.residual, norm.axes)?,
        weight: gpu.parameter(inputs.weight)?,
        stats: gpu.contiguous(stats)?,
        dx: Buffer::address_of(&dx),
        y: Buffer::address_of(&y),
        partials: 0,
        weight_offset: norm.weight_offset,
    };
    let (module, name, rows_read) = match (norm.centered, inputs.residual) {
        (true, _) => (&LAYER_NORM, "layer_norm_backward", 2),
        (false, None) => (&RMS_NORM, "rms_norm_backward", 2),
        (false, Some(_)) => (&RMS_NORM, "add_rms_norm_backward", 3),
    };
    let kernel = RowKernel {
        module,
        name,
        inputs: rows_read,
        shape: RowShape::of(x, norm.axes),
    };

    let [dweight, dbias] = if wants_dweight || wants_dbias {
        let column_sums = 1 + usize::from(norm.centered);
        let with = |partials| Backward { partials, ..op };
        // SAFETY: the operands were checked against `x`, and `dx` sized from it.
        let partials =
            unsafe { gpu.reduce_rows_and_columns(&kernel, column_sums, wants_dx, with)? };
        let weight = inputs.weight.filter(|_| wants_dweight);
        let bias = inputs.bias.filter(|_| wants_dbias);
        gpu.parameter_gradients(partials, kernel.shape.width, [weight, bias])?
    } else {
        // SAFETY: as above; this skeleton does not touch the partials.
        unsafe { gpu.reduce_rows(&kernel, &op)? };
        [None, None]
    };
    Ok([
        Buffer::finish_optional(dx)?,
        dweight,
        dbias,
        Buffer::finish_optional(y)?,
    ])
}
