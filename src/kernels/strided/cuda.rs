//! Launches the kernels of cuda/strided/, whose structs this mirrors.

use std::cell::Cell;

use candle_core::{DType, Result, Shape, Tensor};

use super::axes::{Axes, Axis, OUTPUT};
use super::formula::outcomes;
use super::{Formula, Job, MOST_INPUTS, map};
use crate::backend::cuda::{Address, Buffer, Divisor, Gpu, PtxModule, config, ptx_module, variant};
use crate::backend::output::Output;

static ARITHMETIC: PtxModule = ptx_module!("strided", { "" => (Map, KernelAxes) });
static FUNCTIONS: PtxModule = ptx_module!("strided_functions", { "" => (Map, KernelAxes) });

const MAX_AXES: usize = 5;
const TILE: usize = 64;
const TILE_THREADS: usize = 256;
/// A launch counts its elements in 31 bits.
const MOST_ELEMENTS: usize = 1 << 30;

#[repr(i32)]
#[derive(Clone, Copy, Default, PartialEq)]
enum Access {
    #[default]
    Flat,
    Rows,
    Splat,
    Elements,
    Transposed,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Operand {
    data: Address,
    strides: [u32; MAX_AXES],
    access: Access,
}

#[repr(C)]
struct Map {
    operands: [Operand; MOST_INPUTS + 1],
    factors: [f32; MOST_INPUTS],
    constant: f32,
    code: i32,
}

#[repr(C)]
struct KernelAxes {
    sizes: [Divisor; MAX_AXES],
    rank: i32,
    count: i32,
    is_reversed: i32,
    extents: [i32; 2],
}

/// A formula's kernels, and their constants.
struct Kernel {
    module: &'static PtxModule,
    name: &'static str,
    has_tiles: bool,
    factors: [f32; MOST_INPUTS],
    constant: f32,
    code: i32,
}

impl Kernel {
    fn of(formula: Formula, inputs: &[&Tensor], dtype: DType) -> Self {
        let arithmetic = |name, code| Self {
            module: &ARITHMETIC,
            name,
            has_tiles: inputs.len() <= 2,
            factors: [1.0; MOST_INPUTS],
            constant: 0.0,
            code,
        };
        let function = |name, code, constant| Self {
            module: &FUNCTIONS,
            has_tiles: false,
            constant,
            ..arithmetic(name, code)
        };
        match formula {
            Formula::Sum(factors, constant) => {
                let name = match (inputs.len(), dtype) {
                    (terms, _) if dtype == inputs[0].dtype() => {
                        ["sum1", "sum2", "sum3", "sum4"][terms - 1]
                    }
                    (1, DType::F32) => "sum1_to_f32",
                    (1, _) => "sum1_from_f32",
                    _ => "sum4_to_f32",
                };
                Self {
                    factors,
                    constant,
                    ..arithmetic(name, 0)
                }
            }
            Formula::Mul(factor) => Self {
                factors: [factor; MOST_INPUTS],
                ..arithmetic("binary", 0)
            },
            Formula::Div => arithmetic("binary", 1),
            Formula::Maximum => arithmetic("binary", 2),
            Formula::Minimum => arithmetic("binary", 3),
            Formula::Unary(which, exponent) => function("unary", which as i32, exponent),
            Formula::UnaryGradient(which, exponent) => {
                function("unary_gradient", which as i32, exponent)
            }
            Formula::Compare(comparison) => function("compare", outcomes(comparison).into(), 0.0),
            Formula::Select => function("select", 0, 0.0),
        }
    }
}

pub(super) fn run(jobs: &[Job], shape: &Shape, dtype: DType) -> Result<Output> {
    let last = jobs[0].inputs[jobs[0].inputs.len() - 1];
    // A cast runs in the module of its half-precision side.
    let module_dtype = if matches!(dtype, DType::F16 | DType::BF16) {
        dtype
    } else {
        last.dtype()
    };
    let result = Gpu::of(last)?.buffer(shape.dims(), dtype)?;
    for job in jobs {
        run_job(&Gpu::new(last.device(), module_dtype)?, job, &result)?;
    }
    result.finish()
}

fn run_job(gpu: &Gpu, job: &Job, result: &Buffer) -> Result<()> {
    let (kernel, mut axes) = (
        Kernel::of(job.formula, job.inputs, result.dtype()),
        job.axes(),
    );
    let is_tiled = axes.face_transposed_axis();
    let is_transposed = |k: usize| axes.list[0].strides[k] > 1 && axes.list[1].strides[k] == 1;
    let mut places = [(0, 0); MOST_INPUTS + 1];
    for (k, input) in job.inputs.iter().enumerate() {
        // A tiled copy and a plain pass are faster than one pass whose loads do not coalesce.
        if is_tiled && !kernel.has_tiles && is_transposed(k) && input.dtype().is_float() {
            let copy = map(Formula::COPY, &[input], input.dtype())?.into_tensor();
            let mut inputs = job.inputs.to_vec();
            inputs[k] = &copy;
            let job = Job {
                inputs: &inputs,
                target: job.target.clone(),
                ..*job
            };
            return run_job(gpu, &job, result);
        }
        places[k] = (gpu.address(input)?, input.dtype().size_in_bytes());
    }
    places[OUTPUT] = (result.address, result.dtype().size_in_bytes());
    let launch = Launch {
        gpu,
        is_tiled: is_tiled && kernel.has_tiles,
        kernel,
        places,
    };
    launch.in_parts(axes)
}

/// A launch starts where its input's writer ended, since that part is still in the L2 cache. Other
/// kernels write from the start to the end. The order changes no result.
fn runs_reversed(op: &Map) -> bool {
    thread_local!(static LAST_REVERSED_OUTPUT: Cell<Address> = const { Cell::new(Address::MAX) });
    let (inputs, last) = (&op.operands[..OUTPUT], LAST_REVERSED_OUTPUT.get());
    let is_reversed = inputs.iter().all(|input| input.data != last);
    LAST_REVERSED_OUTPUT.set(if is_reversed {
        op.operands[OUTPUT].data
    } else {
        Address::MAX
    });
    is_reversed
}

struct Launch<'a> {
    gpu: &'a Gpu<'a>,
    kernel: Kernel,
    is_tiled: bool,
    /// Each operand's address and the size of its elements, which is 0 if it is absent.
    places: [(Address, usize); MOST_INPUTS + 1],
}

