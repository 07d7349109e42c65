//! Checks and dispatch of the convolutions.

use candle_core::{Context, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::ConvOptions;
use super::shape::{Axis, ConvShape, Passes, PerPass};
use super::{cpu, reference};
use crate::autograd::dispatch::lacks_kernel;
use crate::autograd::operator::{AffineInputs, Operator};
use crate::backend::check::{Check, LARGEST_PLANE};
use crate::backend::output::Output;

#[derive(Clone)]
pub(super) struct ConvOp {
    name: &'static str,
    pub x: Tensor,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub shape: ConvShape,
    pub is_transposed: bool,
}

/// One spatial axis, where `size` is the operator's input.
fn checked_axis(
    check: &Check,
    [size, kernel]: [usize; 2],
    [stride, padding, dilation, output_padding]: [usize; 4],
    is_transposed: bool,
) -> Result<Axis> {
    check.within("stride", stride, 1..=LARGEST_PLANE)?;
    check.within("padding", padding, 0..=LARGEST_PLANE)?;
    check.within("dilation", dilation, 1..=LARGEST_PLANE)?;
    let most = if is_transposed { LARGEST_PLANE } else { 0 };
    check.within("output_padding", output_padding, 0..=most)?;
    let mut axis = Axis {
        kernel,
        stride,
        padding,
        dilation,
        ..Axis::pointwise(size)
    };
    if is_transposed {
        let uncropped = (size - 1) * stride + axis.reach() + output_padding;
        if uncropped <= 2 * padding {
            let expected = format!("crop less than the {uncropped} outputs of an axis");
            return check.fail("padding", expected, format!("{padding} on each side"));
        }
        axis.input = uncropped - 2 * padding;
    } else {
        let Some(room) = (size + 2 * padding).checked_sub(axis.reach()) else {
            let expected = format!("span the kernel's {} with its padding", axis.reach());
            return check.fail("x", expected, format!("{size} and {padding} on each side"));
        };
        axis.output = room / stride + 1;
    }
    // A lone tap has no dilation, and saying so lets more convolutions be plain GEMMs.
    axis.dilation = if kernel == 1 { 1 } else { dilation };
    Ok(axis)
}

impl ConvOp {
    pub fn new<const AXES: usize>(
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        options: ConvOptions<AXES>,
        is_transposed: bool,
    ) -> Result<Self> {
        let name = match (is_transposed, AXES) {
            (false, 1) => "conv1d",
            (false, _) => "conv2d",
            (true, 1) => "conv_transpose1d",
            (true, _) => "conv_transpose2d",
        };
        let (check, groups) = (Check::float(name, "x", x)?, options.groups);
        check.planes(AXES)?;
        let channels = x.dims()[1];
        if channels == 0 || !channels.is_multiple_of(groups) {
            let expected = format!("divide the {channels} channels of x, which must have some");
            return check.fail("groups", expected, groups);
        }
        let (dims, per_group) = (weight.dims(), channels / groups);
        let fits = dims.len() == x.rank()
            && (1..=LARGEST_PLANE).contains(&weight.elem_count())
            && match is_transposed {
                true => dims[0] == channels,
                false => dims[1] == per_group && dims[0].is_multiple_of(groups),
            };
        if !fits {
            let leading = match is_transposed {
                true => format!("{channels}, out_channels / {groups}"),
                false => format!("a multiple of {groups}, {per_group}"),
            };
            let kernel = ["length", "height, width"][AXES - 1];
            let expected = format!("have shape [{leading}, {kernel}], and 1 to 2^29 elements");
            return check.fail("weight", expected, format!("{dims:?}"));
        }
        check.parameter("weight", Some(weight), dims)?;

        let mut axes = [Axis::pointwise(1); 2];
        for (i, axis) in axes[2 - AXES..].iter_mut().enumerate() {
            let ConvOptions {
                stride,
                padding,
                dilation,
                output_padding,
                ..
            } = options;
            let settings = [stride, padding, dilation, output_padding].map(|values| values[i]);
            *axis = checked_axis(
                &check,
                [x.dims()[2 + i], dims[2 + i]],
                settings,
                is_transposed,
            )?;
        }
        check.plane(
            "padded planes",
            axes.map(|axis| axis.input + 2 * axis.padding),
        )?;
        let op = Self {
            name,
            x: x.clone(),
            weight: weight.clone(),
            bias: bias.cloned(),
            shape: ConvShape {
                batch: x.dims()[0],
                groups,
                inputs: dims[1],
                outputs: dims[0] / groups,
                axes,
                rank: x.rank(),
            },
            is_transposed,
        };
        let result_dims = op.result_dims();
        check.result(&result_dims)?;
        check.parameter("bias", bias, &result_dims[1..2])?;
        Ok(op)
    }

    pub fn result_dims(&self) -> Vec<usize> {
        match self.is_transposed {
            true => self.shape.x_dims(),
            false => self.shape.y_dims(),
        }
    }

    /// Runs the forward pass if there is no `dy`, and otherwise the gradients of `x` and the weight
    /// that are wanted. Returns the result or `dx`, and then `dweight`.
    fn run(&self, dy: Option<&Tensor>, wanted: [bool; 2]) -> Result<[Option<Output>; 2]> {
        let x = (dy.is_none() || wanted[1]).then(|| self.x.detach());
        let mut sides = [x, dy.map(Tensor::detach)];
        if self.is_transposed {
            sides.reverse();
        }
        let ([x, y], is_fprop) = (sides, dy.is_some() == self.is_transposed);
        let cast = |parameter: &Tensor| parameter.detach().to_dtype(self.x.dtype());
        let passes = Passes {
            shape: self.shape,
            wanted: PerPass {
                fprop: wanted[0] && is_fprop,
                dgrad: wanted[0] && !is_fprop,
                wgrad: wanted[1],
            },
            x,
            y,
            weight: cast(&self.weight)?,
            bias: (self.bias.as_ref().filter(|_| dy.is_none()))
                .map(cast)
                .transpose()?,
            wgrad_dtype: self.weight.dtype(),
        };
        let results = match self.x.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => cuda::run(&passes)?,
            _ => cpu::run(&passes)?,
        };
        Ok([results.fprop.or(results.dgrad), results.wgrad])
    }

    pub fn backward(
        &self,
        dy: &Tensor,
        needs_grad: AffineInputs<bool>,
    ) -> Result<AffineInputs<Option<Tensor>>> {
        Check::any(self.name, "x", &self.x).like_x_but_shaped("dy", dy, &self.result_dims())?;
        self.dispatch_backward(dy, needs_grad, |needs_grad| {
            let dy = match needs_grad.bias {
                true => dy.detach().contiguous()?,
                false => dy.detach(),
            };
            let bias = self.bias.as_ref().filter(|_| needs_grad.bias);
            let bias = bias.map(|bias| match dy.device() {
                #[cfg(feature = "cuda")]
                candle_core::Device::Cuda(_) => cuda::bias_gradient(&dy, bias),
                _ => cpu::bias_gradient(&dy, bias),
            });
            let [x, weight] = match needs_grad.x || needs_grad.weight {
                true => self.run(Some(&dy), [needs_grad.x, needs_grad.weight])?,
                false => [None, None],
            };
            Ok(AffineInputs {
                x,
                weight,
                bias: bias.transpose()?,
            })
        })
    }
}

impl Operator<3> for ConvOp {
    type PerInput<T> = AffineInputs<T>;
    type Saved = ();

    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&mut self) -> AffineInputs<Option<&mut Tensor>> {
        AffineInputs {
            x: Some(&mut self.x),
            weight: Some(&mut self.weight),
            bias: self.bias.as_mut(),
        }
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        Ok((reference::forward(self)?, ()))
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        if self.shape.batch == 0 {
            return Ok((
                Output::zeros(&self.result_dims(), self.x.dtype(), self.x.device())?,
                (),
            ));
        }
        let [y, _] = self.run(None, [true, false])?;
        Ok((y.context("the forward pass gave nothing")?, ()))
    }

    fn unread_inputs(&self, needs_grad: AffineInputs<bool>) -> AffineInputs<bool> {
        AffineInputs {
            x: !needs_grad.weight,
            ..AffineInputs::default()
        }
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        _: &(),
        needs_grad: AffineInputs<bool>,
    ) -> Result<AffineInputs<Option<Tensor>>> {
        self.backward(dy, needs_grad)
    }
}
