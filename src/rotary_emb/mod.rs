//! Rotary position embeddings that keep their gradients, the tables' too.
//!
//! `cos` and `sin` are `[positions, head_dim / 2]`, or `[batch, positions, head_dim / 2]`, and may
//! have more positions than the sequence. They have the input's dtype, or f32 under half precision.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod operator;

use candle_core::{Result, Tensor};
#[doc(no_inline)]
pub use candle_nn::rotary_emb::*;

use operator::Rotation;

/// Rotates the pairs `(i, i + head_dim / 2)` of `[batch, heads, sequence, head_dim]`.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HALVES.apply(xs, cos, sin)
}

/// Rotates the pairs `(2i, 2i + 1)` of `[batch, heads, sequence, head_dim]`.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::INTERLEAVED.apply(xs, cos, sin)
}

/// [`rope`] for `[batch, sequence, heads, head_dim]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation::HEADS_LAST.apply(xs, cos, sin)
}