impl Launch<'_> {
    /// Halves the outermost axis until the rest fits a kernel's 32-bit arguments.
    fn in_parts(&self, mut axes: Axes) -> Result<()> {
        let count: usize = axes.list.iter().map(|axis| axis.size).product();
        let is_near =
            |axis: &Axis| axis.size == 1 || axis.strides.iter().all(|&s| u32::try_from(s).is_ok());
        let too_many = count > MOST_ELEMENTS
            || axes.list[MAX_AXES.min(axes.list.len())..]
                .iter()
                .any(|a| a.size > 1);
        let to_halve = match too_many {
            true => axes.list.iter().rposition(|axis| axis.size > 1),
            false => axes.list.iter().position(|axis| !is_near(axis)),
        };
        let Some(i) = to_halve else {
            axes.list.truncate(MAX_AXES);
            return self.launch(&axes, count);
        };
        // A power of two keeps the second part aligned.
        let first = axes.list[i].size.next_power_of_two() / 2;
        let mut second = axes.clone();
        (axes.list[i].size, second.list[i].size) = (first, axes.list[i].size - first);
        for (offset, stride) in second.offsets.iter_mut().zip(axes.list[i].strides) {
            *offset += first * stride;
        }
        self.in_parts(axes)?;
        self.in_parts(second)
    }

    fn operand(&self, axes: &Axes, k: usize) -> Operand {
        let ((address, bytes), pack, inner) = (self.places[k], self.gpu.pack(), axes.list[0]);
        let data = address + (axes.offsets[k] * bytes) as Address;
        let is_aligned = (data as usize).is_multiple_of((pack * bytes).min(16));
        let follows =
            |before: usize, axis: &Axis| (axis.strides[k] == before).then_some(before * axis.size);
        let in_packs = inner.size.is_multiple_of(pack);
        let outer_in_packs = axes.list[1..]
            .iter()
            .all(|axis| axis.strides[k].is_multiple_of(pack));
        let access = match inner.strides[k] {
            2.. if self.is_tiled && k != OUTPUT && axes.list[1].strides[k] == 1 => {
                Access::Transposed
            }
            _ if bytes == 0 || is_aligned && axes.list.iter().try_fold(1, follows).is_some() => {
                Access::Flat
            }
            0 if k != OUTPUT && (in_packs || axes.list.len() == 1) => Access::Splat,
            1 if in_packs && is_aligned && outer_in_packs => Access::Rows,
            _ => Access::Elements,
        };
        let stride = |i: usize| axes.list.get(i).map_or(0, |axis| axis.strides[k] as u32);
        Operand {
            data,
            strides: std::array::from_fn(stride),
            access,
        }
    }

    fn launch(&self, axes: &Axes, count: usize) -> Result<()> {
        let Kernel {
            module,
            name,
            factors,
            constant,
            code,
            ..
        } = self.kernel;
        let operands = std::array::from_fn(|k| self.operand(axes, k));
        let op = Map {
            operands,
            factors,
            constant,
            code,
        };
        let mut sizes: [usize; MAX_AXES] =
            std::array::from_fn(|i| axes.list.get(i).map_or(1, |a| a.size));
        let (extents, pack) = (
            [sizes[0], sizes[1]].map(|size| size as i32),
            self.gpu.pack(),
        );
        // A tile's stores coalesce at any alignment, where those of a pack's elements do not.
        let is_ragged =
            op.operands[OUTPUT].access == Access::Elements && sizes[0].min(sizes[1]) >= TILE / 2;
        let (ending, blocks, threads) = if self.is_tiled || (is_ragged && self.kernel.has_tiles) {
            sizes[..2]
                .iter_mut()
                .for_each(|size| *size = size.div_ceil(TILE));
            ("_tiled", sizes.iter().product(), TILE_THREADS)
        } else {
            let is_aligned = count.is_multiple_of(pack)
                && op.operands.iter().all(|o| o.access != Access::Elements);
            let threads = if is_aligned && count >= 1 << 20 {
                512
            } else {
                128
            };
            (variant(is_aligned), count.div_ceil(threads * pack), threads)
        };
        let axes = KernelAxes {
            sizes: sizes.map(Divisor::new),
            rank: axes.list.len() as i32,
            count: count as i32,
            is_reversed: runs_reversed(&op).into(),
            extents,
        };
        let (name, config) = ([name, ending].concat(), config(blocks, (threads, 1))?);
        // SAFETY: the structs mirror the kernel's, and the axes lie inside every operand.
        unsafe { self.gpu.launch(module, &name, config, (&op, &axes)) }
    }
}
