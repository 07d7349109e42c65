//! softmax and log_softmax along any axis. The backward needs the output alone.

mod composed;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::shape::Dim;
use candle_core::{DType, Result, Tensor};

use crate::plumbing::check::Check;
use crate::plumbing::graph::attach_with_output;
use crate::plumbing::mode::detach_under_no_grad;
use crate::plumbing::output::Output;
use crate::plumbing::route::{
    compute_dtype, is_kernel_dtype, lacks_kernel, run_kernel, wants_second_order,
};

/// Options for [`softmax_with`](crate::ops::softmax_with) and
/// [`log_softmax_with`](crate::ops::log_softmax_with).
///
/// ```
/// # use candle_core::{DType, Device, Tensor, test_utils::to_vec1_round};
/// # use candle_fused::{ops, SoftmaxOptions};
/// let x = Tensor::zeros(2, DType::BF16, &Device::Cpu)?;
/// let y = ops::softmax_with(&x, 0, SoftmaxOptions::new().with_f32_output(true))?;
/// assert_eq!(to_vec1_round(&y, 3)?, [0.5, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SoftmaxOptions {
    /// Whether half-precision input gives f32 output.
    pub f32_output: bool,
}

impl SoftmaxOptions {
    /// The output has the input's dtype.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the result of half-precision input in f32. Its gradient has the input's dtype.
    #[must_use]
    pub fn with_f32_output(mut self, f32_output: bool) -> Self {
        self.f32_output = f32_output;
        self
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Plain,
    Log,
}

/// One pass of a kernel, on checked arguments.
#[derive(Clone, Copy)]
struct Call {
    form: Form,
    axis: usize,
    /// Of the pass's result.
    dtype: DType,
}

impl Form {
    fn name(self) -> &'static str {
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
            return composed::forward(call, x).map(detach_under_no_grad);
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
            return composed::backward(call, &dy.detach(), &y.detach());
        }
        Ok(run_kernel!(y, backward(call, dy, y))?.into_tensor())
    }
}
