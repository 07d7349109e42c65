//! Launches the kernels of cuda/grouped_gemm/, whose structs these mirror.

#[cfg(hopper)]
mod fp8;

use candle_core::{DType, Result, bail};

use super::MAX_GROUPS;
use super::call::{GroupedGemm, Packing, Results};
use super::options::{Groups, Splits};
#[cfg(hopper)]
use crate::backend::cuda::TensorMap;
use crate::backend::cuda::{
    Address, Buffer, Gpu, Ids, Instruction, Matrices, ORIGIN_WORDS, PtxModule, WARP, config,
    ptx_module,
};
use crate::kernels::activation::op::Function;

static GROUPS: PtxModule = ptx_module!("gemm_groups", {
    "plan_groups" => (Division, Address),
    "sum_over_groups" => (GroupSums, Address),
});
static FMA: PtxModule = ptx_module!("gemm_fma", { "" => (Job, i32) });
static MMA: PtxModule = ptx_module!("gemm_mma", { "" => (Job, i32) });

const TILE_ROWS: usize = 128;
const STRIP_ROWS: usize = 16;
/// The origin of the tensor maps follows the plan.
const PLAN_WORDS: usize = (4 + 4 * (MAX_GROUPS + 1)).next_multiple_of(ORIGIN_WORDS);

#[repr(C)]
struct Division {
    ends: Ids,
    groups: u32,
    row_tiles: u32,
    column_tiles: u32,
    long_rows: u32,
}

#[repr(C)]
struct Job {
    plan: Address,
    a: Matrices,
    b: Matrices,
    result: Matrices,
    before_gelu: Matrices,
    bias: Matrices,
    sums: Matrices,
    /// The arguments of a [`Launch::with_epilogue`], or zeros.
    epilogue: [Address; 3],
    groups: i32,
    rows: i32,
    columns: i32,
    k: i32,
    a_transposed: i32,
    b_transposed: i32,
    gelu: i32,
    differentiates: i32,
    accumulates: i32,
    /// Those of FP8 operands, or zeros.
    scales: [Address; 2],
}

#[cfg(hopper)]
impl Job {
    /// The deferred epilogue reads nothing but the bias.
    fn can_defer(&self) -> bool {
        self.differentiates + self.accumulates == 0
    }
}

#[repr(C)]
struct GroupSums {
    terms: Matrices,
    sums: Matrices,
    columns: i32,
    by_strips: i32,
    accumulates: i32,
}

/// One grouped GEMM with its operands in place, ready to run.
pub(crate) struct Launch<'a> {
    gpu: Gpu<'a>,
    call: GroupedGemm<'a>,
    job: Job,
    /// Where the bias gradient goes.
    sums: Matrices,
    /// Hopper's kernel, if it is not the one that the layout implies.
    kernel: Option<&'static str>,
    product: Option<Buffer>,
    before_gelu: Option<Buffer>,
    bias_gradient: Option<Buffer>,
    /// The plan and the strips' sums, which must outlive the kernels.
    _scratch: (Buffer, Option<Buffer>),
}

impl<'a> Launch<'a> {
    pub fn new(call: GroupedGemm<'a>, b_transposed: bool) -> Result<Self> {
        let gpu = Gpu::of(call.first())?;
        let a = read(&gpu, Some(call.a), Packing::Rows)?;
        let b = read(&gpu, Some(call.b), call.layout.packings()[0])?;
        Self::on(gpu, call, [a, b], b_transposed)
    }

