//! The CPU has the same codes as a GPU, and multiplies their values in f32.

use candle_core::{D, DType, Device, Result, Tensor};

use super::{Factor, Quantised, Request};
use crate::backend::cpu::parallel_consume;
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::kernels::matmul::{Dest, Operand};

/// The elements of one task.
const PIECE: usize = 1 << 16;

/// Applies `function` to each of `from`, on several threads.
fn map<F: Copy + Sync, T: Send>(
    from: &[F],
    to: &mut [T],
    function: impl Fn(F) -> T + Sync,
) -> Result<()> {
    parallel_consume(
        from.chunks(PIECE).zip(to.chunks_mut(PIECE)),
        |(from, to)| {
            to.iter_mut()
                .zip(from)
                .for_each(|(to, &from)| *to = function(from));
            Ok(())
        },
    )
}

pub(super) fn quantise(parts: &[Tensor], request: Request) -> Result<Quantised> {
    let (format, operands) = (request.format, Operands::default());
    let columns = parts[0].dim(D::Minus1)?;
    let wide = |part: &Tensor| operands.flat::<f32>(&part.detach().to_dtype(DType::F32)?);
    let values = parts.iter().map(wide).collect::<Result<Vec<_>>>()?;
    let scale = match &request.scale {
        Some(scale) => scale.to_scalar()?,
        None => {
            // Sizes are ordered as their bits, and integers make a loop that is vectorised.
            let size = |value: &f32| {
                if value.is_finite() {
                    value.abs().to_bits()
                } else {
                    0
                }
            };
            let rows = match &request.groups {
                Some(groups) => groups.ends.to_vec1::<u32>()?.pop().unwrap_or(0) as usize,
                None => usize::MAX,
            };
            let counted = |part: &&[f32]| {
                part.iter()
                    .take(rows.saturating_mul(columns))
                    .map(size)
                    .fold(0, u32::max)
            };
            let largest = values.iter().map(counted).fold(0, u32::max);
            format.scale_for(f32::from_bits(largest))
        }
    };
    let mut codes = Vec::new();
    for part in values
        .iter()
        .filter(|_| request.plain || request.transposed)
    {
        let (start, factor) = (codes.len(), scale.recip());
        codes.resize(start + part.len(), 0);
        map(part, &mut codes[start..], |value| {
            format.encode(value * factor)
        })?;
    }
    let dims = [codes.len() / columns, columns];
    let codes = Output::from_vec(codes, &dims).into_tensor();
    Ok(Quantised {
        format,
        scale: Tensor::new(scale, &Device::Cpu)?,
        transposed: request.transposed.then(|| codes.t()).transpose()?,
        plain: request.plain.then_some(codes),
        groups: request.groups,
    })
}

pub(super) fn values(factor: Factor) -> Result<Tensor> {
    let stored = if factor.is_transposed {
        &factor.codes.t()?
    } else {
        factor.codes
    };
    let scale = factor.of.scale.to_scalar::<f32>()?;
    let (table, operands) = (
        factor.of.format.values().map(|value| value * scale),
        Operands::default(),
    );
    let mut values = vec![0.0; stored.elem_count()];
    map(operands.flat::<u8>(stored)?, &mut values, |code| {
        table[usize::from(code)]
    })?;
    Ok(Output::from_vec(values, stored.dims()).into_tensor())
}

fn decode(factor: Factor) -> Result<Operand> {
    let operand = Operand::new(&values(factor)?, DType::F32)?;
    Ok(if factor.is_transposed {
        operand.t()
    } else {
        operand
    })
}

pub(super) fn multiply([a, b]: [Factor; 2], bias: Option<&Tensor>, dest: Dest) -> Result<Output> {
    decode(a)?.times(&decode(b)?.t()).plus(bias).run(dest)
}
