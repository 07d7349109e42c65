//! The CPU kernels, which look up a byte's two levels at once.

use candle_core::{DType, Result, Tensor};
use half::{bf16, f16};

use super::format::{BLOCK, LEVELS};
use super::{Gemv, Nf4Weights};
use crate::backend::cpu::{Element, convert_slice, parallel_consume};
use crate::backend::operands::Operands;
use crate::backend::output::Output;

/// The elements of one task.
const PIECE: usize = 256 * BLOCK;

static PAIRS: [[f32; 2]; 256] = {
    let (mut pairs, mut byte) = ([[0.0; 2]; 256], 0);
    while byte < 256 {
        pairs[byte] = [LEVELS[byte / 16], LEVELS[byte % 16]];
        byte += 1;
    }
    pairs
};

pub(super) fn dequantise(weights: Nf4Weights, dims: [usize; 2], dtype: DType) -> Result<Output> {
    match dtype {
        DType::F16 => dequantise_as::<f16>(weights, dims),
        DType::BF16 => dequantise_as::<bf16>(weights, dims),
        _ => dequantise_as::<f32>(weights, dims),
    }
}

fn dequantise_as<T: Element>(weights: Nf4Weights, dims: [usize; 2]) -> Result<Output> {
    let (operands, mut all) = (Operands::default(), vec![T::default(); dims[0] * dims[1]]);
    let (mut pieces, mut rest) = (Vec::new(), &mut all[..]);
    for weight in weights {
        let (own, bytes);
        ((own, rest), bytes) = (
            rest.split_at_mut(weight.layout.count),
            operands.flat::<u8>(&weight.bytes)?,
        );
        pieces.extend(
            own.chunks_mut(PIECE)
                .enumerate()
                .map(|(piece, to)| (weight.layout, bytes, piece * PIECE, to)),
        );
    }
    parallel_consume(pieces.into_iter(), |(layout, bytes, first, to)| {
        let mut values = [0.0; PIECE];
        for (block, values) in
            (first / BLOCK..).zip(values.chunks_mut(BLOCK).take(to.len().div_ceil(BLOCK)))
        {
            let (scale, codes) = (layout.scale(bytes, block), &bytes[block * BLOCK / 2..]);
            for (pair, &byte) in values.as_chunks_mut().0.iter_mut().zip(codes) {
                *pair = PAIRS[usize::from(byte)].map(|level| level * scale);
            }
        }
        convert_slice(&values[..to.len()], to)
    })?;
    Ok(Output::from_vec(all, &dims))
}

pub(super) fn gemv(job: &Gemv) -> Result<Output> {
    /// The elements that are summed before their scale is applied.
    const RUN: usize = 32;
    let wide = |tensor: &Tensor| {
        tensor
            .detach()
            .to_dtype(DType::F32)?
            .flatten_all()?
            .to_vec1::<f32>()
    };
    let ([outputs, k], operands) = (job.weights[0].dims(), Operands::default());
    let (x, bias) = (wide(job.x)?, job.bias.map(wide).transpose()?);
    let mut y = job
        .addend
        .map_or(Ok(vec![0.0; x.len() / k * outputs]), wide)?;
    let ends = job.ends.map_or(Ok(Vec::new()), Tensor::to_vec1::<u32>)?;
    let (mut tasks, per_task) = (Vec::new(), (16 * PIECE).div_ceil(k));
    for (row, (x, y)) in x.chunks(k).zip(y.chunks_mut(outputs)).enumerate() {
        let weight = &job.weights[ends.partition_point(|&end| end as usize <= row)];
        let bytes = operands.flat::<u8>(&weight.bytes)?;
        tasks.extend(
            y.chunks_mut(per_task)
                .enumerate()
                .map(|(task, y)| (weight.layout, bytes, x, task * per_task, y)),
        );
    }
    parallel_consume(tasks.into_iter(), |(layout, bytes, x, first, y)| {
        for (output, y) in (first..).zip(y) {
            let (mut sums, codes) = (
                [0f32; 8],
                bytes[output * k / 2..].as_chunks::<{ RUN / 2 }>().0,
            );
            for (run, (x, codes)) in x.as_chunks::<RUN>().0.iter().zip(codes).enumerate() {
                let (levels, mut terms) = (codes.map(|byte| PAIRS[usize::from(byte)]), [0f32; 8]);
                for (i, (level, x)) in levels.as_flattened().iter().zip(x).enumerate() {
                    terms[i % 8] += level * x;
                }
                let scale = layout.scale(bytes, (output * k + run * RUN) / BLOCK);
                sums.iter_mut()
                    .zip(terms)
                    .for_each(|(sum, term)| *sum += term * scale);
            }
            *y += sums.iter().sum::<f32>() + bias.as_ref().map_or(0.0, |bias| bias[output]);
        }
        Ok(())
    })?;
    Output::copy_of(
        &Output::from_vec(y, job.dims)
            .into_tensor()
            .to_dtype(job.x.dtype())?,
    )
}
