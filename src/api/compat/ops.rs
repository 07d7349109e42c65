//! candle-nn's operators that are plain candle ops. They run in f32 here, since the gradient of a
//! broadcast is a sum in the tensor's dtype.

use candle_core::{Result, Tensor};

use crate::autograd::mode::{detach_under_no_grad, is_tracked};
use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;

fn wide(tensor: &Tensor) -> Result<Tensor> {
    detach_under_no_grad(tensor.clone()).to_dtype(compute_dtype(tensor.dtype()))
}

/// [`rms_norm`](crate::ops::rms_norm) in plain candle ops, for any `alpha` that broadcasts.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let x = Tensor::new(&[2f32, 2.], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::rms_norm_slow(&x, &x, 0.)?.to_vec1::<f32>()?, [2., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm_slow(x: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    candle_nn::ops::rms_norm_slow(&wide(x)?, &wide(alpha)?, eps)?.to_dtype(x.dtype())
}

/// [`layer_norm`](crate::ops::layer_norm) in plain candle ops, for any parameters that broadcast.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let x = Tensor::new(&[1f32, 3.], &Device::Cpu)?;
/// assert_eq!(candle_fused::ops::layer_norm_slow(&x, &x, &x, 0.)?.to_vec1::<f32>()?, [0., 6.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn layer_norm_slow(x: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    candle_nn::ops::layer_norm_slow(&wide(x)?, &wide(alpha)?, &wide(beta)?, eps)?
        .to_dtype(x.dtype())
}

/// Repeats the edges of `[batch, channels, height, width]` images `pad` times on each side.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let x = Tensor::new(&[[[[1f32, 2.]]]], &Device::Cpu)?;
/// let y = candle_fused::ops::replication_pad2d(&x, 2)?.squeeze(0)?.squeeze(0)?;
/// assert_eq!(y.to_vec2::<f32>()?, [[1., 1., 1., 2., 2., 2.]; 5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn replication_pad2d(xs: &Tensor, pad: usize) -> Result<Tensor> {
    const NAME: &str = "replication_pad2d";
    let mut padded = detach_under_no_grad(xs.clone());
    if pad == 0 {
        return Ok(padded);
    }
    let &[batch, channels, height @ (1..), width @ (1..)] = xs.dims() else {
        let expected = "have shape [batch, channels, height, width], with pixels to repeat";
        return fail(NAME, "xs", expected, format!("{:?}", xs.dims()));
    };
    let sides = [height, width].map(|side| side.saturating_add(pad.saturating_mul(2)));
    let bytes = [
        batch.max(1),
        channels.max(1),
        sides[0],
        sides[1],
        size_of::<f64>(),
    ];
    if bytes.into_iter().try_fold(1, usize::checked_mul).is_none() {
        return fail(NAME, "pad", "give an output that memory can hold", pad);
    }
    if is_tracked(xs) && xs.dtype().is_float() {
        padded = wide(xs)?;
    }
    for axis in [3, 2] {
        let mut dims = padded.dims().to_vec();
        let last = std::mem::replace(&mut dims[axis], pad) - 1;
        let edge = |index| {
            padded
                .narrow(axis, index, 1)?
                .broadcast_as(&dims[..])?
                .contiguous()
        };
        padded = Tensor::cat(&[edge(0)?, padded.contiguous()?, edge(last)?], axis)?;
    }
    padded.to_dtype(xs.dtype())
}
