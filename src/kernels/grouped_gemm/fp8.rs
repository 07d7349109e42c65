//! A grouped layer's three products in FP8. All groups share each operand's scale.

use candle_core::{Result, Tensor};

use super::Groups;
use super::call::{GroupedGemm, Results};
use crate::autograd::autocast::Fp8Options;
use crate::kernels::fp8::operands::{Fp8Operands, enabled};
use crate::kernels::fp8::{Factor, Quantised, Request, RowGroups};

/// `options`, if they apply to the rows `x` and to so many matrices of `[outputs, inputs]`. Each matrix
/// must be converted, so it is the mean rows of a group that count.
pub(crate) fn applying(
    options: Option<Fp8Options>,
    x: &Tensor,
    [groups, outputs, inputs]: [usize; 3],
) -> Result<Option<Fp8Options>> {
    let Some(options) = enabled(options, x)? else {
        return Ok(None);
    };
    // The padded rows, and the lines of the transposed weights, must fit the kernel's 32 bits.
    let fits = x.dim(0)?.max(groups * outputs) < 1 << 30;
    let applies = options.applies(x.dim(0)?.div_ceil(groups.max(1)), inputs, outputs);
    Ok((applies && fits && (x.device().is_cpu() || gpu_has_kernel(x)?)).then_some(options))
}

/// cuBLASLt would need the groups' ends on the host.
fn gpu_has_kernel(_x: &Tensor) -> Result<bool> {
    #[cfg(hopper)]
    {
        use crate::backend::cuda::{Gpu, Instruction};
        Ok(Instruction::chosen(&Gpu::of(_x)?)? == Instruction::Wgmma)
    }
    #[cfg(not(hopper))]
    Ok(false)
}

/// The rows `x` for the forward product.
pub(crate) fn quantise_rows(x: &Tensor, groups: &RowGroups) -> Result<Quantised> {
    let request = Request {
        groups: Some(groups.clone()),
        ..Request::e4m3(true, false)
    };
    Quantised::new(std::slice::from_ref(x), request)
}

impl GroupedGemm<'_> {
    /// [`Self::run`] on `operands`, which were made of this call's own, if there are any. It must have no
    /// bias gradient then.
    pub(crate) fn run_on(self, operands: Option<&Fp8Operands>) -> Result<Results> {
        match operands {
            Some(operands) => operands.product(self.layout, self.b.tensors(), |factors| {
                self.run_in_fp8(factors)
            }),
            None => self.run(),
        }
    }

    fn run_in_fp8(self, [a, b]: [Factor; 2]) -> Result<Results> {
        #[cfg(hopper)]
        if self.first().device().is_cuda() {
            return super::cuda::Launch::in_fp8(self, [a, b])?.run();
        }
        let (a, mut b) = (a.values()?, b.values()?);
        if !self.is_grouped_along_k() {
            b = b.reshape((self.groups, (), b.dim(1)?))?;
        }
        let (a, b) = (Groups::Packed(&a), Groups::Packed(&b));
        GroupedGemm { a, b, ..self }.run()
    }
}
