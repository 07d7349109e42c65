//! The reference, in plain candle ops.

use candle_core::{DType, Device, Result, Tensor, Var};

use super::cpu::Formula;
use super::step::Update;
use crate::backend::dtype::compute_dtype;

pub(super) fn sum_of_squares(gradient: &Tensor, scale: f64) -> Result<f64> {
    let sum = (gradient.to_dtype(compute_dtype(gradient.dtype()))? * scale)?
        .sqr()?
        .sum_all()?;
    sum.to_device(&Device::Cpu)?
        .to_dtype(DType::F64)?
        .to_scalar()
}

pub(super) fn update<const MOMENTS: usize>(
    Update {
        variable,
        gradient,
        state,
        ..
    }: &mut Update,
    factor: f64,
    formula: impl Formula<MOMENTS>,
) -> Result<()> {
    let (seen, wide) = (variable.detach(), compute_dtype(variable.dtype()));
    let value = match &state.master {
        Some(master) => master
            .to_dtype(seen.dtype())?
            .eq(&seen)?
            .where_cond(master, &seen.to_dtype(wide)?)?,
        None => seen,
    };
    let g = (gradient.to_dtype(wide)? * factor)?;
    let mut moments = Vec::from_iter(state.moments.iter().map(|moment| moment.values.clone()));
    let value = (&value - formula.reference(&g, &value, &mut moments[..MOMENTS])?)?;
    Var::from_tensor(variable)?.set(&value.to_dtype(variable.dtype())?)?;
    state
        .moments
        .iter_mut()
        .zip(moments)
        .for_each(|(moment, values)| moment.values = values);
    state.master = state
        .master
        .as_ref()
        .map(|_| value.contiguous())
        .transpose()?;
    Ok(())
}
