//! Linear maps.

use candle_core::{Result, Tensor};

use crate::gemm::linear::GroupedLinear;
use crate::gemm::linear::GroupedLinearOptions;
use crate::linear::operator::Affine;
use crate::lora::Lora;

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
    Affine::new(x, weight, bias, None).apply()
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
    Affine::new(x, weight, bias, Some(lora)).apply()
}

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
    GroupedLinear {
        x,
        weight,
        bias,
        ends,
        options,
    }
    .apply()
}
