//! Launches the kernels of cuda/conv/conv_layouts.cu, whose structs these mirror.

use std::cell::RefCell;

use candle_core::{Result, Tensor, bail};

use crate::backend::cuda::{
    Address, Buffer, Divisor, Gpu, Parameter, PtxModule, config, ptx_module,
};
use crate::kernels::conv::shape::{Axis, ConvShape};

static MODULE: PtxModule = ptx_module!("conv_layouts", {
    "to_channels_last" => (Patches, ChannelsLast),
    "to_planes" => (Address, ChannelsLast),
    "interleave_phases" => (Phases, Interleaved),
    "filter_partials" => (FilterPartials, Parameter),
});

const THREADS: usize = 256;

#[repr(C)]
struct ChannelsLast {
    data: Address,
    plane: Divisor,
    column_tiles: Divisor,
    rows: u32,
    columns: u32,
    across_bits: u32,
}

impl ChannelsLast {
    /// Runs `kernel` with a block for each tile.
    ///
    /// # Safety
    /// `data` must hold `[batch * plane, columns]`, and `other` describe the same elements.
    unsafe fn launch<Other>(
        gpu: &Gpu,
        (kernel, other): (&str, &Other),
        data: Address,
        [batch, plane, columns]: [usize; 3],
    ) -> Result<()> {
        const TILE_PACKS: usize = 512;
        let (rows, packs) = (batch * plane, columns.div_ceil(gpu.pack()));
        if i32::try_from(packs * gpu.pack() + TILE_PACKS).is_err() {
            bail!("a convolution cannot take {columns} channels on a GPU");
        }
        let across = packs.next_power_of_two().min(8);
        let matrix = Self {
            data,
            plane: Divisor::new(plane),
            column_tiles: Divisor::new(packs.div_ceil(across)),
            rows: rows as u32,
            columns: columns as u32,
            across_bits: across.trailing_zeros(),
        };
        let blocks = rows.div_ceil(TILE_PACKS / across) * packs.div_ceil(across);
        // SAFETY: the caller vouches for both sides.
        unsafe {
            gpu.launch(
                &MODULE,
                kernel,
                config(blocks, (THREADS, 1))?,
                (other, &matrix),
            )
        }
    }
}

#[repr(C)]
struct Patches {
    data: Address,
    strides: [usize; 4],
    patch_strides: [usize; 2],
    width: Divisor,
    padded_group: Divisor,
    taps: Divisor,
    taps_across: Divisor,
    group_columns: u32,
    group_channels: u32,
}

/// A tensor, with the channels-last copies that passes have asked for.
pub(super) struct Staging<'a> {
    gpu: &'a Gpu<'a>,
    /// `[batch, channels, height, width]`.
    tensor: Tensor,
    address: Address,
    groups: usize,
    /// What a row of a copy holds: a pixel, or a patch.
    patches: [Axis; 2],
    /// Each with the columns of a group.
    copies: RefCell<Vec<(usize, Buffer)>>,
}

impl<'a> Staging<'a> {
    pub fn new(
        gpu: &'a Gpu,
        tensor: &Tensor,
        groups: usize,
        patches: Option<[Axis; 2]>,
    ) -> Result<Self> {
        let tensor = match tensor.rank() {
            3 => tensor.unsqueeze(2)?,
            _ => tensor.clone(),
        };
        Ok(Self {
            gpu,
            address: gpu.address(&tensor)?,
            groups,
            patches: patches.unwrap_or([2, 3].map(|axis| Axis::pointwise(tensor.dims()[axis]))),
            tensor,
            copies: RefCell::default(),
        })
    }

    /// Where the tensor is, if it is contiguous and its rows of `width` are whole packs.
    fn in_packs(&self, width: usize) -> Option<Address> {
        let is_packed = self.gpu.vector(self.address, width) == self.gpu.pack();
        (is_packed && self.tensor.is_contiguous()).then_some(self.address)
    }

