//! Dispatch of attention's two passes.

use candle_core::{Result, Tensor};

use super::call::{AttentionOp, Saved};
#[cfg(feature = "cuda")]
use super::cuda;
use super::{cpu, reference};
use crate::autograd::dispatch::run_kernel;
use crate::autograd::operator::{Operator, per_input, saved_tensor};
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;

per_input!(
    /// A packed tensor takes the place of `q`, and `k` and `v` are then absent.
    AttentionInputs { q, k, v, additive_mask }
);

impl AttentionOp {
    pub fn backward(
        &self,
        dy: &Tensor,
        y: &Tensor,
        lse: &Tensor,
        needs_grad: AttentionInputs<bool>,
    ) -> Result<AttentionInputs<Option<Tensor>>> {
        let (check, dims) = (self.check(), self.output_place()?.dims);
        check.like_x_but_shaped("dy", dy, &dims)?;
        check.like_x_but_shaped("y", y, &dims)?;
        let dtypes = [compute_dtype(y.dtype()); 2];
        check.tensor("lse", Some(lse), &self.sizes.lse(), dtypes)?;
        self.dispatch_backward(dy, needs_grad, |AttentionInputs { q, k, v, .. }| {
            let saved = Saved {
                dy: self.layout.view_of_output(&dy.detach())?,
                y: self.layout.view_of_output(&y.detach())?,
                lse,
            };
            let mut gradients = run_kernel!(y, backward(self, &saved, &[q, k, v]))?.into_iter();
            let [q, k, v] = std::array::from_fn(|_| gradients.next().flatten());
            Ok(AttentionInputs {
                q,
                k,
                v,
                additive_mask: None,
            })
        })
    }
}

impl Operator<4> for AttentionOp {
    type PerInput<T> = AttentionInputs<T>;
    type Saved = Option<Tensor>;

    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&mut self) -> AttentionInputs<Option<&mut Tensor>> {
        let mut inputs = self.inputs.iter_mut();
        AttentionInputs {
            q: inputs.next(),
            k: inputs.next(),
            v: inputs.next(),
            additive_mask: self.options.additive_mask.as_mut(),
        }
    }

    fn needs_reference(&self) -> bool {
        !self.is_empty() && !self.has_kernel()
    }

    fn reference(&self) -> Result<(Tensor, Option<Tensor>)> {
        reference::forward(self).map(|(y, lse)| (y, Some(lse)))
    }

    fn launch(&self, saves: bool) -> Result<(Output, Option<Tensor>)> {
        let q = &self.views[0];
        if !self.is_empty() {
            let (y, lse) = run_kernel!(q, forward(self, saves))?;
            return Ok((y, lse.map(Output::into_tensor)));
        }
        let y = Output::zeros(&self.output_place()?.dims, q.dtype(), q.device())?;
        let lse = Tensor::new(f32::NEG_INFINITY, q.device())?.to_dtype(compute_dtype(q.dtype()))?;
        Ok((y, Some(lse.broadcast_as(&self.sizes.lse())?)))
    }

    fn reads_output(&self) -> bool {
        true
    }

    fn gradients(
        &self,
        dy: &Tensor,
        y: &Tensor,
        lse: &Option<Tensor>,
        needs_grad: AttentionInputs<bool>,
    ) -> Result<AttentionInputs<Option<Tensor>>> {
        self.backward(dy, y, saved_tensor(lse)?, needs_grad)
    }
}
