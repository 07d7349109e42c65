//! Attention on the CPU, in tiles of scores that stay in the cache.

mod matrix;
mod task;
mod weights;

use std::ops::Range;

use candle_core::{Layout, Result, Tensor};

use super::call::{AttentionOp, Saved};
use crate::backend::cpu::buffers::Buffer;
use crate::backend::cpu::{Element, convert, on_slice};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::kernels::matmul::tile::even_ranges;
use matrix::{multiply, multiply_inputs};
use task::{KeySums, Source, Task, Tasks, Workspace};
use weights::{Gradients, Logits, OnlineSoftmax, Weights};

/// The most keys in a tile.
const TILE_KEYS: usize = 256;

/// Where a view's rows are written.
struct Target<'a, T> {
    buffer: &'a Buffer<T>,
    view: Layout,
}

impl<T: Element> Target<'_, T> {
    /// # Safety
    /// No other thread may write this row meanwhile.
    unsafe fn write(&self, at: [usize; 3], row: &[f32]) -> Result<()> {
        let skipped: usize = at
            .iter()
            .zip(self.view.stride())
            .map(|(i, stride)| i * stride)
            .sum();
        // SAFETY: `part` checks the bounds, and the caller vouches for the rest.
        unsafe {
            convert(
                row,
                self.buffer
                    .part(self.view.start_offset() + skipped, row.len()),
            )
        }
    }
}

