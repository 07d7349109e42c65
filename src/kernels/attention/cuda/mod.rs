//! Launches the kernels of cuda/attention/.

mod job;
mod shapes;

use candle_core::{DType, Result};

use super::call::{AttentionOp, Saved};
use crate::backend::cuda::{
    Address, Buffer, CAPABILITY, Gpu, Ids, Instruction, ORIGIN_WORDS, PtxModule, config, ptx_module,
};
use crate::backend::output::Output;
use job::{Heads, Job, PADDED_STATS_ROWS, STATS_ROWS, STATS_WORDS};
use shapes::{AttentionPass, Schedule, Shape, padded_width};

static ROWS: PtxModule = ptx_module!("attention_rows", {
    "plan_attention" => (Job, [Ids; 2]),
    "" => (Job, i32),
});
static FMA: PtxModule = ptx_module!("attention_fma", { "" => (Job, Schedule) });
static MMA: PtxModule = ptx_module!("attention_mma", { "" => (Job, Schedule) });

pub(super) fn forward(call: &AttentionOp, saves_lse: bool) -> Result<(Output, Option<Output>)> {
    let mut launcher = Launcher::new(call)?;
    let place = call.output_place()?;
    let y = launcher.gpu.buffer(&place.dims, call.views[0].dtype())?;
    let lse = launcher
        .gpu
        .buffer_when(saves_lse, &call.sizes.lse(), DType::F32)?;
    launcher.job.y = Heads::write(&y, &place.view);
    launcher.job.lse = Buffer::address_of(&lse);
    launcher.plan()?;
    launcher.run(launcher.forward_pass())?;
    Ok((y.finish()?, Buffer::finish_optional(lse)?))
}

pub(super) fn backward(
    call: &AttentionOp,
    saved: &Saved,
    needs_grad: &[bool],
) -> Result<Vec<Option<Output>>> {
    let mut launcher = Launcher::new(call)?;
    let Launcher { gpu, job, .. } = &mut launcher;
    let allocate = |(input, &needs_grad)| gpu.buffer_like(Some(input).filter(|_| needs_grad));
    let gradients: Vec<_> = call
        .inputs
        .iter()
        .zip(needs_grad)
        .map(allocate)
        .collect::<Result<_>>()?;
    for (view, heads) in job.gradients.iter_mut().enumerate() {
        let (input, place) = call.gradient_place(view)?;
        if let Some(buffer) = &gradients[input] {
            *heads = Heads::write(buffer, &place.view);
        }
    }
    job.dy = Heads::read(gpu, &saved.dy)?;
    job.y = Heads::read(gpu, &saved.y)?;
    job.lse = gpu.contiguous(saved.lse)?;
    if let Some([cos, sin]) = &call.rope {
        job.rope.tables = [gpu.address(cos)?, gpu.address(sin)?];
        job.rope.batch_stride = if cos.rank() == 3 { cos.stride()[0] } else { 0 };
    }
    launcher.differentiate()?;
    gradients.into_iter().map(Buffer::finish_optional).collect()
}

struct Launcher<'a> {
    call: &'a AttentionOp,
    gpu: Gpu<'a>,
    job: Job,
    instruction: Instruction,
    sms: usize,
}

impl<'a> Launcher<'a> {
    fn new(call: &'a AttentionOp) -> Result<Self> {
        let gpu = Gpu::of(&call.views[0])?;
        let fastest = Instruction::chosen(&gpu)?;
        Ok(Self {
            call,
            job: Job::new(&gpu, call)?,
            instruction: match call.views[0].dtype() {
                DType::F32 => Instruction::Fma,
                DType::F16 if CAPABILITY < 80 && !Instruction::is_named() => Instruction::Mma,
                _ => fastest,
            },
            sms: gpu.sm_count()?,
            gpu,
        })
    }

    /// `kernel` is in cuda/attention/attention_rows.cu.
    fn launch<T>(&self, kernel: &str, grid: [usize; 2], threads: usize, second: &T) -> Result<()> {
        let mut config = config(grid[0], (threads, 1))?;
        config.grid_dim.1 = grid[1] as u32;
        // SAFETY: the job describes checked tensors, and scratch memory of the sizes that it names.
        unsafe { self.gpu.launch(&ROWS, kernel, config, (&self.job, second)) }
    }

    fn plan(&mut self) -> Result<()> {
        let samples = self.job.padded_samples();
        // The origin comes before the plan.
        self.job.plan =
            self.gpu.scratch(4 * (ORIGIN_WORDS + 3 + 3 * samples))? + 4 * ORIGIN_WORDS as Address;
        let offsets = self.job.offsets(&self.gpu, self.call.name)?;
        self.launch("plan_attention", [samples.max(1), 1], 256, &offsets)
    }

    /// Whether the two kernels of mma.sync that have tiles of 128 rows apply.
    fn has_tall_tiles(&self) -> bool {
        self.instruction == Instruction::Mma
            && CAPABILITY >= 80
            && padded_width(self.call.sizes.head_size) == 128
    }

    /// A tall tile would be mostly empty for short sequences, as in generation.
    fn forward_pass(&self) -> AttentionPass {
        if self.has_tall_tiles() && self.job.per_sequence(self.call.sizes.queries) >= 128 {
            AttentionPass::TallForward
        } else {
            AttentionPass::Forward
        }
    }

