//! Launches the kernels of cuda/optim, whose structs this mirrors. Each takes a table of tensors.

mod muon;
#[cfg(hopper)]
mod symmetric;

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::algorithm::Method;
use super::rounding::Noise;
use super::step::{Status, Term, Update};
use super::{AdamWOptions, StatePrecision, momentum};
use crate::backend::clock::created_at;
use crate::backend::collectives::Transfer;
use crate::backend::cuda::{Address, Buffer, Gpu, PtxModule, config, kind, ptx_module};
use crate::train::world::World;

/// The kernels of each module take every dtype.
static GUARDS: PtxModule = ptx_module!("guards" in "f32", {
    "ParamState" => (ParamState, ()),
    "Term" => (Entry, ()),
    "Status" => ([f32; Status::LEN], ()),
    "accumulate" => (Table, Weighing),
    "" => (Table, Control),
});
static UPDATE: PtxModule = ptx_module!("update" in "f32", { "" => (Table, Control) });

/// These constants mirror the kernel's.
const CHUNK: usize = 8192;
const BINS: usize = 256;

const THREADS: usize = 512;
/// With fewer threads, each has more loads in flight, which a pass that only reads needs.
const READING_THREADS: usize = 256;

#[repr(C)]
#[derive(Default)]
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
    first_block: u32,
}

impl Table {
    fn new<T>(gpu: &Gpu, entries: &[T]) -> Result<Self> {
        Ok(Self {
            entries: gpu.upload(entries)?,
            count: entries.len() as u32,
            first_block: 0,
        })
    }
}

#[repr(C)]
#[derive(Default)]
struct Momentum {
    kept: f32,
    taken: f32,
    nesterov: i32,
}

impl From<momentum::Momentum> for Momentum {
    fn from(momentum: momentum::Momentum) -> Self {
        Self {
            kept: momentum.kept as f32,
            taken: momentum.taken as f32,
            nesterov: momentum.nesterov.into(),
        }
    }
}

#[repr(C)]
#[derive(Default)]
struct ParamState {
    gradient: Gradient,
    variable: Address,
    moments: [Address; 2],
    tops: [Address; 2],
    master: Address,
    steps: Address,
    first: usize,
    lr: f64,
    betas: [f64; 2],
    decay: f32,
    eps: f32,
    kind: i32,
    momentum: Momentum,
    decided: [f32; 6],
}

impl ParamState {
    /// Takes the next of the launch's `blocks`.
    fn new(gpu: &Gpu, update: &Update, blocks: &mut usize) -> Result<Self> {
        let (variable, state) = (update.variable, &*update.state);
        let updated = |tensor: Option<&Tensor>| tensor.map_or(Ok(0), |tensor| gpu.updated(tensor));
        let values = |k: usize| state.moments.get(k).map(|moment| &moment.values);
        let tops = |k: usize| state.moments.get(k)?.tops.as_ref();
        let tensors = Self {
            gradient: Gradient::new(gpu, &update.gradient, blocks)?,
            variable: gpu.updated(variable)?,
            moments: [updated(values(0))?, updated(values(1))?],
            tops: [updated(tops(0))?, updated(tops(1))?],
            master: updated(state.master.as_ref())?,
            steps: gpu.updated(&state.steps)?,
            first: update.first,
            kind: kind(variable.dtype()),
            ..Self::default()
        };
        Ok(match &update.method {
            Method::AdamW(params) => Self {
                lr: params.lr,
                betas: [params.beta1, params.beta2],
                decay: (params.lr * params.weight_decay) as f32,
                eps: params.eps as f32,
                ..tensors
            },
            Method::Sgd(step) => Self {
                lr: step.lr,
                decay: step.weight_decay as f32,
                momentum: step.momentum.into(),
                ..tensors
            },
            Method::Muon(step) => Self {
                lr: step.descent.step_size,
                decay: step.descent.decay as f32,
                eps: step.eps as f32,
                momentum: step.momentum.into(),
                ..tensors
            },
        })
    }
}

/// A step's table, on the host and on the GPU.
struct Params {
    entries: Vec<ParamState>,
    whole: Table,
    blocks: usize,
}

