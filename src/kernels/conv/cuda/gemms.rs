//! Launches the kernels of cuda/conv/implicit_gemm.cuh, whose structs these mirror.

use candle_core::{DType, Result, bail};

use super::Chunk;
use super::layouts::{self, Staging};
use super::operands::{Matrix, Planes, Sweep, TransposedFilter, Windows};
use crate::backend::cuda::{
    self, Address, Batch, Buffer, Divisor, Gemm, Instruction, Parameter, PtxModule, config,
    ptx_module,
};
use crate::kernels::conv::shape::ConvShape;

macro_rules! gemm_module {
    ($file:literal) => {
        ptx_module!($file, {
            "fprop_windows" => (Product<Matrix, Windows, ToPlanes>, Tiling),
            "fprop_planes" => (Product<Matrix, Planes, ToPlanes>, Tiling),
            "dgrad_windows" => (Product<TransposedFilter, Windows, ToPlanes>, Tiling),
            "dgrad_planes" => (Product<TransposedFilter, Planes, ToPlanes>, Tiling),
            "wgrad_windows" => (Product<Matrix, Windows, ToPartials>, Tiling),
            "wgrad_mixed" => (Product<Planes, Windows, ToPartials>, Tiling),
            "wgrad_planes" => (Product<Planes, Planes, ToPartials>, Tiling),
        })
    };
}

static FMA: PtxModule = gemm_module!("conv_fma");
static MMA: PtxModule = gemm_module!("conv_mma");
#[cfg(hopper)]
static WGMMA: PtxModule = gemm_module!("conv_wgmma");

const THREADS: usize = 256;
const TILE_COLUMNS: usize = 128;
/// What a tile takes of each line in one step along K.
const STEP_BYTES: usize = 128;

#[repr(C)]
struct Product<A, B, To>(A, B, To);

#[repr(C)]
struct Tiling {
    row_tiles: Divisor,
    column_tiles: Divisor,
    groups: Divisor,
    rows: u32,
    columns: u32,
    steps: u32,
    steps_per_split: u32,
}

#[repr(C)]
struct ToPlanes {
    data: Address,
    bias: Parameter,
    sample_stride: usize,
    row_stride: usize,
    plane: Divisor,
    rows_per_bias: Divisor,
    vector: u32,
}

#[repr(C)]
struct ToPartials {
    data: Address,
    accumulates: u32,
}

fn tile_rows(rows: usize) -> usize {
    // The smaller tile serves where the larger one would waste a quarter or more.
    match rows {
        ..=64 | 129..=192 => 64,
        _ => 128,
    }
}