    fn differentiate(&mut self) -> Result<()> {
        let (sizes, [dq, dk, dv]) = (self.call.sizes, self.job.gradients.map(Heads::exists));
        let lines = sizes.batch * sizes.heads;
        let slots = self.job.slots(sizes.queries, PADDED_STATS_ROWS);
        let tiles = slots * (PADDED_STATS_ROWS / STATS_ROWS);
        self.job.stats_tiles = tiles as i32;
        self.job.stats = self.gpu.scratch(4 * lines * tiles * STATS_WORDS)?;
        let key_elements = self.call.views[1].elem_count();
        let parts = if dk || dv { self.parts() } else { 1 };
        if parts > 1 {
            self.job.parts = parts as i32;
            self.job.key_parts = self.gpu.scratch(4 * 2 * parts * key_elements)?;
        }
        let accumulates_dq = dq && (dk || dv) && self.suits_dq_accumulator();
        if accumulates_dq {
            self.job.dq_sums = self.gpu.scratch(4 * lines * tiles * STATS_ROWS * 128)?;
            self.job.dq_turns = self.gpu.scratch(4 * lines * tiles)?;
        }

        self.plan()?;
        self.launch(
            "row_stats",
            [lines * slots, 1],
            4 * PADDED_STATS_ROWS,
            &0i32,
        )?;
        if dk || dv {
            self.run(if accumulates_dq {
                AttentionPass::Dqkv
            } else {
                AttentionPass::Dkv
            })?;
        }
        if parts > 1 {
            let blocks = (key_elements / self.gpu.pack()).div_ceil(256);
            self.launch("sum_key_parts", [blocks, 2], 256, &0i32)?;
        }
        match (dq, accumulates_dq) {
            (true, true) => self.launch("finish_dq", [lines * tiles, 1], 256, &0i32),
            (true, false) => self.run(AttentionPass::Dq),
            (false, _) => Ok(()),
        }
    }

    /// The number of tiles of 128 keys, over all samples and KV heads.
    fn key_tiles(&self) -> usize {
        let sizes = self.call.sizes;
        sizes.batch * sizes.kv_heads * sizes.keys.div_ceil(128)
    }

    /// With few keys SMs would idle, so the query heads of a KV head are split over several work
    /// items.
    fn parts(&self) -> usize {
        let (group, enough) = (self.call.sizes.group(), 3 * self.sms / 2);
        let suffices =
            |parts: &usize| group.is_multiple_of(*parts) && parts * self.key_tiles() >= enough;
        (1..group).find(suffices).unwrap_or(group)
    }

    /// Accumulating dq in the dk/dv pass spares two GEMMs of seven, but sends dq through memory in
    /// f32. That pays with wide heads, for long sequences: the faster the GEMMs, the longer.
    fn suits_dq_accumulator(&self) -> bool {
        let (sizes, window) = (self.call.sizes, self.call.window);
        let shortest = self.job.per_sequence(sizes.queries.min(sizes.keys)) as i64;
        let seen = shortest.min(window.before + window.after + 1);
        let fills_gpu = self.key_tiles() * self.job.parts as usize >= self.sms;
        if self.has_tall_tiles() {
            // A pass by queries has more blocks only if there are far more queries than keys.
            return seen >= 256 && (fills_gpu || sizes.queries <= 2 * sizes.keys);
        }
        self.instruction > Instruction::Mma
            && padded_width(sizes.head_size) == 128
            && !self.job.is_packed()
            && seen >= 4096
            && fills_gpu
    }

    fn run(&self, pass: AttentionPass) -> Result<()> {
        let (job, sizes) = (&self.job, self.call.sizes);
        let element_bytes = self.call.views[0].dtype().size_in_bytes();
        let shape = Shape::of(self.instruction, pass, sizes.head_size, element_bytes);
        let schedule = Schedule::new(job, sizes, pass, &shape, self.sms)?;
        let mut config = config(schedule.items as usize, (shape.threads, 1))?;
        (config.grid_dim.1, config.shared_mem_bytes) =
            (shape.halves as u32, shape.shared_bytes as u32);
        // SAFETY: the job is planned, and the cut and the launch have the kernel's shape.
        unsafe {
            match self.instruction {
                Instruction::Fma => self.gpu.launch(&FMA, &shape.name, config, (job, &schedule)),
                Instruction::Mma => self.gpu.launch(&MMA, &shape.name, config, (job, &schedule)),
                #[cfg(hopper)]
                Instruction::Wgmma => {
                    static WGMMA: PtxModule =
                        ptx_module!("attention_wgmma", { "" => (Job, TensorMaps) });
                    config.grid_dim.0 = schedule.items.min(self.sms as u32);
                    let tensor_maps = self.tensor_maps(pass, shape.step, schedule)?;
                    self.gpu
                        .launch(&WGMMA, &shape.name, config, (job, &tensor_maps))
                }
            }
        }
    }
}

/// Mirrors `TensorMaps` in cuda/attention/producer.cuh.
#[cfg(hopper)]
#[repr(C)]
struct TensorMaps {
    maps: [crate::backend::cuda::TensorMap; 4],
    schedule: Schedule,
}

#[cfg(hopper)]
impl Launcher<'_> {
    fn tensor_maps(
        &self,
        pass: AttentionPass,
        step: usize,
        schedule: Schedule,
    ) -> Result<TensorMaps> {
        let Job {
            q, k, v, dy, plan, ..
        } = self.job;
        let [held, streamed] = if pass.is_by_keys() {
            [[k, v], [q, dy]]
        } else {
            [[q, dy], [k, v]]
        };
        let origin = plan - 4 * ORIGIN_WORDS as Address;
        let map = |of: Heads, rows: usize| {
            self.gpu
                .tensor_map(of.token_stride, rows as u32, false, origin)
        };
        Ok(TensorMaps {
            maps: [
                map(held[0], 64)?,
                map(held[1], 64)?,
                map(streamed[0], step)?,
                map(streamed[1], step)?,
            ],
            schedule,
        })
    }
}