impl Params {
    fn new(gpu: &Gpu, updates: &[Update]) -> Result<Self> {
        let mut blocks = 0;
        let entries = updates
            .iter()
            .map(|update| ParamState::new(gpu, update, &mut blocks));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            whole: Table::new(gpu, &entries)?,
            entries,
            blocks,
        })
    }

    /// Some of the entries, and the number of their blocks.
    fn part(&self, range: Range<usize>) -> (Table, usize) {
        let first_block = |i: usize| {
            let entry = self.entries.get(i);
            entry.map_or(self.blocks, |entry| entry.gradient.first_block as usize)
        };
        let table = Table {
            entries: self.whole.entries + (range.start * size_of::<ParamState>()) as Address,
            count: range.len() as u32,
            first_block: first_block(range.start) as u32,
        };
        (table, first_block(range.end) - first_block(range.start))
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Control {
    before: Address,
    after: Address,
    bins: Address,
    max_norm: f32,
    growth_interval: f32,
}

pub(super) fn step(
    updates: &mut [Update],
    status: &Tensor,
    options: AdamWOptions,
    world: Option<&World>,
) -> Result<()> {
    // Muon's matrices go last, in batches. Their order must not be the caller's, which a `VarMap` leaves
    // to chance, since a product's bits may depend on its batch.
    let batch_of = |update: &Update| {
        let is_muon = matches!(update.method, Method::Muon(_));
        is_muon.then(|| (update.variable.dims2().ok(), created_at(update.variable)))
    };
    updates.sort_by_key(batch_of);
    let elementwise = updates.partition_point(|update| batch_of(update).is_none());

    let gpu = Gpu::new(status.device(), DType::F16)?;
    let params = Params::new(&gpu, updates)?;
    // Running out of memory must change nothing, so this comes before any launch.
    let muon = muon::Batches::new(&gpu, updates, elementwise)?;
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
    let launch = |module, name: &str, (table, blocks): (&Table, usize), threads| {
        // SAFETY: the structs mirror the kernels', and each entry's tensors have its length.
        unsafe {
            gpu.launch(
                module,
                name,
                config(blocks, (threads, 1))?,
                (table, &control),
            )
        }
    };
    let bins = Buffer::finish_optional(bins)?.map(|bins| bins.into_tensor());
    if let Some(bins) = &bins {
        launch(
            &GUARDS,
            "squares",
            (&params.whole, params.blocks),
            READING_THREADS,
        )?;
        if let Some(world) = world {
            // The bins are integers, so all ranks get the same norm, and reach the same decision.
            drop(world.start(vec![Transfer::AllReduce(bins.clone())])?);
        }
    }
    launch(
        &GUARDS,
        "decide",
        (&params.whole, updates.len().div_ceil(BINS)),
        BINS,
    )?;
    muon.step(&gpu, &params, (control, options.state))?;
    if elementwise > 0 {
        // No optimizer has two elementwise methods.
        let name = match updates[0].method {
            Method::Sgd(_) => "update_sgd",
            _ => "update",
        };
        let (table, blocks) = params.part(0..elementwise);
        let (name, threads) = kernel_for(name, options.state);
        launch(&UPDATE, &name, (&table, blocks), threads)?;
    }
    Ok(())
}

/// A kernel's name and threads. Small state has little to load, so its threads take longer runs.
fn kernel_for(name: &str, state: StatePrecision) -> (String, usize) {
    match state.is_small() {
        true => ([name, state.name(), "state"].join("_"), 128),
        false => (name.into(), THREADS),
    }
}

#[repr(C)]
struct Weighing {
    stream: u64,
    weight: f32,
}

/// Mirrors `Term` there.
#[repr(C)]
struct Entry {
    gradient: Gradient,
    sum: Address,
    is_first: i32,
    kind: i32,
}

pub(super) fn accumulate(terms: &mut [Term], weight: f64, noise: Noise) -> Result<()> {
    let device = terms[0].gradient.device().clone();
    let (gpu, mut blocks) = (Gpu::new(&device, DType::F32)?, 0);
    let (mut entries, mut fresh) = (Vec::new(), Vec::new());
    for Term {
        gradient,
        sum,
        sum_dtype,
    } in terms
    {
        let buffer = gpu.buffer_when(sum.is_none(), gradient.dims(), *sum_dtype)?;
        entries.push(Entry {
            gradient: Gradient::new(&gpu, gradient, &mut blocks)?,
            sum: sum
                .as_ref()
                .map_or(Ok(Buffer::address_of(&buffer)), |sum| gpu.updated(sum))?,
            is_first: sum.is_none().into(),
            kind: kind(*sum_dtype),
        });
        fresh.extend(buffer.map(|buffer| (sum, buffer)));
    }
    let weighing = Weighing {
        stream: noise.stream(),
        weight: weight as f32,
    };
    let arguments = (&Table::new(&gpu, &entries)?, &weighing);
    // SAFETY: the structs mirror the kernel's, and each sum has its gradient's length.
    unsafe {
        gpu.launch(
            &GUARDS,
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
