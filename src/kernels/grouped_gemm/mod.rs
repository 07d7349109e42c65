//! The grouped GEMM, with fused epilogues.

pub(crate) mod call;
pub(crate) mod check;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod fp8;
mod options;
pub(crate) mod reference;

use candle_core::{Result, Tensor, bail};

use crate::autograd::node::attach_many;
use crate::backend::output::Output;
use crate::kernels::fp8::operands::Fp8Operands;
use call::{Packing, ranges_of};
use check::Checked;
#[cfg(feature = "cuda")]
pub(crate) use cuda::Launch;
pub use options::{GemmLayout, GroupedGemmOptions, GroupedGemmOutput, Groups};

/// On the GPU, one block lays out the work, with a thread for each group.
pub(crate) const MAX_GROUPS: usize = 1024;

const NAME: &str = "grouped_gemm";

/// The product of `a` and `b` in each of up to 1024 groups: `x` and `weight`, `dy` and `weight`, or
/// `dy` and `x`, as `layout` says. Sums are f32.
///
/// It serves hand-written passes, and has no gradient itself: `backward()` through a new
/// [`Forward`](GemmLayout::Forward) result is an error, and the others are untracked.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::gemm::{GemmLayout, GroupedGemmOptions, grouped_gemm};
///
/// let dy = Tensor::ones((3, 4), DType::BF16, &Device::Cpu)?;
/// let x = Tensor::ones((3, 8), DType::BF16, &Device::Cpu)?;
/// let dweight = Tensor::ones((2, 4, 8), DType::F32, &Device::Cpu)?;
/// let options = GroupedGemmOptions::new()
///     .with_sizes(&[3, 0])
///     .with_output(&dweight)
///     .with_accumulate(true);
/// grouped_gemm(GemmLayout::WeightGradient, &dy, &x, options)?;
/// assert_eq!(dweight.mean((1, 2))?.to_vec1::<f32>()?, [4., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn grouped_gemm<'a>(
    layout: GemmLayout,
    a: impl Into<Groups<'a>>,
    b: impl Into<Groups<'a>>,
    options: GroupedGemmOptions<'a>,
) -> Result<GroupedGemmOutput> {
    let checked = Checked::new(NAME, layout, a.into(), b.into(), options)?;
    let mut output = if checked.is_uniform() {
        run_together(&checked, None)?
    } else {
        run_in_turn(&checked)?
    };
    if let Some(given) = options.output {
        output.product = given.tensors().to_vec();
    }
    if let Some(given) = options.bias_gradient_output {
        output.bias_gradient = given.tensors().to_vec();
    }
    Ok(output)
}

/// [`grouped_gemm`] for groups of one shape, on their FP8 `operands` if there are any.
pub(crate) fn grouped_gemm_on<'a>(
    operands: Option<&Fp8Operands>,
    layout: GemmLayout,
    [a, b]: [Groups<'a>; 2],
    options: GroupedGemmOptions<'a>,
) -> Result<GroupedGemmOutput> {
    run_together(&Checked::new(NAME, layout, a, b, options)?, operands)
}

fn run_together(checked: &Checked, operands: Option<&Fp8Operands>) -> Result<GroupedGemmOutput> {
    let (call, ranges) = (checked.call(), ranges_of(&checked.sizes));
    let results = call.run_on(operands)?;
    let inputs = [Some(call.a), Some(call.b), call.options.bias]
        .into_iter()
        .flatten();
    let inputs: Vec<&Tensor> = inputs.flat_map(Groups::tensors).collect();
    let finish = |result: Option<Output>, packing: Packing| {
        let Some(result) = result else {
            return Ok(Vec::new());
        };
        let packed = match call.layout {
            GemmLayout::Forward => attach_many(NAME, result, &inputs, |_, _| {
                bail!("{NAME} has no backward pass: use grouped_linear, or detach its inputs")
            })?,
            _ => result.into_tensor(),
        };
        if !checked.per_group() {
            return Ok(vec![packed]);
        }
        let part = |group| {
            Groups::Packed(&packed).part(packing, group, ranges.get(group).unwrap_or(&(0..0)))
        };
        (0..call.groups).map(part).collect::<Result<_>>()
    };
    Ok(GroupedGemmOutput {
        product: finish(results.product, call.layout.packings()[1])?,
        before_gelu: finish(results.before_gelu, Packing::Rows)?,
        bias_gradient: finish(results.bias_gradient, Packing::Groups)?,
    })
}

/// Runs the groups one by one, since their widths differ.
fn run_in_turn(checked: &Checked) -> Result<GroupedGemmOutput> {
    let (call, mut output) = (checked.call(), GroupedGemmOutput::default());
    let ([b_packing, packing], options) = (call.layout.packings(), call.options);
    for (group, rows) in ranges_of(&checked.sizes).iter().enumerate() {
        let part = |groups: Groups, packing| {
            Ok::<_, candle_core::Error>([groups.part(packing, group, rows)?])
        };
        let optional = |groups: Option<Groups>, packing| {
            groups.map(|groups| part(groups, packing)).transpose()
        };
        let (a, b) = (part(call.a, Packing::Rows)?, part(call.b, b_packing)?);
        let parts = [
            optional(options.bias, Packing::Groups)?,
            optional(options.before_gelu, packing)?,
            optional(options.output, packing)?,
            optional(options.bias_gradient_output, Packing::Groups)?,
        ];
        let [bias, before_gelu, given, bias_gradient_output] =
            parts.each_ref().map(|part| part.as_ref().map(Groups::from));
        let options = GroupedGemmOptions {
            splits: None,
            bias,
            before_gelu,
            output: given,
            bias_gradient_output,
            ..options
        };
        let one = run_together(
            &Checked::new(NAME, call.layout, (&a).into(), (&b).into(), options)?,
            None,
        )?;
        output.product.extend(one.product);
        output.before_gelu.extend(one.before_gelu);
        output.bias_gradient.extend(one.bias_gradient);
    }
    Ok(output)
}
