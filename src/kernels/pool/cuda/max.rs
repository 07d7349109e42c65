//! Launches the kernels of cuda/pool/max_pool.cu, whose structs these mirror.

use candle_core::{Result, Tensor};

use super::DeviceAxis;
use super::tiling::{Area, Cut, THREADS, Tiling, plan};
use crate::backend::cuda::{Address, Divisor, Gpu, PtxModule, Rows, WARP, config, ptx_module};
use crate::kernels::pool::op::PoolOp;

static MODULE: PtxModule = ptx_module!("max_pool", {
    "long" => (Pooling, Choices),
    "" => (Pooling, Tiling),
});

#[repr(C)]
struct Pooling {
    x: Rows,
    dy: Rows,
    result: Address,
    axes: [DeviceAxis; 2],
    windows: [Divisor; 2],
    pitch: Divisor,
}

#[repr(C)]
struct Choices {
    places: Address,
    count: usize,
}

/// # Safety
/// `result` must have room for `dx` if there is a `dy`, and otherwise for `y`.
pub(super) unsafe fn launch(
    gpu: &Gpu,
    op: &PoolOp,
    dy: Option<&Tensor>,
    result: Address,
) -> Result<()> {
    /// A thread compares no more. Larger windows have a warp each.
    const MOST_TAPS: usize = 256;
    let axes = op.kernel_axes();
    let (inputs, outputs) = (axes.map(|axis| axis.input), axes.map(|axis| axis.output));
    // The forward pass cuts `y` into tiles, and the backward pass `dx`.
    let windows_of = |cut: Cut| match dy {
        Some(_) => cut.counterpart(outputs, |i, count| axes[i].most_outputs(count)),
        None => cut,
    };
    let areas = |cut: Cut| {
        let windows = windows_of(cut);
        let x = cut.counterpart(inputs, |i, count| {
            let read = axes[i].most_inputs(windows.sizes[i]);
            // `dx` takes its place.
            dy.map_or(read, |_| read.max(count))
        });
        let [x, y] = [x, windows].map(|part| part.staged(gpu, cut.is_cut_across()));
        let element_bytes = dy.map_or(0, |_| size_of::<u16>());
        [x, y, Area { element_bytes, ..y }]
    };
    let whole = dy.map_or(outputs, |_| inputs);
    let plan = plan(
        gpu,
        (op.planes(), whole),
        &|cut| windows_of(cut).sizes[1],
        &areas,
        false,
    )?;
    let plan = plan.filter(|_| axes[0].most_inputs(1) * axes[1].most_inputs(1) <= MOST_TAPS);

    let pooling = Pooling {
        x: gpu.rows(Some(&op.x), op.x.rank())?,
        dy: gpu.rows(dy, op.x.rank())?,
        result,
        axes: axes.map(DeviceAxis::from),
        windows: plan
            .as_ref()
            .map_or(outputs, |plan| windows_of(plan.cut).sizes)
            .map(Divisor::new),
        pitch: Divisor::new(
            plan.as_ref()
                .map_or(1, |plan| plan.tiling.pitches[0] as usize),
        ),
    };
    if let Some(plan) = plan {
        let side = match axes[0].kernel.max(axes[1].kernel) {
            ..=2 => "2",
            3 => "3",
            _ => "any",
        };
        let name = [dy.map_or("forward", |_| "backward"), side].join("_");
        // SAFETY: the tiles were sized from the axes, and the caller vouches for the result.
        return unsafe { gpu.launch(&MODULE, &name, plan.config, (&pooling, &plan.tiling)) };
    }
    let (count, warps) = (op.planes() * outputs[0] * outputs[1], THREADS / WARP);
    let places = dy.map_or(Ok(0), |_| gpu.scratch(count * size_of::<u32>()))?;
    let config_of_windows = config(count.div_ceil(warps), (WARP, warps))?;
    // SAFETY: each window has a place, and the caller vouches for the result.
    unsafe {
        gpu.launch(
            &MODULE,
            "choose_long",
            config_of_windows,
            (&pooling, &Choices { places, count }),
        )?;
        if dy.is_some() {
            let count = op.x.elem_count();
            let config = config(count.div_ceil(THREADS), (THREADS, 1))?;
            gpu.launch(
                &MODULE,
                "gather_long",
                config,
                (&pooling, &Choices { places, count }),
            )?;
        }
    }
    Ok(())
}
