//! Launches the kernels of cuda/cross_entropy/cross_entropy.cu, whose structs this mirrors.

pub(super) mod exp_epilogue;

use candle_core::{DType, Result, Tensor};

use super::options::Reduction;
use super::targets::{Incoming, Objective, STATS};
use crate::backend::cuda::{
    Address, Buffer, Gpu, Ids, Parameter, PtxModule, Rows, WARP, config, ptx_module,
};
use crate::backend::output::Output;

static MODULE: PtxModule = ptx_module!("cross_entropy", {
    "_plain" => (Loss, Job),
    "_general" => (Loss, Job),
    "losses" => (Values, Factors),
    "rescaled" => (Values, Factors),
    "roles" => (Values, Loss),
});

/// These constants mirror the kernel's.
const UNROLL: usize = 4;
const PACK_BYTES: usize = 16;

#[repr(C)]
pub(crate) struct Loss {
    targets: Ids,
    ignore_index: i64,
    first_row: usize,
    class_weights: Parameter,
    target_weights: [f32; 2],
    z_loss: f32,
    cap: f32,
}

impl Loss {
    pub fn new(gpu: &Gpu, objective: Objective, first_row: usize) -> Result<Self> {
        let Objective {
            name,
            targets,
            classes,
            options,
        } = objective;
        let (data, bytes) = (gpu.contiguous(targets)?, targets.dtype().size_in_bytes());
        Ok(Self {
            targets: gpu.indices([name, "targets"], data, bytes, classes)?,
            ignore_index: options.ignore_index,
            first_row,
            class_weights: gpu.optional_scalars(options.class_weights.as_ref())?,
            target_weights: objective.target_weights().map(|share| share as f32),
            z_loss: options.z_loss as f32,
            cap: options.soft_cap.unwrap_or(0.0) as f32,
        })
    }
}

/// Mirrors `Incoming` there.
#[repr(C)]
#[derive(Default)]
struct Factors {
    dy: Parameter,
    stride: usize,
    totals: Address,
    scale: f32,
}

impl Factors {
    /// Also returns the totals, which must outlive the launch.
    fn new(gpu: &Gpu, incoming: Incoming) -> Result<(Self, Option<Buffer>)> {
        let totals = incoming
            .mean_of
            .map(|stats| gpu.total_of_rows(stats))
            .transpose()?;
        let factors = Self {
            dy: incoming
                .dy
                .map(|dy| gpu.strided(dy))
                .transpose()?
                .unwrap_or_default(),
            stride: incoming
                .dy
                .and_then(|dy| dy.stride().first().copied())
                .unwrap_or(0),
            totals: Buffer::address_of(&totals),
            scale: incoming.scale,
        };
        Ok((factors, totals))
    }
}

#[repr(C)]
#[derive(Default)]
struct Job {
    logits: Rows,
    gradient: Rows,
    stats: Address,
    incoming: Factors,
    gate: Address,
    rows: usize,
    segments: u32,
    held: u32,
    padding: u32,
}

