//! The CPU's f32 product, from the operands' own memory straight into the result.
//!
//! Tiles depend on the shapes alone, and `gemm`'s threads never share K, so the number of threads
//! changes no bit.

use std::ops::Range;

use gemm::Parallelism;

use super::tile::{Tile, cut, even_ranges};
use super::{Operand, Product};
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::gemm::{Strided, multiply_f32};
use crate::backend::cpu::{Grain, parallel_for};

fn strided<'a>(rows: Rows<'a, f32>, operand: &Operand) -> Strided<'a> {
    let (values, stride) = rows.strided_from(0);
    Strided(
        values,
        if operand.transposed {
            [1, stride]
        } else {
            [stride, 1]
        },
    )
}

fn corner(Strided(values, strides): Strided, row: usize, column: usize) -> Strided {
    Strided(&values[row * strides[0] + column * strides[1]..], strides)
}

/// # Safety
/// The operands and `result` must have the product's shape. `result` must hold values if it `adds`.
pub(super) unsafe fn multiply(
    product: &Product,
    [a, b]: [Rows<f32>; 2],
    bias: &[f32],
    result: &Buffer<f32>,
    adds: bool,
) {
    const LEAST_WORK_FOR_THREADS: usize = 1 << 20;

    let ([height, width, k], scale) = (product.shape(), product.scale as f32);
    let (a, b) = (strided(a, &product.a), strided(b, &product.b));
    // A step's part of `b` should stay in L2. Each tile packs a transposed `a` again, so those are
    // wide.
    let (largest, longest_step) = match product.a.transposed {
        true => ([512, 576], 256),
        false => ([512, 192], k),
    };
    let run = |[rows, columns]: &Tile, parallelism| {
        let line = |row: usize| result.part(row * width + columns.start, columns.len());
        for Range { start, end } in even_ranges(k, longest_step) {
            let shape = [rows.len(), columns.len(), end - start];
            let factors = [
                corner(a, rows.start, start),
                corner(b, start, columns.start),
            ];
            let (result, adds) = ((line(rows.start), width), adds || start > 0);
            // SAFETY: the caller vouches for the shapes, and tiles do not overlap.
            unsafe { multiply_f32(shape, factors, result, adds, scale, parallelism) };
        }
        let Some(bias) = bias.get(columns.clone()) else {
            return;
        };
        for row in rows.clone() {
            // SAFETY: this thread has just written it.
            let values = unsafe { std::slice::from_raw_parts_mut(line(row), columns.len()) };
            (values.iter_mut().zip(bias)).for_each(|(value, bias)| *value += bias);
        }
    };

    let tiles = cut([height, width], largest);
    if (height * width).saturating_mul(k) < LEAST_WORK_FOR_THREADS {
        return tiles.iter().for_each(|tile| run(tile, Parallelism::None));
    }
    // Threads take whole tiles, and then share those that are too few to go round.
    let threads = rayon::current_num_threads();
    let (whole, shared) = tiles.split_at(tiles.len() / threads * threads);
    parallel_for(whole.len(), Grain::Single, &|i| {
        run(&whole[i], Parallelism::None)
    });
    parallel_for(shared.len(), Grain::Single, &|i| {
        run(
            &shared[i],
            Parallelism::Rayon(threads.div_ceil(shared.len())),
        )
    });
}
