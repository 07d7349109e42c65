//! Which activation an operator computes, and with which constants.

use candle_core::{Result, Tensor};

use super::options::GeluOptions;
use crate::backend::check::Check;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Function {
    Gelu,
    GeluErf,
    Silu,
    Sigmoid,
    Tanh,
    Relu,
    Threshold { threshold: f64, value: f64 },
    SquaredRelu,
    Relu6,
    HardSigmoid,
    HardSwish,
    Mish,
    Elu { alpha: f64 },
    Selu { alpha: f32, gamma: f32 },
    LeakyRelu { negative_slope: f64 },
    Softplus,
    LogSigmoid,
}

impl Function {
    pub fn gelu(options: GeluOptions) -> Self {
        if options.erf {
            Self::GeluErf
        } else {
            Self::Gelu
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gelu => "gelu",
            Self::GeluErf => "gelu_erf",
            Self::Silu => "silu",
            Self::Sigmoid => "sigmoid",
            Self::Tanh => "tanh",
            Self::Relu => "relu",
            Self::Threshold { .. } => "threshold",
            Self::SquaredRelu => "squared_relu",
            Self::Relu6 => "relu6",
            Self::HardSigmoid => "hard_sigmoid",
            Self::HardSwish => "hard_swish",
            Self::Mish => "mish",
            Self::Elu { .. } => "elu",
            Self::Selu { .. } => "selu",
            Self::LeakyRelu { .. } => "leaky_relu",
            Self::Softplus => "softplus",
            Self::LogSigmoid => "log_sigmoid",
        }
    }

    /// The fields of its formula, on both devices.
    pub(super) fn constants(self) -> [f32; 2] {
        match self {
            Self::Threshold { threshold, value } => [threshold as f32, value as f32],
            Self::Elu { alpha } => [alpha as f32, 1.0],
            Self::Selu { alpha, gamma } => [alpha * gamma, gamma],
            Self::LeakyRelu { negative_slope } => [negative_slope as f32, 0.0],
            Self::Softplus => [1.0, 0.0],
            Self::LogSigmoid => [-1.0, 0.0],
            _ => [0.0; 2],
        }
    }

    /// Whether the gradient comes from the output instead of the input.
    pub(super) fn saves_output(self) -> bool {
        matches!(self, Self::Sigmoid | Self::Tanh)
    }

    pub(super) fn has_exponential(self) -> bool {
        !matches!(
            self,
            Self::Relu
                | Self::Threshold { .. }
                | Self::SquaredRelu
                | Self::Relu6
                | Self::HardSigmoid
                | Self::HardSwish
                | Self::LeakyRelu { .. }
        )
    }

    pub(super) fn check<'a>(self, x_name: &'static str, x: &'a Tensor) -> Result<Check<'a>> {
        let check = Check::float(self.name(), x_name, x)?;
        let factors: &[(&str, f64)] = match self {
            Self::Threshold { threshold, .. } if threshold.is_nan() => {
                return check.fail("threshold", "be a number", threshold);
            }
            Self::Elu { alpha } => &[("alpha", alpha)],
            Self::Selu { alpha, gamma } => &[("alpha", alpha.into()), ("gamma", gamma.into())],
            Self::LeakyRelu { negative_slope } => &[("negative_slope", negative_slope)],
            _ => &[],
        };
        match factors.iter().find(|(_, factor)| !factor.is_finite()) {
            Some((name, factor)) => check.fail(name, "be finite", factor),
            None => Ok(check),
        }
    }
}
