//! Linear maps.

use candle_core::{Result, Tensor};

use crate::gemm::linear::GroupedLinear;
use crate::linear::operator::Affine;
use crate::lora::Lora;
use crate::ops::GroupedLinearOptions;

/// `[dx, dweight, dbias]` of [`ops::grouped_linear`](crate::ops::grouped_linear). An absent bias has
/// no gradient.
///
/// Each group has the formulas of [`linear`], for `dy gelu'(before_gelu)` if there is a GELU.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{backward, GroupedLinearOptions};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[-1f32]], [[2.]]], &Device::Cpu)?;
/// let ends = Tensor::new(&[1u32, 2], &Device::Cpu)?;
/// let (dy, options) = (x.ones_like()?, GroupedLinearOptions::new());
/// let [dx, ..] =
///     backward::grouped_linear(&dy, &x, &weight, None, &ends, None, options, [true; 3])?;
/// assert_eq!(dx.unwrap().to_vec2::<f32>()?, [[-1.], [2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[expect(
    clippy::too_many_arguments,
    reason = "the forward's own, as for every operator"
)]
pub fn grouped_linear(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    ends: &Tensor,
    before_gelu: Option<&Tensor>,
    options: GroupedLinearOptions,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    GroupedLinear {
        x,
        weight,
        bias,
        ends,
        options,
    }
    .backward(dy, before_gelu, wanted)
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
pub fn linear(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    wanted: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let wanted = [wanted[0], wanted[1], wanted[2], false, false];
    let [dx, dweight, dbias, ..] = Affine::new(x, weight, bias, None).backward(dy, None, wanted)?;
    Ok([dx, dweight, dbias])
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
/// let wanted = [false, false, false, true, true];
/// let [.., db] = backward::lora_linear(&dy, &x, &weight, None, &lora, &reduced, wanted)?;
/// assert_eq!(to_vec2_round(&db.unwrap(), 3)?, [[3.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn lora_linear(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    lora: &Lora,
    reduced: &Tensor,
    wanted: [bool; 5],
) -> Result<[Option<Tensor>; 5]> {
    Affine::new(x, weight, bias, Some(lora)).backward(dy, Some(reduced), wanted)
}
