//! The CPU's product. Threads take its tiles, which widen half precision unless the CPU multiplies bf16.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::tile::{self, column_sums, cut, for_tiles, sizes_for, tiles_for_threads};
use super::{Dest, Operand, Product, in_place};
use crate::backend::cpu::floats::{FloatBuffer, FloatRows};
use crate::backend::cpu::gemm::Bf16Kernel;
use crate::backend::operands::Operands;
use crate::backend::output::Output;

pub(super) fn multiply(product: &Product, dest: Dest) -> Result<Output> {
    let ([height, width, k], operands) = (product.shape(), Operands::default());
    let (result, adds) = match dest {
        Dest::New(dims, dtype) => {
            assert_eq!(dims.iter().product::<usize>(), height * width);
            (FloatBuffer::new(&dims, dtype)?, false)
        }
        Dest::Accumulate(output) => (FloatBuffer::reopen(output)?, true),
        Dest::AddResidual(addend) => (FloatBuffer::reopen(Output::copy_of(&addend)?)?, true),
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
        && height.min(width).min(k) > 4
    {
        // SAFETY: the operands and the result have the product's shape, and it writes all of that.
        unsafe {
            in_place::multiply(product, [a, b], &bias, whole, adds);
            return Ok(result.finish());
        }
    }
    // With few rows, reading the weights takes longer than multiplying.
    let work = (height + 8).saturating_mul(width * k);
    let kernel = Bf16Kernel::for_shape([height, width, k])
        .filter(|_| matches!((a, b), (FloatRows::Bf16(_), FloatRows::Bf16(_))));
    let (tiles, is_parallel) = match kernel {
        Some(_) => tiles_for_threads([height, width, k]),
        None => sizes_for(work, |long, short| cut([height, width], [long, short])),
    };
    for_tiles(&tiles, is_parallel, |[rows, columns], scratch| {
        let operand = |matrix, lines: &Range<usize>, transposed| tile::Panel {
            matrix,
            lines: lines.clone(),
            transposed,
        };
        scratch.multiply(
            &operand(a, rows, transposed[0]),
            &operand(b, columns, transposed[1]),
            k,
            kernel,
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

pub(super) fn bias_gradient(dy: &Operand, bias: &Tensor) -> Result<Output> {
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
