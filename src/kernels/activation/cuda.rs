//! Launches the kernels of cuda/activation/ops.cuh, whose structs these mirror.

use candle_core::{Result, Tensor};

use super::op::{ActivationInputs, ActivationOp, Function};
use crate::backend::cuda::{Buffer, ElementwiseGeometry, Gpu, PtxModule, Rows, ptx_module};
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

static USUAL: PtxModule = ptx_module!("activation", {
    "forward" => (Op<3>, ElementwiseGeometry),
    "backward" => (Op<6>, ElementwiseGeometry),
});
static RARE: PtxModule = ptx_module!("activation_rare", {
    "forward" => (Op<3>, ElementwiseGeometry),
    "backward" => (Op<6>, ElementwiseGeometry),
});

/// Some functions share their kernels.
fn kernels_of(function: Function) -> (&'static PtxModule, &'static str) {
    use Function::{Gelu, GeluErf, LogSigmoid, Relu, Selu, Sigmoid, Silu, Tanh, Threshold};
    match function {
        Gelu | GeluErf | Silu | Sigmoid | Tanh => (&USUAL, function.name()),
        Relu | Threshold { .. } => (&USUAL, "threshold"),
        Selu { .. } => (&RARE, "elu"),
        LogSigmoid => (&RARE, "softplus"),
        _ => (&RARE, function.name()),
    }
}

#[repr(C)]
struct Op<const TENSORS: usize> {
    /// The inputs, then the outputs.
    tensors: [Rows; TENSORS],
    /// The fields of the formula, if it has any.
    constants: [f32; 2],
}

/// # Safety
/// `tensors` must be those of the kernel for `pass`, with `shape`, from `gpu`.
unsafe fn launch<const TENSORS: usize>(
    gpu: &Gpu,
    op: &ActivationOp,
    pass: &str,
    shape: RowShape,
    tensors: [Rows; TENSORS],
) -> Result<()> {
    let ((module, formula), constants) = (kernels_of(op.function), op.function.constants());
    let name = [formula, op.up.as_ref().map_or("_", |_| "_mul_"), pass].concat();
    // SAFETY: the caller vouches for the tensors.
    unsafe { gpu.elementwise(module, &name, shape, &Op { tensors, constants }) }
}

pub(super) fn forward(op: &ActivationOp) -> Result<Output> {
    let (x, axes) = (&op.x, op.axes(None));
    let (gpu, shape) = (Gpu::of(x)?, RowShape::of(x, axes));
    let y = gpu.buffer(x.dims(), x.dtype())?;
    let tensors = [
        gpu.rows(Some(x), axes)?,
        gpu.rows(op.up.as_ref(), axes)?,
        gpu.target(Some(&y), shape.width),
    ];
    // SAFETY: the operands were checked against `x`, and `y` sized from it.
    unsafe { launch(&gpu, op, "forward", shape, tensors)? };
    y.finish()
}

pub(super) fn backward(
    op: &ActivationOp,
    dy: &Tensor,
    needs_grad: ActivationInputs<bool>,
) -> Result<ActivationInputs<Option<Output>>> {
    Ok(backward_and_output(op, dy, needs_grad, false)?.0)
}

/// A gate can also write its output again.
pub(super) fn backward_and_output(
    op: &ActivationOp,
    dy: &Tensor,
    needs_grad: ActivationInputs<bool>,
    needs_output: bool,
) -> Result<(ActivationInputs<Option<Output>>, Option<Output>)> {
    let (x, axes) = (&op.x, op.axes(Some(dy)));
    let (gpu, shape) = (Gpu::of(x)?, RowShape::of(x, axes));
    let dx = gpu.buffer_when(needs_grad.x, &op.dx_dims(), x.dtype())?;
    let dup = gpu.buffer_when(needs_grad.up && !op.packed, x.dims(), x.dtype())?;
    let y = gpu.buffer_when(needs_output, x.dims(), x.dtype())?;
    let [to_dx, to_dup] = match &dx {
        Some(both) if op.packed => {
            [0, 1].map(|half| gpu.target_in_packed(both, shape.width, half, 2))
        }
        _ => [&dx, &dup].map(|buffer| gpu.target(buffer.as_ref(), shape.width)),
    };
    let tensors = [
        gpu.rows(Some(dy), axes)?,
        gpu.rows(Some(x), axes)?,
        gpu.rows(op.up.as_ref(), axes)?,
        to_dx,
        to_dup,
        gpu.target(y.as_ref(), shape.width),
    ];
    let pass = match y {
        Some(_) => "backward_and_output",
        None => "backward",
    };
    // SAFETY: the operands were checked against `x`, and the buffers sized from it.
    unsafe { launch(&gpu, op, pass, shape, tensors)? };
    let gradients = ActivationInputs {
        x: Buffer::finish_optional(dx)?,
        up: Buffer::finish_optional(dup)?,
    };
    Ok((gradients, Buffer::finish_optional(y)?))
}
