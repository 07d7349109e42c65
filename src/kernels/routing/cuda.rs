//! Launches the kernels of cuda/routing/routing.cu, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use super::{Choice, Terms};
use crate::backend::cuda::{Address, Gpu, PtxModule, Rows, WARP, config, ptx_module, variant};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("routing", {
    "choose_experts" => (Choose, Sizes),
    "place_rows" => (PlaceRows, Sizes),
    "combine_rows" => (Combine, Sizes),
    "spread_rows" => (Spread, Sizes),
});

const WARPS: usize = 8;

#[repr(C)]
struct Sizes {
    tokens: usize,
    top_k: usize,
    /// The experts, or a row's columns.
    width: usize,
}

/// Runs a kernel that takes `items`, with a warp for each.
///
/// # Safety
/// `op` must mirror the kernel's struct, with operands of `sizes` from `gpu`.
unsafe fn launch<Op>(gpu: &Gpu, name: &str, items: usize, op: &Op, sizes: &Sizes) -> Result<()> {
    // SAFETY: the caller vouches for `op`.
    unsafe {
        gpu.launch(
            &MODULE,
            name,
            config(items.div_ceil(WARPS), (WARP, WARPS))?,
            (op, sizes),
        )
    }
}

#[repr(C)]
struct Choose {
    probabilities: Address,
    experts: Address,
    /// The routing weights, or in the backward their gradient.
    routing_weights: Address,
    dprobabilities: Address,
    normalises: i32,
}

#[repr(C)]
struct PlaceRows {
    sorted: Address,
    rows: Address,
    tokens: Address,
}

impl Choice<'_> {
    fn sizes(self) -> Result<Sizes> {
        let (tokens, width) = self.probabilities.dims2()?;
        Ok(Sizes {
            tokens,
            top_k: self.top_k,
            width,
        })
    }
}

pub(super) fn choose(choice: Choice) -> Result<([Output; 4], Output)> {
    let (gpu, sizes) = (Gpu::of(choice.probabilities)?, choice.sizes()?);
    let (dims, count) = ([sizes.tokens, sizes.top_k], sizes.tokens * sizes.top_k);
    let (experts, routing_weights) = (
        gpu.buffer(&dims, DType::U32)?,
        gpu.buffer(&dims, DType::F32)?,
    );
    let (rows, tokens) = (
        gpu.buffer(&dims, DType::U32)?,
        gpu.buffer(&[count], DType::U32)?,
    );
    let op = Choose {
        probabilities: gpu.contiguous(choice.probabilities)?,
        experts: experts.address,
        routing_weights: routing_weights.address,
        dprobabilities: 0,
        normalises: choice.normalises.into(),
    };
    // SAFETY: the buffers were sized for these kernels, and the caller has checked `count`.
    let sorted = unsafe {
        launch(&gpu, "choose_experts", sizes.tokens, &op, &sizes)?;
        let ids = gpu.indices(
            ["moe", "experts"],
            experts.address,
            size_of::<u32>(),
            sizes.width,
        )?;
        let sorted = gpu.sort_ids(ids, count, None)?;
        let op = PlaceRows {
            sorted: sorted.entries.address,
            rows: rows.address,
            tokens: tokens.address,
        };
        launch(&gpu, "place_rows", count.div_ceil(WARP), &op, &sizes)?;
        sorted
    };
    Ok((
        [
            experts.finish()?,
            rows.finish()?,
            tokens.finish()?,
            sorted.starts.finish()?,
        ],
        routing_weights.finish()?,
    ))
}

pub(super) fn choose_backward(
    choice: Choice,
    experts: &Tensor,
    drouting_weights: &Tensor,
) -> Result<Output> {
    let (gpu, sizes) = (Gpu::of(choice.probabilities)?, choice.sizes()?);
    let gradient = gpu.buffer(choice.probabilities.dims(), DType::F32)?;
    let op = Choose {
        probabilities: gpu.contiguous(choice.probabilities)?,
        experts: gpu.contiguous(experts)?,
        routing_weights: gpu.contiguous(drouting_weights)?,
        dprobabilities: gradient.address,
        normalises: choice.normalises.into(),
    };
    // SAFETY: the experts were chosen from these probabilities, and `drouting_weights` has their shape.
    unsafe { launch(&gpu, "choose_experts_backward", sizes.tokens, &op, &sizes)? };
    gradient.finish()
}

#[repr(C)]
struct Combine {
    rows: Address,
    routing_weights: Address,
    values: Rows,
    more: Rows,
    residual: Rows,
    y: Address,
}

fn sizes_of(rows: &Tensor, values: &Tensor) -> Result<Sizes> {
    let (tokens, top_k) = rows.dims2()?;
    Ok(Sizes {
        tokens,
        top_k,
        width: values.dim(1)?,
    })
}

pub(super) fn combine(
    rows: &Tensor,
    Terms {
        values,
        more,
        routing_weights,
        residual,
    }: Terms,
    dims: &[usize],
) -> Result<Output> {
    let (gpu, sizes) = (Gpu::of(values)?, sizes_of(rows, values)?);
    let y = gpu.buffer(dims, values.dtype())?;
    let op = Combine {
        rows: gpu.contiguous(rows)?,
        routing_weights: routing_weights
            .map_or(Ok(0), |routing_weights| gpu.contiguous(routing_weights))?,
        values: gpu.rows(Some(values), 1)?,
        more: gpu.rows(more, 1)?,
        residual: gpu.rows(residual, 1)?,
        y: y.address,
    };
    let name = ["combine_rows", variant(gpu.is_aligned(sizes.width))].concat();
    let spans = sizes.width.div_ceil(WARP * gpu.pack());
    // SAFETY: `values` has each of `rows`, and `y` a row for each token.
    unsafe { launch(&gpu, &name, sizes.tokens * spans, &op, &sizes)? };
    y.finish()
}

#[repr(C)]
struct Spread {
    rows: Address,
    routing_weights: Address,
    dy: Rows,
    values: Rows,
    dvalues: Address,
    drouting_weights: Address,
}

pub(super) fn spread(
    rows: &Tensor,
    dy: &Tensor,
    values: &Tensor,
    routing_weights: &Tensor,
) -> Result<[Output; 2]> {
    let (gpu, sizes) = (Gpu::of(values)?, sizes_of(rows, values)?);
    let (dvalues, drouting_weights) = (
        gpu.buffer(values.dims(), values.dtype())?,
        gpu.buffer(routing_weights.dims(), DType::F32)?,
    );
    let op = Spread {
        rows: gpu.contiguous(rows)?,
        routing_weights: gpu.contiguous(routing_weights)?,
        dy: gpu.rows(Some(dy), 1)?,
        values: gpu.rows(Some(values), 1)?,
        dvalues: dvalues.address,
        drouting_weights: drouting_weights.address,
    };
    let name = ["spread_rows", variant(gpu.is_aligned(sizes.width))].concat();
    // SAFETY: `rows` names each row of `values` once, and `dy` has a row for each token.
    unsafe { launch(&gpu, &name, rows.elem_count(), &op, &sizes)? };
    Ok([dvalues.finish()?, drouting_weights.finish()?])
}
