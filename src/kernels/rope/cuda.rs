//! Launches the kernels of cuda/rope/rope.cu, whose structs this mirrors.

use candle_core::{Layout, Result, Tensor};

use super::op::RopeLaunch;
use crate::backend::cuda::{Address, Gpu, Parameter, PtxModule, config, ptx_module, variant};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("rope", { "" => (Rotation, Geometry) });

/// These constants mirror the kernel's.
const HEADS: usize = 2;
const THREADS: usize = 256;

/// Mirrors `Table` in cuda/rope/table.cuh.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Table {
    values: Parameter,
    batch_stride: usize,
    position_stride: usize,
}

impl Table {
    /// The last axis of `table` must be adjacent elements.
    pub fn new(gpu: &Gpu, table: &Tensor) -> Result<Self> {
        Ok(Self {
            values: gpu.strided(table)?,
            batch_stride: if table.rank() == 3 {
                table.stride()[0]
            } else {
                0
            },
            position_stride: table.stride()[table.rank() - 2],
        })
    }
}

#[repr(C)]
struct Rotation {
    x: Address,
    strides: [usize; 3],
    y: Address,
    y_strides: [usize; 3],
    cos: Table,
    sin: Table,
    sign: f32,
}

#[repr(C)]
struct Geometry {
    sizes: [usize; 2],
    groups: [usize; 2],
    pairs: usize,
    threads: usize,
    heads_come_first: i32,
}

/// `tensor`, or a copy whose last axis is adjacent elements.
pub(crate) fn in_rows(tensor: &Tensor) -> Result<Tensor> {
    match tensor.stride() {
        [.., 1] => Ok(tensor.clone()),
        _ => tensor.detach().force_contiguous(),
    }
}

/// Whether every row starts on a multiple of `run` elements.
pub(crate) fn starts_on(tensor: &Tensor, run: usize) -> bool {
    let mut steps = tensor.dims().iter().zip(tensor.stride()).rev().skip(1);
    tensor.layout().start_offset().is_multiple_of(run)
        && steps.all(|(&size, stride)| size == 1 || stride.is_multiple_of(run))
}

pub(super) fn rotate(call: RopeLaunch) -> Result<Output> {
    let gpu = Gpu::of(call.x)?;
    let y = gpu.buffer(call.x.dims(), call.x.dtype())?;
    let x = in_rows(call.x)?;
    let to = (y.address, &Layout::contiguous(x.shape()));
    // SAFETY: the output was sized from the input.
    unsafe { launch(&gpu, RopeLaunch { x: &x, ..call }, gpu.address(&x)?, to)? };
    y.finish()
}

/// Turns `[batch, tokens, heads, columns]`, whose last axis is adjacent elements, by checked tables.
pub(crate) fn rotate_in_place(x: &Tensor, tables: &[Tensor; 2], sign: f32) -> Result<()> {
    let call = RopeLaunch {
        rotation: super::op::Rotation::HEADS_LAST,
        x,
        tables,
        sign,
    };
    let gpu = Gpu::of(call.x)?;
    let address = gpu.updated(call.x)?;
    // SAFETY: each thread writes only what it has read.
    unsafe { launch(&gpu, call, address, (address, call.x.layout())) }
}

/// # Safety
/// `from` must be the input's address, and `to` a place of its shape that is aligned if the input is.
unsafe fn launch(gpu: &Gpu, call: RopeLaunch, from: Address, to: (Address, &Layout)) -> Result<()> {
    let (x, rotation) = (call.x, call.rotation);
    let (cos, sin) = (in_rows(&call.tables[0])?, in_rows(&call.tables[1])?);
    let (batch, middle, inner, width) = x.dims4()?;
    let (sizes, pairs, heads_axis) = ([middle, inner], width / 2, 2 - rotation.sequence_axis);
    let mut groups = sizes;
    groups[heads_axis] = sizes[heads_axis].div_ceil(HEADS);
    let thread_pairs = batch * groups[0] * groups[1] * pairs;

    let run = if rotation.interleaved {
        gpu.pack() / 2
    } else {
        gpu.pack()
    };
    let aligned = pairs.is_multiple_of(run)
        && starts_on(x, gpu.pack())
        && [&cos, &sin].iter().all(|table| starts_on(table, run))
        && u32::try_from(thread_pairs / run).is_ok();
    let op = Rotation {
        x: from,
        strides: [0, 1, 2].map(|axis| x.stride()[axis]),
        y: to.0,
        y_strides: [0, 1, 2].map(|axis| to.1.stride()[axis]),
        cos: Table::new(gpu, &cos)?,
        sin: Table::new(gpu, &sin)?,
        sign: call.sign,
    };
    let threads = if aligned {
        thread_pairs / run
    } else {
        thread_pairs
    };
    let geometry = Geometry {
        sizes,
        groups,
        pairs,
        threads,
        heads_come_first: (heads_axis == 0).into(),
    };
    let name = [
        if rotation.interleaved {
            "interleaved"
        } else {
            "halves"
        },
        variant(aligned),
    ]
    .concat();
    let config = config(threads.div_ceil(THREADS), (THREADS, 1))?;
    // SAFETY: the tables were checked against the input, and the caller vouches for the rest.
    unsafe { gpu.launch(&MODULE, &name, config, (&op, &geometry)) }
}
