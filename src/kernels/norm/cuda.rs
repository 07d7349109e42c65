//! Launches the kernels of cuda/norm/norm.cuh, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use super::op::{NormOp, Outputs, Residual};
use crate::autograd::operator::AffineInputs;
use crate::backend::cuda::{
    Address, Buffer, Gpu, Parameter, PtxModule, RowGeometry, RowReduceKernel, Rows, ScaleTarget,
    ptx_module,
};
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

static RMS_NORM: PtxModule = ptx_module!("rms_norm", {
    "forward" => (Forward, RowGeometry),
    "backward" => (Backward, RowGeometry),
});
static LAYER_NORM: PtxModule = ptx_module!("layer_norm", {
    "forward" => (Forward, RowGeometry),
    "backward" => (Backward, RowGeometry),
});

static WITH_AMAX: PtxModule = ptx_module!("rms_norm_amax", {
    "forward" => (WithScale<Forward>, RowGeometry),
    "backward" => (WithScale<Backward>, RowGeometry),
});

/// A kernel that takes no amax reads only the `op`.
#[repr(C)]
struct WithScale<Op> {
    op: Op,
    target: ScaleTarget,
}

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

pub(super) fn forward(op: &NormOp, residual: Residual, keep_stats: bool) -> Result<Outputs> {
    let (norm, x) = (op.norm, &op.x);
    let gpu = Gpu::of(x)?;
    let y = gpu.buffer(x.dims(), x.dtype())?;
    let sum = gpu.buffer_like(residual.before)?;
    let stats = gpu.buffer_when(keep_stats, &norm.stats_dims(x), DType::F32)?;
    let args = Forward {
        x: gpu.rows(Some(x), norm.axes)?,
        residual: gpu.rows(residual.before.or(residual.after), norm.axes)?,
        weight: gpu.parameter(op.weight.as_ref())?,
        bias: gpu.parameter(op.bias.as_ref())?,
        y: y.address,
        sum: Buffer::address_of(&sum),
        stats: Buffer::address_of(&stats),
        eps: norm.eps as f32,
        weight_offset: norm.weight_offset,
    };
    let mut target = None;
    let (module, name, rows_read) = match (norm.centered, residual.before) {
        (true, _) => (&LAYER_NORM, "layer_norm_forward", 1),
        (false, None) if residual.after.is_some() => (&RMS_NORM, "rms_norm_onto_forward", 2),
        (false, None) => {
            target = gpu.scale_target(&op.amax)?;
            target.map_or((&RMS_NORM, "rms_norm_forward", 1), |_| {
                (&WITH_AMAX, "rms_norm_amax_forward", 1)
            })
        }
        (false, Some(_)) => (&RMS_NORM, "add_rms_norm_forward", 2),
    };
    let kernel = RowReduceKernel {
        module,
        name,
        inputs: rows_read,
        shape: RowShape::of(x, norm.axes),
    };
    let args = WithScale {
        op: args,
        target: target.unwrap_or_default(),
    };
    // SAFETY: the operands were checked against `x`, and the buffers sized from it.
    unsafe { gpu.row_reduce(&kernel, &args)? };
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
    op: &NormOp,
    dy: &Tensor,
    dsum: Option<&Tensor>,
    stats: &Tensor,
    needs_grad: AffineInputs<bool>,
) -> Result<AffineInputs<Option<Output>>> {
    Ok(backward_and_output(op, dy, dsum, stats, needs_grad, false)?.0)
}

/// The output comes only with a residual and with `dx`.
pub(super) fn backward_and_output(
    op: &NormOp,
    dy: &Tensor,
    dsum: Option<&Tensor>,
    stats: &Tensor,
    needs_grad: AffineInputs<bool>,
    needs_output: bool,
) -> Result<(AffineInputs<Option<Output>>, Option<Output>)> {
    let (norm, x) = (op.norm, &op.x);
    let gpu = Gpu::of(x)?;
    let dx = gpu.buffer_when(needs_grad.x, x.dims(), x.dtype())?;
    let y = gpu.buffer_when(needs_output, x.dims(), x.dtype())?;
    let args = Backward {
        x: gpu.rows(Some(x), norm.axes)?,
        dy: gpu.rows(Some(dy), norm.axes)?,
        dsum: gpu.rows(dsum, norm.axes)?,
        weight: gpu.parameter(op.weight.as_ref())?,
        stats: gpu.contiguous(stats)?,
        dx: Buffer::address_of(&dx),
        y: Buffer::address_of(&y),
        partials: 0,
        weight_offset: norm.weight_offset,
    };
    let target = match (norm.centered, dsum, needs_grad.x) {
        (false, Some(_), true) => gpu.scale_target(&op.amax)?,
        _ => None,
    };
    let with = |partials| WithScale {
        op: Backward { partials, ..args },
        target: target.unwrap_or_default(),
    };
    let (module, name, rows_read) = match (norm.centered, dsum) {
        (true, _) => (&LAYER_NORM, "layer_norm_backward", 2),
        (false, None) => (&RMS_NORM, "rms_norm_backward", 2),
        (false, Some(_)) if target.is_some() => (&WITH_AMAX, "add_rms_norm_amax_backward", 3),
        (false, Some(_)) => (&RMS_NORM, "add_rms_norm_backward", 3),
    };
    let kernel = RowReduceKernel {
        module,
        name,
        inputs: rows_read,
        shape: RowShape::of(x, norm.axes),
    };

    let [dweight, dbias] = if needs_grad.weight || needs_grad.bias {
        let column_sums = 1 + usize::from(norm.centered);
        // SAFETY: the operands were checked against `x`, and `dx` sized from it.
        let partials =
            unsafe { gpu.row_and_column_reduce(&kernel, column_sums, needs_grad.x, with)? };
        let weight = op.weight.as_ref().filter(|_| needs_grad.weight);
        let bias = op.bias.as_ref().filter(|_| needs_grad.bias);
        gpu.parameter_gradients(partials, kernel.shape.width, [weight, bias])?
    } else {
        // SAFETY: as above; this template does not touch the partials.
        unsafe { gpu.row_reduce(&kernel, &with(0))? };
        [None, None]
    };
    let gradients = AffineInputs {
        x: Buffer::finish_optional(dx)?,
        weight: dweight,
        bias: dbias,
    };
    Ok((gradients, Buffer::finish_optional(y)?))
}
