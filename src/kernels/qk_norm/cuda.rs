//! Launches the kernels of cuda/qk_norm/qk_norm.cu, whose structs these mirror. Without norms,
//! RoPE's own kernel serves.

use candle_core::cuda::cudarc::driver::LaunchConfig;
use candle_core::{DType, Result, Tensor};

use super::{QkNorm, QkNormGradients, Rotated};
use crate::backend::cuda::{
    Address, Buffer, Gpu, Parameter, PtxModule, WARP, config, ptx_module, variant,
};
use crate::backend::output::Output;
use crate::kernels::rope::cuda::{Table, in_rows, rotate_in_place, starts_on};

static MODULE: PtxModule = ptx_module!("qk_norm", { "" => (Arguments, Geometry) });

/// These constants mirror the kernel's.
const THREADS: usize = 256;
const BLOCK_HEADS: usize = 8;

#[repr(C)]
#[derive(Default)]
struct HeadNorm {
    weight: Parameter,
    eps: f32,
    weight_offset: f32,
}

#[repr(C)]
#[derive(Default)]
struct Arguments {
    qkv: Address,
    raw: Address,
    partials: Address,
    norms: [HeadNorm; 2],
    tables: [Table; 2],
}

#[repr(C)]
struct Geometry {
    tokens: usize,
    sequence: usize,
    heads: [u32; 2],
    size: u32,
    pairs: u32,
}

/// What both passes launch with.
struct Launch {
    arguments: Arguments,
    geometry: Geometry,
    config: LaunchConfig,
    variant: &'static str,
}

impl Launch {
    fn new(gpu: &Gpu, call: &QkNorm, qkv: &Tensor) -> Result<Self> {
        let ((batch, sequence, _, size), pack) = (qkv.dims4()?, gpu.pack());
        let mut is_aligned = (size / 2).is_multiple_of(pack)
            && call.pairs().is_multiple_of(pack)
            && size / 2 <= WARP * pack
            && starts_on(qkv, pack);
        let mut arguments = Arguments {
            qkv: gpu.updated(qkv)?,
            ..Arguments::default()
        };
        for (to, table) in arguments
            .tables
            .iter_mut()
            .zip(call.tables.iter().flatten())
        {
            let table = in_rows(table)?;
            is_aligned &= starts_on(&table, pack);
            *to = Table::new(gpu, &table)?;
        }
        for (to, (weight, options)) in arguments.norms.iter_mut().zip(call.norms.iter().flatten()) {
            *to = HeadNorm {
                weight: gpu.scalars(weight)?,
                eps: options.eps as f32,
                weight_offset: options.unit_offset.into(),
            };
        }
        let runs = size / 2 / if is_aligned { pack } else { 1 };
        let (lanes, tokens) = (runs.next_power_of_two().min(WARP), batch * sequence);
        let mut config = config(tokens.div_ceil(THREADS / lanes), (lanes, THREADS / lanes))?;
        config.grid_dim.1 = call
            .heads
            .iter()
            .map(|heads| heads.div_ceil(BLOCK_HEADS) as u32)
            .sum();
        let geometry = Geometry {
            tokens,
            sequence,
            heads: call.heads.map(|heads| heads as u32),
            size: size as u32,
            pairs: call.pairs() as u32,
        };
        Ok(Self {
            arguments,
            geometry,
            config,
            variant: variant(is_aligned),
        })
    }

    /// # Safety
    /// `raw` and `partials` must be null where the kernel allows it, or have the sizes that it states.
    unsafe fn run(mut self, gpu: &Gpu, pass: &str, raw: Address, partials: Address) -> Result<()> {
        (self.arguments.raw, self.arguments.partials) = (raw, partials);
        let name = ["qk_norm_", pass, self.variant].concat();
        // SAFETY: the weights and tables were checked against `qkv`, and the caller vouches for the rest.
        unsafe {
            gpu.launch(
                &MODULE,
                &name,
                self.config,
                (&self.arguments, &self.geometry),
            )
        }
    }
}

/// `sign` is that of the angles.
fn only_rotate(call: &QkNorm, qkv: &Tensor, sign: f32) -> Result<()> {
    let turned = qkv
        .narrow(2, 0, call.heads[0] + call.heads[1])?
        .narrow(3, 0, 2 * call.pairs())?;
    (call.tables.iter()).try_for_each(|tables| rotate_in_place(&turned, tables, sign))
}

pub(super) fn forward(call: &QkNorm, qkv: &Tensor, saves: bool) -> Result<Rotated> {
    if call.norms.is_none() {
        only_rotate(call, qkv, 1.0)?;
        return Ok(Rotated {
            qkv: qkv.clone(),
            raw: None,
        });
    }
    let (gpu, (batch, tokens, _, size)) = (Gpu::of(qkv)?, qkv.dims4()?);
    let dims = [batch, tokens, call.heads[0] + call.heads[1], size];
    let raw = gpu.buffer_when(saves, &dims, qkv.dtype())?;
    // SAFETY: `raw` has every query and key.
    unsafe { Launch::new(&gpu, call, qkv)?.run(&gpu, "forward", Buffer::address_of(&raw), 0)? };
    Ok(Rotated {
        qkv: qkv.clone(),
        raw: Buffer::finish_optional(raw)?.map(Output::into_tensor),
    })
}

pub(super) fn backward(
    call: &QkNorm,
    dqkv: &Tensor,
    raw: Option<&Tensor>,
    needs_dweights: [bool; 2],
) -> Result<QkNormGradients> {
    let mut gradients = QkNormGradients {
        qkv: dqkv.clone(),
        weights: [None, None],
    };
    let Some(raw) = raw else {
        return only_rotate(call, dqkv, -1.0).map(|()| gradients);
    };
    let (gpu, size) = (Gpu::of(dqkv)?, dqkv.dim(3)?);
    let launch = Launch::new(&gpu, call, dqkv)?;
    let blocks = launch.config.grid_dim.0 as usize * launch.config.grid_dim.1 as usize;
    let partials = gpu.buffer_when(
        needs_dweights.contains(&true),
        &[blocks, 2 * size],
        DType::F32,
    )?;
    // SAFETY: the forward pass has made `raw`, and each block has a row of partials.
    unsafe {
        launch.run(
            &gpu,
            "backward",
            gpu.contiguous(raw)?,
            Buffer::address_of(&partials),
        )?
    };
    if let Some(partials) = partials {
        let sums = gpu.parameter_gradients(partials, size, call.weights(needs_dweights))?;
        gradients.weights = sums.map(|sum| sum.map(Output::into_tensor));
    }
    Ok(gradients)
}
