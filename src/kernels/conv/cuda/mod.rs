//! The GPU's convolutions: stencils for depthwise ones, and GEMMs or cuDNN for all others.

mod bias;
#[cfg(feature = "cudnn")]
mod cudnn;
mod depthwise;
mod gemms;
mod layouts;
mod operands;

use std::ops::Range;

use candle_core::{Context, Result, Tensor};

use super::shape::{Axis, ConvShape, Passes, PerPass};
use super::stencil;
use crate::backend::cuda::{Buffer, Gpu};
use crate::backend::output::Output;
pub(super) use bias::bias_gradient;
use layouts::Staging;

/// A larger batch is taken in chunks, so that its channels-last copies stay within this.
const MOST_STAGED_BYTES: usize = 256 << 20;

impl ConvShape {
    /// Whether no two windows overlap and none has padding, as in a 1 x 1 convolution or a ViT's
    /// patch embedding. Its im2col matrix is then no larger than `x`.
    fn is_of_patches(&self) -> bool {
        let is_apart =
            |axis: &Axis| axis.padding == 0 && axis.dilation == 1 && axis.kernel <= axis.stride;
        self.axes.iter().all(is_apart)
    }

    /// What the GEMMs see: a convolution of patches is a pointwise one on their elements.
    fn lowered(&self) -> Self {
        if !self.is_of_patches() {
            return *self;
        }
        Self {
            inputs: self.inputs * self.taps(),
            axes: self.axes.map(|axis| Axis::pointwise(axis.output)),
            ..*self
        }
    }
}

/// Some samples of a call.
struct Chunk<'a> {
    gpu: &'a Gpu<'a>,
    /// With the chunk's batch.
    shape: ConvShape,
    x: Option<Staging<'a>>,
    y: Option<Staging<'a>>,
    filter: &'a Staging<'a>,
    bias: Option<&'a Tensor>,
}

impl<'a> Chunk<'a> {
    fn new(
        gpu: &'a Gpu,
        passes: &'a Passes,
        filter: &'a Staging,
        samples: &Range<usize>,
    ) -> Result<Self> {
        let shape = ConvShape {
            batch: samples.len(),
            ..passes.shape
        };
        let stage = |tensor: &Option<Tensor>, patches: Option<[Axis; 2]>| {
            let part = tensor
                .as_ref()
                .map(|t| t.narrow(0, samples.start, samples.len()));
            part.map(|part| Staging::new(gpu, &part?, shape.groups, patches))
                .transpose()
        };
        Ok(Self {
            gpu,
            shape,
            x: stage(&passes.x, shape.is_of_patches().then_some(shape.axes))?,
            y: stage(&passes.y, None)?,
            filter,
            bias: passes.bias.as_ref(),
        })
    }

    fn x(&self) -> Result<&Staging<'a>> {
        self.x.as_ref().context("a pass lacks x")
    }

    fn y(&self) -> Result<&Staging<'a>> {
        self.y.as_ref().context("a pass lacks y")
    }
}

pub(super) fn run(passes: &Passes) -> Result<PerPass<Option<Output>>> {
    let (shape, weight, wanted) = (&passes.shape, &passes.weight, passes.wanted);
    if stencil::suits(shape) {
        return depthwise::run(passes);
    }
    let (gpu, lowered) = (Gpu::of(weight)?, shape.lowered());
    let y = gpu.buffer_when(wanted.fprop, &shape.y_dims(), gpu.dtype())?;
    let x = gpu.buffer_when(wanted.dgrad, &shape.x_dims(), gpu.dtype())?;
    let dweight = gpu.buffer_when(wanted.wgrad, weight.dims(), passes.wgrad_dtype)?;
    let filter = match shape.is_of_patches() {
        true => weight.reshape((weight.dims()[0], lowered.inputs, 1))?,
        false => weight.clone(),
    };
    let filter = Staging::new(&gpu, &filter, 1, None)?;

    let [x_sample, y_sample] = [
        (shape.inputs, shape.x_plane()),
        (shape.outputs, shape.y_plane()),
    ]
    .map(|(channels, plane)| shape.groups * channels * plane);
    let padded = |channels: usize| shape.groups * channels.next_multiple_of(gpu.pack());
    let staged = x_sample.max(padded(lowered.inputs) * lowered.x_plane())
        + padded(shape.outputs) * shape.y_plane();
    let most = (MOST_STAGED_BYTES / gpu.dtype().size_in_bytes() / staged).max(1);
    let step = shape.batch.div_ceil(shape.batch.div_ceil(most));
    let mut partials = None;
    for first in (0..shape.batch).step_by(step) {
        let chunk = Chunk::new(
            &gpu,
            passes,
            &filter,
            &(first..shape.batch.min(first + step)),
        )?;
        #[cfg_attr(not(feature = "cudnn"), expect(unused_mut))]
        let mut results = PerPass {
            fprop: y.as_ref().map(|y| gpu.advance(y.address, first * y_sample)),
            dgrad: x.as_ref().map(|x| gpu.advance(x.address, first * x_sample)),
            wgrad: dweight.as_ref().map(|dweight| dweight.address),
        };
        // SAFETY: each result has the chunk's samples from its address on.
        unsafe {
            // cuDNN's wgrad has the activations' dtype, in which no later chunk could be added.
            #[cfg(feature = "cudnn")]
            chunk.offer_to_cudnn(
                &mut results,
                step == shape.batch && passes.wgrad_dtype == gpu.dtype(),
            )?;
            results.fprop.map_or(Ok(()), |y| chunk.fprop(y))?;
            results.dgrad.map_or(Ok(()), |x| chunk.dgrad(x))?;
        }
        if results.wgrad.is_some() {
            chunk.wgrad(&mut partials)?;
        }
    }
    if let Some((partials, dweight)) = partials.as_ref().zip(dweight.as_ref()) {
        // SAFETY: it has the weight's shape.
        unsafe { layouts::sum_filter_partials(&gpu, &lowered, partials, dweight)? };
    }
    Ok(PerPass {
        fprop: Buffer::finish_optional(y)?,
        dgrad: Buffer::finish_optional(x)?,
        wgrad: Buffer::finish_optional(dweight)?,
    })
}
