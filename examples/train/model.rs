//! A small Llama-style transformer over bytes.

use std::sync::Arc;

use candle_core::{D, DType, Result, Tensor};
use candle_fused::{Dropout, Init, VarBuilder, checkpoint_many};

use crate::experts::Experts;
use crate::layers::{Gate, Linear, Norm, matmul};
use crate::options::{NormKind, Options};

pub const CONTEXT: usize = 32;
const BYTES: usize = 256;
const WIDTH: usize = 96;
const HEADS: usize = 3;
const HEAD_DIM: usize = WIDTH / HEADS;
const HIDDEN: usize = 2 * WIDTH;
const BLOCKS: usize = 2;

/// The layers that `--lora` adapts.
pub const ATTENTION_LAYERS: [&str; 4] = ["query", "key", "value", "attention_out"];

enum FeedForward {
    Dense {
        gate: Linear,
        up: Linear,
        activation: Gate,
        down: Linear,
    },
    Mixture(Experts),
}

impl FeedForward {
    fn new(options: &Options, vb: VarBuilder) -> Result<Self> {
        let stock = options.stock;
        if let Some(experts) = options.experts {
            // Two experts of half the width do a dense network's arithmetic.
            return Experts::new(WIDTH, HIDDEN / 2, experts.into(), stock, vb).map(Self::Mixture);
        }
        Ok(Self::Dense {
            gate: Linear::new(WIDTH, HIDDEN, stock, vb.pp("gate"))?,
            up: Linear::new(WIDTH, HIDDEN, stock, vb.pp("up"))?,
            activation: match options.norm {
                NormKind::Poly => Gate::poly(stock, vb.pp("activation"))?,
                _ if stock => Gate::StockSilu,
                _ => Gate::Silu,
            },
            down: Linear::new(HIDDEN, WIDTH, stock, vb.pp("down"))?,
        })
    }

    /// With a mixture's load-balancing loss.
    fn forward(&self, x: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        match self {
            Self::Dense {
                gate,
                up,
                activation,
                down,
            } => {
                let inner = activation.forward(&gate.forward(x)?, &up.forward(x)?)?;
                Ok((down.forward(&inner)?, None))
            }
            Self::Mixture(experts) => experts.forward(x).map(|(y, loss)| (y, Some(loss))),
        }
    }
}

fn norm(options: &Options, vb: VarBuilder) -> Result<Norm> {
    Norm::new(WIDTH, options.norm == NormKind::Layer, options.stock, vb)
}

struct Block {
    /// As [`ATTENTION_LAYERS`] names them.
    projections: [Linear; 4],
    after_attention: Norm,
    feed_forward: FeedForward,
    after_feed_forward: Norm,
    dropout: Option<Dropout>,
    cos: Tensor,
    sin: Tensor,
    /// For stock candle.
    causal_mask: Tensor,
    stock: bool,
}

impl Block {
    fn new(options: &Options, vb: VarBuilder) -> Result<Self> {
        let table = |columns: usize, entry: fn(f32, f32) -> f32| {
            let values =
                (0..CONTEXT * columns).map(|i| entry((i / columns) as f32, (i % columns) as f32));
            Tensor::from_iter(values, vb.device())?
                .reshape((CONTEXT, columns))?
                .to_dtype(options.dtype.into())
        };
        let [query, key, value, out] =
            ATTENTION_LAYERS.map(|name| Linear::new(WIDTH, WIDTH, options.stock, vb.pp(name)));
        Ok(Self {
            projections: [query?, key?, value?, out?],
            after_attention: norm(options, vb.pp("after_attention"))?,
            feed_forward: FeedForward::new(options, vb.pp("feed_forward"))?,
            after_feed_forward: norm(options, vb.pp("after_feed_forward"))?,
            dropout: (options.dropout > 0.0).then(|| Dropout::new(options.dropout)),
            cos: table(HEAD_DIM / 2, |position, pair| angle(position, pair).cos())?,
            sin: table(HEAD_DIM / 2, |position, pair| angle(position, pair).sin())?,
            causal_mask: table(
                CONTEXT,
                |query, key| if key > query { f32::NEG_INFINITY } else { 0.0 },
            )?,
            stock: options.stock,
        })
    }

