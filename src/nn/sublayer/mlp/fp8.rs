//! The gated MLP's two passes in FP8, for projections that have nothing but weights.
//!
//! The kernels that convert to FP8 compute the gate, so its output and its gradient are never stored
//! in the input's dtype. A bias or an adapter would read them.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::kind::Mlp;
use crate::autograd::autocast::Fp8Options;
use crate::autograd::node::carries_gradient;
use crate::backend::output::Output;
use crate::kernels::activation::op::Gate;
use crate::kernels::fp8::operands::Fp8Operands;
use crate::kernels::fp8::{Quantised, Request};
use crate::kernels::linear::gemms::dims_with;
use crate::kernels::matmul::Dest;
use crate::kernels::pack::packed_dtype;
use crate::nn::sublayer::kind::{Backward, Wanted};
use crate::nn::sublayer::passes::{BackwardPass, Gradients};

struct Saved {
    first: Fp8Operands,
    gate_up: Tensor,
    down: Fp8Operands,
}

impl Mlp {
    /// The options, if these passes serve this call.
    pub(super) fn fuses_gate_in_fp8(&self, normed: &Tensor) -> Result<Option<Fp8Options>> {
        let is_bare = self.gate_up.has_only_weights() && self.down.has_only_weights();
        let options = self
            .gate_up
            .fp8_for(normed)?
            .and(self.down.fp8_for(normed)?);
        Ok(options.filter(|_| is_bare))
    }

    pub(super) fn forward_fp8(
        self: Arc<Self>,
        (gate, options): (Gate, Fp8Options),
        (normed, scale): (Tensor, Option<Tensor>),
        wanted: Wanted,
    ) -> Result<(Option<Output>, Backward)> {
        let (dims, dtype) = (normed.dims().to_vec(), normed.dtype());
        let of_gate_up = Dest::New(dims_with(&normed, 2 * self.inner), dtype);
        let x = Quantised::new(&[normed], Request::e4m3(true, false).with_scale(scale))?;
        let first = Fp8Operands::new(x, &self.gate_up.weights(), options, true)?;
        let gate_up = first.output(None, of_gate_up)?.into_tensor();
        let first = first.saved();

        let needs_output = wanted.is_anything();
        let inner = Quantised::of_gate(gate, &gate_up, Request::e4m3(needs_output, false))?;
        let down = Fp8Operands::new(inner, &self.down.weights(), options, needs_output)?;
        let y = wanted.make(|residual| {
            down.output(
                None,
                residual.map_or(Dest::New(dims, dtype), |x| Dest::AddResidual(x.detach())),
            )
        })?;
        let saved = Saved {
            first,
            gate_up,
            down: down.saved(),
        };
        Ok((
            y,
            Box::new(move |dy, pass| self.backward_fp8(gate, dy, saved, pass)),
        ))
    }

    fn backward_fp8(
        &self,
        gate: Gate,
        dy: &Tensor,
        saved: Saved,
        pass: &mut BackwardPass,
    ) -> Result<()> {
        let Saved {
            mut first,
            gate_up,
            mut down,
        } = saved;
        let (trains_first, trains_down) = (self.gate_up.is_trained(), self.down.is_trained());
        let needs_dnormed = pass.needs_dnormed();

        down.gradient_scale = pass.doutput_scale.take();
        let mut down = down.with_gradient(dy, true, trains_down)?;
        let dinner = down.input_gradient(Dest::New(dims_with(dy, self.inner), dy.dtype()))?;
        let requests = [
            first.gradient_request(needs_dnormed, trains_first),
            down.x.again(false, trains_down),
        ];
        let [dgate_up, inner] =
            Quantised::of_gate_gradient(gate, [&dinner.into_tensor(), &gate_up], requests)?;
        drop(gate_up);
        (first.dy, down.x) = (Some(dgate_up), inner);
        give_gradients(&down, None, &self.down.weights(), &mut pass.gradients)?;
        drop(down);

        let dnormed = needs_dnormed
            .then(|| first.input_gradient(Dest::like(dy)))
            .transpose()?;
        let normed = pass.through_norm(dnormed.map(Output::into_tensor), trains_first)?;
        give_gradients(
            &first,
            normed.as_ref(),
            &self.gate_up.weights(),
            &mut pass.gradients,
        )
    }
}

/// The gradients of `weights` are slices of one product.
fn give_gradients(
    operands: &Fp8Operands,
    x: Option<&Tensor>,
    weights: &[Tensor],
    found: &mut Gradients,
) -> Result<()> {
    if !weights.iter().any(carries_gradient) {
        return Ok(());
    }
    let rows = weights.iter().map(|weight| weight.dims()[0]).sum();
    let dest = Dest::New(vec![rows, weights[0].dim(1)?], packed_dtype(weights));
    let (whole, mut start) = (operands.weight_gradient(x, dest)?.into_tensor(), 0);
    for weight in weights {
        let own = whole.narrow(0, start, weight.dim(0)?)?;
        found.give(weight, Some(own.to_dtype(weight.dtype())?));
        start += weight.dim(0)?;
    }
    Ok(())
}
