//! Launches the kernels of cuda/dropout/dropout.cu, whose struct this mirrors.

use candle_core::{DType, Result, Tensor};

use super::op::{Choice, Rate};
use crate::backend::cuda::{
    Address, Buffer, ElementwiseGeometry, Gpu, PtxModule, Rows, ptx_module,
};
use crate::backend::output::Output;
use crate::backend::rng::{ROUNDS, RandomKey};
use crate::backend::rows::{RowShape, adjacent_axes};

static MODULE: PtxModule = ptx_module!("dropout", { "" => (Op, ElementwiseGeometry) });

#[repr(C)]
struct Op {
    x: Rows,
    y: Rows,
    mask: Address,
    stream: u64,
    round_keys: [[u32; 2]; ROUNDS],
    least_kept: u32,
    scale: f32,
}

pub(super) fn dropout(rate: Rate, x: &Tensor, choice: Choice) -> Result<(Output, Option<Output>)> {
    let (gpu, axes) = (Gpu::of(x)?, adjacent_axes(&[Some(x)]));
    let shape = RowShape::of(x, axes);
    let y = gpu.buffer(x.dims(), x.dtype())?;
    let recorded = gpu.buffer_when(matches!(choice, Choice::Recorded(_)), x.dims(), DType::U8)?;
    let (name, mask, key) = match choice {
        Choice::Key(key) => ("dropout_drawn", 0, key),
        Choice::Recorded(key) => ("dropout_recorded", Buffer::address_of(&recorded), key),
        Choice::Mask(mask) => ("dropout_given", gpu.contiguous(mask)?, RandomKey::new(0, 0)),
    };
    let op = Op {
        x: gpu.rows(Some(x), axes)?,
        y: gpu.target(Some(&y), shape.width),
        mask,
        stream: key.stream,
        round_keys: key.round_keys(),
        least_kept: rate.least_kept(),
        scale: rate.scale() as f32,
    };
    // SAFETY: a given mask was checked against `x`, and the buffers sized from it.
    unsafe { gpu.elementwise(&MODULE, name, shape, &op)? };
    Ok((y.finish()?, Buffer::finish_optional(recorded)?))
}
