//! The three passes as GEMMs on tiles of the im2col matrix, each on one thread.

use std::ops::Range;

use candle_core::Result;

use super::Filter;
use super::im2col::Im2col;
use crate::backend::cpu::floats::{FloatBuffer, FloatRows, padded_stride};
use crate::backend::cpu::gemm::{Strided, multiply};
use crate::kernels::conv::shape::ConvShape;
use crate::kernels::matmul::tile::for_tasks;

/// The columns and the rows of a tile of the im2col matrix, which stays in L2.
const COLUMNS: usize = 240;
const DEPTH: usize = 288;
/// The most output channels of a task.
const OUTPUTS: usize = 512;
const ENOUGH_TASKS: usize = 32;
const PRODUCTS_PER_TASK: usize = 1 << 22;

/// Ranges of about equal length, at most `longest`, that cover `0..len`.
fn pieces(len: usize, longest: usize) -> Vec<Range<usize>> {
    let count = len.div_ceil(longest.max(1));
    let step = len.div_ceil(count);
    Vec::from_iter(
        (0..len)
            .step_by(step)
            .map(|start| start..len.min(start + step)),
    )
}

/// Some columns of the im2col matrix: the same pixels of `y` in each of some samples.
struct Columns {
    samples: Range<usize>,
    pixels: Range<usize>,
}

impl Columns {
    fn len(&self) -> usize {
        self.samples.len() * self.pixels.len()
    }

    /// Each sample, with its first column.
    fn each(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        self.samples.clone().zip((0..).step_by(self.pixels.len()))
    }
}

fn grown(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(len), 0.0);
    &mut buffer[..len]
}

/// A tile of the im2col matrix of `x`.
#[derive(Default)]
struct Unfolded {
    im2col: Im2col,
    values: Vec<f32>,
    widened: Vec<f32>,
}

/// Memory that a thread keeps from task to task.
#[derive(Default)]
struct Scratch {
    unfolded: Unfolded,
    rows: Vec<f32>,
    products: Vec<f32>,
}

impl ConvShape {
    fn depth(&self) -> usize {
        self.inputs * self.taps()
    }

    /// How many tasks the work is worth.
    fn wanted_tasks(&self) -> usize {
        let weights = self.groups * self.outputs * self.depth();
        (weights.saturating_mul(self.batch * self.y_plane()) / PRODUCTS_PER_TASK).min(ENOUGH_TASKS)
    }

    /// Whole samples if their planes are small, and otherwise parts of a plane.
    fn column_cuts(&self) -> [Vec<Range<usize>>; 2] {
        const LARGEST_TILE: usize = 1 << 20;
        let columns = COLUMNS.min(LARGEST_TILE / self.taps());
        [
            pieces(self.batch, columns / self.y_plane()),
            pieces(self.y_plane(), columns),
        ]
    }

    fn column_tiles(&self) -> Vec<Columns> {
        let [samples, pixels] = self.column_cuts();
        let of_samples = |samples: Range<usize>| {
            pixels.iter().map(move |pixels| Columns {
                samples: samples.clone(),
                pixels: pixels.clone(),
            })
        };
        samples.into_iter().flat_map(of_samples).collect()
    }

    /// Cuts `len` channels into pieces of at most `longest`, or more if `others` tasks for each would
    /// leave threads idle.
    fn channel_cuts(&self, len: usize, longest: usize, others: usize) -> Vec<Range<usize>> {
        const FEWEST: usize = 48;
        let shared = len.div_ceil(self.wanted_tasks().div_ceil(others).max(1));
        pieces(len, longest.min(shared.max(FEWEST)))
    }

    /// The rows of the im2col matrix for some `inputs` of a `group`.
    fn unfold<'a>(
        &self,
        x: &'a FloatRows,
        (group, inputs): (usize, &Range<usize>),
        columns: &Columns,
        unfolded: &'a mut Unfolded,
    ) -> Result<Strided<'a>> {
        let Unfolded {
            im2col,
            values,
            widened,
        } = unfolded;
        if self.is_pointwise() {
            return gather(
                x,
                [self.groups, self.inputs],
                (group, inputs),
                columns,
                values,
            );
        }
        im2col.aim(self, &columns.pixels);
        let stride = padded_stride(columns.len());
        let values = grown(values, inputs.len() * self.taps() * stride);
        for (input, rows) in inputs
            .clone()
            .zip(values.chunks_exact_mut(self.taps() * stride))
        {
            if im2col.has_padding {
                rows.fill(0.0);
            }
            for (sample, column) in columns.each() {
                let row = (sample * self.groups + group) * self.inputs + input;
                let (sources, _) =
                    x.window(row..row + 1, im2col.sources.clone(), false, widened)?;
                im2col.unfold(sources, &mut rows[column..], stride);
            }
        }
        Ok(Strided(values, [stride, 1]))
    }
}

