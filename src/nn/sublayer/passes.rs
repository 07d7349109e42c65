//! What all sublayers share: `x + kind(norm(x))`, perhaps with a second norm before the sum.
//!
//! The backward pass recomputes the normed input. On a GPU the kernel of the norm's own gradient does
//! that, since it has the input at hand.

use std::sync::Arc;

use candle_core::{Context, D, Module, Result, Tensor};

use super::kind::{Backward, Call, SublayerKind, Wanted};
use super::projection::Projection;
use crate::autograd::leaf_grads::add;
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::carries_gradient;
use crate::autograd::operator::{AffineInputs, Operator};
use crate::backend::check::{Check, check_eps, fail};
use crate::backend::fp8::FusedAmax;
use crate::backend::output::Output;
use crate::kernels::fp8::operands::input_amax;
use crate::kernels::linear::gemms;
use crate::kernels::norm::op::{Norm, NormOp};
use crate::nn::layer_norm::RmsNorm;

#[derive(Clone, Debug)]
pub(super) struct Sublayer<K = Arc<dyn SublayerKind>> {
    norm: RmsNorm,
    pub kind: K,
    post_norm: Option<RmsNorm>,
    pub checkpointing: bool,
}

/// What the backward pass needs beside the input.
pub(super) struct Saved {
    stats: Tensor,
    backward: Backward,
    /// The input of the second norm, and its statistics.
    before_post_norm: Option<(Tensor, Tensor)>,
}

/// Tracked parameters with their gradients. One that is used twice is there twice.
#[derive(Default)]
pub(super) struct Gradients(pub Vec<(Tensor, Tensor)>);

impl Gradients {
    pub fn give(&mut self, parameter: &Tensor, gradient: Option<Tensor>) {
        let gradient = gradient.filter(|_| carries_gradient(parameter));
        self.0
            .extend(gradient.map(|gradient| (parameter.clone(), gradient)));
    }
}

pub(super) fn check_norm(name: &str, argument: &str, norm: &RmsNorm, size: usize) -> Result<()> {
    check_eps(name, norm.eps())?;
    match norm.weight().dims() {
        dims if dims == [size] => Ok(()),
        dims => fail(
            name,
            argument,
            format!("have shape [{size}]"),
            format!("{dims:?}"),
        ),
    }
}

impl<K: SublayerKind + Clone + 'static> Sublayer<K> {
    pub fn new(norm: RmsNorm, kind: K, hidden_size: usize) -> Result<Self> {
        check_norm(kind.name(), "the norm", &norm, hidden_size)?;
        Ok(Self {
            norm,
            kind,
            post_norm: None,
            checkpointing: false,
        })
    }

    pub fn with_post_norm(self, norm: RmsNorm) -> Result<Self> {
        check_norm(
            self.kind.name(),
            "the post norm",
            &norm,
            self.norm.weight().elem_count(),
        )?;
        Ok(Self {
            post_norm: Some(norm),
            ..self
        })
    }

    /// The same, as any kind.
    pub fn erased(&self) -> Sublayer {
        self.with_kind(Arc::new(self.kind.clone()))
    }
}

impl<K> Sublayer<K> {
    fn with_kind(&self, kind: Arc<dyn SublayerKind>) -> Sublayer {
        Sublayer {
            norm: self.norm.clone(),
            kind,
            post_norm: self.post_norm.clone(),
            checkpointing: self.checkpointing,
        }
    }
}

fn norm_of(norm: &RmsNorm, x: &Tensor) -> Result<NormOp> {
    Norm::rms(norm.options()).of(x, Some(norm.weight()), None)
}

impl Sublayer {
    /// The sublayer with its adapters as one call applies them.
    pub fn for_call(&self) -> Result<Self> {
        Ok(self.with_kind(self.kind.for_call()?))
    }

    pub fn parameters(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        let post_norm = self
            .post_norm
            .iter()
            .map(|norm| ("the post norm", norm.weight()));
        [("the norm", self.norm.weight())]
            .into_iter()
            .chain(self.kind.parameters())
            .chain(post_norm)
    }

    pub fn check(&self, x: &Tensor) -> Result<()> {
        let check = Check::new(self.kind.name(), "x", x, 1)?;
        let (hidden, attends) = (self.norm.weight().elem_count(), self.kind.attends());
        if x.dim(D::Minus1)? != hidden || (attends && x.rank() != 3) {
            let leading = if attends { "batch, tokens" } else { "..." };
            let expected = format!("have shape [{leading}, {hidden}]");
            return check.fail("x", expected, format!("{:?}", x.dims()));
        }
        self.parameters()
            .try_for_each(|(name, own)| check.parameter(name, Some(own), own.dims()))
    }

    /// The reference, in single operators.
    pub fn reference(&self, x: &Tensor, call: &mut Call) -> Result<Tensor> {
        let mut output = self.kind.reference(&self.norm.forward(x)?, call)?;
        if let Some(norm) = &self.post_norm {
            output = norm.forward(&output)?;
        }
        add(x, &output).map(detach_under_no_grad)
    }

