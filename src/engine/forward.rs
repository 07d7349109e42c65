//! Routes the calls that candle-core hands over to this crate's kernels and operators.

use candle_core::op::Op;
use candle_core::seams::Call;
use candle_core::{DType, Result, Tensor};

use super::arithmetic::{self, elementwise};
use super::{indexing, is_fused, matmul, unary, writes};
use crate::autograd::node::carries_gradient;
use crate::kernels::activation::op::Function as Activation;
use crate::kernels::conv::{self, options::ConvOptions};
use crate::kernels::pool::options::{PoolOptions, ResizeOptions};
use crate::kernels::pool::{self, resize};
use crate::kernels::strided::{Formula, Function};

/// `None` leaves the call to candle, as for integers, f64 and Metal where its result is right.
pub(super) fn route(call: Call) -> Result<Option<Tensor>> {
    match call {
        Call::Unary(x, op) => unary::forward(op, x),
        Call::Elu(x, alpha) => unary::activation(Activation::Elu { alpha }, x),
        Call::Powf(x, exponent) => elementwise(
            Formula::Unary(Function::Powf, exponent as f32),
            &[x],
            || Op::Powf(x.clone(), exponent),
        ),
        Call::Affine(x, mul, add) => {
            let op = || Op::Affine {
                arg: x.clone(),
                mul,
                add,
            };
            elementwise(Formula::Sum([mul as f32; 4], add as f32), &[x], op)
        }
        Call::Copy(x) => elementwise(Formula::COPY, &[x], || Op::Copy(x.clone())),
        Call::Binary(a, b, op) => arithmetic::binary(a, b, op),
        Call::Cmp(a, b, op) => arithmetic::compare(a, b, op),
        Call::WhereCond(mask, a, b) => arithmetic::select(mask, a, b),
        Call::Clamp(x, low, high) => arithmetic::clamp(x, low, high),
        Call::ToDType(x, dtype) => arithmetic::cast(x, dtype),
        Call::Cat(parts, axis) => arithmetic::cat(parts, axis),
        Call::Reduce(x, op, axes, keeps_axes) => arithmetic::reduction(x, op, axes, keeps_axes),
        Call::Mean(x, axes, keeps_axes) => arithmetic::mean(x, axes, keeps_axes),

        Call::Matmul(a, b, candles_kernel) => matmul::forward(a, b, candles_kernel).map(Some),
        Call::QMatMul(x, weight) => matmul::quantized(x, weight),
        Call::Conv(x, weight, settings) => operator(&[x, weight], || match x.rank() {
            3 => conv::conv1d(x, weight, None, conv_options(settings, 0)),
            _ => conv::conv2d(x, weight, None, conv_options(settings, 0)),
        }),
        Call::ConvTranspose(x, weight, settings, extra) => {
            operator(&[x, weight], || match x.rank() {
                3 => conv::conv_transpose1d(x, weight, None, conv_options(settings, extra)),
                _ => conv::conv_transpose2d(x, weight, None, conv_options(settings, extra)),
            })
        }
        Call::AvgPool(x, kernel, stride) => operator(&[x], || {
            pool::avg_pool2d(x, PoolOptions::new(kernel).with_stride(stride))
        }),
        Call::MaxPool(x, kernel, stride) => operator(&[x], || {
            pool::max_pool2d(x, PoolOptions::new(kernel).with_stride(stride))
        }),
        Call::Nearest1d(x, size) => operator(&[x], || {
            resize::upsample_nearest1d(x, ResizeOptions::new([size]))
        }),
        Call::Nearest2d(x, size) => operator(&[x], || {
            resize::upsample_nearest2d(x, ResizeOptions::new(size))
        }),
        Call::Bilinear(x, size, aligns) => bilinear(x, ResizeOptions::new(size), aligns),
        Call::BilinearByScale(x, scale, aligns) => {
            bilinear(x, ResizeOptions::from_scale_factor(scale), aligns)
        }

        Call::IndexSelect(x, ids, axis) => indexing::select(x, ids, axis),
        Call::IndexAdd(base, ids, source, axis) => indexing::index_add(base, ids, source, axis),
        Call::Gather(x, ids, axis) => indexing::gather(x, ids, axis),
        Call::ScatterAdd(base, ids, source, axis) => indexing::scatter_add(base, ids, source, axis),
        Call::Unfold(x, axis, size, step) => indexing::unfold(x, axis, size, step),
        Call::NoBackward(name, inputs, repeat_call) => {
            writes::without_backward(name, inputs, repeat_call)
        }
    }
}

/// One of this crate's operators. Without a gradient, Metal and integers keep candle's kernels. In f64
/// those can be wrong, or no more precise than f32.
fn operator(inputs: &[&Tensor], apply: impl FnOnce() -> Result<Tensor>) -> Result<Option<Tensor>> {
    let x = inputs[0];

    let is_ours = is_fused(x)
        || x.dtype() == DType::F64
        || inputs.iter().any(|input| carries_gradient(input));
    is_ours.then(apply).transpose()
}

fn bilinear(x: &Tensor, options: ResizeOptions<2>, aligns_corners: bool) -> Result<Option<Tensor>> {
    operator(&[x], || {
        resize::upsample_bilinear2d(x, options.with_align_corners(aligns_corners))
    })
}

fn conv_options<const AXES: usize>(
    [padding, stride, dilation, groups]: [usize; 4],
    output_padding: usize,
) -> ConvOptions<AXES> {
    ConvOptions::new()
        .with_padding([padding; AXES])
        .with_stride([stride; AXES])
        .with_dilation([dilation; AXES])
        .with_output_padding([output_padding; AXES])
        .with_groups(groups)
}
