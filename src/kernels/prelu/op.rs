//! PReLU: a leaky ReLU whose slopes are learned.

use candle_core::{Result, Tensor};

use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use crate::autograd::dispatch::{
    composed_gradients, lacks_kernel, run_kernel, wants_second_order, zero_gradients,
};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;
use crate::backend::rows::adjacent_axes;
use crate::kernels::activation::reference::if_positive;

pub(super) const NAME: &str = "prelu";

/// Checked arguments.
#[derive(Clone, Copy)]
pub(crate) struct Prelu<'a> {
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
}

/// How a kernel sees `x`.
#[derive(Clone, Copy)]
pub(super) struct RowView {
    /// The trailing axes that make a row.
    pub axes: usize,
    /// Whether each column has its weight. Otherwise the rows take the weights in turn.
    pub by_column: bool,
}

impl<'a> Prelu<'a> {
    pub fn new(x: &'a Tensor, weight: &'a Tensor) -> Result<Self> {
        let check = Check::float(NAME, "x", x)?;
        let channels = x.dims().get(1..2).unwrap_or(x.dims());
        if ![&[1], channels, x.dims()].contains(&weight.dims()) {
            let expected = format!("have shape {channels:?}, shape [1] or that of x");
            return check.fail("weight", expected, format!("{:?}", weight.dims()));
        }
        check.parameter("weight", Some(weight), weight.dims())?;
        Ok(Self { x, weight })
    }

    pub(super) fn inputs(self) -> [Option<&'a Tensor>; 2] {
        [Some(self.x), Some(self.weight)]
    }

    pub(super) fn view(self, dy: Option<&Tensor>) -> RowView {
        let (rank, dims) = (self.x.rank(), self.x.dims());
        let (axes, by_column) = if self.weight.elem_count() == 1 {
            (adjacent_axes(&[Some(self.x), dy]), false)
        } else if self.weight.dims() == dims {
            (rank, true)
        } else if dims[2..].iter().all(|&size| size == 1) {
            (rank - 1, true)
        } else {
            (rank - 2, false)
        };
        RowView { axes, by_column }
    }

    /// The forward pass, in the graph.
    pub fn apply(self) -> Result<Tensor> {
        let x = self.x;
        if lacks_kernel(x) || wants_second_order(&self.inputs()) {
            return self.composed().map(detach_under_no_grad);
        }
        let y = match x.elem_count() {
            0 => Output::zeros_like(x)?,
            _ => run_kernel!(x, forward(self))?,
        };
        let [x, weight] = [x, self.weight].map(Tensor::detach);
        attach(NAME, y, self.inputs(), move |dy, wanted| {
            Prelu::new(&x, &weight)?.backward(dy, wanted)
        })
    }

    /// The gradients of `x` and the weight.
    pub fn backward(self, dy: &Tensor, wanted: [bool; 2]) -> Result<[Option<Tensor>; 2]> {
        let Self { x, weight } = self;
        Check::any(NAME, "x", x).like_x("dy", Some(dy))?;
        if x.elem_count() == 0 || wanted == [false; 2] {
            return zero_gradients(self.inputs(), wanted);
        }
        if lacks_kernel(x) {
            return composed_gradients(dy, self.inputs(), wanted, |leaves| {
                Prelu::new(leaves[0].unwrap_or(x), leaves[1].unwrap_or(weight))?.composed()
            });
        }
        let gradients = run_kernel!(x, backward(self, dy, wanted))?;
        Ok(gradients.map(|gradient| gradient.map(Output::into_tensor)))
    }

    /// The specification, in plain candle ops.
    pub(super) fn composed(self) -> Result<Tensor> {
        let dtype = compute_dtype(self.x.dtype());
        let (x, mut weight) = (self.x.to_dtype(dtype)?, self.weight.to_dtype(dtype)?);
        if weight.dims() != x.dims() {
            let size = |axis| if axis == 1 { weight.elem_count() } else { 1 };
            weight = weight.reshape(Vec::from_iter((0..x.rank()).map(size)))?;
        }
        if_positive(&x, &x, &x.broadcast_mul(&weight)?)?.to_dtype(self.x.dtype())
    }
}
