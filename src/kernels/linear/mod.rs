//! Linear layers as one autograd node, with or without a LoRA adapter.

pub(crate) mod gemms;
pub(crate) mod lora;
pub(crate) mod op;
mod reference;

use candle_core::{Result, Tensor};

use crate::autograd::operator::Operator;
use gemms::Saved;
pub use lora::Lora;
use op::{LinearInputs, LinearOp};

/// `x weight^T + bias` over the last axis, as one node of the graph. `weight` is
/// `[outputs, inputs]`.
///
/// Under half-precision input the parameters may be f32. They are rounded to the input's dtype on
/// each call, and their gradients are f32.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::ops;
/// let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[1f32, 10.]], &Device::Cpu)?;
/// let bias = Tensor::new(&[100f32], &Device::Cpu)?;
/// assert_eq!(ops::linear(&x, &weight, Some(&bias))?.to_vec2::<f32>()?, [[143.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    LinearOp::new(x, weight, bias, None)?.apply()
}

/// `[dx, dweight, dbias]` of [`ops::linear`](crate::ops::linear). An absent bias has no gradient.
///
/// `dx = dy weight`, `dweight = dy^T x`, and `dbias` sums the rows of `dy`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::backward;
/// let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[1f32, 10.]], &Device::Cpu)?;
/// let dy = Tensor::new(&[[1f32]], &Device::Cpu)?;
/// let [dx, dweight, _] = backward::linear(&dy, &x, &weight, None, [true; 3])?;
/// assert_eq!(dx.unwrap().to_vec2::<f32>()?, [[1., 10.]]);
/// assert_eq!(dweight.unwrap().to_vec2::<f32>()?, [[3., 4.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = LinearOp::new(x, weight, bias, None)?;
    let [x, weight, bias] = needs_grad;
    let needs_grad = LinearInputs {
        x,
        weight,
        bias,
        ..Default::default()
    };
    let gradients = op.backward(dy, &Saved::default(), needs_grad)?;
    Ok([gradients.x, gradients.weight, gradients.bias])
}

/// [`linear`] plus `scale * x a^T b^T`, as one node of the graph.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{ops, Lora};
/// let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[1f32, 10.]], &Device::Cpu)?;
/// let a = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// let lora = Lora::new(a, Tensor::new(&[[2f32]], &Device::Cpu)?, 0.5)?;
/// assert_eq!(ops::lora_linear(&x, &weight, None, &lora)?.to_vec2::<f32>()?, [[50.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn lora_linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    lora: &Lora,
) -> Result<Tensor> {
    LinearOp::new(x, weight, bias, Some(lora))?
        .for_call()?
        .apply()
}

/// `(y, reduced)` of [`ops::lora_linear`](crate::ops::lora_linear). The second is `x a^T`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{forward, Lora};
/// let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[1f32, 10.]], &Device::Cpu)?;
/// let a = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// let lora = Lora::new(a, Tensor::new(&[[2f32]], &Device::Cpu)?, 0.5)?;
/// let (_, reduced) = forward::lora_linear(&x, &weight, None, &lora)?;
/// assert_eq!(reduced.to_vec2::<f32>()?, [[7.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn lora_linear_forward(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    lora: &Lora,
) -> Result<(Tensor, Tensor)> {
    LinearOp::new(x, weight, bias, Some(lora))?.forward_with_lora()
}

/// `[dx, dweight, dbias, da, db]` of [`ops::lora_linear`](crate::ops::lora_linear).
///
/// With `r = scale dy b`: `dx = dy weight + r a`, `da = r^T x` and `db = scale dy^T reduced`.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::{forward, backward, Lora};
/// let x = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[1f32, 10.]], &Device::Cpu)?;
/// let a = Tensor::new(&[[1f32, 1.]], &Device::Cpu)?;
/// let lora = Lora::new(a, Tensor::new(&[[2f32]], &Device::Cpu)?, 0.5)?;
/// let (_, reduced) = forward::lora_linear(&x, &weight, None, &lora)?;
/// let dy = Tensor::new(&[[1f32]], &Device::Cpu)?;
/// let needs_grad = [false, false, false, true, true];
/// let [.., db] = backward::lora_linear(&dy, &x, &weight, None, &lora, &reduced, needs_grad)?;
/// assert_eq!(to_vec2_round(&db.unwrap(), 3)?, [[3.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn lora_linear_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    lora: &Lora,
    reduced: &Tensor,
    needs_grad: [bool; 5],
) -> Result<[Option<Tensor>; 5]> {
    let op = LinearOp::new(x, weight, bias, Some(lora))?;
    let saved = Saved {
        lora_hidden: Some(reduced.clone()),
        fp8: None,
    };
    Ok(op.backward(dy, &saved, needs_grad.into())?.into())
}
