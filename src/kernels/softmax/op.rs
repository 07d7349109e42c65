//! Checks and dispatch of softmax and log_softmax. The backward pass needs the output alone.

use candle_core::shape::Dim;
use candle_core::{DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::SoftmaxOptions;
use super::{cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel};
use crate::autograd::operator::Operator;
use crate::backend::check::Check;
use crate::backend::dtype::{compute_dtype, is_kernel_dtype};
use crate::backend::output::Output;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SoftmaxKind {
    Plain,
    Log,
}

/// One pass of a kernel, on checked arguments.
#[derive(Clone, Copy)]
pub(super) struct SoftmaxConfig {
    pub kind: SoftmaxKind,
    pub axis: usize,
    /// The dtype of the pass's result.
    pub dtype: DType,
}

impl SoftmaxKind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Plain => "softmax",
            Self::Log => "log_softmax",
        }
    }

    fn axis(self, name: &'static str, tensor: &Tensor, dim: impl Dim) -> Result<usize> {
        Check::new(self.name(), name, tensor, 1)?;
        dim.to_index(tensor.shape(), self.name())
    }

    /// The forward pass, in the graph.
    pub fn apply(self, x: &Tensor, dim: impl Dim, options: SoftmaxOptions) -> Result<Tensor> {
        let axis = self.axis("x", x, dim)?;
        let dtype = if options.f32_output {
            compute_dtype(x.dtype())
        } else {
            x.dtype()
        };
        let config = SoftmaxConfig {
            kind: self,
            axis,
            dtype,
        };
        SoftmaxOp {
            config,
            x: x.clone(),
        }
        .apply()
    }

    /// `dtype` is the input's.
    pub fn backward(self, dy: &Tensor, y: &Tensor, dim: impl Dim, dtype: DType) -> Result<Tensor> {
        let axis = self.axis("y", y, dim)?;
        let check = Check::any(self.name(), "y", y);
        check.like_x("dy", Some(dy))?;
        if dtype != y.dtype() && !(dtype.is_float() && compute_dtype(dtype) == y.dtype()) {
            let expected = format!("be that of an input whose output is {}", y.dtype().as_str());
            return check.fail("dtype", expected, dtype.as_str());
        }
        let config = SoftmaxConfig {
            kind: self,
            axis,
            dtype,
        };
        if y.elem_count() == 0 {
            return Tensor::zeros(y.shape(), dtype, y.device());
        }
        if lacks_kernel(y) || !is_kernel_dtype(dtype) {
            return reference::backward(config, &dy.detach(), &y.detach());
        }
        Ok(run_kernel!(y, backward(config, dy, y))?.into_tensor())
    }
}

#[derive(Clone)]
struct SoftmaxOp {
    config: SoftmaxConfig,
    x: Tensor,
}

impl Operator<1> for SoftmaxOp {
    type PerInput<T> = [T; 1];
    type Saved = ();

    fn name(&self) -> &'static str {
        self.config.kind.name()
    }

    fn inputs(&mut self) -> [Option<&mut Tensor>; 1] {
        [Some(&mut self.x)]
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        Ok((reference::forward(self.config, &self.x)?, ()))
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        let Self { config, x } = self;
        let y = match x.elem_count() {
            0 => Output::zeros(x.dims(), config.dtype, x.device())?,
            _ => run_kernel!(x, forward(*config, x))?,
        };
        Ok((y, ()))
    }

    fn unread_inputs(&self, _: [bool; 1]) -> [bool; 1] {
        [true]
    }

    fn reads_output(&self) -> bool {
        true
    }

    fn gradients(
        &self,
        dy: &Tensor,
        y: &Tensor,
        _: &(),
        _: [bool; 1],
    ) -> Result<[Option<Tensor>; 1]> {
        let SoftmaxConfig { kind, axis, .. } = self.config;
        Ok([Some(kind.backward(dy, y, axis, self.x.dtype())?)])
    }
}
