//! Launches the kernels of cuda/nf4/nf4.cu, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use super::{Nf4Weight, Nf4Weights};
use crate::backend::cuda::{Address, Gpu, PtxModule, WARP, config, ptx_module};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("nf4", {
    "dequantise" => (Weights, Address),
    "matvec" => (Weights, Gemv),
    "Weight" => (Weight, ()),
});

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Weight {
    codes: Address,
    scales: Address,
    scale_codes: Address,
    count: usize,
}

#[repr(C)]
#[derive(Default)]
struct Weights {
    own: [Weight; 3],
    table: Address,
}

#[repr(C)]
struct Gemv {
    x: Address,
    bias: Address,
    addend: Address,
    y: Address,
    ends: Address,
    /// The groups, the outputs and K.
    sizes: [u32; 3],
}

impl Weights {
    fn new(gpu: &Gpu, weights: Nf4Weights) -> Result<Self> {
        let describe = |Nf4Weight { bytes, layout, .. }: &Nf4Weight| {
            let codes = gpu.address(bytes)?;
            Ok(Weight {
                codes,
                scales: codes + layout.floats_at() as Address,
                scale_codes: if layout.is_double {
                    codes + layout.scale_codes_at() as Address
                } else {
                    0
                },
                count: layout.count,
            })
        };
        let (all, mut described) = (
            weights
                .iter()
                .map(|weight| describe(weight))
                .collect::<Result<Vec<_>>>()?,
            Self::default(),
        );
        match described.own.get_mut(..all.len()) {
            Some(own) => own.copy_from_slice(&all),
            None => described.table = gpu.upload(&all)?,
        }
        Ok(described)
    }
}

pub(super) fn dequantise(weights: Nf4Weights, dims: [usize; 2], dtype: DType) -> Result<Output> {
    const THREADS: usize = 256;
    const PER_THREAD: usize = 32;
    let gpu = Gpu::new(weights[0].bytes.device(), dtype)?;
    let (described, values) = (Weights::new(&gpu, weights)?, gpu.buffer(&dims, dtype)?);
    let longest = weights
        .iter()
        .fold(0, |most, weight| weight.layout.count.max(most));
    let mut config = config(longest.div_ceil(THREADS * PER_THREAD), (THREADS, 1))?;
    config.grid_dim.1 = weights.len() as u32;
    // SAFETY: the structs mirror the kernel's, and the buffer has room for all the weights.
    unsafe {
        gpu.launch(
            &MODULE,
            "nf4_dequantise",
            config,
            (&described, &values.address),
        )?
    };
    values.finish()
}

pub(super) fn gemv(job: &super::Gemv) -> Result<Output> {
    const WARPS: usize = 2;
    const OUTPUTS_PER_WARP: usize = 4;
    let (gpu, [outputs, k]) = (Gpu::of(job.x)?, job.weights[0].dims());
    let address = |tensor: Option<&Tensor>| tensor.map_or(Ok(0), |tensor| gpu.contiguous(tensor));
    let (weights, y) = (
        Weights::new(&gpu, job.weights)?,
        gpu.buffer(job.dims, gpu.dtype())?,
    );
    let op = Gemv {
        x: gpu.in_packs(job.x)?,
        bias: address(job.bias)?,
        addend: address(job.addend)?,
        y: y.address,
        ends: address(job.ends)?,
        sizes: [job.weights.len(), outputs, k].map(|size| size as u32),
    };
    let mut config = config(
        outputs.div_ceil(WARPS * OUTPUTS_PER_WARP),
        (WARPS * WARP, 1),
    )?;
    config.grid_dim.1 = (job.x.elem_count() / k) as u32;
    // SAFETY: the structs mirror the kernel's, and the layer has checked the shapes.
    unsafe { gpu.launch(&MODULE, "nf4_matvec", config, (&weights, &op))? };
    y.finish()
}
