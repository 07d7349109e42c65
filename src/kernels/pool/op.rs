//! Checks and dispatch of pooling and resizing.

use candle_core::{Context, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{PoolOptions, ResizeOptions, Target};
use super::windows::{Axis, Rule};
use super::{cpu, reference};
use crate::autograd::dispatch::lacks_kernel;
use crate::autograd::operator::{Operator, per_input};
use crate::backend::check::{Check, LARGEST_PLANE};
use crate::backend::output::Output;

per_input!(PoolInputs { x });

/// What an output is of its window.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reduction {
    Max,
    WeightedSum,
}

#[derive(Clone)]
pub(super) struct PoolOp {
    name: &'static str,
    pub x: Tensor,
    pub reduction: Reduction,
    /// Height and width. A sequence has a height of 1.
    pub axes: [Axis; 2],
}

impl PoolOp {
    /// `axis_of` gets the number of each spatial axis, and its size.
    fn new<const AXES: usize>(
        name: &'static str,
        x: &Tensor,
        reduction: Reduction,
        axis_of: impl Fn(&Check, usize, usize) -> Result<Axis>,
    ) -> Result<Self> {
        let check = Check::any(name, "x", x);
        check.planes(AXES)?;
        let mut axes = [Axis::identity(1); 2];
        for (i, axis) in axes[2 - AXES..].iter_mut().enumerate() {
            *axis = axis_of(&check, i, x.dims()[2 + i])?;
        }
        check.plane("the result's planes", axes.map(|axis| axis.output))?;
        let op = Self {
            name,
            x: x.clone(),
            reduction,
            axes,
        };
        check.result(&op.y_dims())?;
        Ok(op)
    }

    pub fn sliding<const AXES: usize>(
        name: &'static str,
        x: &Tensor,
        reduction: Reduction,
        options: PoolOptions<AXES>,
    ) -> Result<Self> {
        Self::new::<AXES>(name, x, reduction, |check, i, input| {
            let (kernel, stride, padding) =
                (options.kernel[i], options.stride[i], options.padding[i]);
            check.within("kernel", kernel, 1..=LARGEST_PLANE)?;
            check.within("stride", stride, 1..=LARGEST_PLANE)?;
            check.within("padding", padding, 0..=kernel - 1)?;
            let overhang = if options.ceil_mode { stride - 1 } else { 0 };
            let Some(room) = (input + 2 * padding + overhang).checked_sub(kernel) else {
                let expected = format!("span the kernel's {kernel} with its padding");
                return check.fail("x", expected, format!("{input} and {padding} on each side"));
            };
            Ok(Axis {
                output: (room / stride + 1).min((input + padding).div_ceil(stride)),
                kernel,
                stride,
                padding,
                counts_padding: options.count_include_pad && padding > 0,
                ..Axis::identity(input)
            })
        })
    }

    pub fn adaptive<const AXES: usize>(
        name: &'static str,
        x: &Tensor,
        size: [usize; AXES],
    ) -> Result<Self> {
        Self::new::<AXES>(name, x, Reduction::WeightedSum, |check, i, input| {
            check.within("size", size[i], 1..=LARGEST_PLANE)?;
            Ok(Axis::adaptive(input, size[i]))
        })
    }

    pub fn resize<const AXES: usize>(
        name: &'static str,
        x: &Tensor,
        rule: Rule,
        options: ResizeOptions<AXES>,
    ) -> Result<Self> {
        Self::new::<AXES>(name, x, Reduction::WeightedSum, |check, i, input| {
            if options.align_corners && rule == Rule::Nearest {
                return check.fail("align_corners", "be false", true);
            }
            let (output, factor) = match options.target {
                Target::Size(size) => (size[i], None),
                Target::ScaleFactor(factor) => {
                    ((input as f64 * factor[i]) as usize, Some(factor[i]))
                }
            };
            if let Some(factor) = factor.filter(|_| !(1..=LARGEST_PLANE).contains(&output)) {
                let expected = format!("turn a size of {input} into one from 1 to 2^29");
                return check.fail("scale_factor", expected, factor);
            }
            check.within("size", output, 1..=LARGEST_PLANE)?;
            Ok(Axis::resized(
                rule,
                [input, output],
                factor,
                options.align_corners,
            ))
        })
    }

    pub fn planes(&self) -> usize {
        self.x.dims()[0] * self.x.dims()[1]
    }

    pub fn y_dims(&self) -> Vec<usize> {
        let sizes = self.axes[4 - self.x.rank()..]
            .iter()
            .map(|axis| axis.output);
        self.x.dims()[..2].iter().copied().chain(sizes).collect()
    }

    /// The axes for a kernel. One window over a whole plane is taken as over one row, which is faster.
    pub fn kernel_axes(&self) -> [Axis; 2] {
        let is_whole = |axis: &Axis| {
            (axis.rule, axis.output, axis.padding) == (Rule::Sliding, 1, 0)
                && axis.kernel >= axis.input
        };
        match self.axes {
            [down, across] if is_whole(&down) && is_whole(&across) => [
                Axis::identity(1),
                Axis::adaptive(down.input * across.input, 1),
            ],
            axes => axes,
        }
    }

    /// Without `dy` the forward pass, and with it the backward pass.
    fn run(&self, dy: Option<&Tensor>) -> Result<Output> {
        match self.x.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => cuda::run(self, dy),
            _ => cpu::run(self, dy),
        }
    }

    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        Check::float(self.name, "x", &self.x)?.like_x_but_shaped("dy", dy, &self.y_dims())?;
        let launch = |_| Ok([Some(self.run(Some(dy))?)].into());
        let gradients = self.dispatch_backward(dy, [true].into(), launch)?;
        gradients.x.context("the gradient is missing")
    }
}

impl Operator<1> for PoolOp {
    type PerInput<T> = PoolInputs<T>;
    type Saved = ();

    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&mut self) -> PoolInputs<Option<&mut Tensor>> {
        [Some(&mut self.x)].into()
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        Ok((reference::forward(self)?, ()))
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        let y = match self.planes() {
            0 => Output::zeros(&self.y_dims(), self.x.dtype(), self.x.device())?,
            _ => self.run(None)?,
        };
        Ok((y, ()))
    }

    fn unread_inputs(&self, _: PoolInputs<bool>) -> PoolInputs<bool> {
        PoolInputs {
            x: self.reduction != Reduction::Max,
        }
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        _: &(),
        _: PoolInputs<bool>,
    ) -> Result<PoolInputs<Option<Tensor>>> {
        Ok([Some(self.backward(dy)?)].into())
    }
}
