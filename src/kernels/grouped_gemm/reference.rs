//! The reference, in plain candle ops: a loop over the groups, which reads `ends` on the host.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::call::{GroupedGemm, Packing, Results};
use super::options::{GemmLayout, Groups};
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;

/// One group's results. Only the value before GELU is rounded.
struct Part {
    product: Tensor,
    before_gelu: Tensor,
    bias_gradient: Tensor,
}

/// `None` for a group without rows.
fn part(call: GroupedGemm, group: usize, rows: &Range<usize>) -> Result<Option<Part>> {
    if rows.is_empty() {
        return Ok(None);
    }
    let (dtype, device) = (compute_dtype(call.first().dtype()), call.first().device());
    let wide = |groups: Groups, packing| {
        groups
            .part(packing, group, rows)?
            .to_dtype(dtype)?
            .contiguous()
    };
    let (a, b) = (
        wide(call.a, Packing::Rows)?,
        wide(call.b, call.layout.packings()[0])?,
    );
    let height = if call.is_grouped_along_k() {
        call.a_columns
    } else {
        rows.len()
    };
    let mut product = match call.layout {
        _ if a.elem_count() * b.elem_count() == 0 => {
            Tensor::zeros((height, call.columns), dtype, device)
        }
        GemmLayout::Forward => a.matmul(&b.t()?),
        GemmLayout::InputGradient => a.matmul(&b),
        GemmLayout::WeightGradient => a.t()?.matmul(&b),
    }?;
    if let Some(bias) = call.options.bias {
        product = product.broadcast_add(&wide(bias, Packing::Groups)?)?;
    }
    let before_gelu = product.to_dtype(call.dtype)?;
    match (call.gelu(), call.options.before_gelu) {
        (Some(gelu), Some(saved)) => {
            product = gelu.backward(&product, &wide(saved, Packing::Rows)?)?
        }
        (Some(gelu), None) => product = gelu.apply(&before_gelu.to_dtype(dtype)?)?,
        _ => {}
    }
    let summed = if call.sums_result() { &product } else { &a };
    let bias_gradient = match summed.elem_count() {
        0 => Tensor::zeros(0, dtype, device),
        _ => summed.sum(0),
    }?;
    Ok(Some(Part {
        product,
        before_gelu,
        bias_gradient,
    }))
}

/// The packed result of a forward product, in the graph. `None` if no group has rows.
pub(crate) fn forward(call: GroupedGemm) -> Result<Option<Tensor>> {
    let (ranges, mut parts) = (call.ranges()?, Vec::new());
    for (group, rows) in ranges.iter().enumerate() {
        parts.extend(part(call, group, rows)?.map(|part| part.product));
    }
    if parts.is_empty() {
        return Ok(None);
    }
    let grouped = Tensor::cat(&parts, 0)?.to_dtype(call.dtype)?;
    grouped
        .pad_with_zeros(0, 0, call.rows - grouped.dim(0)?)
        .map(Some)
}

pub(crate) fn run(call: GroupedGemm) -> Result<Results> {
    let (options, ranges, packing) = (call.options, call.ranges()?, call.layout.packings()[1]);
    let new = |wanted: bool, dims: &[usize], dtype| {
        wanted
            .then(|| Tensor::zeros(dims, dtype, call.first().device()))
            .transpose()
    };
    let product = new(options.output.is_none(), &call.dims(), call.dtype)?;
    let before_gelu = new(call.keeps_before_gelu, &call.dims(), call.dtype)?;
    let wants_sums = options.bias_gradient && options.bias_gradient_output.is_none();
    let bias_gradient = new(
        wants_sums,
        &call.bias_gradient_dims(),
        call.bias_gradient_dtype,
    )?;
    let given = [options.output, options.bias_gradient_output]
        .into_iter()
        .flatten();
    for tensor in given
        .flat_map(Groups::tensors)
        .filter(|t| !options.accumulate && t.elem_count() > 0)
    {
        tensor.zero_set()?;
    }

    for (group, rows) in ranges.iter().enumerate() {
        let Some(part) = part(call, group, rows)? else {
            continue;
        };
        let add = |given: Option<Groups>, new: &Option<Tensor>, packing, terms: Tensor| {
            let Some(to) = given
                .or(new.as_ref().map(Groups::Packed))
                .filter(|_| terms.elem_count() > 0)
            else {
                return Ok(());
            };
            let to = to.part(packing, group, rows)?.detach();
            let sums = (to.to_dtype(terms.dtype())? + terms.detach())?;
            to.slice_set(&sums.to_dtype(to.dtype())?, 0, 0)
        };
        add(options.output, &product, packing, part.product)?;
        add(None, &before_gelu, packing, part.before_gelu)?;
        add(
            options.bias_gradient_output,
            &bias_gradient,
            Packing::Groups,
            part.bias_gradient,
        )?;
    }
    let finish = |tensor: Option<Tensor>| tensor.as_ref().map(Output::copy_of).transpose();
    Ok(Results {
        product: finish(product)?,
        before_gelu: finish(before_gelu)?,
        bias_gradient: finish(bias_gradient)?,
    })
}
