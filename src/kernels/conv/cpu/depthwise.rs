//! Depthwise convolutions. A task interleaves a tile of as many planes as a vector has lanes, so the
//! same full-width loop serves every size, stride and dilation.

use std::ops::Range;

use candle_core::Result;

use super::Filter;
use super::lanes::{CHAINS, Convolve, Correlate, Walk};
use crate::backend::cpu::floats::{FloatBuffer, FloatRows};
use crate::backend::cpu::{lane_count, on_slice, transpose};
use crate::kernels::conv::shape::{Axis, ConvShape};
use crate::kernels::conv::stencil::Stencil;
use crate::kernels::matmul::tile::for_tasks;

/// The positions of a staged tile, which stays in L2.
const TILE: usize = 2048;

/// The targets of a tile, down and across.
type Tile = [Range<usize>; 2];

struct Plan {
    axes: [Stencil; 2],
    planes: usize,
    lanes: usize,
    tiles: Vec<Tile>,
}

#[derive(Default)]
struct Scratch {
    source: Vec<f32>,
    target: Vec<f32>,
    /// Some rows of the planes, one plane after the other.
    rows: Vec<f32>,
    weights: Vec<f32>,
}

impl Plan {
    fn new(shape: &ConvShape, axes: [Stencil; 2]) -> Result<Self> {
        let [down, across] = axes;
        let targets_in = |axis: Stencil, positions: usize| {
            (positions.saturating_sub(axis.staged(1)) / axis.stride + 1).clamp(1, axis.target)
        };
        let width = targets_in(
            across,
            (TILE / down.staged(down.target.min(8))).max(across.staged(8)),
        );
        let height = targets_in(down, TILE / across.staged(width));
        let cuts = |axis: Stencil, size: usize| {
            let size = axis.target.div_ceil(axis.target.div_ceil(size));
            (0..axis.target)
                .step_by(size)
                .map(move |start| start..axis.target.min(start + size))
        };
        let row_of_tiles =
            |rows: Range<usize>| cuts(across, width).map(move |columns| [rows.clone(), columns]);
        Ok(Self {
            axes,
            planes: shape.batch * shape.groups,
            lanes: lane_count()?,
            tiles: cuts(down, height).flat_map(row_of_tiles).collect(),
        })
    }

    fn taps(&self) -> usize {
        self.axes[0].taps * self.axes[1].taps
    }

    /// Calls `run` on each bundle of planes.
    fn for_bundles<R: Send>(
        &self,
        run: &(dyn Fn(&Range<usize>, &mut Scratch) -> Result<R> + Sync),
    ) -> Result<Vec<R>> {
        const WORK_FOR_THREADS: usize = 1 << 19;
        let starts = (0..self.planes).step_by(self.lanes);
        let bundles =
            Vec::from_iter(starts.map(|start| start..self.planes.min(start + self.lanes)));
        let work = self.planes * self.axes[0].target * self.axes[1].target;
        for_tasks(
            &bundles,
            work.saturating_mul(self.taps()) > WORK_FOR_THREADS,
            run,
        )
    }

    /// Interleaves what the `axes` of a tile read, with zeros between. Rows are a whole number of
    /// chains long, and their length is returned.
    fn stage(
        &self,
        (source, axes): (&FloatRows, &[Stencil; 2]),
        planes: &Range<usize>,
        tile: &Tile,
        (staged, widened): (&mut Vec<f32>, &mut Vec<f32>),
    ) -> Result<usize> {
        let sizes = [tile[0].len(), tile[1].len().next_multiple_of(CHAINS)];
        let [(height, rows, top), (pitch, columns, left)] = [0, 1].map(|i| {
            let (axis, positions) = (axes[i], axes[i].staged(sizes[i]));
            let start = (tile[i].start * axis.stride) as isize + axis.origin;
            let before = |position: isize| {
                (position.max(0) as usize)
                    .div_ceil(axis.spacing)
                    .min(axis.source)
            };
            let sources = before(start)..before(start + positions as isize);
            let gap = (sources.start * axis.spacing) as isize - start;
            (positions, sources, gap as usize)
        });
        staged.clear();
        staged.resize(height * pitch * self.lanes, 0.0);
        if rows.is_empty() || columns.is_empty() {
            return Ok(pitch);
        }
        let width = axes[1].source;
        // Narrow planes are read in one piece, and wide ones a row at a time.
        let band = if 2 * columns.len() >= width {
            rows.len()
        } else {
            1
        };
        for first in rows.clone().step_by(band) {
            let span = first * width + columns.start..(first + band - 1) * width + columns.end;
            let (values, stride) = source.window(planes.clone(), span, false, widened)?;
            for row in 0..band {
                let line = top + (first + row - rows.start) * axes[0].spacing;
                let to = &mut staged[(line * pitch + left) * self.lanes..];
                let strides = [stride, axes[1].spacing * self.lanes];
                transpose(
                    &values[row * width..],
                    to,
                    [planes.len(), columns.len()],
                    strides,
                );
            }
        }
        Ok(pitch)
    }

