//! Launches the kernels of cuda/conv/depthwise.cu, whose structs these mirror.

use candle_core::{Context, DType, Result, Tensor};

use crate::backend::cuda::{
    Address, Divisor, Gpu, Parameter, PtxModule, WARP, config, even_share, ptx_module,
};
use crate::backend::output::Output;
use crate::kernels::conv::shape::{Axis, Passes, PerPass};
use crate::kernels::conv::stencil::Stencil;

static MODULE: PtxModule = ptx_module!("depthwise", {
    "convolve" => (Convolution, TiledStencil),
    "correlate" => (FilterGradient, TiledStencil),
});

const STRIP: usize = 7;
const THREADS: usize = 256;
const BLOCKS_PER_SM: usize = 4;

#[repr(C)]
struct TiledAxis {
    source: u32,
    target: u32,
    taps: u32,
    stride: u32,
    dilation: u32,
    origin: i32,
    spacing: Divisor,
    tiles: Divisor,
    tile: u32,
    staged: u32,
}

#[repr(C)]
struct TiledStencil {
    axes: [TiledAxis; 2],
    strips: Divisor,
    columns: Divisor,
    sources: [Divisor; 2],
    planes: u32,
}

#[repr(C)]
struct Convolution {
    source: Address,
    target: Address,
    weight: Parameter,
    bias: Parameter,
    channels: Divisor,
    taps_across: Divisor,
    planes: usize,
    flips: u32,
}

#[repr(C)]
struct FilterGradient {
    x: Address,
    dy: Address,
    partials: Address,
    batch: usize,
    rows: Divisor,
    channels: u32,
    splits: u32,
    tiles: u32,
    jobs: u32,
    teams: u32,
}

struct Plan {
    axes: [Stencil; 2],
    /// The targets of a tile, and its planes.
    sizes: [usize; 2],
    planes: usize,
    shared_bytes: usize,
}

impl Plan {
    /// A tile has at most `most_planes`. `extra` gives the floats that each needs beside its source.
    fn new(axes: [Stencil; 2], most_planes: usize, extra: impl Fn([usize; 2]) -> usize) -> Self {
        const FLOATS: usize = 10 << 10;
        const MOST_COLUMNS: usize = 128;
        let [down, across] = axes;
        let floats =
            |sizes: [usize; 2]| down.staged(sizes[0]) * across.staged(sizes[1]) + extra(sizes);
        let width = even_share(across.target, MOST_COLUMNS, &|width| {
            floats([STRIP, width]) <= FLOATS
        });
        let strips = down.target.div_ceil(STRIP);
        let strips = even_share(strips, strips, &|strips| {
            floats([strips * STRIP, width]) <= FLOATS
        });
        let sizes = [strips * STRIP, width];
        let planes = even_share(most_planes, most_planes, &|planes| {
            planes * floats(sizes) <= FLOATS
        });
        Self {
            axes,
            sizes,
            planes,
            shared_bytes: (planes * floats(sizes) + 4) * size_of::<f32>(),
        }
    }

    fn tiles_along(&self, axis: usize) -> usize {
        self.axes[axis].target.div_ceil(self.sizes[axis])
    }

    fn tiles(&self, planes: usize) -> usize {
        planes.div_ceil(self.planes) * self.tiles_along(0) * self.tiles_along(1)
    }

    /// The ending of the kernels' names, and the taps that they take at once down a column.
    fn variant(&self) -> (&'static str, usize) {
        match self.axes[0] {
            Stencil {
                dilation: 1,
                stride: 1,
                ..
            } => ("by_one", 7),
            Stencil {
                dilation: 1,
                stride: 2,
                ..
            } => ("by_two", 7),
            _ => ("by_any", 1),
        }
    }

