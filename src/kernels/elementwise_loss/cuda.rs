//! Launches the kernels of cuda/elementwise_loss/elementwise_loss.cu, whose structs these mirror.

use candle_core::{Context, Result, Tensor};

use super::op::{Criterion, LossInputs};
use crate::backend::cuda::{
    Address, Buffer, ChannelSums, Chunks, ElementwiseGeometry, Gpu, PtxModule, RowReduceKernel,
    Rows, ptx_module,
};
use crate::backend::output::Output;
use crate::backend::rows::{RowShape, adjacent_axes};

static MODULE: PtxModule = ptx_module!("elementwise_loss", {
    "forward" => (Forward, Chunks),
    "backward" => (Backward, ElementwiseGeometry),
});

#[repr(C)]
struct Forward {
    inputs: [Rows; 2],
    delta: f32,
}

#[repr(C)]
struct Backward {
    inputs: [Rows; 2],
    gradients: [Rows; 2],
    dy: Address,
    scale: f32,
    delta: f32,
}

fn kernel_name(criterion: Criterion, pass: &str) -> String {
    let formula = match criterion {
        Criterion::Mse | Criterion::Huber { .. } => "huber",
        Criterion::BinaryCrossEntropy => "binary_cross_entropy",
        Criterion::KlDiv(options) if options.log_target => "kl_div_of_logs",
        Criterion::KlDiv(_) => "kl_div",
    };
    [formula, pass].join("_")
}

fn pairs(gpu: &Gpu, inp: &Tensor, target: &Tensor) -> Result<([Rows; 2], RowShape)> {
    let axes = adjacent_axes(&[Some(inp), Some(target)]);
    let inputs = [gpu.rows(Some(inp), axes)?, gpu.rows(Some(target), axes)?];
    Ok((inputs, RowShape::of(inp, axes)))
}

pub(super) fn forward(criterion: Criterion, inp: &Tensor, target: &Tensor) -> Result<Output> {
    let gpu = Gpu::of(inp)?;
    let (inputs, shape) = pairs(&gpu, inp, target)?;
    let kernel = RowReduceKernel {
        module: &MODULE,
        name: &kernel_name(criterion, "forward"),
        inputs: inputs.len(),
        shape,
    };
    let sums = ChannelSums {
        channels: 1,
        scale: criterion.scale(inp) as f32,
    };
    let delta = criterion.delta().unwrap_or_default();
    // SAFETY: the target was checked against the input.
    let partials = unsafe { gpu.elementwise_sum(&kernel, Some(sums), &Forward { inputs, delta })? };
    gpu.totals(&partials.context("nothing was summed")?, &[], inp.dtype())
}

pub(super) fn backward(
    criterion: Criterion,
    dy: &Tensor,
    inp: &Tensor,
    target: &Tensor,
    needs_grad: LossInputs<bool>,
) -> Result<LossInputs<Option<Output>>> {
    let gpu = Gpu::of(inp)?;
    let (inputs, shape) = pairs(&gpu, inp, target)?;
    let gradient = |needed| gpu.buffer_when(needed, inp.dims(), inp.dtype());
    let (dinp, dtarget) = (gradient(needs_grad.inp)?, gradient(needs_grad.target)?);
    let op = Backward {
        inputs,
        gradients: [&dinp, &dtarget].map(|buffer| gpu.target(buffer.as_ref(), shape.width)),
        dy: gpu.contiguous(dy)?,
        scale: criterion.scale(inp) as f32,
        delta: criterion.delta().unwrap_or_default(),
    };
    // SAFETY: the operands were checked against the input, and the buffers sized from it.
    unsafe { gpu.elementwise(&MODULE, &kernel_name(criterion, "backward"), shape, &op)? };
    Ok(LossInputs {
        inp: Buffer::finish_optional(dinp)?,
        target: Buffer::finish_optional(dtarget)?,
    })
}
