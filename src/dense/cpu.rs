//! The CPU's product. Half precision is widened a tile at a time, and threads take the tiles.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::tile::{self, column_sums, even_ranges, for_tiles, sizes_for};
use super::{Factor, Place, Product};
use crate::plumbing::floats::{FloatBuffer, FloatRows};
use crate::plumbing::host::Rows;
use crate::plumbing::operands::Operands;
use crate::plumbing::output::Output;

/// Rows and columns.
type Tile = [Range<usize>; 2];

fn cut([rows, columns]: [usize; 2], largest: [usize; 2]) -> Vec<Tile> {
    let across = even_ranges(columns, largest[1]);
    even_ranges(rows, largest[0])
        .flat_map(|rows| across.clone().map(move |columns| [rows.clone(), columns]))
        .collect()
}

pub(super) fn multiply(product: &Product, place: Place) -> Result<Output> {
    let ([height, width, depth], operands) = (product.shape(), Operands::default());
    let (result, adds) = match place {
        Place::New(dims, dtype) => {
            assert_eq!(dims.iter().product::<usize>(), height * width);
            (FloatBuffer::new(&dims, dtype)?, false)
        }
        Place::Onto(output) => (FloatBuffer::reopen(output)?, true),
        Place::Over(addend) => (FloatBuffer::reopen(Output::copy_of(&addend)?)?, true),
    };
    let a = FloatRows::of(&operands, &product.a.tensor)?;
    let b = FloatRows::of(&operands, &product.b.tensor)?;
    let mut bias = Vec::new();
    if let Some(tensor) = product.bias {
        bias.resize(width, 0.0);
        FloatRows::of(&operands, tensor)?.read(0, 0, &mut bias)?;
    }
    let (scale, transposed) = (
        product.scale as f32,
        [product.a.transposed, !product.b.transposed],
    );

    // `gemm` leaves thin products on one thread.
    if let (FloatRows::F32(a), FloatRows::F32(b), FloatBuffer::F32(whole)) = (a, b, &result)
        && height.min(width).min(depth) > 4
    {
        // SAFETY: the factors and the result have the product's shape, and it writes all of that.
        unsafe {
            multiply_whole(product, [a, b], &bias, whole.part(0, height * width), adds);
            return Ok(result.finish());
        }
    }
    // With few rows, reading the weights takes longer than multiplying.
    let work = (height + 8).saturating_mul(width * depth);
    let (tiles, is_parallel) = sizes_for(work, |long, short| cut([height, width], [long, short]));
    for_tiles(&tiles, is_parallel, |[rows, columns], scratch| {
        let factor = |matrix, lines: &Range<usize>, transposed| tile::Factor {
            matrix,
            lines: lines.clone(),
            transposed,
        };
        scratch.multiply(
            &factor(a, rows, transposed[0]),
            &factor(b, columns, transposed[1]),
            depth,
        )?;
        let mut before = vec![0.0; if adds { columns.len() } else { 0 }];
        for (row, values) in rows
            .clone()
            .zip(scratch.products.chunks_exact_mut(columns.len()))
        {
            let offset = row * width + columns.start;
            if scale != 1.0 {
                values.iter_mut().for_each(|value| *value *= scale);
            }
            if adds {
                // SAFETY: it is a finished output, and tiles do not overlap.
                unsafe { result.read(offset, &mut before)? };
            }
            for terms in [&before[..], bias.get(columns.clone()).unwrap_or_default()] {
                values
                    .iter_mut()
                    .zip(terms)
                    .for_each(|(value, term)| *value += term);
            }
            // SAFETY: tiles do not overlap.
            unsafe { result.write(offset, values)? };
        }
        Ok(())
    })?;
    // SAFETY: the tiles cover it.
    Ok(unsafe { result.finish() })
}

/// `gemm`'s threads share rows and columns but never the depth, so their number changes no bit.
///
/// # Safety
/// `result` must have room for the product, and hold values if it `adds`.
unsafe fn multiply_whole(
    product: &Product,
    [a, b]: [Rows<f32>; 2],
    bias: &[f32],
    result: *mut f32,
    adds: bool,
) {
    let [height, width, depth] = product.shape();
    let strided = |rows: Rows<f32>, factor: &Factor| {
        let (values, stride) = rows.strided_from(0);
        let steps = if factor.transposed {
            [1, stride]
        } else {
            [stride, 1]
        };
        (values.as_ptr(), steps.map(|step| step as isize))
    };
    let ((a, [a_down, a_across]), (b, [b_down, b_across])) =
        (strided(a, &product.a), strided(b, &product.b));
    // SAFETY: the caller vouches for the result, and the strides are the factors' own.
    #[rustfmt::skip]
    let result = unsafe {
        gemm::gemm(
            height, width, depth,
            result, 1, width as isize, adds,
            a, a_across, a_down,
            b, b_across, b_down,
            1.0, product.scale as f32, false, false, false, gemm::Parallelism::Rayon(0),
        );
        std::slice::from_raw_parts_mut(result, height * width)
    };
    if !bias.is_empty() {
        for row in result.chunks_exact_mut(width) {
            row.iter_mut()
                .zip(bias)
                .for_each(|(value, bias)| *value += bias);
        }
    }
}

pub(super) fn bias_gradient(dy: &Factor, bias: &Tensor) -> Result<Output> {
    let ([height, width], operands) = (dy.shape(), Operands::default());
    let (matrix, tiles) = (
        FloatRows::of(&operands, &dy.tensor)?,
        cut([height, width], [256, 1024]),
    );
    let parts = for_tiles(&tiles, height * width >= 1 << 17, |[rows, columns], _| {
        column_sums(matrix, rows, columns)
    })?;
    let mut totals = vec![0.0; width];
    for ([_, columns], sums) in tiles.into_iter().zip(parts) {
        totals[columns]
            .iter_mut()
            .zip(sums)
            .for_each(|(total, sum)| *total += sum);
    }
    let totals: Vec<f32> = totals.into_iter().map(|total| total as f32).collect();
    let gradient = FloatBuffer::new(bias.dims(), bias.dtype())?;
    // SAFETY: this thread writes all of it.
    unsafe {
        gradient.write(0, &totals)?;
        Ok(gradient.finish())
    }
}
