//! The operators in stock candle: its fast kernels without a gradient, composed ops with one.

use candle_core::{D, DType, Result, Tensor, bail};
use candle_nn::ops;

use crate::reference::EPS;

pub fn apply(name: &str, arguments: &[Tensor]) -> Result<Tensor> {
    let tracked = arguments[0].track_op();
    let rms_norm = if tracked {
        ops::rms_norm_slow
    } else {
        ops::rms_norm
    };
    let layer_norm = if tracked {
        ops::layer_norm_slow
    } else {
        ops::layer_norm
    };
    match (name, arguments) {
        ("rms_norm", [x, weight]) => rms_norm(x, weight, EPS),
        ("add_rms_norm", [x, residual, weight]) => rms_norm(&(x + residual)?, weight, EPS),
        ("layer_norm", [x, weight, bias]) => layer_norm(x, weight, bias, EPS),
        ("poly_norm", [x, weight, bias]) => poly_norm(x, weight, bias),
        ("poly_norm_mul", [gate, up, weight, bias]) => poly_norm(gate, weight, bias)? * up,
        _ => bail!("{name} has no stock version"),
    }
}

fn poly_norm(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
    let (wide, weight) = (x.to_dtype(DType::F32)?, weight.to_dtype(DType::F32)?);
    let term = |power: &Tensor, k: usize| {
        let rms = (power.sqr()?.mean_keepdim(D::Minus1)? + f64::from(EPS))?.sqrt()?;
        power.broadcast_div(&rms)?.broadcast_mul(&weight.get(k)?)
    };
    let square = wide.sqr()?;
    let sum = ((term(&(&square * &wide)?, 0)? + term(&square, 1)?)? + term(&wide, 2)?)?;
    sum.to_dtype(x.dtype())?.broadcast_add(bias)
}
