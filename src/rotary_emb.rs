//! Rotary position embeddings that keep their gradients, the tables' too.
//!
//! `cos` and `sin` are `[positions, head_dim / 2]`, or `[batch, positions, head_dim / 2]`, and may
//! have more positions than the sequence. Untracked input goes to candle-nn's kernels.

use candle_core::{D, Result, Tensor};
#[doc(no_inline)]
pub use candle_nn::rotary_emb::*;

use crate::plumbing::check::Check;
use crate::plumbing::route::{any_tracked, compute_dtype};

/// Rotates the pairs `(i, i + head_dim / 2)` of `[batch, heads, sequence, head_dim]`.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation {
        name: "rope",
        sequence_axis: 2,
        interleaved: false,
        kernel: candle_nn::rotary_emb::rope,
    }
    .apply(xs, cos, sin)
}

/// Rotates the pairs `(2i, 2i + 1)` of `[batch, heads, sequence, head_dim]`.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation {
        name: "rope_i",
        sequence_axis: 2,
        interleaved: true,
        kernel: candle_nn::rotary_emb::rope_i,
    }
    .apply(xs, cos, sin)
}

/// [`rope`] for `[batch, sequence, heads, head_dim]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation {
        name: "rope_thd",
        sequence_axis: 1,
        interleaved: false,
        kernel: candle_nn::rotary_emb::rope_thd,
    }
    .apply(xs, cos, sin)
}

struct Rotation {
    name: &'static str,
    sequence_axis: usize,
    interleaved: bool,
    kernel: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
}

impl Rotation {
    fn apply(&self, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let check = Check::new(self.name, "xs", xs, 1)?;
        if xs.rank() != 4 || !xs.dims()[3].is_multiple_of(2) {
            let got = format!("shape {:?}", xs.dims());
            return check.fail("xs", "have rank 4 and an even last axis", got);
        }
        let cos = self.positions_in_use(&check, "cos", cos, xs)?;
        let sin = self.positions_in_use(&check, "sin", sin, xs)?;
        if xs.elem_count() == 0 {
            return Ok(xs.clone());
        }
        let uniform = cos.rank() == sin.rank() && [cos.dtype(), sin.dtype()] == [xs.dtype(); 2];
        if uniform && !any_tracked(&[Some(xs), Some(&cos), Some(&sin)]) {
            return (self.kernel)(&xs.contiguous()?, &cos.contiguous()?, &sin.contiguous()?);
        }
        self.composed(xs, &cos, &sin)
    }

    /// Also spares candle-nn's kernels longer per-batch tables, which they index wrongly.
    fn positions_in_use(
        &self,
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

    fn composed(&self, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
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
