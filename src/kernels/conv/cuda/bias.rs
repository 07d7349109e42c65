//! Launches the kernel of cuda/conv/conv_bias.cu, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use crate::backend::cuda::{Address, Gpu, PtxModule, WARP, config, ptx_module};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("conv_bias", { "sum_channel_parts" => (Gradient, Parts) });

#[repr(C)]
struct Gradient {
    data: Address,
    batch: usize,
    channels: usize,
    plane: u32,
}

#[repr(C)]
struct Parts {
    partials: Address,
    count: usize,
    samples: u32,
    length: u32,
    pieces: u32,
}

pub(in crate::kernels::conv) fn bias_gradient(dy: &Tensor, bias: &Tensor) -> Result<Output> {
    const THREADS: usize = 256;
    const PACKS_PER_THREAD: usize = 4;
    /// The elements of a part.
    const SIZES: [usize; 2] = [64, 4096];

    let (gpu, batch, channels) = (Gpu::of(dy)?, dy.dims()[0], dy.dims()[1]);
    let plane = dy.elem_count() / (batch * channels);
    let (samples, length) = ((SIZES[0] / plane).max(1), plane.min(SIZES[1]));
    let pieces = plane.div_ceil(length);
    let rows = batch.div_ceil(samples) * pieces;
    let partials = gpu.buffer(&[rows, channels], DType::F32)?;
    let gradient = Gradient {
        data: gpu.contiguous(dy)?,
        batch,
        channels,
        plane: plane as u32,
    };
    let parts = Parts {
        partials: partials.address,
        count: rows * channels,
        samples: samples as u32,
        length: length as u32,
        pieces: pieces as u32,
    };
    let lanes = length
        .div_ceil(PACKS_PER_THREAD * gpu.pack())
        .next_power_of_two()
        .clamp(8, WARP);
    let config = config(
        parts.count.div_ceil(THREADS / lanes),
        (lanes, THREADS / lanes),
    )?;
    // SAFETY: the partials have a place for each part of `dy`.
    unsafe { gpu.launch(&MODULE, "sum_channel_parts", config, (&gradient, &parts))? };
    gpu.totals(&partials, bias.dims(), bias.dtype())
}
