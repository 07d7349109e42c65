//! The arguments and results of [`grouped_gemm`](super::grouped_gemm).

use candle_core::{DType, Tensor, Var};

use crate::kernels::activation::options::GeluOptions;

/// Which product a call computes for each group, where `x` is `[rows, K]`, `weight` is `[N, K]` and
/// `dy` is `[rows, N]`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{GroupedGemmOptions, gemm::GemmLayout, gemm::grouped_gemm};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[2f32]], [[3.]]], &Device::Cpu)?;
/// let options = GroupedGemmOptions::new().with_sizes(&[1, 1]);
/// let output = grouped_gemm(GemmLayout::Forward, &x, &weight, options)?;
/// assert_eq!(output.product[0].to_vec2::<f32>()?, [[2.], [3.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GemmLayout {
    /// `x weight^T`, `[rows, N]`.
    Forward,
    /// `dy weight`, `[rows, K]`.
    InputGradient,
    /// `dy^T x`, `[N, K]`.
    WeightGradient,
}

/// A tensor for each group. Make it with `into()`, from a tensor or a list of them.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{GroupedGemmOptions, gemm::GemmLayout, gemm::grouped_gemm};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[2f32]], [[3.]]], &Device::Cpu)?;
/// let (rows, weights) = (x.chunk(2, 0)?, [weight.get(0)?, weight.get(1)?]);
/// let output =
///     grouped_gemm(GemmLayout::Forward, &rows[..], &weights[..], GroupedGemmOptions::new())?;
/// assert_eq!(output.product[0].to_vec2::<f32>()?, [[2.], [3.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Groups<'a> {
    /// All in one tensor. What has a group's rows lies end to end, as `[all rows, width]`. Weights,
    /// biases and their gradients are stacked along a first axis.
    Packed(&'a Tensor),
    /// One tensor each, of one dtype.
    Listed(&'a [Tensor]),
}

impl<'a> From<&'a Tensor> for Groups<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Packed(tensor)
    }
}

impl<'a> From<&'a Var> for Groups<'a> {
    fn from(variable: &'a Var) -> Self {
        Self::Packed(variable)
    }
}

impl<'a> From<&'a [Tensor]> for Groups<'a> {
    fn from(tensors: &'a [Tensor]) -> Self {
        Self::Listed(tensors)
    }
}

impl<'a> From<&'a Vec<Tensor>> for Groups<'a> {
    fn from(tensors: &'a Vec<Tensor>) -> Self {
        Self::Listed(tensors)
    }
}