    pub fn forward(&self, x: &Tensor, call: &mut Call) -> Result<(Output, Saved)> {
        let (y, saved) = self.run(x, Wanted::Onto(x), call)?;
        Ok((y.context("there is no output")?, saved))
    }

    /// What the forward pass saves, for less than its cost.
    pub fn recompute(&self, x: &Tensor, call: &mut Call) -> Result<Saved> {
        Ok(self.run(x, Wanted::Nothing, call)?.1)
    }

    fn run(&self, x: &Tensor, wanted: Wanted, call: &mut Call) -> Result<(Option<Output>, Saved)> {
        let amax = input_amax();
        let (normed, stats) = norm_of(&self.norm, x)?.with_amax(amax.clone()).forward()?;
        call.normed_scale = amax.scale();
        let wanted = if self.post_norm.is_some() {
            Wanted::Alone
        } else {
            wanted
        };
        let (output, backward) = Arc::clone(&self.kind).forward(normed, wanted, call)?;
        let mut saved = Saved {
            stats,
            backward,
            before_post_norm: None,
        };
        let Some(norm) = &self.post_norm else {
            return Ok((output, saved));
        };
        let output = output.context("there is no output")?.into_tensor();
        let (y, stats) = norm_of(norm, &output)?.forward_onto(x)?;
        saved.before_post_norm = Some((output, stats));
        Ok((Some(y), saved))
    }

    /// `dx` if it is needed, and the parameters' gradients.
    pub fn backward(
        &self,
        x: &Tensor,
        saved: Saved,
        incoming: Incoming,
        (needs_dx, dx_amax): (bool, FusedAmax),
    ) -> Result<(Option<Tensor>, Gradients)> {
        let needs_grad = |x, norm: &RmsNorm| AffineInputs {
            x,
            weight: carries_gradient(norm.weight()),
            bias: false,
        };
        let mut pass = BackwardPass {
            incoming,
            gradients: Gradients::default(),
            doutput_scale: incoming
                .dy_scale
                .filter(|_| self.post_norm.is_none())
                .cloned(),
            norm: norm_of(&self.norm, x)?,
            dx_amax,
            stats: saved.stats,
            needs_grad: needs_grad(needs_dx, &self.norm),
            of_norm: AffineInputs::default(),
        };
        let doutput = match self.post_norm.as_ref().zip(saved.before_post_norm) {
            Some((norm, (output, stats))) => {
                let of_norm = norm_of(norm, &output)?.backward(
                    incoming.dy,
                    None,
                    &stats,
                    needs_grad(true, norm),
                )?;
                pass.gradients.give(norm.weight(), of_norm.weight);
                of_norm.x.context("a gradient is missing")?
            }
            None => incoming.dy.clone(),
        };
        (saved.backward)(&doutput, &mut pass)?;
        pass.gradients.give(self.norm.weight(), pass.of_norm.weight);
        Ok((pass.of_norm.x, pass.gradients))
    }
}

/// The gradients that reach a sublayer.
#[derive(Clone, Copy)]
pub(super) struct Incoming<'a> {
    pub dy: &'a Tensor,
    /// Its FP8 scale, if the later sublayer's norm has found it.
    pub dy_scale: Option<&'a Tensor>,
    /// What the balance loss adds to that of any router's probabilities.
    pub dprobabilities: Option<&'a Tensor>,
}

/// Takes a kind's gradients, and carries that of its input on through the norm.
pub(super) struct BackwardPass<'a> {
    pub incoming: Incoming<'a>,
    pub gradients: Gradients,
    /// The FP8 scale of the gradient of the kind's output, if it is known.
    pub doutput_scale: Option<Tensor>,
    norm: NormOp,
    dx_amax: FusedAmax,
    stats: Tensor,
    needs_grad: AffineInputs<bool>,
    of_norm: AffineInputs<Option<Tensor>>,
}

impl BackwardPass<'_> {
    pub fn needs_dnormed(&self) -> bool {
        self.needs_grad.x || self.needs_grad.weight
    }

    /// Returns the normed input, if that is needed.
    pub fn through_norm(
        &mut self,
        dnormed: Option<Tensor>,
        needs_normed: bool,
    ) -> Result<Option<Tensor>> {
        let Some(dnormed) = dnormed else {
            return needs_normed
                .then(|| Ok(self.norm.clone().forward()?.0))
                .transpose();
        };
        let normed;
        let norm = self.norm.clone().with_amax(self.dx_amax.clone());
        (self.of_norm, normed) = norm.backward_and_output(
            &dnormed,
            self.incoming.dy,
            &self.stats,
            self.needs_grad,
            needs_normed,
        )?;
        Ok(normed)
    }

    /// Through the `projection` that reads the normed input, and then the norm.
    pub fn through_input(
        &mut self,
        projection: &Projection,
        dprojected: &Tensor,
        saved: gemms::Saved,
    ) -> Result<()> {
        let (dnormed, rest) = projection.backward(dprojected, saved, self.needs_dnormed())?;
        let normed = self.through_norm(dnormed, projection.reads_input())?;
        rest.finish(normed.as_ref(), &mut self.gradients)
    }
}
