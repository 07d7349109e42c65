//! Launches the kernels of cuda/poly_norm/poly_norm.cu, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use super::op::{PolyNormInputs, PolyNormOp};
use crate::backend::cuda::{
    Address, Buffer, Gpu, Parameter, PtxModule, RowGeometry, RowReduceKernel, Rows, ptx_module,
};
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

static MODULE: PtxModule = ptx_module!("poly_norm", {
    "forward" => (Forward, RowGeometry),
    "backward" => (Backward, RowGeometry),
});

#[repr(C)]
struct Forward {
    x: Rows,
    up: Rows,
    weight: Parameter,
    bias: Parameter,
    y: Address,
    inv_rms: Address,
    eps: f32,
}

pub(super) fn forward(poly: &PolyNormOp, keep_stats: bool) -> Result<(Output, Option<Output>)> {
    let x = &poly.x;
    let gpu = Gpu::of(x)?;
    let y = gpu.buffer(x.dims(), x.dtype())?;
    let inv_rms = gpu.buffer_when(keep_stats, &poly.stats_dims(), DType::F32)?;
    let op = Forward {
        x: gpu.rows(Some(x), 1)?,
        up: gpu.rows(poly.up.as_ref(), 1)?,
        weight: gpu.scalars(&poly.weight)?,
        bias: gpu.scalars(&poly.bias)?,
        y: y.address,
        inv_rms: Buffer::address_of(&inv_rms),
        eps: poly.eps as f32,
    };
    let (name, inputs) = match poly.up.as_ref() {
        None => ("poly_norm_forward", 1),
        Some(_) => ("poly_norm_mul_forward", 2),
    };
    // SAFETY: the operands were checked against `x`, and the buffers sized from it.
    unsafe { gpu.row_reduce(&kernel(name, inputs, x), &op)? };
    Ok((y.finish()?, Buffer::finish_optional(inv_rms)?))
}

#[repr(C)]
struct Backward {
    x: Rows,
    dy: Rows,
    up: Rows,
    weight: Parameter,
    bias: Parameter,
    inv_rms: Address,
    dx: Address,
    dup: Address,
    partials: Address,
}

pub(super) fn backward(
    poly: &PolyNormOp,
    dy: &Tensor,
    stats: &Tensor,
    needs_grad: PolyNormInputs<bool>,
) -> Result<PolyNormInputs<Option<Output>>> {
    let x = &poly.x;
    let gpu = Gpu::of(x)?;
    let kernel = match poly.up.as_ref() {
        None => kernel("poly_norm_backward", 2, x),
        Some(_) => kernel("poly_norm_mul_backward", 3, x),
    };
    let dx = gpu.buffer_when(needs_grad.x, x.dims(), x.dtype())?;
    let dup = gpu.buffer_when(needs_grad.up, x.dims(), x.dtype())?;
    let wants_parameters = needs_grad.weight || needs_grad.bias;
    let partials = gpu.buffer_when(wants_parameters, &[kernel.shape.rows, 4], DType::F32)?;
    let op = Backward {
        x: gpu.rows(Some(x), 1)?,
        dy: gpu.rows(Some(dy), 1)?,
        up: gpu.rows(poly.up.as_ref(), 1)?,
        weight: gpu.scalars(&poly.weight)?,
        bias: gpu.scalars(&poly.bias)?,
        inv_rms: gpu.contiguous(stats)?,
        dx: Buffer::address_of(&dx),
        dup: Buffer::address_of(&dup),
        partials: Buffer::address_of(&partials),
    };
    // SAFETY: the operands were checked against `x`, and the buffers sized from it.
    unsafe { gpu.row_reduce(&kernel, &op)? };

    let parameters = [
        needs_grad.weight.then_some(&poly.weight),
        needs_grad.bias.then_some(&poly.bias),
    ];
    let [dweight, dbias] = match partials {
        Some(partials) => gpu.parameter_gradients(partials, 3, parameters)?,
        None => [None, None],
    };
    let (dx, dup) = (Buffer::finish_optional(dx)?, Buffer::finish_optional(dup)?);
    Ok(PolyNormInputs {
        x: dx,
        up: dup,
        weight: dweight,
        bias: dbias,
    })
}

fn kernel(name: &'static str, inputs: usize, x: &Tensor) -> RowReduceKernel<'static> {
    RowReduceKernel {
        module: &MODULE,
        name,
        inputs,
        shape: RowShape::of(x, 1),
    }
}
