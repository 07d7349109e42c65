//! Launches the kernels of cuda/channel_norm/channel_norm.cu, whose structs these mirror.

mod small_planes;

use candle_core::{DType, Result, Tensor};

use super::op::{Blend, ChannelNormOp};
use crate::autograd::operator::AffineInputs;
use crate::backend::cuda::{
    Accumulation, Address, Buffer, Gpu, GroupView, Parameter, PtxModule, StridedGeometry,
    StridedPlan, StridedReduceKernel, config, ptx_module,
};
use crate::backend::in_place::{Writable, update_in_place};
use crate::backend::output::Output;
use small_planes::BundlePlan;

static MODULE: PtxModule = ptx_module!("channel_norm", {
    "forward" => (Forward, StridedGeometry),
    "backward" => (Backward, StridedGeometry),
    "update_running_stats" => (RunningStats, Blend<f32>),
});

enum Plan {
    Strided(StridedPlan),
    Bundles(BundlePlan),
}

impl Plan {
    fn new(
        gpu: &Gpu,
        op: &ChannelNormOp,
        dy: Option<&Tensor>,
        kernel: &StridedReduceKernel,
    ) -> Result<Self> {
        match BundlePlan::new(gpu, op, dy, kernel.accumulation)? {
            Some(plan) => Ok(Self::Bundles(plan)),
            None => gpu.plan_strided_reduce(kernel).map(Self::Strided),
        }
    }

    /// # Safety
    /// `args` must mirror the planned kernel's struct, with operands of its shape from this `gpu`.
    unsafe fn launch<Args>(self, gpu: &Gpu, args: &Args) -> Result<()> {
        // SAFETY: the caller vouches for `args`.
        unsafe {
            match self {
                Self::Strided(plan) => gpu.strided_reduce(plan, args),
                Self::Bundles(plan) => plan.launch(gpu, args),
            }
        }
    }
}

#[repr(C)]
struct Formula {
    weight: Parameter,
    channels: usize,
    num_groups: usize,
    group_channels: usize,
    per_count: f32,
    centered: i32,
    has_mean: i32,
}

impl Formula {
    fn new(gpu: &Gpu, op: &ChannelNormOp) -> Result<Self> {
        Ok(Self {
            weight: gpu.optional_scalars(op.weight.as_ref())?,
            channels: op
                .num_groups()
                .map_or(op.shape.groups(), |_| op.x.dims()[1]),
            num_groups: op.num_groups().unwrap_or(1),
            group_channels: op.shape.segments,
            per_count: op.per_count() as f32,
            centered: op.norm.centered.into(),
            has_mean: (!op.norm.by_norm).into(),
        })
    }
}

#[repr(C)]
struct Forward {
    x: GroupView,
    y: GroupView,
    formula: Formula,
    bias: Parameter,
    given_mean: Parameter,
    given_variance: Parameter,
    stats: Address,
    moments: Address,
    eps: f32,
}

