//! Launches the kernels of cuda/optim/adamw.cu, whose structs this mirrors. Each takes a table of
//! tensors.

use candle_core::{DType, Result, Tensor};

use super::AdamWOptions;
use super::rule::{Status, Term, Update};
use crate::backend::cuda::{Address, Buffer, Gpu, PtxModule, config, kind, ptx_module};

/// Its kernels take every dtype.
static MODULE: PtxModule = ptx_module!("adamw" in "f32", {
    "ParamState" => (ParamState, ()),
    "Term" => (Entry, ()),
    "Status" => ([f32; Status::LEN], ()),
    "accumulate" => (Table, f32),
    "" => (Table, Control),
});

/// These constants mirror the kernel's.
const CHUNK: usize = 8192;
const BINS: usize = 256;

const THREADS: usize = 512;
/// With fewer threads, each has more loads in flight, which a pass that only reads needs.
const READING_THREADS: usize = 256;

#[repr(C)]
struct Gradient {
    data: Address,
    length: usize,
    first_block: u32,
    kind: i32,
}

impl Gradient {
    /// Takes the next of the launch's `blocks`.
    fn new(gpu: &Gpu, gradient: &Tensor, blocks: &mut usize) -> Result<Self> {
        let (first_block, length) = (*blocks as u32, gradient.elem_count());
        *blocks += length.div_ceil(CHUNK);
        Ok(Self {
            data: gpu.contiguous(gradient)?,
            length,
            first_block,
            kind: kind(gradient.dtype()),
        })
    }
}

#[repr(C)]
struct Table {
    entries: Address,
    count: u32,
}

impl Table {
    fn new<T>(gpu: &Gpu, entries: &[T]) -> Result<Self> {
        Ok(Self {
            entries: gpu.upload(entries)?,
            count: entries.len() as u32,
        })
    }
}

#[repr(C)]
struct ParamState {
    gradient: Gradient,
    variable: Address,
    moments: [Address; 2],
    master: Address,
    steps: Address,
    lr: f64,
    betas: [f64; 2],
    decay: f32,
    eps: f32,
    kind: i32,
    decided: [f32; 6],
}

#[repr(C)]
struct Control {
    before: Address,
    after: Address,
    bins: Address,
    max_norm: f32,
    growth_interval: f32,
}

pub(super) fn step(updates: &[Update], status: &Tensor, options: AdamWOptions) -> Result<()> {
    let (gpu, mut blocks) = (Gpu::of(status)?, 0);
    let param = |Update {
                     variable,
                     gradient,
                     state,
                     params,
                 }: &Update| {
        Ok(ParamState {
            gradient: Gradient::new(&gpu, gradient, &mut blocks)?,
            variable: gpu.updated(variable)?,
            moments: [
                gpu.updated(&state.exp_avg)?,
                gpu.updated(&state.exp_avg_sq)?,
            ],
            master: state
                .master
                .as_ref()
                .map_or(Ok(0), |master| gpu.updated(master))?,
            steps: gpu.updated(&state.steps)?,
            lr: params.lr,
            betas: [params.beta1, params.beta2],
            decay: (params.lr * params.weight_decay) as f32,
            eps: params.eps as f32,
            kind: kind(variable.dtype()),
            decided: [0.0; 6],
        })
    };
    let table = Table::new(
        &gpu,
        &updates.iter().map(param).collect::<Result<Vec<_>>>()?,
    )?;
    let after = gpu.buffer(status.dims(), DType::F32)?;
    let bins = options
        .needs_norm()
        .then(|| gpu.zeros(&[BINS], DType::I64))
        .transpose()?;
    let control = Control {
        before: gpu.updated(status)?,
        after: after.address,
        bins: Buffer::address_of(&bins),
        max_norm: options.max_grad_norm.unwrap_or(f64::INFINITY) as f32,
        growth_interval: options.growth_interval().unwrap_or(0) as f32,
    };
    let launches = [
        ("squares", blocks, READING_THREADS),
        ("decide", updates.len().div_ceil(BINS), BINS),
        ("update", blocks, THREADS),
    ];
    for (name, blocks, threads) in launches.into_iter().skip(bins.is_none().into()) {
        // SAFETY: the structs mirror the kernels', and each slot's tensors have its length.
        unsafe {
            gpu.launch(
                &MODULE,
                name,
                config(blocks, (threads, 1))?,
                (&table, &control),
            )?
        };
    }
    Ok(())
}

/// Mirrors `Term` there.
#[repr(C)]
struct Entry {
    gradient: Gradient,
    sum: Address,
    is_first: i32,
}

pub(super) fn accumulate(terms: &mut [Term], weight: f64) -> Result<()> {
    let device = terms[0].gradient.device().clone();
    let (gpu, mut blocks) = (Gpu::new(&device, DType::F32)?, 0);
    let (mut entries, mut fresh) = (Vec::new(), Vec::new());
    for Term { gradient, sum } in terms {
        let buffer = gpu.buffer_when(sum.is_none(), gradient.dims(), DType::F32)?;
        entries.push(Entry {
            gradient: Gradient::new(&gpu, gradient, &mut blocks)?,
            sum: sum
                .as_ref()
                .map_or(Ok(Buffer::address_of(&buffer)), |sum| gpu.updated(sum))?,
            is_first: sum.is_none().into(),
        });
        fresh.extend(buffer.map(|buffer| (sum, buffer)));
    }
    let arguments = (&Table::new(&gpu, &entries)?, &(weight as f32));
    // SAFETY: the structs mirror the kernel's, and each sum has its gradient's length.
    unsafe {
        gpu.launch(
            &MODULE,
            "accumulate",
            config(blocks, (THREADS, 1))?,
            arguments,
        )?
    };
    for (sum, buffer) in fresh {
        **sum = Some(buffer.finish()?.into_tensor());
    }
    Ok(())
}
