//! The reference, in plain candle ops.

use candle_core::{DType, Device, Result, Tensor};

use super::rule::{Coefficients, Update};
use crate::backend::dtype::compute_dtype;

pub(super) fn sum_of_squares(gradient: &Tensor, scale: f64) -> Result<f64> {
    let sum = (gradient.to_dtype(compute_dtype(gradient.dtype()))? * scale)?
        .sqr()?
        .sum_all()?;
    sum.to_device(&Device::Cpu)?
        .to_dtype(DType::F64)?
        .to_scalar()
}

pub(super) fn update(
    Update {
        variable,
        gradient,
        state,
        ..
    }: &mut Update,
    with: Coefficients,
) -> Result<()> {
    let (seen, wide) = (variable.as_detached_tensor(), state.exp_avg.dtype());
    let value = match &state.master {
        Some(master) => master
            .to_dtype(seen.dtype())?
            .eq(&seen)?
            .where_cond(master, &seen.to_dtype(wide)?)?,
        None => seen,
    };
    let g = (gradient.to_dtype(wide)? * with.factor)?;
    let blend =
        |moment: &Tensor, term: &Tensor, kept: f64| (moment * kept)? + (term * (1.0 - kept))?;
    let exp_avg = blend(&state.exp_avg, &g, with.kept[0])?;
    let exp_avg_sq = blend(&state.exp_avg_sq, &g.sqr()?, with.kept[1])?;
    let direction = (&exp_avg / exp_avg_sq.sqrt()?.affine(with.correction, with.eps)?)?;
    let value = (&value - ((direction * with.step_size)? + (&value * with.decay)?)?)?;
    variable.set(&value.to_dtype(variable.dtype())?)?;
    (state.exp_avg, state.exp_avg_sq) = (exp_avg.contiguous()?, exp_avg_sq.contiguous()?);
    state.master = state
        .master
        .as_ref()
        .map(|_| value.contiguous())
        .transpose()?;
    Ok(())
}
