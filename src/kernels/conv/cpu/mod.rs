//! The CPU's convolutions. All arithmetic is f32, and tasks depend on the shapes alone, so any number
//! of threads gives the same bits.

mod depthwise;
mod gemms;
mod im2col;
mod lanes;

use std::borrow::Cow;

use candle_core::{Context, DType, Result, Tensor};

use super::shape::{ConvShape, Passes, PerPass};
use super::stencil;
use crate::backend::cpu::floats::{FloatBuffer, FloatRows};
use crate::backend::cpu::widened;
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::kernels::matmul::tile::{even_ranges, for_tasks};

/// A call's parameters, as its products see them.
struct Filter<'a> {
    shape: &'a ConvShape,
    weight: Cow<'a, [f32]>,
    bias: Option<Cow<'a, [f32]>>,
    /// Whether the weight and the planes are stored so.
    is_bf16: bool,
}

impl Filter<'_> {
    fn bias_of(&self, channel: usize) -> f32 {
        self.bias.as_ref().map_or(0.0, |bias| bias[channel])
    }
}

/// A tensor with a row for each plane.
fn planes<'a>(operands: &'a Operands, tensor: Option<&Tensor>) -> Result<FloatRows<'a>> {
    let tensor = tensor.context("a pass lacks its input")?;
    let planes = tensor.dims()[0] * tensor.dims()[1];
    FloatRows::of(operands, &tensor.reshape((planes, ()))?)
}

pub(super) fn run(passes: &Passes) -> Result<PerPass<Option<Output>>> {
    let (operands, shape, wanted) = (Operands::default(), &passes.shape, passes.wanted);
    let wide = |parameter: &Tensor| match parameter.dtype() {
        DType::F16 => widened::<half::f16>(&operands, parameter, 0.0),
        _ => widened::<half::bf16>(&operands, parameter, 0.0),
    };
    let filter = Filter {
        shape,
        weight: wide(&passes.weight)?,
        bias: passes.bias.as_ref().map(wide).transpose()?,
        is_bf16: passes.weight.dtype() == DType::BF16,
    };
    let read = |tensor: &Option<Tensor>, is_read: bool| {
        is_read
            .then(|| planes(&operands, tensor.as_ref()))
            .transpose()
    };
    let x = read(&passes.x, wanted.fprop || wanted.wgrad)?;
    let y = read(&passes.y, wanted.dgrad || wanted.wgrad)?;
    let is_stencil = stencil::suits(shape);

    type Pass = fn(&Filter, FloatRows, &FloatBuffer) -> Result<()>;
    let [fprop, dgrad]: [Pass; 2] = match is_stencil {
        true => [depthwise::fprop, depthwise::dgrad],
        false => [gemms::fprop, gemms::dgrad],
    };
    let make = |pass: Pass, source: FloatRows, dims: Vec<usize>| {
        let result = FloatBuffer::new(&dims, passes.weight.dtype())?;
        pass(&filter, source, &result)?;
        // SAFETY: a pass writes all of its result.
        Ok(unsafe { result.finish() })
    };
    let wgrad = |(x, y)| {
        let gradient = FloatBuffer::new(passes.weight.dims(), passes.wgrad_dtype)?;
        if is_stencil {
            return rounded(&depthwise::wgrad(shape, x, y)?, gradient);
        }
        gemms::wgrad(shape, x, y, &gradient)?;
        // SAFETY: as above.
        Ok(unsafe { gradient.finish() })
    };
    let results: [Option<Result<Output>>; 3] = [
        (x.filter(|_| wanted.fprop)).map(|x| make(fprop, x, shape.y_dims())),
        (y.filter(|_| wanted.dgrad)).map(|y| make(dgrad, y, shape.x_dims())),
        x.zip(y).filter(|_| wanted.wgrad).map(wgrad),
    ];
    let [fprop, dgrad, wgrad] = results.map(Option::transpose);
    Ok([fprop?, dgrad?, wgrad?].into())
}

/// `result` must have an element for each of the `totals`.
fn rounded(totals: &[f64], result: FloatBuffer) -> Result<Output> {
    let values: Vec<f32> = totals.iter().map(|&total| total as f32).collect();
    // SAFETY: this thread writes all of it.
    unsafe {
        result.write(0, &values)?;
        Ok(result.finish())
    }
}

pub(super) fn bias_gradient(dy: &Tensor, bias: &Tensor) -> Result<Output> {
    const ELEMENTS_PER_TASK: usize = 1 << 17;
    const RUN: usize = 128;

    let (operands, channels) = (Operands::default(), bias.elem_count());
    let (batch, per_channel) = (dy.dims()[0], dy.elem_count() / channels);
    let (plane, dy) = (per_channel / batch, planes(&operands, Some(dy))?);
    let tasks: Vec<_> = even_ranges(channels, ELEMENTS_PER_TASK.div_ceil(per_channel)).collect();
    let totals = for_tasks(&tasks, tasks.len() > 1, |task, widened: &mut Vec<f32>| {
        let mut totals = vec![0.0; task.len()];
        for sample in 0..batch {
            for (row, total) in (sample * channels + task.start..).zip(&mut totals) {
                let (values, _) = dy.window(row..row + 1, 0..plane, false, widened)?;
                for run in values[..plane].chunks(RUN) {
                    // Independent sums let the compiler use vectors.
                    let (whole, rest) = run.as_chunks::<16>();
                    let add = |sums: [f32; 16], terms: &[f32; 16]| {
                        std::array::from_fn(|i| sums[i] + terms[i])
                    };
                    let sums = whole.iter().fold([0.0; 16], add);
                    *total += sums
                        .iter()
                        .chain(rest)
                        .map(|&sum| f64::from(sum))
                        .sum::<f64>();
                }
            }
        }
        Ok(totals)
    })?;
    rounded(
        &totals.concat(),
        FloatBuffer::new(bias.dims(), bias.dtype())?,
    )
}
