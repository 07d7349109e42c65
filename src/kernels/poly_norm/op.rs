//! Checks and dispatch of PolyNorm.

use candle_core::{D, DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::{cpu, reference};
use crate::autograd::dispatch::{lacks_kernel, run_kernel};
use crate::autograd::operator::{Operator, per_input, saved_tensor};
use crate::backend::check::Check;
use crate::backend::index_error::read_ends;
use crate::backend::output::Output;
use crate::backend::rows::{RowShape, stats_dims};
use crate::kernels::grouped_gemm::MAX_GROUPS;

per_input!(PolyNormInputs {
    x,
    up,
    weight,
    bias
});

/// One call of `poly_norm`; with `up` of `poly_norm_mul`; and with `ends` too of its grouped form.
#[derive(Clone)]
pub(crate) struct PolyNormOp {
    pub x: Tensor,
    pub up: Option<Tensor>,
    pub weight: Tensor,
    pub bias: Tensor,
    pub eps: f64,
    pub(super) ends: Option<Tensor>,
    /// Whether `x` and `up` are the halves of one tensor, which gets their gradients as that of `x`.
    pub(super) is_packed: bool,
}

impl PolyNormOp {
    pub fn new(
        x: &Tensor,
        up: Option<&Tensor>,
        weight: &Tensor,
        bias: &Tensor,
        eps: impl Into<f64>,
    ) -> Result<Self> {
        let op = Self {
            x: x.clone(),
            up: up.cloned(),
            weight: weight.clone(),
            bias: bias.clone(),
            eps: eps.into(),
            ends: None,
            is_packed: false,
        };
        let check = op.check()?;
        check.like_x("up", up)?;
        check.parameter("weight", Some(weight), &[3])?;
        check.parameter("bias", Some(bias), &[1])?;
        check.eps(op.eps)?;
        Ok(op)
    }

    pub fn grouped(
        [gate, up]: [&Tensor; 2],
        weight: &Tensor,
        bias: &Tensor,
        ends: &Tensor,
        eps: impl Into<f64>,
    ) -> Result<Self> {
        let op = Self {
            x: gate.clone(),
            up: Some(up.clone()),
            weight: weight.clone(),
            bias: bias.clone(),
            eps: eps.into(),
            ends: Some(ends.detach()),
            is_packed: false,
        };
        let (check, groups) = (op.check()?, ends.elem_count());
        if !matches!(*gate.dims(), [rows, _] if i32::try_from(rows).is_ok()) {
            return check.fail(
                "gate",
                "have shape [fewer than 2^31 rows, width]",
                format!("{:?}", gate.dims()),
            );
        }
        check.like_x("up", Some(up))?;
        check.tensor("ends", Some(ends), &[groups], [DType::U32; 2])?;
        check.within("the number of groups", groups, 1..=MAX_GROUPS)?;
        check.parameter("weight", Some(weight), &[groups, 3])?;
        check.parameter("bias", Some(bias), &[groups, 1])?;
        check.eps(op.eps)?;
        Ok(op)
    }

    /// On the halves of the last axis of `gate_up`, which is untracked and has a kernel. Its backward
    /// pass must be asked for `x`.
    pub fn packed(gate_up: &Tensor, weight: &Tensor, bias: &Tensor, eps: f64) -> Result<Self> {
        let width = gate_up.dim(D::Minus1)? / 2;
        let half = |part: usize| gate_up.narrow(D::Minus1, part * width, width);
        let op = Self::new(&half(0)?, Some(&half(1)?), weight, bias, eps)?;
        Ok(Self {
            is_packed: true,
            ..op
        })
    }

    pub(super) fn dx_dims(&self) -> Vec<usize> {
        let width = RowShape::of(&self.x, 1).width;
        stats_dims(&self.x, 1, width * (1 + usize::from(self.is_packed)))
    }

    /// Where each group ends, on the host. Without groups, all rows are one.
    pub(super) fn read_ends(&self) -> Result<Vec<usize>> {
        let rows = RowShape::of(&self.x, 1).rows;
        let read = |ends| read_ends(self.name(), "ends", ends, rows);
        self.ends.as_ref().map_or(Ok(vec![rows]), read)
    }

    pub fn backward(
        &self,
        dy: &Tensor,
        stats: &Tensor,
        needs_grad: PolyNormInputs<bool>,
    ) -> Result<PolyNormInputs<Option<Tensor>>> {
        let check = self.check()?;
        check.like_x("dy", Some(dy))?;
        check.stats(stats, &self.stats_dims())?;
        self.dispatch_backward(dy, needs_grad, |needs_grad| {
            run_kernel!(self.x, backward(self, dy, stats, needs_grad))
        })
    }

    /// Each row has the inverse root mean square of the cube, the square and `x`.
    pub(super) fn stats_dims(&self) -> Vec<usize> {
        stats_dims(&self.x, 1, 3)
    }

    fn check(&self) -> Result<Check<'_>> {
        let x_name = if self.up.is_some() { "gate" } else { "x" };
        Check::new(self.name(), x_name, &self.x, 1)
    }
}

impl Operator<4> for PolyNormOp {
    type PerInput<T> = PolyNormInputs<T>;
    type Saved = Option<Tensor>;

    fn name(&self) -> &'static str {
        match (&self.up, &self.ends) {
            (None, _) => "poly_norm",
            (_, None) => "poly_norm_mul",
            _ => "grouped_poly_norm_mul",
        }
    }

    fn inputs(&mut self) -> PolyNormInputs<Option<&mut Tensor>> {
        PolyNormInputs {
            x: Some(&mut self.x),
            up: self.up.as_mut(),
            weight: Some(&mut self.weight),
            bias: Some(&mut self.bias),
        }
    }

    fn needs_reference(&self) -> bool {
        lacks_kernel(&self.x)
    }

    fn reference(&self) -> Result<(Tensor, Option<Tensor>)> {
        reference::forward(self).map(|(y, stats)| (y, Some(stats)))
    }

    fn launch(&self, saves: bool) -> Result<(Output, Option<Tensor>)> {
        let (y, stats) = match self.x.elem_count() {
            0 => Output::of_empty(&self.x, saves, &self.stats_dims())?,
            _ => run_kernel!(self.x, forward(self, saves))?,
        };
        Ok((y, stats.map(Output::into_tensor)))
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        stats: &Option<Tensor>,
        needs_grad: PolyNormInputs<bool>,
    ) -> Result<PolyNormInputs<Option<Tensor>>> {
        self.backward(dy, saved_tensor(stats)?, needs_grad)
    }
}
