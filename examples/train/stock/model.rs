//! The model of ../model.rs, with the same weights, on stock candle.

use candle_core::{D, DType, Result, Tensor};
use candle_nn::VarBuilder;
use candle_nn::rotary_emb::rope_slow;

use super::experts::Experts;
use super::layers::{GatedMlp, Linear, matmul, norm};
use crate::model::{
    BLOCKS, CONTEXT, HEAD_DIM, HEADS, INTERMEDIATE, PROJECTIONS, VOCAB_SIZE, WIDTH,
};
use crate::options::{NormKind, Options};
use crate::weights::{embedding_table, norm_parameters, poly_norm_parameters, rope_tables};

type NormParameters = (Tensor, Option<Tensor>);

enum FeedForward {
    Dense(GatedMlp),
    Mixture(Experts),
}

impl FeedForward {
    fn new(options: &Options, vb: VarBuilder) -> Result<Self> {
        if let Some(count) = options.experts {
            return Experts::new(count.into(), vb).map(Self::Mixture);
        }
        let poly_norm =
            (options.norm == NormKind::Poly).then(|| poly_norm_parameters(vb.pp("activation")));
        GatedMlp::new(
            ["gate", "up", "down"],
            INTERMEDIATE,
            poly_norm.transpose()?,
            vb,
        )
        .map(Self::Dense)
    }
}

struct Block {
    projections: [Linear; 4],
    after_attention: NormParameters,
    feed_forward: FeedForward,
    after_feed_forward: NormParameters,
}

pub struct Model {
    embedding: Tensor,
    first_norm: NormParameters,
    blocks: Vec<Block>,
    head: Linear,
    rope: [Tensor; 2],
    causal_mask: Tensor,
    dtype: DType,
}

impl Model {
    pub fn new(options: &Options, vb: &VarBuilder) -> Result<Self> {
        let block = |i| {
            let vb = vb.pp("blocks").pp(i);
            let [query, key, value, out] =
                PROJECTIONS.map(|name| Linear::new(WIDTH, WIDTH, vb.pp(name)));
            Ok(Block {
                projections: [query?, key?, value?, out?],
                after_attention: norm_parameters(options.norm, vb.pp("after_attention"))?,
                feed_forward: FeedForward::new(options, vb.pp("feed_forward"))?,
                after_feed_forward: norm_parameters(options.norm, vb.pp("after_feed_forward"))?,
            })
        };
        let dtype = options.dtype.into();
        let bias = |i| {
            if i % CONTEXT > i / CONTEXT {
                f32::NEG_INFINITY
            } else {
                0.0
            }
        };
        let mask = Tensor::from_iter((0..CONTEXT * CONTEXT).map(bias), vb.device())?;
        Ok(Self {
            embedding: embedding_table(vb)?,
            first_norm: norm_parameters(options.norm, vb.pp("first_norm"))?,
            blocks: (0..BLOCKS).map(block).collect::<Result<_>>()?,
            head: Linear::new(WIDTH, VOCAB_SIZE, vb.pp("head"))?,
            rope: rope_tables(dtype, vb.device())?,
            causal_mask: mask.reshape((CONTEXT, CONTEXT))?.to_dtype(dtype)?,
            dtype,
        })
    }

    /// From `[batch, len]` bytes to f32 logits, and the mixtures' load-balancing losses.
    pub fn forward(&self, bytes: &Tensor) -> Result<(Tensor, Vec<Tensor>)> {
        let (ids, len) = (bytes.flatten_all()?, bytes.dim(1)?);
        let mut residual = self.embedding.index_select(&ids, 0)?.to_dtype(self.dtype)?;
        let (mut normed, mut balance_losses) = (norm(&residual, &self.first_norm)?, Vec::new());
        for block in &self.blocks {
            residual = (self.attend(&block.projections, &normed, len)? + residual)?;
            normed = norm(&residual, &block.after_attention)?;
            let y = match &block.feed_forward {
                FeedForward::Dense(mlp) => mlp.forward(&normed)?,
                FeedForward::Mixture(experts) => {
                    let (y, loss) = experts.forward(&normed)?;
                    balance_losses.push(loss);
                    y
                }
            };
            residual = (y + residual)?;
            normed = norm(&residual, &block.after_feed_forward)?;
        }
        Ok((
            self.head.forward(&normed)?.to_dtype(DType::F32)?,
            balance_losses,
        ))
    }

    fn attend(&self, projections: &[Linear; 4], x: &Tensor, len: usize) -> Result<Tensor> {
        let ([query, key, value, out], [cos, sin]) = (projections, &self.rope);
        let heads = |layer: &Linear| {
            let y = layer.forward(x)?.reshape(((), len, HEADS, HEAD_DIM))?;
            y.transpose(1, 2)?.contiguous()
        };
        let q = rope_slow(&heads(query)?, cos, sin)?;
        let k = rope_slow(&heads(key)?, cos, sin)?;
        let mask = self.causal_mask.narrow(0, 0, len)?.narrow(1, 0, len)?;
        let scores = (matmul(&q, &k.t()?)? / (HEAD_DIM as f64).sqrt())?.broadcast_add(&mask)?;
        let weights = candle_nn::ops::softmax(&scores.to_dtype(DType::F32)?, D::Minus1)?;
        let y = matmul(&weights.to_dtype(x.dtype())?, &heads(value)?)?;
        out.forward(&y.transpose(1, 2)?.reshape(x.shape())?)
    }
}