pub(super) fn forward(op: &ChannelNormOp, keep_stats: bool) -> Result<(Output, Option<Output>)> {
    let (x, given, update) = (&op.x, op.given_stats(), op.update());
    let gpu = Gpu::of(x)?;
    let y = gpu.buffer(x.dims(), x.dtype())?;
    let stats = gpu.buffer_when(keep_stats, &op.stats_dims(), DType::F32)?;
    let moments = gpu.buffer_when(update.is_some(), &[op.shape.groups(), 2], DType::F32)?;
    let args = Forward {
        x: gpu.groups(x, op.norm.grouping)?,
        y: gpu.target_groups(Some(&y), op.norm.grouping)?,
        formula: Formula::new(&gpu, op)?,
        bias: gpu.optional_scalars(op.bias.as_ref())?,
        given_mean: gpu.optional_scalars(given.map(|stats| &stats.0))?,
        given_variance: gpu.optional_scalars(given.map(|stats| &stats.1))?,
        stats: Buffer::address_of(&stats),
        moments: Buffer::address_of(&moments),
        eps: op.norm.eps as f32,
    };
    let plan = Plan::new(
        &gpu,
        op,
        None,
        &StridedReduceKernel {
            module: &MODULE,
            name: op
                .num_groups()
                .map_or("channel_norm_forward", |_| "group_norm_forward"),
            inputs: 1,
            span_bytes: 0,
            accumulation: given.map_or(Accumulation::PerGroup, |_| Accumulation::None),
            shape: op.shape,
        },
    )?;
    // SAFETY: the operands were checked against `x`, and the buffers sized from it.
    unsafe { plan.launch(&gpu, &args)? };
    // The running statistics may share storage with an input.
    drop(gpu);
    if let (Some((running, blend)), Some(moments)) = (update, moments) {
        update_in_place("batch_norm", &running, |held| {
            update_running(op, held, blend, &moments)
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
    op: &ChannelNormOp,
    mut held: Vec<Writable>,
    blend: Blend<f64>,
    moments: &Buffer,
) -> Result<()> {
    const THREADS: usize = 128;
    let mut running = RunningStats {
        stats: Default::default(),
        moments: moments.address,
        channels: op.shape.groups(),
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
    unsafe { Gpu::of(&op.x)?.launch(&MODULE, "update_running_stats", config, (&running, &blend))? };
    held.iter_mut()
        .try_for_each(|tensor| Parameter::to_update(tensor).map(drop))
}

#[repr(C)]
struct Backward {
    x: GroupView,
    dy: GroupView,
    dx: GroupView,
    formula: Formula,
    stats: Address,
    partials: Address,
    dweight: Parameter,
    dbias: Parameter,
    given_stats: i32,
}

pub(super) fn backward(
    op: &ChannelNormOp,
    dy: &Tensor,
    stats: &Tensor,
    needs_grad: AffineInputs<bool>,
) -> Result<AffineInputs<Option<Output>>> {
    let (x, grouping, grouped) = (&op.x, op.norm.grouping, op.num_groups().is_some());
    let gpu = Gpu::of(x)?;
    let parameters = [
        op.weight.as_ref().filter(|_| needs_grad.weight),
        op.bias.as_ref().filter(|_| needs_grad.bias),
    ];
    let wants_parameters = needs_grad.weight || needs_grad.bias;
    let dx = gpu.buffer_when(needs_grad.x, x.dims(), x.dtype())?;
    let mut args = Backward {
        x: gpu.groups(x, grouping)?,
        dy: gpu.groups(dy, grouping)?,
        dx: gpu.target_groups(dx.as_ref(), grouping)?,
        formula: Formula::new(&gpu, op)?,
        stats: gpu.contiguous(stats)?,
        partials: 0,
        dweight: Parameter::default(),
        dbias: Parameter::default(),
        given_stats: op.norm.given_stats.into(),
    };
    let plan = Plan::new(
        &gpu,
        op,
        Some(dy),
        &StridedReduceKernel {
            module: &MODULE,
            name: if grouped {
                "group_norm_backward"
            } else {
                "channel_norm_backward"
            },
            inputs: 2,
            span_bytes: if grouped { size_of::<[f32; 2]>() } else { 0 },
            accumulation: match (op.norm.given_stats, wants_parameters) {
                (false, _) => Accumulation::PerGroup,
                (true, true) => Accumulation::PerChunk,
                (true, false) => Accumulation::None,
            },
            shape: op.shape,
        },
    )?;
    let [dweight, dbias] = if wants_parameters && (grouped || op.norm.given_stats) {
        let rows = match &plan {
            Plan::Strided(plan) if grouped => x.dims()[0] * plan.parts(),
            Plan::Strided(plan) => plan.block_group_size(),
            Plan::Bundles(plan) => plan.members,
        };
        let partials = gpu.buffer(&[rows, 2 * args.formula.channels], DType::F32)?;
        args.partials = partials.address;
        // SAFETY: the operands were checked against `x`, and the buffers sized from it and the plan.
        unsafe { plan.launch(&gpu, &args)? };
        gpu.parameter_gradients(partials, args.formula.channels, parameters)?
    } else {
        let [dweight, dbias] = [
            gpu.buffer_like(parameters[0])?,
            gpu.buffer_like(parameters[1])?,
        ];
        [args.dweight, args.dbias] =
            [&dweight, &dbias].map(|buffer| Parameter::to_buffer(buffer.as_ref()));
        // SAFETY: as above.
        unsafe { plan.launch(&gpu, &args)? };
        [
            Buffer::finish_optional(dweight)?,
            Buffer::finish_optional(dbias)?,
        ]
    };
    Ok(AffineInputs {
        x: Buffer::finish_optional(dx)?,
        weight: dweight,
        bias: dbias,
    })
}
