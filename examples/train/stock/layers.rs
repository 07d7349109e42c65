//! The model's layers, composed of candle's differentiable ops.

use candle_core::{D, DType, Result, Tensor};
use candle_nn::VarBuilder;
use candle_nn::ops::{layer_norm_slow, rms_norm_slow};

use crate::model::WIDTH;
use crate::variants::EPS;

pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.device().is_cpu() && a.dtype() != DType::F32 {
        // candle's CPU matmul lacks bf16.
        return a
            .to_dtype(DType::F32)?
            .matmul(&b.to_dtype(DType::F32)?)?
            .to_dtype(a.dtype());
    }
    a.matmul(&b.to_dtype(a.dtype())?)
}

pub struct Linear(Tensor);

impl Linear {
    pub fn new(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self(
            candle_nn::linear_no_bias(inputs, outputs, vb)?
                .weight()
                .clone(),
        ))
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        matmul(x, &self.0.t()?)
    }
}

/// LayerNorm if it has a bias, and otherwise RMSNorm.
pub fn norm(x: &Tensor, (weight, bias): &(Tensor, Option<Tensor>)) -> Result<Tensor> {
    let wide = x.to_dtype(DType::F32)?;
    let y = match bias {
        Some(bias) => layer_norm_slow(&wide, weight, bias, EPS)?,
        None => rms_norm_slow(&wide, weight, EPS)?,
    };
    y.to_dtype(x.dtype())
}

pub struct GatedMlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    /// With this weight and bias, PolyNorm takes the place of SiLU.
    poly_norm: Option<[Tensor; 2]>,
}

impl GatedMlp {
    pub fn new(
        [gate, up, down]: [&str; 3],
        inner: usize,
        poly_norm: Option<[Tensor; 2]>,
        vb: VarBuilder,
    ) -> Result<Self> {
        Ok(Self {
            gate: Linear::new(WIDTH, inner, vb.pp(gate))?,
            up: Linear::new(WIDTH, inner, vb.pp(up))?,
            down: Linear::new(inner, WIDTH, vb.pp(down))?,
            poly_norm,
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // candle's gradient of silu overflows in f16.
        let gate = self.gate.forward(x)?.to_dtype(DType::F32)?;
        let gate = match &self.poly_norm {
            Some([weight, bias]) => poly_norm(&gate, weight, bias)?,
            None => gate.silu()?,
        };
        self.down
            .forward(&(gate.to_dtype(x.dtype())? * self.up.forward(x)?)?)
    }
}

fn poly_norm(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
    let (mut power, mut y) = (x.ones_like()?, bias.clone());
    for k in [2, 1, 0] {
        power = (power * x)?;
        let rms = (power.sqr()?.mean_keepdim(D::Minus1)? + f64::from(EPS))?.sqrt()?;
        y = power
            .broadcast_div(&rms)?
            .broadcast_mul(&weight.get(k)?)?
            .broadcast_add(&y)?;
    }
    Ok(y)
}
