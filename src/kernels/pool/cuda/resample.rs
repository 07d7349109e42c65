//! Launches the kernels of cuda/pool/resample.cu, whose structs these mirror.

use candle_core::{Result, Tensor};

use super::DeviceAxis;
use super::tiling::{Area, Cut, THREADS, Tiling, plan};
use crate::backend::cuda::{Address, Divisor, Gpu, PtxModule, Rows, WARP, config, ptx_module};
use crate::kernels::pool::op::PoolOp;
use crate::kernels::pool::windows::Axis;

static MODULE: PtxModule = ptx_module!("resample", {
    "tabulate_windows" => (Map, [DeviceAxis; 2]),
    "long" => (Map, usize),
    "" => (Map, Tiling),
});

#[repr(C)]
struct Taps {
    windows: Address,
    ranges: Address,
    source: u32,
    target: u32,
}

#[repr(C)]
struct Map {
    source: Rows,
    target: Address,
    axes: [Taps; 2],
    quads: Divisor,
    is_flat: u32,
}

/// # Safety
/// `result` must have room for `dx` if there is a `dy`, and otherwise for `y`.
pub(super) unsafe fn launch(
    gpu: &Gpu,
    op: &PoolOp,
    dy: Option<&Tensor>,
    result: Address,
) -> Result<()> {
    /// A thread sums no more along an axis. Longer windows have a team each.
    const MOST_TAPS: usize = 256;
    let (axes, source, is_transposed) = (op.kernel_axes(), dy.unwrap_or(&op.x), dy.is_some());
    let mut sides = [axes.map(|axis| axis.input), axes.map(|axis| axis.output)];
    if is_transposed {
        sides.reverse();
    }
    let [from, to] = sides;
    let most_sources = |i: usize, targets: usize| match is_transposed {
        true => axes[i].most_outputs(targets),
        false => axes[i].most_inputs(targets),
    };
    let (is_flat, taps) = (
        axes[0] == Axis::identity(1),
        [0, 1].map(|i| most_sources(i, 1)),
    );
    let areas = |cut: Cut| {
        // Where a warp spans many rows, those must not start in the same bank.
        let is_padded = cut.is_cut_across() || (to[1] < WARP / 2 && from[1].is_multiple_of(WARP));
        let sources = cut.counterpart(from, most_sources).staged(gpu, is_padded);
        let sums = Area {
            rows: if is_flat { 0 } else { sources.rows },
            pitch: cut.sizes[1].next_multiple_of(4),
            element_bytes: size_of::<f32>(),
        };
        let targets = cut.staged(gpu, cut.is_cut_across());
        let is_direct = !is_flat && to[1].is_multiple_of(4) && cut.sizes[1].is_multiple_of(4);
        [
            sources,
            sums,
            if is_direct { Area::default() } else { targets },
        ]
    };
    let plan = plan(gpu, (op.planes(), to), &|cut| cut.sizes[1], &areas, true)?;
    let plan = plan.filter(|_| taps[0].max(taps[1]) <= MOST_TAPS);

    // The windows of both axes, and then their ranges.
    let windows = axes.map(|axis| axis.output * size_of::<[u32; 4]>());
    let ranges = axes.map(|axis| usize::from(is_transposed) * axis.input * size_of::<[u32; 2]>());
    let tables = gpu.scratch(windows.iter().chain(&ranges).sum())?;
    let map = Map {
        source: gpu.rows(Some(source), source.rank())?,
        target: result,
        axes: [0, 1].map(|i| Taps {
            windows: tables + (i * windows[0]) as Address,
            ranges: Address::from(is_transposed)
                * (tables + (windows[0] + windows[1] + i * ranges[0]) as Address),
            source: from[i] as u32,
            target: to[i] as u32,
        }),
        quads: Divisor::new(
            plan.as_ref()
                .map_or(1, |plan| plan.cut.sizes[1].div_ceil(4)),
        ),
        is_flat: is_flat.into(),
    };
    let mut of_tables = config(
        (axes[0].output.max(axes[1].output) + 1).div_ceil(THREADS),
        (THREADS, 1),
    )?;
    of_tables.grid_dim.1 = 2;
    let name = |ending: &str| {
        [
            if is_transposed {
                "transposed"
            } else {
                "forward"
            },
            ending,
        ]
        .join("_")
    };
    // SAFETY: the tables and the tiles were sized from the axes, and the caller vouches for the result.
    unsafe {
        gpu.launch(
            &MODULE,
            "tabulate_windows",
            of_tables,
            (&map, &axes.map(DeviceAxis::from)),
        )?;
        let Some(plan) = plan else {
            let count = op.planes() * to[0] * to[1];
            let lanes = taps[1]
                .div_ceil(4 * gpu.pack())
                .next_power_of_two()
                .clamp(WARP, THREADS);
            let config = config(count.div_ceil(THREADS / lanes), (lanes, THREADS / lanes))?;
            return gpu.launch(&MODULE, &name("long"), config, (&map, &count));
        };
        let enough = [1, 2, 3, 5, 8]
            .into_iter()
            .find(|&most| taps[0].max(taps[1]) <= most);
        let ending = enough.map_or("any".into(), |most| most.to_string());
        gpu.launch(&MODULE, &name(&ending), plan.config, (&map, &plan.tiling))
    }
}
