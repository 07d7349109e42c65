//! softmax and log_softmax along any axis. The backward needs the output alone.

use candle_core::shape::Dim;
use candle_core::{DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::SoftmaxOptions;
use super::{cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel, wants_second_order};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach_with_output;
use crate::backend::check::Check;
use crate::backend::dtype::{compute_dtype, is_kernel_dtype};
use crate::backend::output::Output;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Plain,
    Log,
}

/// One pass of a kernel, on checked arguments.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub form: Form,
    pub axis: usize,
    /// Of the pass's result.
    pub dtype: DType,
}

impl Form {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Plain => "softmax",
            Self::Log => "log_softmax",
        }
    }

    pub(super) fn axis(self, name: &'static str, tensor: &Tensor, dim: impl Dim) -> Result<usize> {
        Check::new(self.name(), name, tensor, 1)?;
        dim.to_index(tensor.shape(), self.name())
    }

    /// The forward pass, in the graph.
    pub fn apply(self, x: &Tensor, dim: impl Dim, options: SoftmaxOptions) -> Result<Tensor> {
        let (axis, x_dtype) = (self.axis("x", x, dim)?, x.dtype());
        let dtype = if options.f32_output {
            compute_dtype(x_dtype)
        } else {
            x_dtype
        };
        let call = Call {
            form: self,
            axis,
            dtype,
        };
        if lacks_kernel(x) || wants_second_order(&[Some(x)]) {
            return reference::forward(call, x).map(detach_under_no_grad);
        }
        let y = match x.elem_count() {
            0 => Output::zeros(x.dims(), dtype, x.device())?,
            _ => run_kernel!(x, forward(call, x))?,
        };
        attach_with_output(self.name(), y, [Some(x)], move |dy, y, _| {
            Ok([Some(self.backward(dy, y, axis, x_dtype)?)])
        })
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
        let call = Call {
            form: self,
            axis,
            dtype,
        };
        if y.elem_count() == 0 {
            return Tensor::zeros(y.shape(), dtype, y.device());
        }
        if lacks_kernel(y) || !is_kernel_dtype(dtype) {
            return reference::backward(call, &dy.detach(), &y.detach());
        }
        Ok(run_kernel!(y, backward(call, dy, y))?.into_tensor())
    }
}
