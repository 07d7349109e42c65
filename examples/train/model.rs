//! A small Llama-style transformer over bytes.

use std::sync::Arc;

use candle_core::{DType, Module, Result, Tensor};
use candle_fused::rotary_emb::rope_thd;
use candle_fused::{Linear, VarBuilder, checkpoint_many, linear_no_bias, ops};

use crate::options::Options;
use crate::variants::{FeedForward, Norm};
use crate::weights::{embedding_table, rope_tables};

pub const CONTEXT: usize = 32;
pub const VOCAB_SIZE: usize = 256;
pub const WIDTH: usize = 96;
pub const HEADS: usize = 3;
pub const HEAD_DIM: usize = WIDTH / HEADS;
pub const INTERMEDIATE: usize = 2 * WIDTH;
pub const BLOCKS: usize = 2;
/// The projections of attention, which `--lora` adapts.
pub const PROJECTIONS: [&str; 4] = ["query", "key", "value", "attention_out"];

/// A pre-norm block. Each norm is fused with the residual add before it, so a block takes its input
/// already normalised, and ends with the next block's norm.
struct Block {
    projections: [Linear; 4],
    after_attention: Norm,
    feed_forward: FeedForward,
    after_feed_forward: Norm,
    dropout: f32,
    rope: [Tensor; 2],
}

impl Block {
    fn new(options: &Options, vb: VarBuilder) -> Result<Self> {
        let [query, key, value, out] =
            PROJECTIONS.map(|name| linear_no_bias(WIDTH, WIDTH, vb.pp(name)));
        Ok(Self {
            projections: [query?, key?, value?, out?],
            after_attention: Norm::new(options, vb.pp("after_attention"))?,
            feed_forward: FeedForward::new(options, vb.pp("feed_forward"))?,
            after_feed_forward: Norm::new(options, vb.pp("after_feed_forward"))?,
            dropout: options.dropout,
            rope: rope_tables(options.dtype.into(), vb.device())?,
        })
    }

    /// Returns the next `normed` and `residual`, then a mixture's load-balancing loss, if any.
    fn forward(
        &self,
        normed: &Tensor,
        residual: &Tensor,
        len: usize,
        train: bool,
    ) -> Result<Vec<Tensor>> {
        let drop = |y: Tensor| {
            if train && self.dropout > 0.0 {
                ops::dropout(&y, self.dropout)
            } else {
                Ok(y)
            }
        };
        let y = drop(self.attend(normed, len)?)?;
        let (normed, residual) = self.after_attention.forward_add(&y, residual)?;
        let (y, balance_loss) = self.feed_forward.forward(&normed)?;
        let (normed, residual) = self.after_feed_forward.forward_add(&drop(y)?, &residual)?;
        Ok([normed, residual].into_iter().chain(balance_loss).collect())
    }

    fn attend(&self, x: &Tensor, len: usize) -> Result<Tensor> {
        let ([query, key, value, out], [cos, sin]) = (&self.projections, &self.rope);
        let heads = |layer: &Linear| layer.forward(x)?.reshape(((), len, HEADS, HEAD_DIM));
        let q = rope_thd(&heads(query)?, cos, sin)?;
        let k = rope_thd(&heads(key)?, cos, sin)?;
        let (scale, causal) = ((HEAD_DIM as f32).powf(-0.5), true);
        let y = ops::attention(&q, &k, &heads(value)?, scale, causal)?;
        out.forward(&y.reshape(x.shape())?)
    }
}

pub struct Model {
    embedding: Tensor,
    first_norm: Norm,
    blocks: Vec<Arc<Block>>,
    pub head: Linear,
    dtype: DType,
    checkpoint: bool,
}

impl Model {
    pub fn new(options: &Options, vb: &VarBuilder) -> Result<Self> {
        let block = |i| Block::new(options, vb.pp("blocks").pp(i)).map(Arc::new);
        Ok(Self {
            embedding: embedding_table(vb)?,
            first_norm: Norm::new(options, vb.pp("first_norm"))?,
            blocks: (0..BLOCKS).map(block).collect::<Result<_>>()?,
            head: linear_no_bias(WIDTH, VOCAB_SIZE, vb.pp("head"))?,
            dtype: options.dtype.into(),
            checkpoint: options.checkpoint,
        })
    }

    /// From `[batch, len]` bytes to the head's input, and the mixtures' load-balancing losses.
    pub fn forward(&self, bytes: &Tensor, train: bool) -> Result<(Tensor, Vec<Tensor>)> {
        let (ids, len) = (bytes.flatten_all()?, bytes.dim(1)?);
        let residual = ops::index_select(&self.embedding, &ids, 0)?.to_dtype(self.dtype)?;
        let mut state = vec![self.first_norm.forward(&residual)?, residual];
        let mut balance_losses = Vec::new();
        for block in self.blocks.iter().map(Arc::clone) {
            let forward = move |x: &[Tensor]| block.forward(&x[0], &x[1], len, train);
            // A checkpointed block keeps no activations: the backward pass recomputes them.
            state = match self.checkpoint && train {
                true => checkpoint_many(&[&state[0], &state[1]], forward)?,
                false => forward(&state)?,
            };
            balance_losses.extend(state.drain(2..));
        }
        Ok((state.swap_remove(0), balance_losses))
    }
}