    fn on(
        gpu: Gpu<'a>,
        call: GroupedGemm<'a>,
        [a, b]: [Matrices; 2],
        b_transposed: bool,
    ) -> Result<Self> {
        let (options, [_, packing], dims) = (call.options, call.layout.packings(), call.dims());
        let write = |given: Option<Groups>, new: &Option<Buffer>, packing| match (given, new) {
            (Some(Groups::Packed(tensor)), _) => {
                gpu.packed_to_update(tensor, packing == Packing::Rows)
            }
            (Some(Groups::Listed(tensors)), _) => gpu.listed_to_update(tensors),
            (None, Some(buffer)) => Ok(buffer.packed(packing == Packing::Rows)),
            (None, None) => Ok(Matrices::default()),
        };

        let product = gpu.buffer_when(options.output.is_none(), &dims, call.dtype)?;
        let before_gelu = gpu.buffer_when(call.keeps_before_gelu, &dims, call.dtype)?;
        let sums_dims = call.bias_gradient_dims();
        let bias_gradient = match options.bias_gradient && options.bias_gradient_output.is_none() {
            true if options.accumulate => Some(gpu.zeros(&sums_dims, call.bias_gradient_dtype)?),
            wanted => gpu.buffer_when(wanted, &sums_dims, call.bias_gradient_dtype)?,
        };
        let strips_dims = [call.rows / STRIP_ROWS + call.groups, call.columns];
        let strips = gpu.buffer_when(call.sums_result(), &strips_dims, DType::F32)?;
        let sums = write(
            options.bias_gradient_output,
            &bias_gradient,
            Packing::Groups,
        )?;

        let plan = gpu.buffer(&[PLAN_WORDS + ORIGIN_WORDS], DType::U32)?;
        let job = Job {
            plan: plan.address,
            a,
            b,
            result: write(options.output, &product, packing)?,
            before_gelu: match options.before_gelu {
                None => write(None, &before_gelu, packing)?,
                saved => read(&gpu, saved, packing)?,
            },
            bias: read(&gpu, options.bias, Packing::Groups)?,
            sums: if takes_sums(call) {
                sums
            } else {
                write(None, &strips, Packing::Rows)?
            },
            epilogue: [0; 3],
            groups: call.groups as i32,
            rows: call.a_columns as i32,
            columns: call.columns as i32,
            k: call.a_columns as i32,
            a_transposed: call.is_grouped_along_k().into(),
            b_transposed: b_transposed.into(),
            gelu: call
                .gelu()
                .map_or(0, |gelu| 1 + i32::from(matches!(gelu, Function::GeluErf))),
            differentiates: options.before_gelu.is_some().into(),
            accumulates: options.accumulate.into(),
            scales: [0; 2],
        };
        Ok(Self {
            gpu,
            call,
            job,
            sums,
            kernel: None,
            product,
            before_gelu,
            bias_gradient,
            _scratch: (plan, strips),
        })
    }

    /// Gives Hopper's mainloop another epilogue: the `kernel` that has it, and its three `arguments`.
    ///
    /// # Safety
    /// The call must be one that Hopper's kernels take, and the arguments those that `kernel` expects.
    pub unsafe fn with_epilogue(
        mut self,
        kernel: Option<&'static str>,
        arguments: [Address; 3],
    ) -> Self {
        (self.kernel, self.job.epilogue) = (kernel, arguments);
        self
    }

    pub fn run(self) -> Result<Results> {
        let Self {
            gpu,
            call,
            job,
            sums,
            ..
        } = &self;
        let (call, sums, sums_dims) = (*call, *sums, call.bias_gradient_dims());
        multiply(gpu, call, job, self.kernel)?;
        if call.options.bias_gradient && !takes_sums(call) && sums_dims[1] > 0 {
            let op = GroupSums {
                terms: if call.sums_result() { job.sums } else { job.a },
                sums,
                columns: sums_dims[1] as i32,
                by_strips: call.sums_result().into(),
                accumulates: job.accumulates,
            };
            let config = config(call.groups * sums_dims[1].div_ceil(WARP), (WARP, WARP))?;
            // SAFETY: the plan's groups lie within the terms, and each has a place for its sums.
            unsafe { gpu.launch(&GROUPS, "sum_over_groups", config, (&op, &job.plan))? };
        }
        Ok(Results {
            product: Buffer::finish_optional(self.product)?,
            before_gelu: Buffer::finish_optional(self.before_gelu)?,
            bias_gradient: Buffer::finish_optional(self.bias_gradient)?,
        })
    }
}

fn read(gpu: &Gpu, groups: Option<Groups>, packing: Packing) -> Result<Matrices> {
    match groups {
        None => Ok(Matrices::default()),
        Some(Groups::Packed(tensor)) => gpu.packed(tensor, packing == Packing::Rows),
        Some(Groups::Listed(tensors)) => gpu.listed(tensors),
    }
}

/// Whether the GEMM's own kernel sums the bias gradient.
fn takes_sums(call: GroupedGemm) -> bool {
    call.is_grouped_along_k() && call.columns > 0
}

