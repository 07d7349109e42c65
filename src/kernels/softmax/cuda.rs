//! Launches the kernels of cuda/softmax/softmax.cu, whose structs this mirrors.

use candle_core::{Result, Tensor};

use super::op::SoftmaxConfig;
use crate::backend::cuda::{Format, Gpu, Module, SetKernel, Sets, Summary, include_module};
use crate::backend::output::Output;
use crate::backend::reduction::{Grouping, SetShape};

static MODULE: Module = include_module!("softmax");

#[repr(C)]
struct Op<const INPUTS: usize> {
    inputs: [Sets; INPUTS],
    output: Sets,
    format: Format,
}

pub(super) fn forward(config: SoftmaxConfig, x: &Tensor) -> Result<Output> {
    launch(config, "_forward", [x])
}

pub(super) fn backward(config: SoftmaxConfig, dy: &Tensor, y: &Tensor) -> Result<Output> {
    launch(config, "_backward", [dy, y])
}

fn launch<const INPUTS: usize>(
    config: SoftmaxConfig,
    pass: &str,
    inputs: [&Tensor; INPUTS],
) -> Result<Output> {
    let (gpu, dims, grouping) = (
        Gpu::of(inputs[0])?,
        inputs[0].dims(),
        Grouping::Along(config.axis),
    );
    let result = gpu.buffer(dims, config.dtype)?;
    let mut op = Op {
        inputs: inputs.map(|_| Sets::default()),
        output: gpu.target_sets(Some(&result), grouping)?,
        format: config.dtype.into(),
    };
    for (sets, input) in op.inputs.iter_mut().zip(inputs) {
        *sets = gpu.sets(input, grouping)?;
    }
    let plan = gpu.plan_sets(&SetKernel {
        module: &MODULE,
        name: &[config.form.name(), pass].concat(),
        inputs: INPUTS,
        span_bytes: 0,
        summary: Summary::OfSet,
        shape: SetShape::of(dims, grouping),
    })?;
    // SAFETY: the inputs were checked against one another, and the result sized from them.
    unsafe { gpu.reduce_sets(plan, &op)? };
    result.finish()
}