fn key_tiles(seen: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> {
    let (from, to) = (seen[0].start, seen[seen.len() - 1].end);
    even_ranges(to.saturating_sub(from), TILE_KEYS)
        .map(move |keys| from + keys.start..from + keys.end)
}

pub(super) fn forward<T: Element>(
    call: &AttentionOp,
    saves_lse: bool,
) -> Result<(Output, Option<Output>)> {
    let (operands, sizes, place) = (Operands::default(), call.sizes, call.output_place()?);
    let tasks = Tasks::<T>::new(call, &operands)?;
    let (buffer, lse) = (
        Buffer::<T>::new(&place.dims)?,
        Buffer::<f32>::when(saves_lse, &sizes.lse())?,
    );
    let y = Target {
        buffer: &buffer,
        view: place.view,
    };
    tasks.run(|task, space| {
        tasks.load_keys(task, space, false)?;
        for (head, queries) in task.tiles(sizes) {
            let seen = tasks.load_queries(task, head, &queries, space)?;
            let mut rows = vec![OnlineSoftmax::default(); seen.len()];
            space.sums.zero(seen.len(), sizes.head_size);
            for keys in key_tiles(&seen) {
                space.scores.reshape(seen.len(), keys.len());
                multiply_inputs::<T>(
                    &mut space.scores,
                    space.q.view(),
                    space.k_transposed.columns(&keys),
                );
                let weights = Weights {
                    logits: Logits::of(call),
                    scores: &mut space.scores,
                    seen: &seen,
                    first_key: keys.start,
                    rows: &mut rows,
                    sums: &mut space.sums,
                };
                on_slice(weights, keys.len())?;
                multiply(
                    &mut space.sums,
                    0,
                    true,
                    space.scores.view(),
                    space.v.rows(&keys),
                );
            }
            for (i, (query, row)) in queries.zip(rows).enumerate() {
                let (sums, factor) = (space.sums.row_mut(i), row.normaliser());
                sums.iter_mut().for_each(|sum| *sum *= factor);
                let index = (task.sample * sizes.heads + head) * sizes.queries + query;
                // SAFETY: each query of each head is in one tile of one task.
                unsafe {
                    y.write([task.sample, query, head], sums)?;
                    lse.iter()
                        .for_each(|lse| lse.part(index, 1).write(row.lse()));
                }
            }
        }
        Ok(())
    })?;
    // SAFETY: the tasks cover every query.
    Ok(unsafe { (buffer.finish(), lse.map(|lse| lse.finish())) })
}

pub(super) fn backward<T: Element>(
    call: &AttentionOp,
    saved: &Saved,
    needs_grad: &[bool],
) -> Result<Vec<Option<Output>>> {
    let operands = Operands::default();
    let allocate = |(input, &needs_grad): (&Tensor, _)| Buffer::<T>::when(needs_grad, input.dims());
    let buffers: Vec<_> = call
        .inputs
        .iter()
        .zip(needs_grad)
        .map(allocate)
        .collect::<Result<_>>()?;
    let target = |view: usize| -> Result<_> {
        let (input, place) = call.gradient_place(view)?;
        Ok(buffers[input].as_ref().map(|buffer| Target {
            buffer,
            view: place.view,
        }))
    };
    let pass = Backward {
        call,
        tasks: Tasks::new(call, &operands)?,
        dy: Source::new(&operands, &saved.dy)?,
        y: Source::new(&operands, &saved.y)?,
        lse: operands.flat(saved.lse)?,
        dq: target(0)?,
        dkv: [target(1)?, target(2)?],
    };
    let parts = pass.tasks.run(|task, space| pass.run(task, space))?;
    pass.tasks
        .for_each_split(parts, |task, kept, sums| pass.write_keys(task, kept, sums))?;
    drop(pass);
    // SAFETY: the tasks cover every query and every key.
    Ok(buffers
        .into_iter()
        .map(|buffer| buffer.map(|buffer| unsafe { buffer.finish() }))
        .collect())
}

struct Backward<'a, T> {
    call: &'a AttentionOp,
    tasks: Tasks<'a, T>,
    dy: Source<'a, T>,
    y: Source<'a, T>,
    lse: &'a [f32],
    dq: Option<Target<'a, T>>,
    dkv: [Option<Target<'a, T>>; 2],
}

impl<T: Element> Backward<'_, T> {
    /// Returns its terms of dk and dv, unless they are the whole, which it writes.
    fn run(&self, task: &Task, space: &mut Workspace) -> Result<Option<KeySums>> {
        self.tasks.load_keys(task, space, true)?;
        for (sums, target) in space.key_sums.iter_mut().zip(&self.dkv) {
            let keys = if target.is_some() {
                space.kept.len()
            } else {
                0
            };
            sums.zero(keys, self.call.sizes.head_size);
        }
        for (head, queries) in task.tiles(self.call.sizes) {
            self.run_tile(task, head, queries, space)?;
        }
        if task.parts > 1 {
            return Ok(Some(std::mem::take(&mut space.key_sums)));
        }
        self.write_keys(task, &space.kept, &space.key_sums)?;
        Ok(None)
    }

    fn run_tile(
        &self,
        task: &Task,
        head: usize,
        queries: Range<usize>,
        space: &mut Workspace,
    ) -> Result<()> {
        let sizes = self.call.sizes;
        let seen = self.tasks.load_queries(task, head, &queries, space)?;
        self.dy
            .read(task.sample, queries.clone(), head, &mut space.dy)?;
        self.y
            .read(task.sample, queries.clone(), head, &mut space.sums)?;
        let delta: Vec<f32> = (0..seen.len())
            .map(|i| dot(space.dy.row(i), space.sums.row(i)))
            .collect();
        let lse = &self.lse[(task.sample * sizes.heads + head) * sizes.queries..][queries.clone()];
        let Workspace {
            q,
            dy,
            scores,
            gradients,
            sums: dq,
            key_sums: [dk, dv],
            ..
        } = space;
        dq.zero(seen.len(), sizes.head_size);
        for keys in key_tiles(&seen) {
            scores.reshape(seen.len(), keys.len());
            gradients.reshape(seen.len(), keys.len());
            multiply_inputs::<T>(scores, q.view(), space.k_transposed.columns(&keys));
            multiply_inputs::<T>(gradients, dy.view(), space.v_transposed.columns(&keys));
            let kernel = Gradients {
                logits: Logits::of(self.call),
                scores,
                gradients,
                seen: &seen,
                first_key: keys.start,
                lse,
                delta: &delta,
            };
            on_slice(kernel, keys.len())?;
            if self.dq.is_some() {
                multiply(dq, 0, true, gradients.view(), space.k.rows(&keys));
            }
            if self.dkv[0].is_some() {
                multiply(
                    dk,
                    keys.start,
                    true,
                    gradients.view().transposed(),
                    q.view(),
                );
            }
            if self.dkv[1].is_some() {
                multiply(dv, keys.start, true, scores.view().transposed(), dy.view());
            }
        }
        let Some(target) = &self.dq else {
            return Ok(());
        };
        // SAFETY: each query of each head is in one tile of one task.
        let write = |(i, query)| unsafe { target.write([task.sample, query, head], dq.row(i)) };
        queries.enumerate().try_for_each(write)
    }

    /// `sums` have a row for each key that is `kept`.
    fn write_keys(&self, task: &Task, kept: &[usize], sums: &KeySums) -> Result<()> {
        let zeros = vec![0.0; self.call.sizes.head_size];
        for (target, sums) in self.dkv.iter().zip(sums) {
            let Some(target) = target else { continue };
            let mut rows = kept.iter().enumerate().peekable();
            for key in task.sequence.keys.clone() {
                let row = rows
                    .next_if(|(_, kept)| **kept == key)
                    .map_or(&zeros[..], |(i, _)| sums.row(i));
                // SAFETY: one call has this head of this sequence.
                unsafe { target.write([task.sample, key, task.kv_head], row)? };
            }
        }
        Ok(())
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter()
        .zip(b)
        .map(|(a, b)| f64::from(*a) * f64::from(*b))
        .sum::<f64>() as f32
}
