//! The three rotations. Each one's backward is itself, by the opposite angles.

use candle_core::{D, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::{cpu, reference};
use crate::autograd::dispatch::{
    any_tracked, has_kernel, lacks_kernel, run_kernel, zero_gradients,
};
use crate::autograd::mode::is_tracked;
use crate::autograd::operator::{Operator, per_input};
use crate::backend::check::Check;
use crate::backend::output::Output;

#[derive(Clone, Copy)]
pub(crate) struct Rotation {
    name: &'static str,
    pub(super) sequence_axis: usize,
    pub(super) interleaved: bool,
    stock: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
}

/// One pass of a kernel, on checked arguments.
#[derive(Clone, Copy)]
pub(super) struct RopeLaunch<'a> {
    pub rotation: Rotation,
    pub x: &'a Tensor,
    /// The cosines and sines, with the positions in use alone.
    pub tables: &'a [Tensor; 2],
    /// The sign of the angles: 1 in the forward pass, and -1 in the backward pass.
    pub sign: f32,
}

impl Rotation {
    pub const HALVES: Self = Self {
        name: "rope",
        sequence_axis: 2,
        interleaved: false,
        stock: candle_nn::rotary_emb::rope,
    };
    pub const INTERLEAVED: Self = Self {
        name: "rope_i",
        interleaved: true,
        stock: candle_nn::rotary_emb::rope_i,
        ..Self::HALVES
    };
    pub const HEADS_LAST: Self = Self {
        name: "rope_thd",
        sequence_axis: 1,
        stock: candle_nn::rotary_emb::rope_thd,
        ..Self::HALVES
    };

    /// The forward pass, in the graph.
    pub fn apply(self, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let tables = self.check("xs", xs, cos, sin)?;
        RopeOp {
            rotation: self,
            x: xs.clone(),
            tables,
        }
        .apply()
    }

    pub fn backward(self, dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let tables = self.check("dy", dy, &cos.detach(), &sin.detach())?;
        if dy.elem_count() == 0 {
            return dy.zeros_like();
        }
        if lacks_kernel(dy) {
            return reference::forward(self, &dy.detach(), &tables[0], &tables[1].neg()?);
        }
        Ok(self.launch(dy, &tables, -1.0)?.into_tensor())
    }

    fn launch(self, x: &Tensor, tables: &[Tensor; 2], sign: f32) -> Result<Output> {
        run_kernel!(
            x,
            rotate(RopeLaunch {
                rotation: self,
                x,
                tables,
                sign
            })
        )
    }

    /// Returns the tables with the positions in use alone.
    pub fn check(
        self,
        name: &'static str,
        xs: &Tensor,
        cos: &Tensor,
        sin: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let check = Check::float(self.name, name, xs)?;
        if xs.rank() != 4 || !xs.dims()[3].is_multiple_of(2) {
            let got = format!("shape {:?}", xs.dims());
            return check.fail(name, "have rank 4 and an even last axis", got);
        }
        Ok([
            self.positions_in_use(&check, "cos", cos, xs)?,
            self.positions_in_use(&check, "sin", sin, xs)?,
        ])
    }

    /// Also spares candle-nn's Metal kernels longer per-batch tables, which they index wrongly.
    fn positions_in_use(
        self,
        check: &Check,
        name: &str,
        table: &Tensor,
        xs: &Tensor,
    ) -> Result<Tensor> {
        let dims = xs.dims();
        let (batch, sequence, pairs) = (dims[0], dims[self.sequence_axis], dims[3] / 2);
        let fits = match *table.dims() {
            [positions, width] => positions >= sequence && width == pairs,
            [tables, positions, width] => {
                tables == batch && positions >= sequence && width == pairs
            }
            _ => false,
        };
        if !fits {
            let rest = format!("{sequence} or more, {pairs}");
            let expected = format!("have shape [{rest}] or [{batch}, {rest}]");
            return check.fail(name, expected, format!("{:?}", table.dims()));
        }
        check.parameter(name, Some(table), table.dims())?;
        table.narrow(D::Minus2, 0, sequence)
    }
}

per_input!(RopeInputs { x, cos, sin });

#[derive(Clone)]
struct RopeOp {
    rotation: Rotation,
    x: Tensor,
    tables: [Tensor; 2],
}

impl Operator<3> for RopeOp {
    type PerInput<T> = RopeInputs<T>;
    type Saved = ();

    fn name(&self) -> &'static str {
        self.rotation.name
    }

    fn inputs(&mut self) -> RopeInputs<Option<&mut Tensor>> {
        let [cos, sin] = self.tables.each_mut().map(Some);
        RopeInputs {
            x: Some(&mut self.x),
            cos,
            sin,
        }
    }

    fn needs_reference(&self) -> bool {
        // The kernels give the tables no gradient.
        self.x.elem_count() > 0 && (!has_kernel(&self.x) || self.tables.iter().any(is_tracked))
    }

    fn reference(&self) -> Result<(Tensor, ())> {
        let (rotation, x, [cos, sin]) = (self.rotation, &self.x, &self.tables);
        let uniform = cos.rank() == sin.rank() && [cos.dtype(), sin.dtype()] == [x.dtype(); 2];
        let y = if x.device().is_metal() && uniform && !any_tracked(&[x, cos, sin].map(Some)) {
            (rotation.stock)(&x.contiguous()?, &cos.contiguous()?, &sin.contiguous()?)
        } else {
            reference::forward(rotation, x, cos, sin)
        };
        Ok((y?, ()))
    }

    fn launch(&self, _: bool) -> Result<(Output, ())> {
        let y = match self.x.elem_count() {
            0 => Output::zeros_like(&self.x)?,
            _ => self.rotation.launch(&self.x, &self.tables, 1.0)?,
        };
        Ok((y, ()))
    }

    fn unread_inputs(&self, _: RopeInputs<bool>) -> RopeInputs<bool> {
        RopeInputs {
            x: true,
            ..RopeInputs::default()
        }
    }

    fn gradients(
        &self,
        dy: &Tensor,
        _: &Tensor,
        _: &(),
        needs_grad: RopeInputs<bool>,
    ) -> Result<RopeInputs<Option<Tensor>>> {
        if dy.elem_count() == 0 {
            let [cos, sin] = &self.tables;
            return Ok(zero_gradients([&self.x, cos, sin].map(Some), needs_grad.into())?.into());
        }
        let dx = self.rotation.launch(dy, &self.tables, -1.0)?.into_tensor();
        Ok(RopeInputs {
            x: Some(dx),
            cos: None,
            sin: None,
        })
    }
}