impl<'a, const N: usize> From<&'a [Tensor; N]> for Groups<'a> {
    fn from(tensors: &'a [Tensor; N]) -> Self {
        Self::Listed(tensors)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Splits<'a> {
    Sizes(&'a [usize]),
    Ends(&'a Tensor),
}

/// How packed rows are split, what happens to the products, and where they go.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{GroupedGemmOptions, gemm::GemmLayout, gemm::grouped_gemm};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[2f32]], [[3.]]], &Device::Cpu)?;
/// let ends = Tensor::new(&[1u32, 2], &Device::Cpu)?;
/// let options = GroupedGemmOptions::new().with_ends(&ends).with_bias(&x);
/// let output = grouped_gemm(GemmLayout::Forward, &x, &weight, options)?;
/// assert_eq!(output.product[0].to_vec2::<f32>()?, [[3.], [4.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct GroupedGemmOptions<'a> {
    pub(crate) splits: Option<Splits<'a>>,
    pub(crate) bias: Option<Groups<'a>>,
    pub(crate) gelu: Option<GeluOptions>,
    /// If given, the product is multiplied by GELU's derivative there.
    pub(crate) before_gelu: Option<Groups<'a>>,
    pub(crate) bias_gradient: bool,
    pub(crate) dtype: Option<DType>,
    pub(crate) per_group: bool,
    pub(crate) output: Option<Groups<'a>>,
    pub(crate) bias_gradient_output: Option<Groups<'a>>,
    pub(crate) accumulate: bool,
}

impl<'a> GroupedGemmOptions<'a> {
    /// Plain products, packed in a new tensor of the operands' dtype.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the groups this many rows each, which must be all. Listed rows need no splits.
    pub fn with_sizes(mut self, sizes: &'a [usize]) -> Self {
        self.splits = Some(Splits::Sizes(sizes));
        self
    }

    /// Ends each group before this row. `ends` is u32 and stays on its device, so whatever has the
    /// groups' rows must be packed. Rows past the last end are in no group, and come out zero.
    pub fn with_ends(mut self, ends: &'a Tensor) -> Self {
        self.splits = Some(Splits::Ends(ends));
        self
    }

    /// Adds a vector for each group to the rows of its product.
    pub fn with_bias(mut self, bias: impl Into<Groups<'a>>) -> Self {
        self.bias = Some(bias.into());
        self
    }

    /// Applies GELU after the bias, to the rounded value that it also returns as
    /// [`before_gelu`](GroupedGemmOutput::before_gelu).
    pub fn with_gelu(mut self, form: GeluOptions) -> Self {
        (self.gelu, self.before_gelu) = (Some(form), None);
        self
    }

    /// Multiplies the product by GELU's derivative at `before_gelu`, in place of applying GELU.
    pub fn with_gelu_gradient(
        mut self,
        form: GeluOptions,
        before_gelu: impl Into<Groups<'a>>,
    ) -> Self {
        (self.gelu, self.before_gelu) = (Some(form), Some(before_gelu.into()));
        self
    }

    /// Also sums `dy` over each group's rows. With GELU's derivative it sums the result instead,
    /// which is the `dy` of the layer before.
    pub fn with_bias_gradient(mut self, bias_gradient: bool) -> Self {
        self.bias_gradient = bias_gradient;
        self
    }

    /// Rounds new results to f32, f16 or bf16, whichever of those the operands have.
    pub fn with_output_dtype(mut self, dtype: DType) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Returns new results as a tensor for each group. A listed output implies it.
    pub fn with_one_per_group(mut self, per_group: bool) -> Self {
        self.per_group = per_group;
        self
    }

    /// Writes the products to `output`, in its dtype. Its tensors must be contiguous and apart from
    /// each other, and share no storage with an input.
    pub fn with_output(mut self, output: impl Into<Groups<'a>>) -> Self {
        self.output = Some(output.into());
        self
    }

    /// Computes the bias gradient and writes it to `output`, on the terms of [`Self::with_output`].
    pub fn with_bias_gradient_output(mut self, output: impl Into<Groups<'a>>) -> Self {
        (self.bias_gradient, self.bias_gradient_output) = (true, Some(output.into()));
        self
    }

    /// Adds to the given outputs instead of replacing their values. An empty group's are untouched.
    pub fn with_accumulate(mut self, accumulate: bool) -> Self {
        self.accumulate = accumulate;
        self
    }
}

/// Each result is one packed tensor, or a tensor for each group, or empty if it was not asked for.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{GeluOptions, GroupedGemmOptions, gemm::GemmLayout, gemm::grouped_gemm};
/// let x = Tensor::new(&[[1f32], [1.]], &Device::Cpu)?;
/// let weight = Tensor::new(&[[[2f32]], [[3.]]], &Device::Cpu)?;
/// let options = GroupedGemmOptions::new().with_sizes(&[1, 1]).with_gelu(GeluOptions::new());
/// let output = grouped_gemm(GemmLayout::Forward, &x, &weight, options)?;
/// assert_eq!(output.before_gelu[0].to_vec2::<f32>()?, [[2.], [3.]]);
/// assert!(output.bias_gradient.is_empty());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GroupedGemmOutput {
    /// The products after their epilogue. These are the given output, if there is one.
    pub product: Vec<Tensor>,
    /// What GELU was applied to.
    pub before_gelu: Vec<Tensor>,
    /// A vector for each group.
    pub bias_gradient: Vec<Tensor>,
}