    /// Where each tap lies from a target's first, in a staged tile.
    fn offsets(&self, pitch: usize) -> Vec<usize> {
        let [down, across] = self.axes;
        let of_tap =
            |tap| tap / across.taps * down.dilation * pitch + tap % across.taps * across.dilation;
        (0..self.taps())
            .map(|tap| of_tap(tap) * self.lanes)
            .collect()
    }

    fn walk<'a>(
        &self,
        source: &'a [f32],
        offsets: &'a [usize],
        tile: &Tile,
        pitch: usize,
    ) -> Walk<'a> {
        Walk {
            source,
            offsets,
            sizes: tile.each_ref().map(|range| range.len()),
            steps: [self.axes[0].stride * pitch, self.axes[1].stride].map(|step| step * self.lanes),
        }
    }

    fn convolve(
        &self,
        filter: &Filter,
        flips: bool,
        source: FloatRows,
        result: &FloatBuffer,
    ) -> Result<()> {
        let (taps, lanes, channels) = (self.taps(), self.lanes, filter.shape.groups);
        let [height, width] = self.axes.map(|axis| axis.target);
        self.for_bundles(&|planes, scratch| {
            // The taps, and then the bias.
            scratch.weights.resize((taps + 1) * lanes, 0.0);
            for (lane, channel) in planes.clone().map(|plane| plane % channels).enumerate() {
                for (tap, &weight) in filter.weight[channel * taps..][..taps].iter().enumerate() {
                    scratch.weights[if flips { taps - 1 - tap } else { tap } * lanes + lane] =
                        weight;
                }
                scratch.weights[taps * lanes + lane] = filter.bias_of(channel);
            }
            for tile @ [rows, columns] in &self.tiles {
                let buffers = (&mut scratch.source, &mut scratch.rows);
                let pitch = self.stage((&source, &self.axes), planes, tile, buffers)?;
                let (offsets, area) = (self.offsets(pitch), rows.len() * columns.len());
                scratch.target.resize((area + CHAINS) * lanes, 0.0);
                let walk = self.walk(&scratch.source, &offsets, tile, pitch);
                on_slice(Convolve(walk, &scratch.weights, &mut scratch.target), 0)?;

                scratch
                    .rows
                    .resize(scratch.rows.len().max(area * lanes), 0.0);
                transpose(
                    &scratch.target,
                    &mut scratch.rows,
                    [area, planes.len()],
                    [lanes, area],
                );
                let run = if columns.len() == width {
                    area
                } else {
                    columns.len()
                };
                for (plane, values) in planes.clone().zip(scratch.rows.chunks(area)) {
                    for (row, values) in rows.clone().zip(values.chunks(run)) {
                        // SAFETY: tasks do not overlap.
                        unsafe {
                            result.write((plane * height + row) * width + columns.start, values)?
                        };
                    }
                }
            }
            Ok(())
        })?;
        Ok(())
    }
}

pub(super) fn fprop(filter: &Filter, x: FloatRows, y: &FloatBuffer) -> Result<()> {
    let axes = filter.shape.axes.each_ref().map(Stencil::forward);
    Plan::new(filter.shape, axes)?.convolve(filter, false, x, y)
}

pub(super) fn dgrad(filter: &Filter, y: FloatRows, x: &FloatBuffer) -> Result<()> {
    let axes = filter.shape.axes.each_ref().map(Stencil::backward);
    Plan::new(filter.shape, axes)?.convolve(filter, true, y, x)
}

pub(super) fn wgrad(shape: &ConvShape, x: FloatRows, y: FloatRows) -> Result<Vec<f64>> {
    let plan = Plan::new(shape, shape.axes.each_ref().map(Stencil::forward))?;
    let (taps, lanes) = (plan.taps(), plan.lanes);
    let in_place = shape
        .axes
        .map(|axis| Stencil::forward(&Axis::pointwise(axis.output)));
    let bundles = plan.for_bundles(&|planes, scratch| {
        let mut totals = vec![0.0; taps * lanes];
        for tile in &plan.tiles {
            let pitch = plan.stage(
                (&x, &plan.axes),
                planes,
                tile,
                (&mut scratch.source, &mut scratch.rows),
            )?;
            let y_pitch = plan.stage(
                (&y, &in_place),
                planes,
                tile,
                (&mut scratch.target, &mut scratch.rows),
            )?;
            let (offsets, sums) = (plan.offsets(pitch), &mut scratch.weights);
            sums.clear();
            sums.resize(taps.next_multiple_of(CHAINS) * lanes, 0.0);
            let walk = plan.walk(&scratch.source, &offsets, tile, pitch);
            on_slice(Correlate(walk, (&scratch.target, y_pitch), sums), 0)?;
            totals
                .iter_mut()
                .zip(sums)
                .for_each(|(total, sum)| *total += f64::from(*sum));
        }
        Ok(totals)
    })?;
    let mut totals = vec![0.0; shape.groups * taps];
    for plane in 0..plan.planes {
        let sums = bundles[plane / lanes][plane % lanes..]
            .iter()
            .step_by(lanes);
        let of_channel = &mut totals[plane % shape.groups * taps..];
        of_channel
            .iter_mut()
            .zip(sums)
            .for_each(|(total, sum)| *total += sum);
    }
    Ok(totals)
}
