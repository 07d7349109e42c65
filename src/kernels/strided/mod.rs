//! One family of elementwise kernels for candle's own arithmetic, casts and copies, on any strides.

mod axes;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod formula;

use candle_core::{DType, Layout, Result, Shape, Tensor};

use crate::backend::output::Output;
use axes::Axes;
pub(crate) use formula::{Formula, Function, MOST_INPUTS};

/// One formula on inputs of one shape, into a part of the result.
struct Job<'a> {
    formula: Formula,
    inputs: &'a [&'a Tensor],
    /// Where the part lies in the result.
    target: Layout,
}

impl Job<'_> {
    fn axes(&self) -> Axes {
        Axes::merged(self.inputs.iter().map(|input| input.layout()), &self.target)
    }
}

/// `formula` of `inputs`, as a contiguous result in `dtype`.
///
/// The inputs must share a device and a shape that is not empty. They and the result have one kernel
/// dtype, but for what [`Formula`] allows.
pub(crate) fn map(formula: Formula, inputs: &[&Tensor], dtype: DType) -> Result<Output> {
    let shape = inputs[0].shape();
    let target = Layout::contiguous(shape);
    run(
        &[Job {
            formula,
            inputs,
            target,
        }],
        shape,
        dtype,
    )
}

/// Joins `parts`, which fit together along `axis` and are not all empty.
pub(crate) fn cat(parts: &[&Tensor], axis: usize) -> Result<Output> {
    let mut dims = parts[0].dims().to_vec();
    dims[axis] = parts.iter().map(|part| part.dims()[axis]).sum();
    let (whole, mut jobs, mut start) = (Layout::contiguous(dims), Vec::new(), 0);
    for inputs in parts.chunks(1).filter(|part| part[0].elem_count() > 0) {
        let len = inputs[0].dims()[axis];
        let target = whole.narrow(axis, start, len)?;
        jobs.push(Job {
            formula: Formula::COPY,
            inputs,
            target,
        });
        start += len;
    }
    run(&jobs, whole.shape(), parts[0].dtype())
}

/// The `jobs` must cover the result.
fn run(jobs: &[Job], shape: &Shape, dtype: DType) -> Result<Output> {
    match jobs[0].inputs[0].device() {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(_) => cuda::run(jobs, shape, dtype),
        _ => cpu::run(jobs, shape, dtype),
    }
}
