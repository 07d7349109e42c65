//! The layers that `--norm` and `--experts` choose between.

use candle_core::{Module, Result, Tensor};
use candle_fused::{
    LayerNorm, Linear, Moe, MoeConfig, PolyNorm, RmsNorm, VarBuilder, linear_no_bias, moe, ops,
};

use crate::model::{INTERMEDIATE, WIDTH};
use crate::options::{NormKind, Options};
use crate::weights::{norm_parameters, poly_norm_parameters};

pub const EPS: f32 = 1e-5;

pub enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
}

impl Norm {
    pub fn new(options: &Options, vb: VarBuilder) -> Result<Self> {
        Ok(match norm_parameters(options.norm, vb)? {
            (weight, Some(bias)) => Self::Layer(LayerNorm::new(weight, bias, EPS.into())),
            (weight, None) => Self::Rms(RmsNorm::new(weight, EPS.into())),
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Rms(norm) => norm.forward(x),
            Self::Layer(norm) => norm.forward(x),
        }
    }

    /// Returns the normalised sum, and the sum.
    pub fn forward_add(&self, x: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        if let Self::Rms(norm) = self {
            return norm.forward_add(x, residual);
        }
        let sum = (x + residual)?;
        Ok((self.forward(&sum)?, sum))
    }
}

pub enum FeedForward {
    Dense(GatedMlp),
    Mixture(Moe),
}

impl FeedForward {
    pub fn new(options: &Options, vb: VarBuilder) -> Result<Self> {
        let Some(experts) = options.experts.map(usize::from) else {
            return GatedMlp::new(options, vb).map(Self::Dense);
        };
        // Two experts of half the width do a dense network's arithmetic.
        let config = MoeConfig::mixtral(WIDTH, INTERMEDIATE / 2, experts, experts.min(2));
        moe(config, vb).map(Self::Mixture)
    }

    /// Returns the output, and a mixture's load-balancing loss.
    pub fn forward(&self, x: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        match self {
            Self::Dense(mlp) => Ok((mlp.forward(x)?, None)),
            Self::Mixture(experts) => {
                let output = experts.forward_with_loss(x)?;
                Ok((output.y, Some(output.balance_loss)))
            }
        }
    }
}

pub struct GatedMlp {
    gate: Linear,
    up: Linear,
    /// Takes the place of SiLU.
    poly_norm: Option<PolyNorm>,
    down: Linear,
}

impl GatedMlp {
    fn new(options: &Options, vb: VarBuilder) -> Result<Self> {
        let poly_norm = || {
            let [weight, bias] = poly_norm_parameters(vb.pp("activation"))?;
            Result::Ok(PolyNorm::new(weight, bias, EPS.into()))
        };
        Ok(Self {
            gate: linear_no_bias(WIDTH, INTERMEDIATE, vb.pp("gate"))?,
            up: linear_no_bias(WIDTH, INTERMEDIATE, vb.pp("up"))?,
            poly_norm: (options.norm == NormKind::Poly)
                .then(poly_norm)
                .transpose()?,
            down: linear_no_bias(INTERMEDIATE, WIDTH, vb.pp("down"))?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (gate, up) = (self.gate.forward(x)?, self.up.forward(x)?);
        self.down.forward(&match &self.poly_norm {
            Some(norm) => norm.forward_mul(&gate, &up)?,
            None => ops::silu_mul(&gate, &up)?,
        })
    }
}
