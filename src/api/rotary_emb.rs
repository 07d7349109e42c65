//! Rotary position embeddings that keep their gradients, the tables' too.
//!
//! `cos` and `sin` are `[positions, head_dim / 2]`, or `[batch, positions, head_dim / 2]`, and may
//! have more positions than the sequence. They have the input's dtype, or f32 under half precision.

#[doc(no_inline)]
pub use candle_nn::rotary_emb::*;

pub use crate::kernels::rope::{rope, rope_i, rope_thd};
