//! The differentiable form of the grouped GEMM.

mod op;
pub(crate) mod options;

use candle_core::{Result, Tensor};

use crate::autograd::operator::Operator;
use op::GroupedLinearOp;
use options::GroupedLinearOptions;

/// `x weight[g]^T + bias[g]` for the rows of each group `g`, from `ends[g - 1]` up to `ends[g]`.
///
/// `x` is `[rows, K]`, `weight` `[groups, N, K]`, `bias` `[groups, N]`, and `ends` u32 on their
/// device. There are at most 1024 groups, and any may be empty. Rows past the last end give zeros.
/// Ends that decrease or pass the rows are an error, which on CUDA comes from
/// [`check_indices`](crate::check_indices).
///
/// ```
/// use candle_core::{DType, Device, Tensor, Var};
///
/// let x = Tensor::ones((3, 8), DType::F32, &Device::Cpu)?;
/// let weight = Var::ones((2, 4, 8), DType::F32, &Device::Cpu)?;
/// let ends = Tensor::new(&[2u32, 3], &Device::Cpu)?;
/// let y = candle_fused::ops::grouped_linear(&x, &weight, None, &ends)?;
/// let gradients = y.backward()?;
/// assert_eq!(gradients.get(&weight).unwrap().mean((1, 2))?.to_vec1::<f32>()?, [2., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn grouped_linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    ends: &Tensor,
) -> Result<Tensor> {
    grouped_linear_with(x, weight, bias, ends, GroupedLinearOptions::new())
}

/// [`grouped_linear`] with options.
///
/// ```
/// # use candle_core::{Device, Tensor, test_utils::to_vec2_round};
/// # use candle_fused::{ops, GeluOptions, GroupedLinearOptions};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[-1f32]], [[2.]]], &Device::Cpu)?;
/// let ends = Tensor::new(&[1u32, 2], &Device::Cpu)?;
/// let options = GroupedLinearOptions::new().with_gelu(GeluOptions::new());
/// let y = ops::grouped_linear_with(&x, &weight, None, &ends, options)?;
/// assert_eq!(to_vec2_round(&y, 3)?, [[-0.159], [1.955]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn grouped_linear_with(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    ends: &Tensor,
    options: GroupedLinearOptions,
) -> Result<Tensor> {
    GroupedLinearOp::new(x, weight, bias, ends, options)
        .with_autocast()
        .apply()
}

/// `(y, before_gelu)` of [`ops::grouped_linear`](crate::ops::grouped_linear). The second is `None`
/// without GELU.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{forward, GeluOptions, GroupedLinearOptions};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[-1f32]], [[2.]]], &Device::Cpu)?;
/// let ends = Tensor::new(&[1u32, 2], &Device::Cpu)?;
/// let options = GroupedLinearOptions::new().with_gelu(GeluOptions::new());
/// let (_, before_gelu) = forward::grouped_linear(&x, &weight, None, &ends, options)?;
/// assert_eq!(before_gelu.unwrap().to_vec2::<f32>()?, [[-1.], [2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn grouped_linear_forward(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    ends: &Tensor,
    options: GroupedLinearOptions,
) -> Result<(Tensor, Option<Tensor>)> {
    let (y, saved) = GroupedLinearOp::new(x, weight, bias, ends, options).launch(true)?;
    Ok((y.into_tensor(), saved.before_gelu))
}

/// `[dx, dweight, dbias]` of [`ops::grouped_linear`](crate::ops::grouped_linear). An absent bias has
/// no gradient.
///
/// Each group has the formulas of [`linear`](crate::backward::linear), for `dy gelu'(before_gelu)`
/// if there is a GELU.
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
pub fn grouped_linear_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    ends: &Tensor,
    before_gelu: Option<&Tensor>,
    options: GroupedLinearOptions,
    needs_grad: [bool; 3],
) -> Result<[Option<Tensor>; 3]> {
    let op = GroupedLinearOp::new(x, weight, bias, ends, options);
    Ok(op
        .backward(dy, before_gelu, None, needs_grad.into())?
        .into())
}
