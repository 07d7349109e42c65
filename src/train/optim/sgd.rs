//! Plain gradient descent.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::Optimizer;

use crate::autograd::leaf_grads::gradients;
use crate::autograd::versions::mark_updated;
use crate::backend::dtype::compute_dtype;
use crate::train::unclaimed;

const NAME: &str = "SGD";

/// candle-nn's SGD, with each step rounded once, and with the checks of
/// [`gradients`](crate::gradients).
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::{Optimizer, SGD};
/// let weight = Var::new(3f32, &Device::Cpu)?;
/// SGD::new(vec![weight.clone()], 0.25)?.backward_step(&weight.sqr()?)?;
/// assert_eq!(weight.to_vec0::<f32>()?, 1.5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct SGD {
    variables: Vec<Var>,
    learning_rate: f64,
}

impl Optimizer for SGD {
    type Config = f64;

    fn new(mut variables: Vec<Var>, learning_rate: f64) -> Result<Self> {
        variables.retain(|variable| variable.dtype().is_float());
        Ok(Self {
            variables,
            learning_rate,
        })
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        unclaimed::check(NAME, self.variables.iter().map(Var::as_tensor))?;
        let wide = |tensor: &Tensor| tensor.detach().to_dtype(compute_dtype(tensor.dtype()));
        for variable in self.variables.iter().filter(|v| v.elem_count() > 0) {
            if let Some(gradient) = grads.get(variable) {
                let value = (wide(variable)? - (wide(gradient)? * self.learning_rate)?)?;
                variable.set(&value.to_dtype(variable.dtype())?)?;
                mark_updated("a step of SGD", [variable.as_tensor()]);
            }
        }
        Ok(())
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.step(&gradients(loss)?)
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.learning_rate = lr;
    }
}

impl SGD {
    /// The variables.
    pub fn into_inner(self) -> Vec<Var> {
        self.variables
    }

    /// Adds a variable.
    pub fn push(&mut self, var: &Var) {
        self.variables.push(var.clone());
    }
}