/// Some `channels` of a `group` as the rows of a matrix, from a tensor with `groups` of `size`.
fn gather<'a>(
    planes: &FloatRows,
    [groups, size]: [usize; 2],
    (group, channels): (usize, &Range<usize>),
    columns: &Columns,
    values: &'a mut Vec<f32>,
) -> Result<Strided<'a>> {
    let (stride, pixels) = (padded_stride(columns.len()), &columns.pixels);
    let values = grown(values, channels.len() * stride);
    for (sample, column) in columns.each() {
        let first = (sample * groups + group) * size + channels.start;
        for (row, line) in (first..).zip(values.chunks_exact_mut(stride)) {
            planes.read(row, pixels.start, &mut line[column..][..pixels.len()])?;
        }
    }
    Ok(Strided(values, [stride, 1]))
}

/// Calls `run` with each combination of an index below each of the `counts`.
fn for_grid<R: Send>(
    shape: &ConvShape,
    [outer, middle, inner]: [usize; 3],
    run: &(dyn Fn([usize; 3], &mut Scratch) -> Result<R> + Sync),
) -> Result<Vec<R>> {
    let tasks = Vec::from_iter(0..outer * middle * inner);
    for_tasks(&tasks, shape.wanted_tasks() > 1, |task, scratch| {
        run(
            [task / inner / middle, task / inner % middle, task % inner],
            scratch,
        )
    })
}

pub(super) fn fprop(filter: &Filter, x: FloatRows, y: &FloatBuffer) -> Result<()> {
    let (shape, groups) = (filter.shape, filter.shape.groups);
    let (tiles, steps) = (
        shape.column_tiles(),
        pieces(shape.inputs, DEPTH / shape.taps()),
    );
    let bands = shape.channel_cuts(shape.outputs, OUTPUTS, tiles.len() * groups);
    for_grid(
        shape,
        [tiles.len(), groups, bands.len()],
        &|[tile, group, band], scratch| {
            let (columns, outputs) = (&tiles[tile], &bands[band]);
            let (first, stride) = (
                group * shape.outputs + outputs.start,
                padded_stride(columns.len()),
            );
            let products = grown(&mut scratch.products, outputs.len() * stride);
            for inputs in &steps {
                let windows = shape.unfold(&x, (group, inputs), columns, &mut scratch.unfolded)?;
                let weight = &filter.weight[first * shape.depth() + inputs.start * shape.taps()..];
                multiply(
                    [outputs.len(), columns.len(), inputs.len() * shape.taps()],
                    [Strided(weight, [shape.depth(), 1]), windows],
                    (products, stride),
                    inputs.start > 0,
                    filter.is_bf16,
                );
            }
            for (channel, line) in (first..).zip(products.chunks_exact_mut(stride)) {
                if let Some(bias) = &filter.bias {
                    let bias = bias[channel];
                    line[..columns.len()]
                        .iter_mut()
                        .for_each(|value| *value += bias);
                }
                for (sample, column) in columns.each() {
                    let plane = (sample * groups * shape.outputs + channel) * shape.y_plane();
                    let values = &line[column..][..columns.pixels.len()];
                    // SAFETY: tasks do not overlap.
                    unsafe { y.write(plane + columns.pixels.start, values)? };
                }
            }
            Ok(())
        },
    )?;
    Ok(())
}

