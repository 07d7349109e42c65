//! Launches the kernels of cuda/channel_norm/channel_norm.cu, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use super::op::{Blend, Call};
use crate::backend::cuda::{
    Address, Buffer, Gpu, Module, Parameter, SetKernel, Sets, Summary, config, include_module,
};
use crate::backend::in_place::{Writable, update_in_place};
use crate::backend::output::Output;

static MODULE: Module = include_module!("channel_norm");

#[repr(C)]
struct Formula {
    weight: Parameter,
    channels: usize,
    groups: usize,
    group_channels: usize,
    per_count: f32,
    centered: i32,
    has_mean: i32,
}

impl Formula {
    fn new(gpu: &Gpu, call: Call) -> Result<Self> {
        Ok(Self {
            weight: gpu.optional_scalars(call.weight)?,
            channels: call
                .groups()
                .map_or(call.shape.sets(), |_| call.x.dims()[1]),
            groups: call.groups().unwrap_or(1),
            group_channels: call.shape.lines,
            per_count: call.per_count() as f32,
            centered: call.norm.centered.into(),
            has_mean: (!call.norm.by_norm).into(),
        })
    }
}

#[repr(C)]
struct Forward {
    x: Sets,
    y: Sets,
    formula: Formula,
    bias: Parameter,
    given_mean: Parameter,
    given_variance: Parameter,
    stats: Address,
    moments: Address,
    eps: f32,
}

pub(super) fn forward(call: Call, keep_stats: bool) -> Result<(Output, Option<Output>)> {
    let (x, given, update) = (call.x, call.given_stats(), call.update());
    let gpu = Gpu::of(x)?;
    let y = gpu.buffer(x.dims(), x.dtype())?;
    let stats = gpu.buffer_when(keep_stats, &call.stats_dims(), DType::F32)?;
    let moments = gpu.buffer_when(update.is_some(), &[call.shape.sets(), 2], DType::F32)?;
    let op = Forward {
        x: gpu.sets(x, call.norm.grouping)?,
        y: gpu.target_sets(Some(&y), call.norm.grouping)?,
        formula: Formula::new(&gpu, call)?,
        bias: gpu.optional_scalars(call.bias)?,
        given_mean: gpu.optional_scalars(given.map(|stats| stats.0))?,
        given_variance: gpu.optional_scalars(given.map(|stats| stats.1))?,
        stats: Buffer::address_of(&stats),
        moments: Buffer::address_of(&moments),
        eps: call.norm.eps as f32,
    };
    let plan = gpu.plan_sets(&SetKernel {
        module: &MODULE,
        name: call
            .groups()
            .map_or("channel_norm_forward", |_| "group_norm_forward"),
        inputs: 1,
        span_bytes: 0,
        summary: given.map_or(Summary::OfSet, |_| Summary::None),
        shape: call.shape,
    })?;
    // SAFETY: the operands were checked against `x`, and the buffers sized from it.
    unsafe { gpu.reduce_sets(plan, &op)? };
    // The running statistics may share storage with an input.
    drop(gpu);
    if let (Some((running, blend)), Some(moments)) = (update, moments) {
        update_in_place("batch_norm", &running, |held| {
            update_running(call, held, blend, &moments)
        })?;
    }
    Ok((y.finish()?, Buffer::finish_optional(stats)?))
}

#[repr(C)]
struct RunningStats {
    stats: [Parameter; 2],
    moments: Address,
    channels: usize,
}

fn update_running(
    call: Call,
    mut held: Vec<Writable>,
    blend: Blend<f64>,
    moments: &Buffer,
) -> Result<()> {
    const THREADS: usize = 128;
    let mut running = RunningStats {
        stats: Default::default(),
        moments: moments.address,
        channels: call.shape.sets(),
    };
    for (stat, tensor) in running.stats.iter_mut().rev().zip(held.iter_mut().rev()) {
        *stat = Parameter::to_update(tensor)?;
    }
    let blend = Blend {
        kept: blend.kept as f32,
        taken: blend.taken.map(|taken| taken as f32),
    };
    let config = config(running.channels.div_ceil(THREADS), (THREADS, 1))?;
    // SAFETY: the statistics were checked to be contiguous, with a value for each channel.
    unsafe {
        Gpu::of(call.x)?.launch(&MODULE, "update_running_stats", config, (&running, &blend))?
    };
    held.iter_mut()
        .try_for_each(|tensor| Parameter::to_update(tensor).map(drop))
}

#[repr(C)]
struct Backward {
    x: Sets,
    dy: Sets,
    dx: Sets,
    formula: Formula,
    stats: Address,
    partials: Address,
    dweight: Parameter,
    dbias: Parameter,
    given_stats: i32,
}

pub(super) fn backward(
    call: Call,
    dy: &Tensor,
    stats: &Tensor,
    [wants_dx, wants_dweight, wants_dbias]: [bool; 3],
) -> Result<[Option<Output>; 3]> {
    let (x, grouping, grouped) = (call.x, call.norm.grouping, call.groups().is_some());
    let gpu = Gpu::of(x)?;
    let parameters = [
        call.weight.filter(|_| wants_dweight),
        call.bias.filter(|_| wants_dbias),
    ];
    let wants_parameters = wants_dweight || wants_dbias;
    let dx = gpu.buffer_when(wants_dx, x.dims(), x.dtype())?;
    let mut op = Backward {
        x: gpu.sets(x, grouping)?,
        dy: gpu.sets(dy, grouping)?,
        dx: gpu.target_sets(dx.as_ref(), grouping)?,
        formula: Formula::new(&gpu, call)?,
        stats: gpu.contiguous(stats)?,
        partials: 0,
        dweight: Parameter::default(),
        dbias: Parameter::default(),
        given_stats: call.norm.given_stats.into(),
    };
    let plan = gpu.plan_sets(&SetKernel {
        module: &MODULE,
        name: if grouped {
            "group_norm_backward"
        } else {
            "channel_norm_backward"
        },
        inputs: 2,
        span_bytes: if grouped { size_of::<[f32; 2]>() } else { 0 },
        summary: match (call.norm.given_stats, wants_parameters) {
            (false, _) => Summary::OfSet,
            (true, true) => Summary::OfChunk,
            (true, false) => Summary::None,
        },
        shape: call.shape,
    })?;
    let [dweight, dbias] = if wants_parameters && (grouped || call.norm.given_stats) {
        let rows = if grouped {
            x.dims()[0] * plan.parts()
        } else {
            plan.team()
        };
        let partials = gpu.buffer(&[rows, 2 * op.formula.channels], DType::F32)?;
        op.partials = partials.address;
        // SAFETY: the operands were checked against `x`, and the buffers sized from it and the plan.
        unsafe { gpu.reduce_sets(plan, &op)? };
        gpu.parameter_gradients(partials, op.formula.channels, parameters)?
    } else {
        let [dweight, dbias] = [
            gpu.buffer_like(parameters[0])?,
            gpu.buffer_like(parameters[1])?,
        ];
        [op.dweight, op.dbias] =
            [&dweight, &dbias].map(|buffer| Parameter::to_buffer(buffer.as_ref()));
        // SAFETY: as above.
        unsafe { gpu.reduce_sets(plan, &op)? };
        [
            Buffer::finish_optional(dweight)?,
            Buffer::finish_optional(dbias)?,
        ]
    };
    Ok([Buffer::finish_optional(dx)?, dweight, dbias])
}
