//! Launches the kernels of cuda/pool/.

mod max;
mod periodic;
mod resample;
mod tiling;

use candle_core::{Result, Tensor};

use super::op::{PoolOp, Reduction};
use super::windows::{Axis, Rule};
use crate::backend::cuda::{Divisor, Gpu};
use crate::backend::output::Output;

/// Mirrors `Axis` in cuda/pool/windows.cuh.
#[repr(C)]
struct DeviceAxis {
    scale: f64,
    offset: f64,
    rule: Rule,
    input: u32,
    output: u32,
    kernel: u32,
    padding: u32,
    counts_padding: u32,
    stride: Divisor,
}

impl From<Axis> for DeviceAxis {
    fn from(axis: Axis) -> Self {
        Self {
            scale: axis.scale,
            offset: axis.offset,
            rule: axis.rule,
            input: axis.input as u32,
            output: axis.output as u32,
            kernel: axis.kernel as u32,
            padding: axis.padding as u32,
            counts_padding: axis.counts_padding.into(),
            stride: Divisor::new(axis.stride),
        }
    }
}

pub(super) fn run(op: &PoolOp, dy: Option<&Tensor>) -> Result<Output> {
    let gpu = Gpu::of(&op.x)?;
    let dims = dy.map_or_else(|| op.y_dims(), |_| op.x.dims().to_vec());
    let result = gpu.buffer(&dims, op.x.dtype())?;
    // SAFETY: `dy` was checked, and the result sized from the operator.
    unsafe {
        match op.reduction {
            _ if periodic::try_launch(&gpu, op, dy, result.address)? => {}
            Reduction::Max => max::launch(&gpu, op, dy, result.address)?,
            Reduction::WeightedSum => resample::launch(&gpu, op, dy, result.address)?,
        }
    }
    result.finish()
}