    /// The tensor itself, if a GEMM can take its planes as they are.
    pub fn planes(&self) -> Option<Address> {
        let [height, width] = self.patches.map(|axis| axis.input);
        let has_pixels = self.patches == [height, width].map(Axis::pointwise);
        self.in_packs(height * width).filter(|_| has_pixels)
    }

    /// A matrix with a row for each patch, whose groups are padded with zeros to whole packs.
    pub fn padded(&self) -> Result<Address> {
        self.channels_last(self.gpu.pack())
    }

    /// The same, with groups padded to a `multiple` of columns.
    pub fn channels_last(&self, multiple: usize) -> Result<Address> {
        let (_, channels, height, width) = self.tensor.dims4()?;
        let taps = self.patches[0].kernel * self.patches[1].kernel;
        let padded_group = (channels / self.groups * taps).next_multiple_of(multiple);
        let is_as_stored = height * width == 1 && padded_group * self.groups == channels;
        if let Some(address) = self.in_packs(0).filter(|_| is_as_stored) {
            return Ok(address);
        }
        let mut copies = self.copies.borrow_mut();
        if let Some((_, copy)) = copies.iter().find(|(columns, _)| *columns == padded_group) {
            return Ok(copy.address);
        }
        let copy = self.copy(padded_group)?;
        let address = copy.address;
        copies.push((padded_group, copy));
        Ok(address)
    }

    /// A new `[batch, patches, groups * padded_group]` copy.
    pub fn copy(&self, padded_group: usize) -> Result<Buffer> {
        let (gpu, [down, across], strides) = (self.gpu, self.patches, self.tensor.stride());
        let (batch, channels, ..) = self.tensor.dims4()?;
        let (group_channels, taps) = (channels / self.groups, down.kernel * across.kernel);
        let dims = [
            batch,
            down.output * across.output,
            self.groups * padded_group,
        ];
        let copy = gpu.buffer(&dims, gpu.dtype())?;
        let patches = Patches {
            data: self.address,
            strides: std::array::from_fn(|axis| strides[axis]),
            patch_strides: [strides[2] * down.stride, strides[3] * across.stride],
            width: Divisor::new(across.output),
            padded_group: Divisor::new(padded_group),
            taps: Divisor::new(taps),
            taps_across: Divisor::new(across.kernel),
            group_columns: (group_channels * taps) as u32,
            group_channels: group_channels as u32,
        };
        // SAFETY: the patches lie inside the tensor, and the copy was sized from them.
        unsafe { ChannelsLast::launch(gpu, ("to_channels_last", &patches), copy.address, dims)? };
        Ok(copy)
    }
}

/// Transposes a `[batch, plane, channels]` buffer.
///
/// # Safety
/// `to` must have room for its elements.
#[cfg(feature = "cudnn")]
pub(super) unsafe fn to_planes(gpu: &Gpu, from: &Buffer, to: Address) -> Result<()> {
    let dims = std::array::from_fn(|axis| from.dims()[axis]);
    // SAFETY: the caller vouches for `to`.
    unsafe { ChannelsLast::launch(gpu, ("to_planes", &to), from.address, dims) }
}

#[repr(C)]
struct PhaseAxis {
    size: Divisor,
    stride: Divisor,
    phases: u32,
    count: u32,
}

#[repr(C)]
struct Phases {
    data: Address,
    bias: Parameter,
    channels: Divisor,
    axes: [PhaseAxis; 2],
}

#[repr(C)]
struct Interleaved {
    data: Address,
    count: u32,
    first_channel: u32,
    vector: u32,
}

