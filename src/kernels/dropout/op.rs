//! Dropout. It is its own backward: the same key, or mask, applied to the incoming gradient.

use candle_core::{Context, DType, Result, Tensor};

use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use crate::autograd::dispatch::{kernel_device, lacks_kernel, run_kernel};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::operator::Operator;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;
use crate::backend::rng::RandomKey;

/// A checked probability of dropping.
#[derive(Clone, Copy)]
pub(super) struct Rate(f32);

/// What decides which elements are kept.
#[derive(Clone, Copy)]
pub(super) enum Choice<'a> {
    Key(RandomKey),
    /// A key, whose mask is returned too.
    Recorded(RandomKey),
    Mask(&'a Tensor),
}

impl Rate {
    pub fn new(x_name: &'static str, x: &Tensor, p: f32) -> Result<Self> {
        let check = Check::float("dropout", x_name, x)?;
        if !(0.0..=1.0).contains(&p) {
            return check.fail("p", "be between 0 and 1", p);
        }
        Ok(Self(p))
    }

    /// The least random word that keeps its element, unless all are dropped.
    pub(super) fn least_kept(self) -> u32 {
        (f64::from(self.0) * 2f64.powi(32)).round() as u32
    }

    pub(super) fn scale(self) -> f64 {
        (1.0 - f64::from(self.0)).recip()
    }

    /// The forward pass, in the graph.
    pub fn apply(self, x: &Tensor, key: RandomKey) -> Result<Tensor> {
        if self.0 == 0.0 {
            return Ok(x.clone());
        }
        DropoutOp {
            rate: self,
            key,
            x: x.clone(),
        }
        .apply()
    }

    /// The same, with the mask. The node keeps only the key.
    pub fn apply_with_mask(self, x: &Tensor, key: RandomKey) -> Result<(Tensor, Tensor)> {
        let mut op = DropoutOp {
            rate: self,
            key,
            x: x.clone(),
        };
        let (y, mask) = if self.0 == 0.0 {
            (x.clone(), self.uniform_mask(x, true)?)
        } else if op.takes_reference() {
            let (y, mask) = self.reference(x, Choice::Recorded(key))?;
            (detach_under_no_grad(y), mask)
        } else {
            let (y, mask) = self.launch(x, Choice::Recorded(key))?;
            (op.attach(y, ())?, mask)
        };
        Ok((y, mask.context("no mask was recorded")?))
    }

    pub fn backward(self, dy: &Tensor, choice: Choice) -> Result<Tensor> {
        if let Choice::Mask(mask) = choice {
            Check::any("dropout", "dy", dy).tensor(
                "mask",
                Some(mask),
                dy.dims(),
                [DType::U8; 2],
            )?;
        } else if self.0 == 0.0 {
            return Ok(dy.detach());
        }
        if lacks_kernel(dy) {
            return Ok(self.reference(&dy.detach(), choice)?.0);
        }
        Ok(self.launch(dy, choice)?.0.into_tensor())
    }

    /// The mask where `p` is 0 or 1.
    fn uniform_mask(self, x: &Tensor, recorded: bool) -> Result<Option<Tensor>> {
        let fill = if self.0 == 0.0 && x.elem_count() > 0 {
            Tensor::ones
        } else {
            Tensor::zeros
        };
        recorded
            .then(|| fill(x.shape(), DType::U8, x.device()))
            .transpose()
    }

    fn launch(self, x: &Tensor, choice: Choice) -> Result<(Output, Option<Tensor>)> {
        if self.0 == 1.0 || x.elem_count() == 0 {
            let recorded = matches!(choice, Choice::Recorded(_));
            return Ok((Output::zeros_like(x)?, self.uniform_mask(x, recorded)?));
        }
        let (y, mask) = run_kernel!(x, dropout(self, x, choice))?;
        Ok((y, mask.map(Output::into_tensor)))
    }

    /// The reference, in plain candle ops, but for the mask: only the kernels can draw one.
    fn reference(self, x: &Tensor, choice: Choice) -> Result<(Tensor, Option<Tensor>)> {
        let mask = match choice {
            Choice::Mask(mask) => mask.detach().ne(0u8)?,
            Choice::Key(key) | Choice::Recorded(key) => {
                let stand_in = Tensor::zeros(x.shape(), DType::F16, kernel_device(x))?;
                let mask = self.launch(&stand_in, Choice::Recorded(key))?.1;
                mask.context("no mask was recorded")?
                    .to_device(x.device())?
            }
        };
        let y = if self.0 == 1.0 {
            mask.zeros_like()?.where_cond(x, &x.zeros_like()?)?
        } else {
            let dtype = compute_dtype(x.dtype());
            (x.to_dtype(dtype)? * (mask.to_dtype(dtype)? * self.scale())?)?.to_dtype(x.dtype())?
        };
        Ok((y, matches!(choice, Choice::Recorded(_)).then_some(mask)))
    }
}

#[derive(Clone)]
struct DropoutOp {
    rate: Rate,
    key: RandomKey,
    x: Tensor,
}

impl Operator<1> for DropoutOp {
    type PerInput<T> = [T; 1];
    type Saved = ();

    fn name(&self) -> &'static str {
        "dropout"
    }

    fn inputs(&mut self) -> [Option<&mut Tensor>; 1] {
        [Some(&mut self.x)]
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        Ok((self.rate.reference(&self.x, Choice::Key(self.key))?.0, ()))
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        Ok((self.rate.launch(&self.x, Choice::Key(self.key))?.0, ()))
    }

    fn unread_inputs(&self, _: [bool; 1]) -> [bool; 1] {
        [true]
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        _: &(),
        _: [bool; 1],
    ) -> Result<[Option<Tensor>; 1]> {
        Ok([Some(self.rate.backward(dy, Choice::Key(self.key))?)])
    }
}
