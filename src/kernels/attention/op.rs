//! Attention's graph node, and its two passes outside the graph.

use candle_core::{Context, Result, Tensor};

use super::call::{Call, Saved};
#[cfg(feature = "cuda")]
use super::cuda;
use super::layout::Form;
use super::options::AttentionOptions;
use super::{cpu, reference};
use crate::autograd::dispatch::{any_tracked, composed_gradients, run_kernel, wants_second_order};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach_many;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;

/// The forward pass, in the graph.
pub(crate) fn apply(
    name: &'static str,
    form: Form,
    inputs: &[&Tensor],
    options: &AttentionOptions,
) -> Result<Tensor> {
    Call::new(name, form, inputs, options)?.apply(inputs)
}

impl Call {
    /// `inputs` are those that it was made from.
    pub(crate) fn apply(self, inputs: &[&Tensor]) -> Result<Tensor> {
        let mask = self.options.additive_mask.as_ref();
        let mut edges: Vec<Option<&Tensor>> = inputs.iter().copied().map(Some).collect();
        edges.push(mask);
        if self.is_empty() {
            let edges: Vec<&Tensor> = edges.into_iter().flatten().collect();
            let saved: Vec<Tensor> = edges.iter().map(|edge| edge.detach()).collect();
            return attach_many(self.name, self.zeros()?, &edges, move |_, _, wanted| {
                zeros_like(&saved, wanted)
            });
        }
        if !self.has_kernel() || wants_second_order(&edges) {
            let inputs: Vec<Tensor> = inputs.iter().copied().cloned().collect();
            return Ok(detach_under_no_grad(
                reference::forward(&self, &inputs, mask)?.0,
            ));
        }
        let (y, lse) = run_kernel!(self.views[0], forward(&self, any_tracked(&edges)))?;
        let Some(lse) = lse.map(Output::into_tensor) else {
            return Ok(y.into_tensor());
        };
        attach_many(self.name, y, inputs, move |dy, y, wanted| {
            self.backward(dy, y, &lse, wanted)
        })
    }

    /// The output and its rows' log-sum-exp.
    pub fn forward(&self) -> Result<(Tensor, Tensor)> {
        let q = &self.views[0];
        if self.is_empty() {
            let hidden = Tensor::new(f32::NEG_INFINITY, q.device())?;
            let lse = hidden.to_dtype(compute_dtype(q.dtype()))?;
            return Ok((
                self.zeros()?.into_tensor(),
                lse.broadcast_as(&self.sizes.lse())?,
            ));
        }
        if !self.has_kernel() {
            return reference::forward(self, &self.inputs, self.detached_mask().as_ref());
        }
        let (y, lse) = run_kernel!(q, forward(self, true))?;
        let lse = lse.context("no log-sum-exp was saved")?;
        Ok((y.into_tensor(), lse.into_tensor()))
    }

    /// A gradient for each input that is `wanted`.
    pub fn backward(
        &self,
        dy: &Tensor,
        y: &Tensor,
        lse: &Tensor,
        wanted: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        let (check, dims) = (self.check(), self.output_place()?.dims);
        check.like_x_but_shaped("dy", dy, &dims)?;
        check.like_x_but_shaped("y", y, &dims)?;
        let dtypes = [compute_dtype(y.dtype()); 2];
        check.tensor("lse", Some(lse), &self.sizes.lse(), dtypes)?;
        if self.is_empty() || !wanted.contains(&true) {
            return zeros_like(&self.inputs, wanted);
        }
        if !self.has_kernel() {
            return self.composed_backward(dy, wanted);
        }
        let saved = Saved {
            dy: self.form.view_of_output(&dy.detach())?,
            y: self.form.view_of_output(&y.detach())?,
            lse,
        };
        let gradients = run_kernel!(y, backward(self, &saved, wanted))?.into_iter();
        Ok(gradients
            .map(|gradient| gradient.map(Output::into_tensor))
            .collect())
    }

    fn composed_backward(&self, dy: &Tensor, wanted: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let (inputs, mask) = ([0, 1, 2].map(|i| self.inputs.get(i)), self.detached_mask());
        let wanted = [0, 1, 2].map(|i| wanted.get(i) == Some(&true));
        let gradients = composed_gradients(dy, inputs, wanted, |leaves| {
            let leaves: Vec<Tensor> = leaves.into_iter().flatten().cloned().collect();
            Ok(reference::forward(self, &leaves, mask.as_ref())?.0)
        })?;
        Ok(gradients.into_iter().take(self.inputs.len()).collect())
    }

    fn detached_mask(&self) -> Option<Tensor> {
        self.options.additive_mask.as_ref().map(Tensor::detach)
    }

    fn zeros(&self) -> Result<Output> {
        let q = &self.views[0];
        Output::zeros(&self.output_place()?.dims, q.dtype(), q.device())
    }
}

fn zeros_like(inputs: &[Tensor], wanted: &[bool]) -> Result<Vec<Option<Tensor>>> {
    let zeros = |(input, wanted): (&Tensor, &bool)| wanted.then(|| input.zeros_like()).transpose();
    inputs.iter().zip(wanted).map(zeros).collect()
}
