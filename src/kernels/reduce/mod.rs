//! Sums, maxima and minima over any axes. They accumulate in f32, in an order that the shape fixes.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Result, Tensor};

use crate::backend::output::Output;
use crate::kernels::strided::{Formula, map};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reduction {
    Sum,
    Max,
    Min,
}

/// Takes a contiguous `[outer, length, inner]` to `[outer, parts, inner]`. Mirrors `Pass` in
/// cuda/reduce/reduce.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Pass {
    outer: usize,
    length: usize,
    inner: usize,
    parts: usize,
}

/// Reduces `axes` of `x`, which is not empty, and keeps them with a size of 1. The result has the
/// dtype of `x`, or f32.
pub(crate) fn reduce(
    reduction: Reduction,
    x: &Tensor,
    axes: &[usize],
    dtype: DType,
) -> Result<Tensor> {
    // A permuted tensor is reduced as it lies in memory.
    let mut order = Vec::from_iter(0..x.rank());
    if !x.is_contiguous() {
        order.sort_by_key(|&axis| std::cmp::Reverse(x.stride()[axis]));
    }
    let mut values = x.detach().permute(order.as_slice())?.contiguous()?;
    let mut dims = values.dims().to_vec();
    let is_reduced = |i: usize| axes.contains(&order[i]);

    // Adjacent axes are reduced together, the innermost first.
    while let Some(last) = (0..dims.len()).rfind(|&i| is_reduced(i) && dims[i] > 1) {
        let first = (0..last)
            .rfind(|&i| !is_reduced(i) && dims[i] > 1)
            .map_or(0, |kept| kept + 1);
        let [outer, length, inner] =
            [&dims[..first], &dims[first..=last], &dims[last + 1..]].map(|d| d.iter().product());
        let mut pass = Pass {
            outer,
            length,
            inner,
            parts: 1,
        };
        pass.parts = parts_for(pass, &values)?;
        dims[first..=last].fill(1);
        dims[last] = pass.parts;
        let is_final = (0..dims.len()).all(|i| !is_reduced(i) || dims[i] == 1);
        let result = run(
            reduction,
            &values,
            pass,
            &dims,
            if is_final { dtype } else { DType::F32 },
        )?;
        values = result.into_tensor();
    }

    let mut back = vec![0; order.len()];
    order
        .iter()
        .enumerate()
        .for_each(|(place, &axis)| back[axis] = place);
    let result = values.permute(back)?;
    if result.is_contiguous() && result.dtype() == dtype && result.elem_count() < x.elem_count() {
        return Ok(result);
    }
    Ok(map(Formula::COPY, &[&result], dtype)?.into_tensor())
}

fn parts_for(pass: Pass, x: &Tensor) -> Result<usize> {
    match x.device() {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(_) => cuda::parts_for(pass, x),
        _ => Ok(cpu::parts_for(pass)),
    }
}

fn run(
    reduction: Reduction,
    x: &Tensor,
    pass: Pass,
    dims: &[usize],
    dtype: DType,
) -> Result<Output> {
    match x.device() {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(_) => cuda::run(reduction, x, pass, dims, dtype),
        _ => cpu::run(reduction, x, pass, dims, dtype),
    }
}
