//! PolyNorm, the activation of the Motif models. See [`ops::poly_norm`](crate::ops::poly_norm).

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use crate::autograd::operator::Operator;
use crate::backend::check::{check_eps, fail};
use crate::kernels::poly_norm::op::PolyNormOp;

/// PolyNorm with its `weight` of three values and `bias` of one.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{PolyNorm, Module};
/// let x = Tensor::new(&[1f32, -1.], &Device::Cpu)?;
/// let weight = Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?;
/// let bias = Tensor::new(&[10f32], &Device::Cpu)?;
/// assert_eq!(PolyNorm::new(weight, bias, 0.).forward(&x)?.to_vec1::<f32>()?, [17., 7.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PolyNorm {
    weight: Tensor,
    bias: Tensor,
    eps: f64,
}

impl PolyNorm {
    /// A layer from its tensors.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self { weight, bias, eps }
    }

    /// The same layer with another `eps`.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The factors of the normalised cube, square and input.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The one value added to every output.
    pub fn bias(&self) -> &Tensor {
        &self.bias
    }

    /// What is added to each mean square.
    pub fn eps(&self) -> f64 {
        self.eps
    }

    /// `self.forward(gate) * up` in one pass; see [`ops::poly_norm_mul`](crate::ops::poly_norm_mul).
    pub fn forward_mul(&self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        PolyNormOp::new(gate, Some(up), &self.weight, &self.bias, self.eps)?.apply()
    }

    /// The parameters' shapes start with `leading`.
    pub(crate) fn check(&self, layer: &str, leading: &[usize]) -> Result<()> {
        for (name, parameter, size) in [
            ("PolyNorm's weight", &self.weight, 3),
            ("PolyNorm's bias", &self.bias, 1),
        ] {
            let dims = [leading, &[size]].concat();
            if parameter.dims() != dims {
                return fail(
                    layer,
                    name,
                    format!("have shape {dims:?}"),
                    format!("{:?}", parameter.dims()),
                );
            }
        }
        check_eps(layer, self.eps)
    }
}

impl Module for PolyNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        PolyNormOp::new(x, None, &self.weight, &self.bias, self.eps)?.apply()
    }
}

/// Loads `weight` (initially 1/3) and `bias` (0) as Motif's checkpoints name them, with eps 1e-6.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{VarBuilder, VarMap, Module};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let x = Tensor::new(&[1f32, -1.], &Device::Cpu)?;
/// assert_eq!(to_vec1_round(&candle_fused::poly_norm(vb)?.forward(&x)?, 3)?, [1.0, -0.333]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn poly_norm(vb: VarBuilder) -> Result<PolyNorm> {
    let weight = vb.get_with_hints(3, "weight", Init::Const(1.0 / 3.0))?;
    let bias = vb.get_with_hints(1, "bias", Init::Const(0.0))?;
    Ok(PolyNorm::new(weight, bias, 1e-6))
}
