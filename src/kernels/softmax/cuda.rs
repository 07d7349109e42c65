//! Launches the kernels of cuda/softmax/softmax.cu, whose structs this mirrors.

use candle_core::{Result, Tensor};

use super::op::SoftmaxConfig;
use crate::backend::cuda::{
    Accumulation, Format, Gpu, GroupView, PtxModule, StridedGeometry, StridedReduceKernel,
    ptx_module,
};
use crate::backend::output::Output;
use crate::backend::reduction::{Grouping, ReductionShape};

static MODULE: PtxModule = ptx_module!("softmax", {
    "forward" => (Op<1>, StridedGeometry),
    "backward" => (Op<2>, StridedGeometry),
});

#[repr(C)]
struct Op<const INPUTS: usize> {
    inputs: [GroupView; INPUTS],
    output: GroupView,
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
        inputs: inputs.map(|_| GroupView::default()),
        output: gpu.target_groups(Some(&result), grouping)?,
        format: config.dtype.into(),
    };
    for (groups, input) in op.inputs.iter_mut().zip(inputs) {
        *groups = gpu.groups(input, grouping)?;
    }
    let plan = gpu.plan_strided_reduce(&StridedReduceKernel {
        module: &MODULE,
        name: &[config.kind.name(), pass].concat(),
        inputs: INPUTS,
        span_bytes: 0,
        accumulation: Accumulation::PerGroup,
        shape: ReductionShape::of(dims, grouping),
    })?;
    // SAFETY: the inputs were checked against one another, and the result sized from them.
    unsafe { gpu.strided_reduce(plan, &op)? };
    result.finish()
}