    /// # Safety
    /// `op` must be the kernel's, and describe tensors of the planned shape.
    unsafe fn launch<Op>(
        &self,
        gpu: &Gpu,
        kernel: &str,
        op: &Op,
        [blocks, threads]: [usize; 2],
    ) -> Result<()> {
        let staged = [0, 1].map(|i| self.axes[i].staged(self.sizes[i]));
        let stencil = TiledStencil {
            axes: [0, 1].map(|i| TiledAxis {
                source: self.axes[i].source as u32,
                target: self.axes[i].target as u32,
                taps: self.axes[i].taps as u32,
                stride: self.axes[i].stride as u32,
                dilation: self.axes[i].dilation as u32,
                origin: self.axes[i].origin as i32,
                spacing: Divisor::new(self.axes[i].spacing),
                tiles: Divisor::new(self.tiles_along(i)),
                tile: self.sizes[i] as u32,
                staged: staged[i] as u32,
            }),
            strips: Divisor::new(self.sizes[0] / STRIP),
            columns: Divisor::new(self.sizes[1]),
            sources: [0, 1].map(|i| {
                Divisor::new(
                    staged[i]
                        .div_ceil(self.axes[i].spacing)
                        .min(self.axes[i].source),
                )
            }),
            planes: self.planes as u32,
        };
        let mut config = config(blocks, (threads, 1))?;
        config.shared_mem_bytes = self.shared_bytes as u32;
        // SAFETY: the caller vouches for `op`, and the shared memory was planned for a tile.
        unsafe {
            gpu.launch(
                &MODULE,
                &[kernel, self.variant().0].join("_"),
                config,
                (op, &stencil),
            )
        }
    }
}

pub(super) fn run(passes: &Passes) -> Result<PerPass<Option<Output>>> {
    let (gpu, shape, wanted) = (Gpu::of(&passes.weight)?, &passes.shape, passes.wanted);
    let mut axes = shape.axes;
    // Strips run down, so a sequence is taken as a column.
    if axes[0] == Axis::pointwise(1) {
        axes.reverse();
    }
    let read = |tensor: &Option<Tensor>| tensor.as_ref().map(|t| gpu.contiguous(t)).transpose();
    let (x, y) = (read(&passes.x)?, read(&passes.y)?);
    let (planes, resident) = (shape.batch * shape.groups, BLOCKS_PER_SM * gpu.sm_count()?);

    let convolve = |source: Option<Address>, flips: bool| {
        let (dims, stencils) = match flips {
            true => (shape.x_dims(), axes.each_ref().map(Stencil::backward)),
            false => (shape.y_dims(), axes.each_ref().map(Stencil::forward)),
        };
        let plan = Plan::new(stencils, planes.div_ceil(resident), |_| shape.taps() + 1);
        let target = gpu.buffer(&dims, gpu.dtype())?;
        let op = Convolution {
            source: source.context("a pass lacks its input")?,
            target: target.address,
            weight: gpu.scalars(&passes.weight)?,
            bias: gpu.optional_scalars(passes.bias.as_ref())?,
            channels: Divisor::new(shape.groups),
            taps_across: Divisor::new(axes[1].kernel),
            planes,
            flips: flips.into(),
        };
        // SAFETY: all tensors have the shape's.
        unsafe { plan.launch(&gpu, "convolve", &op, [plan.tiles(planes), THREADS])? };
        target.finish()
    };
    let correlate = || {
        let stencils = axes.each_ref().map(Stencil::forward);
        let most = planes.div_ceil(resident).min(shape.batch);
        let plan = Plan::new(stencils, most, |[rows, columns]| rows * columns);
        let (tiles, warps) = (plan.tiles(shape.batch), THREADS / WARP);
        let chunks = axes[1].kernel * axes[0].kernel.div_ceil(plan.variant().1);
        let rounds = chunks.div_ceil(warps);
        let jobs = chunks.div_ceil(rounds);
        let (teams, splits) = (
            warps / jobs,
            (4 * resident).div_ceil(shape.groups * rounds).min(tiles),
        );
        let partials = gpu.buffer(&[splits * teams, shape.groups * shape.taps()], DType::F32)?;
        let (x, dy) = x.zip(y).context("wgrad lacks an input")?;
        let op = FilterGradient {
            x,
            dy,
            partials: partials.address,
            batch: shape.batch,
            rows: Divisor::new(plan.sizes[0].min(axes[0].output)),
            channels: shape.groups as u32,
            splits: splits as u32,
            tiles: i32::try_from(tiles)
                .ok()
                .context("the input has too many tiles")? as u32,
            jobs: jobs as u32,
            teams: teams as u32,
        };
        let grid = [shape.groups * splits * rounds, teams * jobs * WARP];
        // SAFETY: both tensors have the shape's, and each team has a row of the partials.
        unsafe { plan.launch(&gpu, "correlate", &op, grid)? };
        gpu.totals(&partials, passes.weight.dims(), passes.wgrad_dtype)
    };
    Ok(PerPass {
        fprop: wanted.fprop.then(|| convolve(x, false)).transpose()?,
        dgrad: wanted.dgrad.then(|| convolve(y, true)).transpose()?,
        wgrad: wanted.wgrad.then(correlate).transpose()?,
    })
}
