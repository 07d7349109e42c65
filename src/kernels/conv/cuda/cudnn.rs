//! A pass by cuDNN, on the channels-last copies that its tensor-core kernels want.

use candle_core::{DType, Result};

use super::Chunk;
use super::layouts::{Staging, gather_filter, to_planes};
use crate::backend::cuda::Address;
use crate::backend::cuda::cudnn::{Convolution, Pass};
use crate::kernels::conv::shape::PerPass;

impl Chunk<'_> {
    /// Runs the passes that cuDNN takes, and removes those from `results`.
    ///
    /// # Safety
    /// Each result must have room for its pass's.
    pub(super) unsafe fn offer_to_cudnn(
        &self,
        results: &mut PerPass<Option<Address>>,
        offers_wgrad: bool,
    ) -> Result<()> {
        let PerPass {
            fprop,
            dgrad,
            wgrad,
        } = results;
        let passes = [
            (Pass::Fprop, fprop),
            (Pass::Dgrad, dgrad),
            (Pass::Wgrad, wgrad),
        ];
        for (pass, result) in passes.into_iter().take(2 + usize::from(offers_wgrad)) {
            let Some(address) = *result else { continue };
            // SAFETY: the caller vouches for the result.
            if unsafe { self.by_cudnn(pass, address)? } {
                *result = None;
            }
        }
        Ok(())
    }

    /// Whether cuDNN has taken the `pass`. Convolutions of patches are plain GEMMs, and are not its.
    ///
    /// # Safety
    /// `result` must have room for the pass's.
    unsafe fn by_cudnn(&self, pass: Pass, result: Address) -> Result<bool> {
        let (gpu, shape, [down, across]) = (self.gpu, &self.shape, self.shape.axes);
        // Output padding of a stride or more gives a shape that cuDNN refuses.
        let is_usual = (shape.axes.iter()).all(|axis| {
            (axis.input + 2 * axis.padding - axis.reach()) / axis.stride + 1 == axis.output
        });
        let suits = match shape.groups {
            // It would pad ragged channels, such as an image's three, in slow copies of its own.
            1 => (shape.inputs | shape.outputs).is_multiple_of(gpu.pack()),
            // Its grouped kernels round their sums before they add to the bias.
            _ => self.bias.is_none() || gpu.dtype() == DType::F32,
        };
        if shape.is_of_patches() || !is_usual || !suits {
            return Ok(false);
        }
        let shapes = [
            [
                shape.batch,
                shape.groups * shape.inputs,
                down.input,
                across.input,
            ],
            [
                shape.groups * shape.outputs,
                shape.inputs,
                down.kernel,
                across.kernel,
            ],
            [
                shape.batch,
                shape.groups * shape.outputs,
                down.output,
                across.output,
            ],
        ];
        let convolution = Convolution {
            pass,
            shapes,
            padding: [down.padding, across.padding],
            stride: [down.stride, across.stride],
            dilation: [down.dilation, across.dilation],
            accumulates: self.bias.is_some(),
        };
        let Some(plan) = gpu.plan_convolution(convolution)? else {
            return Ok(false);
        };
        let [batch, channels, height, width] = match pass {
            Pass::Dgrad => shapes[0],
            Pass::Wgrad => shapes[1],
            Pass::Fprop => shapes[2],
        };
        // The sums start as the bias, so that they are rounded once.
        let sums = match self.bias {
            Some(bias) => {
                let bias = bias
                    .reshape((1, channels, 1, 1))?
                    .broadcast_as((batch, channels, height, width))?;
                Staging::new(gpu, &bias, 1, None)?.copy(channels)?
            }
            None => gpu.buffer(&[batch, height * width, channels], gpu.dtype())?,
        };
        let staged = |tensor: &Staging| tensor.channels_last(1);
        let tensors = match pass {
            Pass::Fprop => [staged(self.x()?)?, staged(self.filter)?, sums.address],
            Pass::Dgrad => [sums.address, staged(self.filter)?, staged(self.y()?)?],
            Pass::Wgrad => [staged(self.x()?)?, sums.address, staged(self.y()?)?],
        };
        // SAFETY: all three are channels-last tensors of the plan's shapes, and the caller vouches
        // for `result`.
        unsafe {
            gpu.convolve(&plan, tensors)?;
            match pass {
                Pass::Wgrad => gather_filter(gpu, shape, &sums, result)?,
                _ => to_planes(gpu, &sums, result)?,
            }
        }
        Ok(true)
    }
}