/// Makes `x` from `phases`, which is `[planes, phases down, phases across, count down, count across]`.
/// What it lacks is the bias.
///
/// # Safety
/// `x` must have room for the shape's.
pub(super) unsafe fn interleave_phases(
    gpu: &Gpu,
    shape: &ConvShape,
    phases: &Buffer,
    bias: Option<&Tensor>,
    x: Address,
) -> Result<()> {
    let (dims, channels, plane) = (phases.dims(), shape.groups * shape.inputs, shape.x_plane());
    // The kernel counts in 32 bits.
    let step = (1 << 30) / plane;
    for first in (0..dims[0]).step_by(step) {
        let from = Phases {
            data: gpu.advance(phases.address, first * dims[1..].iter().product::<usize>()),
            bias: gpu.optional_scalars(bias)?,
            channels: Divisor::new(channels),
            axes: [0, 1].map(|i| PhaseAxis {
                size: Divisor::new(shape.axes[i].input),
                stride: Divisor::new(shape.axes[i].stride),
                phases: dims[1 + i] as u32,
                count: dims[3 + i] as u32,
            }),
        };
        let (data, count) = (
            gpu.advance(x, first * plane),
            step.min(dims[0] - first) * plane,
        );
        let to = Interleaved {
            data,
            count: count as u32,
            first_channel: (first % channels) as u32,
            vector: gpu.vector(data, shape.axes[1].input) as u32,
        };
        let config = config(count.div_ceil(THREADS * gpu.pack()), (THREADS, 1))?;
        // SAFETY: the caller vouches for `x`, and the phases are as their buffer's shape says.
        unsafe { gpu.launch(&MODULE, "interleave_phases", config, (&from, &to))? };
    }
    Ok(())
}

#[repr(C)]
struct FilterPartials {
    sums: Parameter,
    count: usize,
    inputs: Divisor,
    padded_inputs: Divisor,
    taps: Divisor,
    splits: u32,
}

impl FilterPartials {
    /// `sums` has whole channels-last filters, whose inputs are padded to a `multiple`.
    fn new(shape: &ConvShape, sums: &Buffer, multiple: usize) -> Self {
        let padded_inputs = shape.inputs.next_multiple_of(multiple);
        let count = shape.groups * shape.outputs * shape.taps() * padded_inputs;
        Self {
            sums: Parameter::to_buffer(Some(sums)),
            count,
            inputs: Divisor::new(shape.inputs),
            padded_inputs: Divisor::new(padded_inputs),
            taps: Divisor::new(shape.taps()),
            splits: (sums.dims().iter().product::<usize>() / count) as u32,
        }
    }

    /// # Safety
    /// `gradient` must have room for the weight.
    unsafe fn gather(&self, gpu: &Gpu, gradient: &Parameter) -> Result<()> {
        let config = config(self.count.div_ceil(4 * THREADS), (THREADS, 1))?;
        // SAFETY: the caller vouches for the gradient.
        unsafe { gpu.launch(&MODULE, "gather_filter_partials", config, (self, gradient)) }
    }
}

/// Adds up a split-K wgrad's `partials` into the weight's `gradient`.
///
/// # Safety
/// `gradient` must have the weight's shape.
pub(super) unsafe fn sum_filter_partials(
    gpu: &Gpu,
    shape: &ConvShape,
    partials: &Buffer,
    gradient: &Buffer,
) -> Result<()> {
    const SPLITS_PER_THREAD: usize = 4;
    let (partials, gradient) = (
        FilterPartials::new(shape, partials, gpu.pack()),
        Parameter::to_buffer(Some(gradient)),
    );
    let splits = partials.splits as usize;
    let down = splits
        .div_ceil(SPLITS_PER_THREAD)
        .next_power_of_two()
        .min(32);
    let config = config(
        (partials.count / 4).div_ceil(THREADS / down),
        (THREADS / down, down),
    )?;
    // SAFETY: the caller vouches for the gradient.
    unsafe {
        match shape.taps() > 1 && splits <= 2 * SPLITS_PER_THREAD {
            true => partials.gather(gpu, &gradient),
            false => gpu.launch(
                &MODULE,
                "sum_filter_partials",
                config,
                (&partials, &gradient),
            ),
        }
    }
}

/// Turns a channels-last filter without padding into a weight of its dtype.
///
/// # Safety
/// `to` must have room for it.
#[cfg(feature = "cudnn")]
pub(super) unsafe fn gather_filter(
    gpu: &Gpu,
    shape: &ConvShape,
    filter: &Buffer,
    to: Address,
) -> Result<()> {
    // SAFETY: the caller vouches for `to`.
    unsafe { FilterPartials::new(shape, filter, 1).gather(gpu, &Parameter::at(to, filter.dtype())) }
}
