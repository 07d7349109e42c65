//! The model's layers, each on this crate's operators or on stock candle's differentiable ones.

use candle_core::{D, DType, Device, Module, Result, Shape, Tensor, Var};
use candle_fused::{LayerNorm, PolyNorm, RmsNorm};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

const EPS: f32 = 1e-5;

/// Makes f32 variables from a seed. candle's own CPU generator cannot be seeded.
pub struct Parameters {
    pub variables: Vec<Var>,
    rng: StdRng,
    device: Device,
}

impl Parameters {
    pub fn new(seed: u64, device: &Device) -> Self {
        Self {
            variables: Vec::new(),
            rng: StdRng::seed_from_u64(seed),
            device: device.clone(),
        }
    }

    pub fn normal(&mut self, shape: impl Into<Shape>, mean: f32, std: f32) -> Result<Tensor> {
        let shape = shape.into();
        let draw = |_| mean + std * self.rng.sample::<f32, _>(StandardNormal);
        let values = (0..shape.elem_count()).map(draw).collect();
        let variable = Var::from_vec(values, shape, &self.device)?;
        self.variables.push(variable.clone());
        Ok(variable.into_inner())
    }

    fn constant(&mut self, len: usize, value: f32) -> Result<Tensor> {
        self.normal(len, value, 0.0)
    }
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

pub struct Linear(Tensor);

impl Linear {
    pub fn new(inputs: usize, outputs: usize, parameters: &mut Parameters) -> Result<Self> {
        let std = 0.5 / (inputs as f32).sqrt();
        parameters.normal((inputs, outputs), 0.0, std).map(Self)
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        matmul(x, &self.0)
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
    pub fn new(
        width: usize,
        centered: bool,
        stock: bool,
        parameters: &mut Parameters,
    ) -> Result<Self> {
        let weight = parameters.constant(width, 1.0)?;
        let bias = centered
            .then(|| parameters.constant(width, 0.0))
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
    pub fn poly(stock: bool, parameters: &mut Parameters) -> Result<Self> {
        let (weight, bias) = (
            parameters.constant(3, 1.0 / 3.0)?,
            parameters.constant(1, 0.0)?,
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