impl Chunk<'_> {
    fn padded(&self, channels: usize) -> usize {
        channels.next_multiple_of(self.gpu.pack())
    }

    fn steps(&self, depth: usize) -> usize {
        (depth * self.gpu.dtype().size_in_bytes()).div_ceil(STEP_BYTES)
    }

    /// Multiplies `[rows, depth]` by `[depth, columns]` in each group.
    ///
    /// # Safety
    /// The `product` must be the kernel's, and describe live memory of that shape.
    unsafe fn multiply<A, B, To>(
        &self,
        kernel: &str,
        product: Product<A, B, To>,
        [rows, columns, depth]: [usize; 3],
        splits: usize,
    ) -> Result<()> {
        let (gpu, groups, height, steps) = (
            self.gpu,
            self.shape.groups,
            tile_rows(rows),
            self.steps(depth),
        );
        if columns.max(depth) > 1 << 30 {
            bail!("a convolution's GEMM of {rows} x {depth} by {depth} x {columns} is too large");
        }
        let (module, stages) = match Instruction::chosen(gpu)? {
            _ if gpu.dtype() == DType::F32 => (&FMA, 2),
            Instruction::Fma => (&FMA, 2),
            Instruction::Mma => (&MMA, 3),
            #[cfg(hopper)]
            Instruction::Wgmma => (&WGMMA, 3),
        };
        let (row_tiles, column_tiles) = (rows.div_ceil(height), columns.div_ceil(TILE_COLUMNS));
        let tiling = Tiling {
            row_tiles: Divisor::new(row_tiles),
            column_tiles: Divisor::new(column_tiles),
            groups: Divisor::new(groups),
            rows: rows as u32,
            columns: columns as u32,
            steps: steps as u32,
            steps_per_split: steps.div_ceil(splits) as u32,
        };
        let mut config = config(row_tiles * column_tiles * groups * splits, (THREADS, 1))?;
        config.shared_mem_bytes = (stages * (height + TILE_COLUMNS) * STEP_BYTES) as u32;
        // SAFETY: the caller vouches for the product.
        unsafe {
            gpu.launch(
                module,
                &format!("{kernel}_{height}"),
                config,
                (&product, &tiling),
            )
        }
    }

    /// Where a GEMM writes `[batch, groups * rows, plane]`, with planes `row_stride` apart.
    fn to_planes(
        &self,
        data: Address,
        [rows, plane, row_stride]: [usize; 3],
        rows_per_bias: usize,
    ) -> Result<ToPlanes> {
        Ok(ToPlanes {
            data,
            bias: self.gpu.optional_scalars(self.bias)?,
            sample_stride: self.shape.groups * rows * row_stride,
            row_stride,
            plane: Divisor::new(plane),
            rows_per_bias: Divisor::new(rows_per_bias),
            vector: self.gpu.vector(data, plane) as u32,
        })
    }

    fn x_windows(&self, shape: &ConvShape) -> Result<Windows> {
        let dims = [shape.batch, shape.groups, self.padded(shape.inputs)];
        Ok(Windows::new(
            self.x()?.padded()?,
            dims,
            shape.axes.each_ref().map(Sweep::forward),
        ))
    }

    fn x_planes(&self, shape: &ConvShape) -> Result<Option<Planes>> {
        let dims = [shape.batch, shape.groups, shape.inputs, shape.x_plane()];
        let data = self.x()?.planes().filter(|_| self.shape.is_pointwise());
        Ok(data.map(|data| Planes::new(data, dims)))
    }

    fn y_planes(&self, shape: &ConvShape) -> Result<Option<Planes>> {
        let dims = [shape.batch, shape.groups, shape.outputs, shape.y_plane()];
        Ok(self.y()?.planes().map(|data| Planes::new(data, dims)))
    }

    /// Whether cuBLAS has taken a pass from `source`. It is the faster on a 1 x 1 convolution of large
    /// planes, as a product for each sample, but cannot add a bias along the rows.
    ///
    /// # Safety
    /// `result` must have room for the pass's.
    unsafe fn by_cublas(&self, source: &Staging, is_dgrad: bool, result: Address) -> Result<bool> {
        const SMALLEST_PLANE: usize = 512;
        let (shape, plane) = (&self.shape, self.shape.x_plane());
        let suits = shape.is_pointwise() && shape.groups == 1 && self.bias.is_none();
        let Some(data) = source.planes().filter(|_| suits && plane >= SMALLEST_PLANE) else {
            return Ok(false);
        };
        let [rows, depth] = if is_dgrad {
            [shape.inputs, shape.outputs]
        } else {
            [shape.outputs, shape.inputs]
        };
        let filter = cuda::Matrix {
            data: self.filter.padded()?,
            stride: self.padded(shape.inputs),
            transposed: is_dgrad,
        };
        let planes = cuda::Matrix {
            data,
            stride: plane,
            transposed: false,
        };
        let gemm = Gemm::new(filter, planes, [rows, plane, depth]);
        let batch = Batch {
            count: shape.batch,
            strides: [0, depth * plane, rows * plane],
        };
        // SAFETY: the operands were made from the shape, and the caller vouches for `result`.
        unsafe {
            self.gpu
                .gemms(&gemm, Some(batch), (result, plane, self.gpu.dtype()))?
        };
        Ok(true)
    }

    /// # Safety
    /// `y` must have room for the chunk's.
    pub(super) unsafe fn fprop(&self, y: Address) -> Result<()> {
        // SAFETY: the caller vouches for `y`.
        if unsafe { self.by_cublas(self.x()?, false, y)? } {
            return Ok(());
        }
        let shape = self.shape.lowered();
        let (depth, plane) = (shape.taps() * self.padded(shape.inputs), shape.y_plane());
        let filter = Matrix {
            data: self.filter.padded()?,
            stride: depth,
            group_stride: shape.outputs * depth,
            rows: shape.outputs as u32,
            columns: depth as u32,
        };
        let to = self.to_planes(y, [shape.outputs, plane, plane], 1)?;
        let sizes = [shape.outputs, shape.batch * plane, depth];
        // SAFETY: the operands were made from the shape, and the caller vouches for `y`.
        unsafe {
            match self.x_planes(&shape)? {
                Some(x) => self.multiply("fprop_planes", Product(filter, x, to), sizes, 1),
                None => self.multiply(
                    "fprop_windows",
                    Product(filter, self.x_windows(&shape)?, to),
                    sizes,
                    1,
                ),
            }
        }
    }

    /// # Safety
    /// `x` must have room for the chunk's.
    pub(super) unsafe fn dgrad(&self, x: Address) -> Result<()> {
        // SAFETY: the caller vouches for `x`.
        if unsafe { self.by_cublas(self.y()?, true, x)? } {
            return Ok(());
        }
        let (gpu, shape) = (self.gpu, self.shape.lowered());
        let [down, across] = shape.axes.each_ref().map(Sweep::phases);
        let counts = [down[0].windows, across[0].windows];
        // The GEMM of patches makes all their phases at once, since each tap is one.
        let taps_per_input = shape.inputs / self.shape.inputs;
        let phases = match self.shape.is_of_patches() {
            true => self.shape.axes.map(|axis| axis.kernel),
            false => [down.len(), across.len()],
        };
        let is_direct = phases == [1, 1] && counts == self.shape.axes.map(|axis| axis.input);
        let dims = [
            shape.batch * shape.groups * self.shape.inputs,
            phases[0],
            phases[1],
            counts[0],
            counts[1],
        ];
        let scratch = gpu.buffer_when(!is_direct, &dims, gpu.dtype())?;
        let first = scratch.as_ref().map_or(x, |scratch| scratch.address);

        let (plane, inputs, outputs) = (
            counts[0] * counts[1],
            self.padded(shape.inputs),
            self.padded(shape.outputs),
        );
        let (stride, width) = (shape.taps() * inputs, shape.axes[1].kernel);
        let row_stride = down.len() * across.len() * plane;
        let sweeps = down
            .iter()
            .flat_map(|down| across.iter().map(move |across| [*down, *across]));
        for (phase, sweeps @ [down, across]) in sweeps.enumerate() {
            let (taps, first_tap) = (
                down.taps * across.taps,
                down.first_tap * width + across.first_tap,
            );
            let filter = TransposedFilter {
                data: gpu.advance(self.filter.padded()?, first_tap * inputs),
                stride,
                group_stride: shape.outputs * stride,
                padded_outputs: Divisor::new(outputs),
                taps_across: Divisor::new(across.taps),
                outputs: shape.outputs as u32,
                taps: taps as u32,
                columns: inputs as u32,
                tap_steps: [(down.tap_step * width) as u32, across.tap_step as u32],
            };
            let data = gpu.advance(first, phase * plane);
            let to = self.to_planes(data, [shape.inputs, plane, row_stride], taps_per_input)?;
            let sizes = [shape.inputs, shape.batch * plane, taps * outputs];
            // SAFETY: the operands and the scratch were made from the shape, and the caller vouches
            // for `x`.
            unsafe {
                match self.y_planes(&shape)?.filter(|_| shape.is_pointwise()) {
                    Some(y) => self.multiply("dgrad_planes", Product(filter, y, to), sizes, 1)?,
                    None => {
                        let y = Windows::new(
                            self.y()?.padded()?,
                            [shape.batch, shape.groups, outputs],
                            sweeps,
                        );
                        self.multiply("dgrad_windows", Product(filter, y, to), sizes, 1)?;
                    }
                }
            }
        }
        // SAFETY: the caller vouches for `x`.
        scratch.map_or(Ok(()), |scratch| unsafe {
            layouts::interleave_phases(gpu, &self.shape, &scratch, self.bias, x)
        })
    }

    /// Adds the chunk's share to the f32 `partials`, which have a channels-last filter for each split
    /// of K. The first chunk makes them.
    pub(super) fn wgrad(&self, partials: &mut Option<Buffer>) -> Result<()> {
        const FEWEST_STEPS: usize = 4;
        let (gpu, shape) = (self.gpu, self.shape.lowered());
        let sizes @ [rows, columns, depth] = [
            shape.outputs,
            shape.taps() * self.padded(shape.inputs),
            shape.batch * shape.y_plane(),
        ];
        let accumulates = partials.is_some();
        let partials = match partials {
            Some(partials) => partials,
            None => {
                let (height, count) = (tile_rows(rows), shape.groups * rows * columns);
                if i32::try_from(count).is_err() {
                    bail!("a convolution's padded weight of {count} elements is too large");
                }
                let tiles = rows.div_ceil(height) * columns.div_ceil(TILE_COLUMNS) * shape.groups;
                let resident = gpu.sm_count()? * if height == 64 { 3 } else { 2 };
                let steps = self.steps(depth);
                let splits =
                    steps.div_ceil(steps.div_ceil((resident / tiles).max(1)).max(FEWEST_STEPS));
                partials.insert(gpu.buffer(&[splits, count], DType::F32)?)
            }
        };
        let to = ToPartials {
            data: partials.address,
            accumulates: accumulates.into(),
        };
        let splits = partials.dims()[0];
        // SAFETY: the operands and the partials were made from the shape.
        unsafe {
            match (self.y_planes(&shape)?, self.x_planes(&shape)?) {
                (Some(y), Some(x)) => {
                    self.multiply("wgrad_planes", Product(y, x, to), sizes, splits)
                }
                (Some(y), None) => self.multiply(
                    "wgrad_mixed",
                    Product(y, self.x_windows(&shape)?, to),
                    sizes,
                    splits,
                ),
                (None, _) => {
                    let outputs = self.padded(rows);
                    let y = Matrix {
                        data: self.y()?.padded()?,
                        stride: shape.groups * outputs,
                        group_stride: outputs,
                        rows: depth as u32,
                        columns: outputs as u32,
                    };
                    self.multiply(
                        "wgrad_windows",
                        Product(y, self.x_windows(&shape)?, to),
                        sizes,
                        splits,
                    )
                }
            }
        }
    }
}
