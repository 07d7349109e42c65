//! The three rotations. Each one's backward is itself, by the opposite angles.

use candle_core::{D, Result, Tensor};

use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use crate::autograd::dispatch::{
    any_tracked, lacks_kernel, run_kernel, wants_second_order, zero_gradients,
};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::node::attach;
use crate::backend::check::Check;
use crate::backend::dtype::compute_dtype;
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
pub(super) struct Call<'a> {
    pub rotation: Rotation,
    pub x: &'a Tensor,
    /// The cosines and sines, with the positions in use alone.
    pub tables: &'a [Tensor; 2],
    /// Of the angles.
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
        let [cos, sin] = &tables;
        if xs.elem_count() == 0 {
            let inputs = [xs, cos, sin];
            let saved = inputs.map(Tensor::detach);
            return attach(
                self.name,
                Output::zeros_like(xs)?,
                inputs.map(Some),
                move |_, wanted| zero_gradients(saved.each_ref().map(Some), wanted),
            );
        }
        let uniform = cos.rank() == sin.rank() && [cos.dtype(), sin.dtype()] == [xs.dtype(); 2];
        if xs.device().is_metal() && uniform && !any_tracked(&[Some(xs), Some(cos), Some(sin)]) {
            return (self.stock)(&xs.contiguous()?, &cos.contiguous()?, &sin.contiguous()?);
        }
        if lacks_kernel(xs)
            || any_tracked(&[Some(cos), Some(sin)])
            || wants_second_order(&[Some(xs)])
        {
            return self.composed(xs, cos, sin).map(detach_under_no_grad);
        }
        let y = self.launch(xs, &tables, 1.0)?;
        attach(self.name, y, [Some(xs)], move |dy, _| {
            Ok([Some(self.launch(dy, &tables, -1.0)?.into_tensor())])
        })
    }

    pub fn backward(self, dy: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let tables = self.check("dy", dy, &cos.detach(), &sin.detach())?;
        if dy.elem_count() == 0 {
            return dy.zeros_like();
        }
        if lacks_kernel(dy) {
            return self.composed(&dy.detach(), &tables[0], &tables[1].neg()?);
        }
        Ok(self.launch(dy, &tables, -1.0)?.into_tensor())
    }

    /// Turns the first `heads` along axis 2 of `all`, which is contiguous, has a kernel and is the
    /// caller's alone. `sign` is that of the angles.
    pub fn in_place(
        self,
        all: &Tensor,
        heads: usize,
        [cos, sin]: [&Tensor; 2],
        sign: f32,
    ) -> Result<()> {
        let x = &all.narrow(2, 0, heads)?;
        let tables = &self.check("xs", x, cos, sin)?;
        #[cfg(feature = "cuda")]
        if x.device().is_cuda() {
            return cuda::rotate_in_place(Call {
                rotation: self,
                x,
                tables,
                sign,
            });
        }
        all.slice_set(&self.launch(x, tables, sign)?.into_tensor(), 2, 0)
    }

    fn launch(self, x: &Tensor, tables: &[Tensor; 2], sign: f32) -> Result<Output> {
        run_kernel!(
            x,
            rotate(Call {
                rotation: self,
                x,
                tables,
                sign
            })
        )
    }

    fn check(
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

    /// The specification, in plain candle ops.
    fn composed(self, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let dtype = compute_dtype(xs.dtype());
        let (a, b, c, head_dim) = xs.dims4()?;
        let (split, pair_axis) = if self.interleaved {
            ((a, b, c, head_dim / 2, 2), 4)
        } else {
            ((a, b, c, 2, head_dim / 2), 3)
        };
        let spread = |table: &Tensor| {
            let mut dims = [1, 1, 1, split.3, split.4];
            dims[0] = if table.rank() == 3 { a } else { 1 };
            dims[self.sequence_axis] = xs.dims()[self.sequence_axis];
            dims[pair_axis] = 1;
            table.to_dtype(dtype)?.reshape(&dims)
        };
        let (cos, sin) = (spread(cos)?, spread(sin)?);
        let x = xs.to_dtype(dtype)?.reshape(split)?;
        let (real, imaginary) = (x.narrow(pair_axis, 0, 1)?, x.narrow(pair_axis, 1, 1)?);
        let rotated = [
            (real.broadcast_mul(&cos)? - imaginary.broadcast_mul(&sin)?)?,
            (real.broadcast_mul(&sin)? + imaginary.broadcast_mul(&cos)?)?,
        ];
        Tensor::cat(&rotated, pair_axis)?
            .reshape(xs.shape())?
            .to_dtype(xs.dtype())
    }
}
