//! The model's layers, each on this crate's operators or on stock candle's differentiable ones.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_fused::{Init, LayerNorm, PolyNorm, RmsNorm, VarBuilder, loss};

const EPS: f32 = 1e-5;

/// Small parameters are f32, whatever the matrices are.
fn constant(vb: &VarBuilder, name: &str, len: usize, value: f64) -> Result<Tensor> {
    vb.get_with_hints_dtype(len, name, Init::Const(value), DType::F32)
}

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

pub enum Linear {
    Fused(candle_fused::Linear),
    Stock(Tensor),
}

impl Linear {
    pub fn new(inputs: usize, outputs: usize, stock: bool, vb: VarBuilder) -> Result<Self> {
        let layer = candle_fused::linear_no_bias(inputs, outputs, vb)?;
        Ok(if stock {
            Self::Stock(layer.weight().clone())
        } else {
            Self::Fused(layer)
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Fused(layer) => layer.forward(x),
            Self::Stock(weight) => matmul(x, &weight.t()?),
        }
    }

    /// The cross entropy of its outputs, in f32.
    pub fn loss(&self, x: &Tensor, targets: &Tensor) -> Result<Tensor> {
        match self {
            Self::Fused(layer) => loss::linear_cross_entropy(x, layer.weight(), targets),
            Self::Stock(_) => {
                candle_nn::loss::cross_entropy(&self.forward(x)?.to_dtype(DType::F32)?, targets)
            }
        }
    }
}

pub enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
    Stock {
        weight: Tensor,
        bias: Option<Tensor>,
    },
}

impl Norm {
    pub fn new(width: usize, centered: bool, stock: bool, vb: VarBuilder) -> Result<Self> {
        let weight = constant(&vb, "weight", width, 1.0)?;
        let bias = centered
            .then(|| constant(&vb, "bias", width, 0.0))
            .transpose()?;
        Ok(match bias {
            bias if stock => Self::Stock { weight, bias },
            Some(bias) => Self::Layer(LayerNorm::new(weight, bias, EPS.into())),
            None => Self::Rms(RmsNorm::new(weight, EPS.into())),
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        use candle_nn::ops::{layer_norm_slow, rms_norm_slow};
        match self {
            Self::Rms(norm) => norm.forward(x),
            Self::Layer(norm) => norm.forward(x),
            Self::Stock { weight, bias } => {
                let wide = x.to_dtype(DType::F32)?;
                let y = match bias {
                    Some(bias) => layer_norm_slow(&wide, weight, bias, EPS)?,
                    None => rms_norm_slow(&wide, weight, EPS)?,
                };
                y.to_dtype(x.dtype())
            }
        }
    }

    /// The normalised sum, and the sum.
    pub fn forward_add(&self, x: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        if let Self::Rms(norm) = self {
            return norm.forward_add(x, residual);
        }
        let sum = (x + residual)?;
        Ok((self.forward(&sum)?, sum))
    }
}

/// The nonlinearity of the feed-forward network.
pub enum Gate {
    Silu,
    StockSilu,
    Poly(PolyNorm),
    StockPoly { weight: Tensor, bias: Tensor },
}

impl Gate {
    pub fn poly(stock: bool, vb: VarBuilder) -> Result<Self> {
        let (weight, bias) = (
            constant(&vb, "weight", 3, 1.0 / 3.0)?,
            constant(&vb, "bias", 1, 0.0)?,
        );
        Ok(if stock {
            Self::StockPoly { weight, bias }
        } else {
            Self::Poly(PolyNorm::new(weight, bias, EPS.into()))
        })
    }

    pub fn forward(&self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        match self {
            Self::Silu => candle_fused::ops::silu_mul(gate, up),
            // candle's gradient of silu overflows in f16.
            Self::StockSilu => gate.to_dtype(DType::F32)?.silu()?.to_dtype(up.dtype())? * up,
            Self::Poly(norm) => norm.forward_mul(gate, up),
            Self::StockPoly { weight, bias } => {
                let x = gate.to_dtype(DType::F32)?;
                let (mut power, mut y) = (x.ones_like()?, bias.clone());
                for k in [2, 1, 0] {
                    power = (power * &x)?;
                    let rms = (power.sqr()?.mean_keepdim(D::Minus1)? + f64::from(EPS))?.sqrt()?;
                    y = power
                        .broadcast_div(&rms)?
                        .broadcast_mul(&weight.get(k)?)?
                        .broadcast_add(&y)?;
                }
                y.to_dtype(up.dtype())? * up
            }
        }
    }
}