/// A task sums whole planes of `x`, so no two add to one pixel.
pub(super) fn dgrad(filter: &Filter, y: FloatRows, x: &FloatBuffer) -> Result<()> {
    const MOST_SUMS: usize = 1 << 20;
    let (shape, groups, taps) = (filter.shape, filter.shape.groups, filter.shape.taps());
    let ([samples, pixels], plane) = (shape.column_cuts(), shape.x_plane());
    let steps = pieces(shape.outputs, DEPTH);
    let longest = (2 * DEPTH / taps).min(MOST_SUMS / (samples[0].len() * plane));
    let bands = shape.channel_cuts(shape.inputs, longest, samples.len() * groups);
    for_grid(
        shape,
        [samples.len(), groups, bands.len()],
        &|[tile, group, band], scratch| {
            let (samples, inputs) = (&samples[tile], &bands[band]);
            let first = group * shape.inputs + inputs.start;
            let sums = grown(&mut scratch.products, samples.len() * inputs.len() * plane);
            for (i, sums) in sums.chunks_exact_mut(plane).enumerate() {
                sums.fill(filter.bias_of(first + i % inputs.len()));
            }
            let Unfolded { im2col, values, .. } = &mut scratch.unfolded;
            for pixels in &pixels {
                let columns = Columns {
                    samples: samples.clone(),
                    pixels: pixels.clone(),
                };
                let stride = padded_stride(columns.len());
                let windows = grown(values, inputs.len() * taps * stride);
                for outputs in &steps {
                    let sizes = [groups, shape.outputs];
                    let dy = gather(&y, sizes, (group, outputs), &columns, &mut scratch.rows)?;
                    let row = group * shape.outputs + outputs.start;
                    let weight = &filter.weight[row * shape.depth() + inputs.start * taps..];
                    multiply(
                        [inputs.len() * taps, columns.len(), outputs.len()],
                        [Strided(weight, [1, shape.depth()]), dy],
                        (windows, stride),
                        outputs.start > 0,
                        filter.is_bf16,
                    );
                }
                im2col.aim(shape, pixels);
                for (i, sums) in sums.chunks_exact_mut(plane).enumerate() {
                    let (column, input) = (i / inputs.len() * pixels.len(), i % inputs.len());
                    im2col.fold(&windows[input * taps * stride + column..], stride, sums);
                }
            }
            for (sample, sums) in samples.clone().zip(sums.chunks_exact(inputs.len() * plane)) {
                // SAFETY: tasks do not overlap.
                unsafe { x.write((sample * groups * shape.inputs + first) * plane, sums)? };
            }
            Ok(())
        },
    )?;
    Ok(())
}

/// A task sums one block of the gradient over a split of the pixels.
pub(super) fn wgrad(
    shape: &ConvShape,
    x: FloatRows,
    y: FloatRows,
    gradient: &FloatBuffer,
) -> Result<()> {
    let (tiles, taps) = (shape.column_tiles(), shape.taps());
    let (bands, steps) = (
        pieces(shape.outputs, OUTPUTS / 2),
        pieces(shape.inputs, DEPTH / taps),
    );
    let blocks = bands.len() * steps.len();
    let splits = shape.wanted_tasks().div_ceil(shape.groups * blocks).max(1);
    let splits = pieces(tiles.len(), tiles.len().div_ceil(splits));
    let block_at = |block: usize| (&bands[block / steps.len()], &steps[block % steps.len()]);
    let write = |group: usize, block: usize, sums: &[f32]| {
        let (outputs, inputs) = block_at(block);
        let mut rows =
            (group * shape.outputs + outputs.start..).zip(sums.chunks(inputs.len() * taps));
        // SAFETY: blocks do not overlap, and each is written once.
        rows.try_for_each(|(row, sums)| unsafe {
            gradient.write(row * shape.depth() + inputs.start * taps, sums)
        })
    };
    let counts = [shape.groups, blocks, splits.len()];
    let mut partials = for_grid(shape, counts, &|[group, block, split], scratch| {
        let (outputs, inputs) = block_at(block);
        let width = inputs.len() * taps;
        let sums = grown(&mut scratch.products, outputs.len() * width);
        for (nth, columns) in tiles[splits[split].clone()].iter().enumerate() {
            let sizes = [shape.groups, shape.outputs];
            let dy = gather(&y, sizes, (group, outputs), columns, &mut scratch.rows)?;
            let windows = shape.unfold(&x, (group, inputs), columns, &mut scratch.unfolded)?;
            multiply(
                [outputs.len(), width, columns.len()],
                [dy, windows.t()],
                (sums, width),
                nth > 0,
                matches!(x, FloatRows::Bf16(_)),
            );
        }
        match splits.len() {
            1 => write(group, block, sums).map(|()| Vec::new()),
            _ => Ok(sums.to_vec()),
        }
    })?;
    for (i, partials) in partials.chunks_mut(splits.len()).enumerate() {
        if let [sums, later @ ..] = partials
            && !later.is_empty()
        {
            for terms in later {
                sums.iter_mut()
                    .zip(terms)
                    .for_each(|(sum, term)| *sum += *term);
            }
            write(i / blocks, i % blocks, sums)?;
        }
    }
    Ok(())
}