/// Plans the work, then does it.
#[cfg_attr(not(hopper), expect(unused_variables))]
fn multiply(gpu: &Gpu, call: GroupedGemm, job: &Job, kernel: Option<&str>) -> Result<()> {
    let is_fp8 = job.scales != [0; 2];
    let suits_tensor_cores = (is_fp8 || call.first().dtype() != DType::F32)
        && [job.a, job.b, job.result, job.before_gelu]
            .iter()
            .all(Matrices::is_in_whole_pieces);
    let instruction = match Instruction::chosen(gpu)? {
        fastest if suits_tensor_cores => fastest,
        _ => Instruction::Fma,
    };
    let tile_columns = if instruction > Instruction::Mma {
        256
    } else {
        128
    };
    let column_tiles = call.columns.div_ceil(tile_columns);
    let row_tiles = call.a_columns.div_ceil(TILE_ROWS);
    let items_of =
        |row_tiles: usize| row_tiles / 2 * column_tiles + row_tiles % 2 * column_tiles.div_ceil(2);
    let most_items = if call.is_grouped_along_k() {
        call.groups * items_of(row_tiles)
    } else {
        // Each group, and the rows past the last, may end in a tile that is not full and is alone.
        let most_tiles = call.rows / TILE_ROWS + call.rows.min(call.groups + 1);
        most_tiles * column_tiles.div_ceil(2)
    };
    if most_items >= 1 << 30 {
        bail!(
            "{}: the result is too large for one launch: it has shape {:?}",
            call.name,
            call.dims()
        );
    }

    let pairs = gpu.sm_count()? / 2;
    let division = Division {
        ends: match call.splits {
            Splits::Ends(ends) => gpu.ends(call.name, gpu.contiguous(ends)?, call.rows)?,
            Splits::Sizes(_) => {
                let ends: Vec<u32> = call.ranges()?.iter().map(|rows| rows.end as u32).collect();
                gpu.ends(call.name, gpu.upload_words(&ends)?, call.rows)?
            }
        },
        groups: call.groups as u32,
        row_tiles: if call.is_grouped_along_k() {
            row_tiles.max(1) as u32
        } else {
            0
        },
        column_tiles: column_tiles as u32,
        // A sixteenth of a pair's share. Shorter groups stay mixed: the shortest are bound by memory.
        long_rows: (call.rows.saturating_mul(items_of(row_tiles)) / pairs.max(1) / 16)
            .min(call.rows) as u32,
    };
    let planning = config(1, (call.groups.next_multiple_of(WARP), 1))?;
    // SAFETY: there is an end for each group, and the plan has room for the most groups.
    unsafe { gpu.launch(&GROUPS, "plan_groups", planning, (&division, &job.plan))? };
    if most_items == 0 {
        return Ok(());
    }

    let name = ["neither_transposed", "b_transposed", "both_transposed"]
        [(job.a_transposed + job.b_transposed) as usize];
    // Threads and shared memory are as each kernel's file has them.
    let mut config = config(2 * most_items, (256, 1))?;
    // SAFETY: the operands were checked against each other, and the plan keeps within their rows.
    unsafe {
        match instruction {
            Instruction::Fma => gpu.launch(&FMA, "any_layout", config, (job, &0i32)),
            Instruction::Mma => {
                (config.block_dim.0, config.shared_mem_bytes) = (128, 96 << 10);
                gpu.launch(&MMA, name, config, (job, &0i32))
            }
            #[cfg(hopper)]
            Instruction::Wgmma => {
                static WGMMA: PtxModule =
                    ptx_module!("gemm_wgmma", { "" => (Job, [TensorMap; 3]) });
                static FP8: PtxModule =
                    ptx_module!("gemm_fp8" in "bf16", { "" => (Job, [TensorMap; 3]) });
                const BOX: u32 = 64;
                let defers = call.dtype == call.first().dtype() && job.can_defer();
                let name = match kernel {
                    None => [name, if defers { "_deferred" } else { "" }].concat(),
                    Some(kernel) => kernel.into(),
                };
                let origin = job.plan + (4 * PLAN_WORDS) as Address;
                let maps = [
                    gpu.tensor_map(job.a.stride, BOX, is_fp8 || job.a_transposed == 0, origin)?,
                    gpu.tensor_map(job.b.stride, BOX, is_fp8 || job.b_transposed == 0, origin)?,
                    gpu.tensor_map(job.result.stride, STRIP_ROWS as u32, false, origin)?,
                ];
                (config.grid_dim.0, config.block_dim.0) = (2 * most_items.min(pairs) as u32, 384);
                config.shared_mem_bytes = 227 << 10;
                gpu.launch(
                    if is_fp8 { &FP8 } else { &WGMMA },
                    &name,
                    config,
                    (job, &maps),
                )
            }
        }
    }
}
