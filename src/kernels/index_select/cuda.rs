//! Launches the kernels of cuda/index_select/index_select.cu, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use super::op::IndexSelectOp;
use crate::backend::cuda::{
    Address, Buffer, Cut, Gpu, Ids, PtxModule, Rows, config, ptx_module, variant,
};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("index_select", {
    "select_rows" => (SelectRows, Tiling),
    "sum_nodes" => (SumNodes, Tiling),
    "sum_selected" => (SumSelected, Tiling),
});

/// These constants mirror the kernels'.
const SPANS_PER_THREAD: usize = 2;
const THREADS: usize = 128;

#[repr(C)]
struct Tiling {
    outer: usize,
    size: usize,
    width: usize,
    cut: Cut,
    tiles: u32,
}

/// Runs a kernel whose result is `[outer, size, width]`.
///
/// # Safety
/// `op` must mirror the kernel's struct, with operands from `gpu`.
unsafe fn launch<Op>(
    gpu: &Gpu,
    name: &str,
    select: &IndexSelectOp,
    size: usize,
    op: &Op,
) -> Result<()> {
    let (outer, width) = (select.outer(), select.width());
    let cut = gpu.cut(width);
    let wanted = cut.spans.div_ceil(SPANS_PER_THREAD);
    let lanes = wanted.next_power_of_two().min(THREADS);
    let (tiles, block_rows) = (wanted.div_ceil(lanes), THREADS / lanes);
    let config = config(
        (outer * size).div_ceil(block_rows) * tiles,
        (lanes, block_rows),
    )?;
    let tiling = Tiling {
        outer,
        size,
        width,
        cut,
        tiles: tiles as u32,
    };
    let name = [name, variant(gpu.is_aligned(width))].concat();
    // SAFETY: the caller vouches for `op`, and the tiles cover the result.
    unsafe { gpu.launch(&MODULE, &name, config, (op, &tiling)) }
}

#[repr(C)]
struct SelectRows {
    x: Rows,
    ids: Ids,
    y: Address,
}

pub(super) fn forward(select: &IndexSelectOp) -> Result<Output> {
    let gpu = Gpu::of(&select.x)?;
    let y = gpu.buffer(&select.result_dims(), select.x.dtype())?;
    let op = SelectRows {
        x: gpu.rows(Some(&select.x), select.axes())?,
        ids: gpu.ids(select.name, &select.ids, select.size())?,
        y: y.address,
    };
    // SAFETY: the kernel checks each index, and `y` has a row for each.
    unsafe { launch(&gpu, "select_rows", select, select.count(), &op)? };
    y.finish()
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Terms {
    dy: Rows,
    sorted: Address,
    nodes: Address,
    count: usize,
    levels: i32,
}

#[repr(C)]
struct SumNodes {
    terms: Terms,
    limit: usize,
}

#[repr(C)]
struct SumSelected {
    terms: Terms,
    starts: Address,
    dx: Address,
    averages: i32,
}

pub(super) fn backward(select: &IndexSelectOp, dy: &Tensor) -> Result<Output> {
    let (gpu, levels) = (Gpu::of(dy)?, select.levels());
    let (limit, count) = (select.size(), select.count());
    let ids = gpu.ids(select.name, &select.ids, limit)?;
    // SAFETY: the caller has checked both numbers.
    let sorted = unsafe { gpu.sort_ids(ids, count, select.options.padding_idx)? };
    let node_dims = [levels.iter().sum(), select.outer(), select.width()];
    let nodes = gpu.buffer_when(!levels.is_empty(), &node_dims, DType::F32)?;
    let dx = gpu.buffer(select.x.dims(), dy.dtype())?;
    let mut terms = Terms {
        dy: gpu.rows(Some(dy), select.axes())?,
        sorted: sorted.entries.address,
        nodes: Buffer::address_of(&nodes),
        count,
        levels: 0,
    };
    for level_nodes in levels {
        terms.levels += 1;
        // SAFETY: `dy` was checked against the indices, and `nodes` has room for every level.
        unsafe {
            launch(
                &gpu,
                "sum_nodes",
                select,
                level_nodes,
                &SumNodes { terms, limit },
            )?
        };
    }
    let op = SumSelected {
        terms,
        starts: sorted.starts.address,
        dx: dx.address,
        averages: select.options.scale_grad_by_freq.into(),
    };
    // SAFETY: as above, and `dx` has a row for each index.
    unsafe { launch(&gpu, "sum_selected", select, limit, &op)? };
    dx.finish()
}
