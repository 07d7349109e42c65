//! Launches the kernels of cuda/pool/periodic.cuh, whose structs these mirror.

use candle_core::{Result, Tensor};

use super::tiling::THREADS;
use crate::backend::cuda::{Address, Divisor, Gpu, PtxModule, config, ptx_module};
use crate::kernels::pool::op::{PoolOp, Reduction};
use crate::kernels::pool::windows::{Axis, Rule};

static SUM: PtxModule = ptx_module!("periodic_sum", { "spread_means" => ([Address; 3], Means), "" => ([Address; 3], Periodic) });
static MAX: PtxModule = ptx_module!("periodic_max", { "" => ([Address; 3], Periodic) });

/// Kernels count items in 32 bits.
const MOST_ITEMS: usize = 1 << 30;

#[repr(C)]
struct PeriodicAxis {
    /// Of the first coarse position, of any in the middle, and of the last.
    weights: [[f32; 4]; 3],
    size: u32,
}

#[repr(C)]
struct Periodic {
    axes: [PeriodicAxis; 2],
    vectors: Divisor,
    strips: Divisor,
    items: u32,
}

#[repr(C)]
struct Means {
    plane: Divisor,
    count: u32,
    weight: f32,
}

#[derive(Clone, Copy, PartialEq)]
struct Period {
    stride: usize,
    taps: usize,
    /// Whether the input is the coarse side.
    enlarges: bool,
}

impl Period {
    fn of(axis: &Axis) -> Option<Self> {
        let doubles = axis.scale == 0.5 && axis.output == 2 * axis.input;
        let (stride, taps, enlarges) = match (axis.rule, axis.stride, axis.kernel, axis.padding) {
            (Rule::Sliding, 2, 2, 0) | (Rule::Sliding, 1 | 2, 3, 1)
                if axis.input == axis.stride * axis.output =>
            {
                (axis.stride, axis.kernel, false)
            }
            (Rule::Nearest, ..) if doubles => (2, 2, true),
            (Rule::Linear, ..) if doubles && axis.offset == -0.25 => (2, 4, true),
            _ => return None,
        };
        Some(Self {
            stride,
            taps,
            enlarges,
        })
    }

    fn weights(self, axis: &Axis) -> PeriodicAxis {
        let [coarse, fine] = if self.enlarges {
            [axis.input, axis.output]
        } else {
            [axis.output, axis.input]
        };
        let weight = |position: usize, tap: usize| {
            let other = (position * self.stride + tap).checked_sub(usize::from(self.taps > 2));
            match other.filter(|&other| other < fine) {
                Some(other) if self.enlarges => axis.window(other).weight(position),
                Some(other) => axis.window(position).weight(other),
                None => 0.0,
            }
        };
        PeriodicAxis {
            weights: [0, coarse / 2, coarse - 1]
                .map(|position| std::array::from_fn(|tap| weight(position, tap) as f32)),
            size: coarse as u32,
        }
    }
}

/// Whether the windows are periodic, and the rows whole vectors, so that it has run.
///
/// # Safety
/// `result` must have room for `dx` if there is a `dy`, and otherwise for `y`.
pub(super) unsafe fn try_launch(
    gpu: &Gpu,
    op: &PoolOp,
    dy: Option<&Tensor>,
    result: Address,
) -> Result<bool> {
    /// As in cuda/pool/periodic_max.cu.
    const STRIP: usize = 8;
    let ([down, across], is_max) = (op.kernel_axes(), op.reduction == Reduction::Max);
    let tensors = || -> Result<[Address; 3]> {
        Ok(match dy {
            Some(dy) if is_max => [gpu.contiguous(&op.x)?, gpu.contiguous(dy)?, result],
            _ => [gpu.contiguous(dy.unwrap_or(&op.x))?, 0, result],
        })
    };
    let is_flat = down == Axis::identity(1);
    let is_global_mean = !is_max && is_flat && across == Axis::adaptive(across.input, 1);
    if is_global_mean
        && dy.is_some()
        && across.input >= gpu.pack()
        && op.x.elem_count() <= MOST_ITEMS
    {
        // SAFETY: the caller vouches for the tensors.
        return unsafe {
            spread_means(gpu, tensors()?, across.input, op.x.elem_count()).map(|()| true)
        };
    }
    let period = Period::of(&across).filter(|period| is_flat || Period::of(&down) == Some(*period));
    let Some(period) = period.filter(|period| !is_max || period.stride == 2) else {
        return Ok(false);
    };
    let axes = [period.weights(&down), period.weights(&across)];
    let (goes_up, width) = (
        period.enlarges != dy.is_some(),
        across.input.max(across.output),
    );
    let tensors = tensors()?;
    let vector = gpu.vector(tensors[0] | tensors[1], width);
    let strips = match is_max && goes_up && period.taps == 3 {
        true => (axes[0].size as usize).div_ceil(STRIP),
        false => axes[0].size as usize,
    };
    let items = op.planes() * strips * (width / vector);
    if vector < gpu.pack() / 2 || items > MOST_ITEMS {
        return Ok(false);
    }
    let plan = Periodic {
        axes,
        vectors: Divisor::new(width / vector),
        strips: Divisor::new(strips),
        items: items as u32,
    };
    let name = format!(
        "{}_{}{}_{}_{}",
        if goes_up { "up" } else { "down" },
        period.stride,
        period.taps,
        if is_flat { "rows" } else { "planes" },
        if vector == gpu.pack() { "full" } else { "half" },
    );
    let config = config(
        items.div_ceil(THREADS << usize::from(is_flat)),
        (THREADS, 1),
    )?;
    // SAFETY: the caller vouches for the tensors, which the items cover.
    unsafe {
        gpu.launch(
            if is_max { &MAX } else { &SUM },
            &name,
            config,
            (&tensors, &plan),
        )?
    };
    Ok(true)
}

/// # Safety
/// The target must have `count` elements, and the source one for each `plane` of those.
unsafe fn spread_means(gpu: &Gpu, tensors: [Address; 3], plane: usize, count: usize) -> Result<()> {
    const PACKS_PER_THREAD: usize = 4;
    let means = Means {
        plane: Divisor::new(plane),
        count: count as u32,
        weight: (plane as f32).recip(),
    };
    let config = config(
        count.div_ceil(THREADS * PACKS_PER_THREAD * gpu.pack()),
        (THREADS, 1),
    )?;
    // SAFETY: the caller vouches for the tensors.
    unsafe { gpu.launch(&SUM, "spread_means", config, (&tensors, &means)) }
}
