//! Gradients as plain functions, for chaining by hand without the cost of candle's graph.
//!
//! Each takes the incoming gradient `dy`, the forward's arguments, the `stats` from
//! [`forward`](crate::forward), and a mask of the gradients wanted. It returns them in the mask's
//! order, untracked, each with its argument's shape and dtype; the others are `None`.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use candle_fused::{backward, forward, ops::RmsNormOptions};
//!
//! let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
//! let weight = Tensor::new(&[1f32, 1.], &Device::Cpu)?;
//! let options = RmsNormOptions::new(1e-5);
//! let (y, stats) = forward::rms_norm(&x, &weight, options)?;
//! let dy = y.ones_like()?;
//! let [dx, dweight] = backward::rms_norm(&dy, &x, &weight, &stats, options, [true, false])?;
//! assert!(dx.is_some() && dweight.is_none());
//! # Ok::<(), candle_core::Error>(())
//! ```

use candle_core::{Result, Tensor};

use crate::norm::{Inputs, Norm};
use crate::ops::{LayerNormOptions, RmsNormOptions};
use crate::poly_norm::operator::Poly;

/// `[dx, dweight]` of [`ops::rms_norm`](crate::ops::rms_norm).
pub fn rms_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    stats: &Tensor,
    options: RmsNormOptions,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let (inputs, wanted) = (
        Inputs::new(x, Some(weight), None),
        [wanted[0], wanted[1], false],
    );
    let [dx, dweight, _] = Norm::rms(options).backward(dy, inputs, stats, wanted)?;
    Ok([dx, dweight])
}

/// `[dx, dweight]` of [`ops::add_rms_norm`](crate::ops::add_rms_norm); `dx` is also the residual's
/// gradient. `dy` belongs to the normed output, and `dsum` to `sum`, if that was used.
pub fn add_rms_norm(
    dy: &Tensor,
    dsum: Option<&Tensor>,
    sum: &Tensor,
    weight: &Tensor,
    stats: &Tensor,
    options: RmsNormOptions,
    wanted: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let inputs = Inputs::new(sum, Some(weight), None).with_residual(dsum);
    let wanted = [wanted[0], wanted[1], false];
    let [dx, dweight, _] = Norm::add_rms(options).backward(dy, inputs, stats, wanted)?;
    Ok([dx, dweight])
}

/// `[dx, dweight, dbias]` of [`ops::layer_norm`](crate::ops::layer_norm). An absent parameter has
/// no gradient.
pub fn layer_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    stats: &Tensor,
    options: LayerNormOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    Norm::layer(options).backward(dy, Inputs::new(x, weight, bias), stats, wanted)
}

/// `[dx, dweight, dbias]` of [`ops::poly_norm`](crate::ops::poly_norm).
pub fn poly_norm(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    stats: &Tensor,
    eps: f32,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let wanted = [wanted[0], false, wanted[1], wanted[2]];
    let [dx, _, dweight, dbias] =
        Poly::new(x, None, weight, bias, eps).backward(dy, stats, wanted)?;
    Ok([dx, dweight, dbias])
}

/// `[dgate, dup, dweight, dbias]` of [`ops::poly_norm_mul`](crate::ops::poly_norm_mul).
#[expect(
    clippy::too_many_arguments,
    reason = "the forward's own, as for every operator"
)]
pub fn poly_norm_mul(
    dy: &Tensor,
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    stats: &Tensor,
    eps: f32,
    wanted: [bool; 4],
) -> Result<[Option<Tensor>; 4]> {
    Poly::new(gate, Some(up), weight, bias, eps).backward(dy, stats, wanted)
}