#[repr(C)]
struct Values {
    data: Address,
    to: Parameter,
    count: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum LossPass {
    Forward,
    Backward,
    Both,
}

/// # Safety
/// `job` must describe live memory, in rows of the objective's classes.
unsafe fn launch(
    gpu: &Gpu,
    pass: LossPass,
    objective: Objective,
    first: usize,
    mut job: Job,
) -> Result<()> {
    const LEAST_BLOCK_THREADS: usize = 128;
    /// The widest row of which an H100's SM holds two.
    const PACKS_FOR_TWO_BLOCKS: usize = 7000;
    /// The static shared memory is the reduction's scratch.
    const STATIC_SHARED_MEMORY: usize = 2 << 10;

    let packs = objective.classes.div_ceil(gpu.pack());
    let (name, most_threads) = match pass {
        LossPass::Forward => ("forward", 256),
        LossPass::Backward => ("backward", 128),
        // Small blocks leave a closed gate soonest.
        LossPass::Both if job.gate != 0 => ("both", 256),
        LossPass::Both if packs > PACKS_FOR_TWO_BLOCKS && !objective.is_general() => ("both", 1024),
        LossPass::Both => ("both", 512),
    };
    let threads = match packs.div_ceil(UNROLL) {
        few @ ..WARP => few.next_power_of_two(),
        many => many.next_multiple_of(WARP).min(most_threads),
    };
    let block_rows = (LEAST_BLOCK_THREADS / threads).max(1);
    job.segments = if pass == LossPass::Backward {
        packs.div_ceil(threads * UNROLL) as u32
    } else {
        1
    };
    if pass == LossPass::Both && block_rows == 1 && job.gate == 0 {
        job.held =
            packs.min((gpu.shared_memory_limit()? - STATIC_SHARED_MEMORY) / PACK_BYTES) as u32;
    }
    let mut config = config(
        job.rows.div_ceil(block_rows) * job.segments as usize,
        (threads, block_rows),
    )?;
    config.shared_mem_bytes = job.held * PACK_BYTES as u32;
    let name = [
        name,
        if objective.is_general() {
            "_general"
        } else {
            "_plain"
        },
    ]
    .concat();
    // SAFETY: the caller vouches for the job, and the blocks cover it.
    unsafe {
        gpu.launch(
            &MODULE,
            &name,
            config,
            (&Loss::new(gpu, objective, first)?, &job),
        )
    }
}

pub(super) fn stats(objective: Objective, logits: &Tensor, first: usize) -> Result<Output> {
    let (gpu, rows) = (Gpu::of(logits)?, logits.dim(0)?);
    let stats = gpu.buffer(&[rows, STATS], DType::F32)?;
    let job = Job {
        logits: gpu.rows(Some(logits), 1)?,
        stats: stats.address,
        rows,
        ..Job::default()
    };
    // SAFETY: the statistics were sized from the logits.
    unsafe { launch(&gpu, LossPass::Forward, objective, first, job)? };
    stats.finish()
}

pub(super) fn gradient(
    objective: Objective,
    logits: &Tensor,
    first: usize,
    stats: &Tensor,
    incoming: Incoming,
) -> Result<Output> {
    let gpu = Gpu::of(logits)?;
    let (gradient, (incoming, _totals)) = (
        gpu.buffer(logits.dims(), logits.dtype())?,
        Factors::new(&gpu, incoming)?,
    );
    let job = Job {
        logits: gpu.rows(Some(logits), 1)?,
        gradient: gpu.target(Some(&gradient), objective.classes),
        stats: gpu.contiguous(stats)?,
        incoming,
        rows: logits.dim(0)?,
        ..Job::default()
    };
    // SAFETY: the arguments were checked against the logits, and the gradient sized from them.
    unsafe { launch(&gpu, LossPass::Backward, objective, first, job)? };
    gradient.finish()
}

/// The gradient takes the place of the logits, whose rows may be padded.
pub(super) fn stats_and_gradient(
    objective: Objective,
    logits: Output,
    first: usize,
    incoming: Incoming,
) -> Result<[Tensor; 2]> {
    let logits = Buffer::reopen(logits)?;
    let (gpu, rows) = (
        Gpu::new(objective.targets.device(), logits.dtype())?,
        logits.dims()[0],
    );
    let (stats, (incoming, _totals)) = (
        gpu.buffer(&[rows, STATS], DType::F32)?,
        Factors::new(&gpu, incoming)?,
    );
    let in_place = gpu.target(Some(&logits), logits.dims()[1]);
    let job = Job {
        logits: in_place,
        gradient: in_place,
        stats: stats.address,
        incoming,
        rows,
        padding: (logits.dims()[1] - objective.classes) as u32,
        ..Job::default()
    };
    // SAFETY: the statistics were sized from the logits.
    unsafe { launch(&gpu, LossPass::Both, objective, first, job)? };
    Ok([
        stats.finish()?.into_tensor(),
        logits.finish()?.into_tensor(),
    ])
}

/// Runs a kernel whose threads take `per_thread` of the `values` each.
///
/// # Safety
/// `second` must mirror the kernel's, and both describe live memory.
unsafe fn for_values<T>(
    gpu: &Gpu,
    name: &str,
    per_thread: usize,
    values: &Values,
    second: &T,
) -> Result<()> {
    const THREADS: usize = 256;
    let config = config(values.count.div_ceil(THREADS * per_thread), (THREADS, 1))?;
    // SAFETY: the caller vouches for the arguments.
    unsafe { gpu.launch(&MODULE, name, config, (values, second)) }
}

pub(super) fn loss(reduction: Reduction, stats: &Tensor, dtype: DType) -> Result<Output> {
    let gpu = Gpu::new(stats.device(), dtype)?;
    let loss = gpu.buffer(&reduction.dims(stats.dim(0)?), dtype)?;
    let totals = (reduction != Reduction::None)
        .then(|| gpu.total_of_rows(stats))
        .transpose()?;
    let (data, count) = match &totals {
        Some(totals) => (totals.address, 1),
        None => (gpu.contiguous(stats)?, stats.dim(0)?),
    };
    let factors = Factors {
        totals: if reduction == Reduction::Mean {
            data
        } else {
            0
        },
        scale: 1.0,
        ..Factors::default()
    };
    let to = Parameter::to_buffer(Some(&loss));
    // SAFETY: the loss has a place for each row that is read.
    unsafe { for_values(&gpu, "losses", 1, &Values { data, to, count }, &factors)? };
    loss.finish()
}

/// The f32 `parts`, one after another, times their factor, as a gradient of `input`.
pub(super) fn rescale(parts: &[Tensor], input: &Tensor, incoming: Incoming) -> Result<Output> {
    let gpu = Gpu::of(input)?;
    let (gradient, (factors, _totals)) = (
        gpu.buffer(input.dims(), input.dtype())?,
        Factors::new(&gpu, incoming)?,
    );
    let mut offset = 0;
    for part in parts {
        let (to, count) = (Parameter::to_part(&gradient, offset), part.elem_count());
        let values = Values {
            data: gpu.contiguous(part)?,
            to,
            count,
        };
        // SAFETY: the caller has checked that the parts fill the gradient.
        unsafe { for_values(&gpu, "rescaled", gpu.pack(), &values, &factors)? };
        offset += count;
    }
    gradient.finish()
}

pub(super) fn roles(objective: Objective) -> Result<Output> {
    // Class weights change no role, and may be f64.
    let mut options = objective.options.clone();
    options.class_weights = None;
    let (gpu, count) = (
        Gpu::new(objective.targets.device(), DType::F32)?,
        objective.rows(),
    );
    let loss = Loss::new(
        &gpu,
        Objective {
            options: &options,
            ..objective
        },
        0,
    )?;
    let roles = gpu.buffer(&[count], DType::F32)?;
    let values = Values {
        data: 0,
        to: Parameter::to_buffer(Some(&roles)),
        count,
    };
    // SAFETY: there is a place for each target.
    unsafe { for_values(&gpu, "roles", 1, &values, &loss)? };
    roles.finish()
}
