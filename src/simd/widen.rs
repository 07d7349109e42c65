//! Widens a parameter once per call, so that no row pays for it.

use std::borrow::Cow;

use candle_core::{DType, Result, Tensor};
use macerator::{Simd, WithSimd};

use super::{Element, InstructionSet, Row};
use crate::plumbing::operands::Operands;

/// `parameter + offset` in f32. The parameter's dtype is `T` or f32.
pub(crate) fn widened<'a, T: Element>(
    operands: &'a Operands,
    parameter: &Tensor,
    offset: f32,
) -> Result<Cow<'a, [f32]>> {
    let instructions = InstructionSet::chosen()?;
    Ok(match parameter.dtype() {
        DType::F32 if offset == 0.0 => operands.flat(parameter)?.into(),
        DType::F32 => instructions
            .run::<Widen<f32>, _>(Widen::<f32>(operands.flat(parameter)?, offset))
            .into(),
        _ => instructions
            .run::<Widen<T>, _>(Widen::<T>(operands.flat(parameter)?, offset))
            .into(),
    })
}

struct Widen<'a, T>(&'a [T], f32);

impl<T: Element> WithSimd for Widen<'_, T> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn with_simd<S: Simd>(self) -> Vec<f32> {
        let Self(values, offset) = self;
        let mut wide = vec![offset; values.len()];
        // SAFETY: this row writes to no buffer.
        unsafe { Row::<S>::new(0, values.len()) }.for_each(
            #[inline(always)]
            |span| span.add_to(&mut wide, span.load(values)),
        );
        wide
    }
}
