//! The operators in stock candle: its fast kernels without a gradient, composed ops with one.

use candle_core::{D, DType, Result, Tensor, bail};
use candle_nn::{BatchNorm, Embedding, GroupNorm, Module, ModuleT, ops};
use testkit::reference::EPS;
use testkit::reference::pointwise::{DROP_P, REPLACEMENT, THRESHOLD};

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
        ("gelu", [x]) => x.gelu(),
        ("gelu_erf", [x]) => x.gelu_erf(),
        ("silu", [x]) => x.silu(),
        ("sigmoid", [x]) => ops::sigmoid(x),
        ("tanh", [x]) => x.tanh(),
        ("relu", [x]) => x.relu(),
        ("threshold", [x]) => x
            .le(THRESHOLD)?
            .where_cond(&(x.zeros_like()? + REPLACEMENT)?, x),
        ("silu_mul", [gate, up]) => gate.silu()? * up,
        ("gelu_mul", [gate, up]) => gate.gelu()? * up,
        ("gelu_mul with erf", [gate, up]) => gate.gelu_erf()? * up,
        ("swiglu", [x]) => ops::swiglu(x),
        ("dropout" | "dropout with a mask", [x, ..]) => ops::dropout(x, DROP_P),
        ("softmax", [x]) if tracked => ops::softmax(x, D::Minus1),
        ("softmax", [x]) => ops::softmax_last_dim(x),
        ("log_softmax", [x]) => ops::log_softmax(x, D::Minus1),
        ("group_norm", [x, weight, bias]) => {
            GroupNorm::new(weight.clone(), bias.clone(), x.dim(1)?, 32, EPS.into())?.forward(x)
        }
        ("batch_norm", _) => batch_norm(arguments, true),
        ("batch_norm in evaluation", _) => batch_norm(arguments, false),
        ("weight_norm", [v, g]) => v.broadcast_mul(&(g / v.sqr()?.sum_keepdim(1)?.sqrt()?)?),
        ("embedding", [table, ids]) => Embedding::new(table.clone(), table.dim(1)?).forward(ids),
        _ => bail!("{name} has no stock version"),
    }
}

/// In f32, because it cannot train in half precision.
fn batch_norm(arguments: &[Tensor], train: bool) -> Result<Tensor> {
    let wide = |i: usize| arguments[i].to_dtype(DType::F32);
    let layer = BatchNorm::new(
        arguments[0].dim(1)?,
        wide(3)?,
        wide(4)?,
        wide(1)?,
        wide(2)?,
        EPS.into(),
    )?;
    layer
        .forward_t(&wide(0)?, train)?
        .to_dtype(arguments[0].dtype())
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