    /// From the normalised stream and the stream to the next two, then any load-balancing loss.
    fn forward(&self, inputs: &[Tensor], len: usize, train: bool) -> Result<Vec<Tensor>> {
        let drop = |x: Tensor| match &self.dropout {
            Some(dropout) => dropout.forward(&x, train),
            None => Ok(x),
        };
        let attended = drop(self.attend(&inputs[0], len)?)?;
        let (normed, stream) = self.after_attention.forward_add(&attended, &inputs[1])?;
        let (fed, balance_loss) = self.feed_forward.forward(&normed)?;
        let (normed, stream) = self.after_feed_forward.forward_add(&drop(fed)?, &stream)?;
        Ok([normed, stream].into_iter().chain(balance_loss).collect())
    }

    fn attend(&self, x: &Tensor, len: usize) -> Result<Tensor> {
        let [query, key, value, out] = &self.projections;
        let heads = |linear: &Linear| linear.forward(x)?.reshape(((), len, HEADS, HEAD_DIM));
        let (q, k, v) = (heads(query)?, heads(key)?, heads(value)?);
        let mixed = if self.stock {
            self.stock_attention(&q, &k, &v)?
        } else {
            let rope = |x: &Tensor| candle_fused::rotary_emb::rope_thd(x, &self.cos, &self.sin);
            candle_fused::ops::attention(
                &rope(&q)?,
                &rope(&k)?,
                &v,
                (HEAD_DIM as f32).powf(-0.5),
                true,
            )?
        };
        out.forward(&mixed.reshape(x.shape())?)
    }

    fn stock_attention(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let heads_first = |x: &Tensor| x.transpose(1, 2)?.contiguous();
        let rope = |x| candle_nn::rotary_emb::rope_slow(&heads_first(x)?, &self.cos, &self.sin);
        let len = q.dim(1)?;
        let mask = self.causal_mask.narrow(0, 0, len)?.narrow(1, 0, len)?;
        let scores = (matmul(&rope(q)?, &rope(k)?.t()?)? / (HEAD_DIM as f64).sqrt())?
            .broadcast_add(&mask)?;
        let weights = candle_nn::ops::softmax(&scores.to_dtype(DType::F32)?, D::Minus1)?;
        matmul(&weights.to_dtype(v.dtype())?, &heads_first(v)?)?.transpose(1, 2)
    }
}

pub struct Model {
    embedding: Tensor,
    first_norm: Norm,
    blocks: Vec<Arc<Block>>,
    pub head: Linear,
    dtype: DType,
    stock: bool,
    checkpoint: bool,
}

impl Model {
    pub fn new(options: &Options, vb: &VarBuilder) -> Result<Self> {
        let block = |i| Block::new(options, vb.pp("blocks").pp(i)).map(Arc::new);
        let spread = Init::Randn {
            mean: 0.0,
            stdev: 0.5,
        };
        Ok(Self {
            embedding: vb.get_with_hints((BYTES, WIDTH), "embedding.weight", spread)?,
            first_norm: norm(options, vb.pp("first_norm"))?,
            blocks: (0..BLOCKS).map(block).collect::<Result<_>>()?,
            head: Linear::new(WIDTH, BYTES, options.stock, vb.pp("head"))?,
            dtype: options.dtype.into(),
            stock: options.stock,
            checkpoint: options.checkpoint,
        })
    }

    /// From `[sequences, len]` bytes to the head's input, and the mixtures' load-balancing losses.
    pub fn forward(&self, bytes: &Tensor, train: bool) -> Result<(Tensor, Vec<Tensor>)> {
        let select = if self.stock {
            Tensor::index_select
        } else {
            candle_fused::ops::index_select
        };
        let stream = select(&self.embedding, &bytes.flatten_all()?, 0)?.to_dtype(self.dtype)?;
        let (mut state, len) = (
            vec![self.first_norm.forward(&stream)?, stream],
            bytes.dim(1)?,
        );
        let mut balance_losses = Vec::new();
        for block in self.blocks.iter().map(Arc::clone) {
            let forward = move |inputs: &[Tensor]| block.forward(inputs, len, train);
            state = match self.checkpoint && train {
                true => checkpoint_many(&[&state[0], &state[1]], forward)?,
                false => forward(&state)?,
            };
            balance_losses.extend(state.drain(2..));
        }
        Ok((state.swap_remove(0), balance_losses))
    }
}

fn angle(position: f32, pair: f32) -> f32 {
    position * 1000f32.powf(-2.0 * pair / HEAD_DIM as f32)
}
