//! The CPU's strided kernels. Each thread brings a tile of every input into the cache as f32, computes on
//! that, and stores it, so only the arithmetic is compiled for each instruction set.

mod arithmetic;

use std::cell::RefCell;

use candle_core::{DType, Result, Shape};

use super::axes::{Axes, Axis, OUTPUT};
use super::{Formula, Job, MOST_INPUTS};
use crate::backend::cpu::any::{AnyBuffer, AnyValues};
use crate::backend::cpu::floats::FloatBuffer;
use crate::backend::cpu::{on_slice, transpose, try_for_ranges};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use arithmetic::Arithmetic;

/// The elements of a tile.
const TILE: usize = 2048;
/// A transposed tile has runs of several cache lines in both directions. Its side is no power of
/// two, whose rows would share cache sets.
const TRANSPOSED_SIDE: usize = 112;
const LARGEST_TILE: usize = TRANSPOSED_SIDE * TRANSPOSED_SIDE;

thread_local! {
    /// A tile for each input, and one for the result.
    static SCRATCH: RefCell<Vec<f32>> = RefCell::new(vec![0.0; (MOST_INPUTS + 1) * LARGEST_TILE]);
}

pub(super) fn run(jobs: &[Job], shape: &Shape, dtype: DType) -> Result<Output> {
    let result = AnyBuffer::new(shape.dims(), dtype)?;
    jobs.iter().try_for_each(|job| run_job(job, &result))?;
    // SAFETY: the jobs cover the result, and the tiles cover each job.
    Ok(unsafe { result.finish() })
}

fn run_job(job: &Job, result: &AnyBuffer) -> Result<()> {
    let (operands, mut axes) = (Operands::default(), job.axes());
    let mut inputs = [AnyValues::F32(&[]); MOST_INPUTS];
    for (values, input) in inputs.iter_mut().zip(job.inputs) {
        *values = AnyValues::of(&operands, input)?;
    }
    let (widest, elements) = match axes.face_transposed_axis() {
        true => (TRANSPOSED_SIDE, LARGEST_TILE),
        false => (TILE, TILE),
    };
    let (across, down) = (axes.list[0], *axes.list.get(1).unwrap_or(&Axis::UNIT));
    let columns = across.size.min(widest);
    let size = [columns, down.size.min(elements / columns)];
    let counts = axes
        .list
        .iter()
        .zip(size.into_iter().chain(std::iter::repeat(1)));
    let tiles = counts
        .map(|(axis, step)| axis.size.div_ceil(step))
        .product();

    let inputs = &inputs[..job.inputs.len()];
    try_for_ranges(tiles, size[0] * size[1], &|mut range| {
        SCRATCH.with_borrow_mut(|scratch| {
            range.try_for_each(|i| {
                Tile::at(&axes, size, i).run(job.formula, inputs, result, scratch)
            })
        })
    })
}

/// A part of the first two axes.
struct Tile {
    across: Axis,
    down: Axis,
    offsets: [usize; MOST_INPUTS + 1],
}

impl Tile {
    fn at(axes: &Axes, size: [usize; 2], mut index: usize) -> Self {
        let (mut sides, mut offsets) = ([Axis::UNIT; 2], axes.offsets);
        for (i, axis) in axes.list.iter().enumerate() {
            let step = *size.get(i).unwrap_or(&1);
            let count = axis.size.div_ceil(step);
            let start = index % count * step;
            index /= count;
            for (offset, stride) in offsets.iter_mut().zip(axis.strides) {
                *offset += start * stride;
            }
            if let Some(side) = sides.get_mut(i) {
                *side = Axis {
                    size: step.min(axis.size - start),
                    ..*axis
                };
            }
        }
        let [across, down] = sides;
        Self {
            across,
            down,
            offsets,
        }
    }

    fn is_contiguous(&self, operand: usize) -> bool {
        let Self { across, down, .. } = self;
        (across.size == 1 || across.strides[operand] == 1)
            && (down.size == 1 || down.strides[operand] == across.size)
    }

    fn run(
        &self,
        formula: Formula,
        inputs: &[AnyValues],
        result: &AnyBuffer,
        scratch: &mut [f32],
    ) -> Result<()> {
        let len = self.across.size * self.down.size;
        let (computed, rest) = scratch.split_at_mut(len);
        let mut loaded = [&[][..]; MOST_INPUTS];
        for (k, (input, room)) in inputs.iter().zip(rest.chunks_exact_mut(len)).enumerate() {
            loaded[k] = self.load(k, input, room, computed)?;
        }
        if formula == Formula::COPY && inputs.len() == 1 {
            return self.store(loaded[0], result);
        }
        let inputs = &loaded[..inputs.len()];
        if let AnyBuffer::Float(FloatBuffer::F32(buffer)) = result
            && self.is_contiguous(OUTPUT)
        {
            // SAFETY: tiles do not overlap, and a formula writes each element before it reads it.
            let result = unsafe {
                std::slice::from_raw_parts_mut(buffer.part(self.offsets[OUTPUT], len), len)
            };
            return on_slice(
                Arithmetic {
                    formula,
                    inputs,
                    result,
                },
                len,
            );
        }
        on_slice(
            Arithmetic {
                formula,
                inputs,
                result: computed,
            },
            len,
        )?;
        self.store(computed, result)
    }

    /// Input `k`, row after row: its own memory if that is so already, or else `room`.
    fn load<'a>(
        &self,
        k: usize,
        input: &AnyValues<'a>,
        room: &'a mut [f32],
        spare: &mut [f32],
    ) -> Result<&'a [f32]> {
        let (start, [across, down]) = (
            self.offsets[k],
            [self.across.strides[k], self.down.strides[k]],
        );
        let (columns, rows) = (self.across.size, self.down.size);
        if self.is_contiguous(k) {
            return input.window(start, room);
        }
        if across > 1 && down == 1 {
            // Whole runs are read first, which the prefetcher can follow.
            for (column, line) in spare.chunks_exact_mut(rows).enumerate() {
                input.read(start + column * across, 1, line)?;
            }
            transpose(spare, room, [columns, rows], [rows, columns]);
            return Ok(room);
        }
        for (row, line) in room.chunks_exact_mut(columns).enumerate() {
            input.read(start + row * down, across, line)?;
        }
        Ok(room)
    }

    fn store(&self, values: &[f32], result: &AnyBuffer) -> Result<()> {
        let run = match self.across.strides[OUTPUT] {
            _ if self.is_contiguous(OUTPUT) => values.len(),
            1 => self.across.size,
            _ => 1,
        };
        for (i, values) in values.chunks_exact(run).enumerate() {
            let (row, column) = (i * run / self.across.size, i * run % self.across.size);
            let offset = row * self.down.strides[OUTPUT] + column * self.across.strides[OUTPUT];
            // SAFETY: tiles do not overlap.
            unsafe { result.write(self.offsets[OUTPUT] + offset, values)? };
        }
        Ok(())
    }
}
