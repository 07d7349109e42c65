//! Widens a parameter once per call, so that no row pays for it.

use std::borrow::Cow;

use candle_core::{DType, Result, Tensor};

use super::{Element, Row, Simd, SliceKernel, on_slice};
use crate::backend::operands::Operands;

/// `parameter + offset` in f32. The parameter's dtype is `T` or f32.
pub(crate) fn widened<'a, T: Element>(
    operands: &'a Operands,
    parameter: &Tensor,
    offset: f32,
) -> Result<Cow<'a, [f32]>> {
    Ok(match parameter.dtype() {
        DType::F32 if offset == 0.0 => operands.flat(parameter)?.into(),
        DType::F32 => widen::<f32>(operands.flat(parameter)?, offset)?.into(),
        _ => widen::<T>(operands.flat(parameter)?, offset)?.into(),
    })
}

fn widen<T: Element>(values: &[T], offset: f32) -> Result<Vec<f32>> {
    let mut wide = vec![offset; values.len()];
    on_slice(AddTo(values, &mut wide), values.len())?;
    Ok(wide)
}

struct AddTo<'a, T>(&'a [T], &'a mut [f32]);

impl<T: Element> SliceKernel for AddTo<'_, T> {
    #[inline(always)]
    fn run<S: Simd>(self, row: Row<S>) {
        let Self(values, sums) = self;
        row.for_each(
            #[inline(always)]
            |span| span.add_to(sums, span.load(values)),
        );
    }
}
