//! The CPU's kernels. A thread takes whole planes, and works on each in f32.

mod maxima;
mod taps;

use candle_core::{Result, Tensor};

use super::op::{PoolOp, Reduction};
use crate::backend::cpu::floats::{FloatBuffer, FloatRows};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::kernels::matmul::tile::for_tasks;
use maxima::Maxima;
use taps::Taps;

#[derive(Default)]
struct Scratch {
    between: Vec<f32>,
    places: Vec<u32>,
}

type MakePlane<'a, const N: usize> = dyn Fn([&[f32]; N], &mut [f32], &mut Scratch) + Sync + 'a;

/// Makes each plane of a result from those of the `inputs`.
fn for_planes<const N: usize>(
    inputs: [&Tensor; N],
    dims: &[usize],
    make: &MakePlane<N>,
) -> Result<Output> {
    const ELEMENTS_PER_TASK: usize = 1 << 15;
    let (operands, planes) = (Operands::default(), dims[0] * dims[1]);
    let (areas, area) = (
        inputs.map(|input| input.elem_count() / planes),
        dims[2..].iter().product::<usize>(),
    );
    let read = |input: &Tensor| FloatRows::of(&operands, &input.detach().reshape((planes, ()))?);
    let sources = inputs.into_iter().map(read).collect::<Result<Vec<_>>>()?;
    let result = FloatBuffer::new(dims, inputs[0].dtype())?;
    let step = ELEMENTS_PER_TASK.div_ceil(area + areas[0]);
    let tasks = Vec::from_iter(
        (0..planes)
            .step_by(step)
            .map(|first| first..planes.min(first + step)),
    );
    type Memory = ([Vec<f32>; 2], Vec<f32>, Scratch);
    for_tasks(
        &tasks,
        tasks.len() > 3,
        |task, (widened, made, scratch): &mut Memory| {
            let windows = (sources.iter().zip(widened).zip(areas))
                .map(|((source, widened), area)| {
                    source.window(task.clone(), 0..area, false, widened)
                })
                .collect::<Result<Vec<_>>>()?;
            made.resize(task.len() * area, 0.0);
            for (plane, to) in made.chunks_exact_mut(area).enumerate() {
                make(
                    std::array::from_fn(|i| &windows[i].0[plane * windows[i].1..][..areas[i]]),
                    to,
                    scratch,
                );
            }
            // SAFETY: tasks do not overlap.
            unsafe { result.write(task.start * area, made) }
        },
    )?;
    // SAFETY: the tasks cover it.
    Ok(unsafe { result.finish() })
}

/// The pass across is the slower one, so it gets the fewer rows.
fn resample(
    source: &Tensor,
    [down, across]: [Taps; 2],
    width: usize,
    dims: &[usize],
) -> Result<Output> {
    for_planes([source], dims, &|[from], to, Scratch { between, .. }| {
        let (height, [new_height, new_width]) =
            (from.len() / width, [&down, &across].map(Taps::targets));
        if new_height < height {
            between.resize(new_height * width, 0.0);
            down.down(from, between, width);
            across.across(between, to, width);
        } else {
            between.resize(height * new_width, 0.0);
            across.across(from, between, width);
            down.down(between, to, new_width);
        }
    })
}

pub(super) fn run(op: &PoolOp, dy: Option<&Tensor>) -> Result<Output> {
    let axes = op.kernel_axes();
    match (op.reduction, dy) {
        (Reduction::WeightedSum, None) => resample(
            &op.x,
            axes.each_ref().map(Taps::forward),
            axes[1].input,
            &op.y_dims(),
        ),
        (Reduction::WeightedSum, Some(dy)) => resample(
            dy,
            axes.each_ref().map(Taps::transposed),
            axes[1].output,
            op.x.dims(),
        ),
        (Reduction::Max, None) => {
            let maxima = Maxima::new(axes);
            for_planes([&op.x], &op.y_dims(), &|[x], y, scratch| {
                maxima.for_rows::<false>(x, scratch, |row, maxima, _| {
                    y[row * maxima.len()..][..maxima.len()].copy_from_slice(maxima);
                });
            })
        }
        (Reduction::Max, Some(dy)) => {
            let maxima = Maxima::new(axes);
            for_planes([&op.x, dy], op.x.dims(), &|[x, dy], dx, scratch| {
                dx.fill(0.0);
                maxima.for_rows::<true>(x, scratch, |row, _, places| {
                    for (&place, dy) in places.iter().zip(&dy[row * places.len()..]) {
                        dx[place as usize] += dy;
                    }
                });
            })
        }
    }
}
