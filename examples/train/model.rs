//! A small Llama-style transformer over bytes, with f32 weights and activations of any dtype.

use candle_core::{D, DType, Device, Result, Tensor};

use crate::experts::Experts;
use crate::layers::{Gate, Linear, Norm, Parameters, matmul};

pub const CONTEXT: usize = 32;
const BYTES: usize = 256;
const WIDTH: usize = 96;
const HEADS: usize = 3;
const HEAD_DIM: usize = WIDTH / HEADS;
const HIDDEN: usize = 2 * WIDTH;
const BLOCKS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum NormKind {
    /// RMSNorm, fused with the residual add
    Rms,
    /// LayerNorm
    Layer,
    /// RMSNorm, and PolyNorm in place of SiLU
    Poly,
}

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
    fn new(
        kind: NormKind,
        experts: Option<usize>,
        stock: bool,
        p: &mut Parameters,
    ) -> Result<Self> {
        if let Some(experts) = experts {
            // Two experts of half the width do a dense network's arithmetic.
            return Experts::new(WIDTH, HIDDEN / 2, experts, stock, p).map(Self::Mixture);
        }
        Ok(Self::Dense {
            gate: Linear::new(WIDTH, HIDDEN, p)?,
            up: Linear::new(WIDTH, HIDDEN, p)?,
            activation: match kind {
                NormKind::Poly => Gate::poly(stock, p)?,
                _ if stock => Gate::StockSilu,
                _ => Gate::Silu,
            },
            down: Linear::new(HIDDEN, WIDTH, p)?,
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

struct Block {
    query: Linear,
    key: Linear,
    value: Linear,
    attention_out: Linear,
    after_attention: Norm,
    feed_forward: FeedForward,
    after_feed_forward: Norm,
}

pub struct Model {
    embedding: Tensor,
    first_norm: Norm,
    blocks: Vec<Block>,
    head: Linear,
    cos: Tensor,
    sin: Tensor,
    causal_mask: Tensor,
    stock: bool,
}

impl Model {
    pub fn new(
        kind: NormKind,
        experts: Option<usize>,
        stock: bool,
        dtype: DType,
        device: &Device,
        p: &mut Parameters,
    ) -> Result<Self> {
        let norm = |p: &mut Parameters| Norm::new(WIDTH, kind == NormKind::Layer, stock, p);
        let block = |_| {
            Ok(Block {
                query: Linear::new(WIDTH, WIDTH, p)?,
                key: Linear::new(WIDTH, WIDTH, p)?,
                value: Linear::new(WIDTH, WIDTH, p)?,
                attention_out: Linear::new(WIDTH, WIDTH, p)?,
                after_attention: norm(p)?,
                feed_forward: FeedForward::new(kind, experts, stock, p)?,
                after_feed_forward: norm(p)?,
            })
        };
        let table = |columns: usize, entry: fn(f32, f32) -> f32| {
            let values =
                (0..CONTEXT * columns).map(|i| entry((i / columns) as f32, (i % columns) as f32));
            Tensor::from_iter(values, device)?
                .reshape((CONTEXT, columns))?
                .to_dtype(dtype)
        };
        Ok(Self {
            blocks: (0..BLOCKS).map(block).collect::<Result<_>>()?,
            embedding: p.normal((BYTES, WIDTH), 0.0, 0.5)?,
            first_norm: norm(p)?,
            head: Linear::new(WIDTH, BYTES, p)?,
            cos: table(HEAD_DIM / 2, |position, pair| angle(position, pair).cos())?,
            sin: table(HEAD_DIM / 2, |position, pair| angle(position, pair).sin())?,
            causal_mask: table(
                CONTEXT,
                |query, key| if key > query { f32::NEG_INFINITY } else { 0.0 },
            )?,
            stock,
        })
    }

    /// From `[sequences, len]` bytes to f32 `[sequences * len, 256]` logits, and the mixtures'
    /// load-balancing losses.
    pub fn forward(&self, bytes: &Tensor) -> Result<(Tensor, Vec<Tensor>)> {
        let select = if self.stock {
            Tensor::index_select
        } else {
            candle_fused::ops::index_select
        };
        let embedded = select(&self.embedding, &bytes.flatten_all()?, 0)?;
        let mut stream = embedded.to_dtype(self.cos.dtype())?;
        let mut normed = self.first_norm.forward(&stream)?;
        let mut balance_losses = Vec::new();
        for block in &self.blocks {
            let attended = self.attend(block, &normed, bytes.dim(1)?)?;
            (normed, stream) = block.after_attention.forward_add(&attended, &stream)?;
            let (fed, balance_loss) = block.feed_forward.forward(&normed)?;
            balance_losses.extend(balance_loss);
            (normed, stream) = block.after_feed_forward.forward_add(&fed, &stream)?;
        }
        Ok((
            self.head.forward(&normed)?.to_dtype(DType::F32)?,
            balance_losses,
        ))
    }

    fn attend(&self, block: &Block, x: &Tensor, len: usize) -> Result<Tensor> {
        let heads = |linear: &Linear| {
            linear
                .forward(x)?
                .reshape(((), len, HEADS, HEAD_DIM))?
                .transpose(1, 2)?
                .contiguous()
        };
        let rope = if self.stock {
            candle_nn::rotary_emb::rope_slow
        } else {
            candle_fused::rotary_emb::rope
        };
        let query = rope(&heads(&block.query)?, &self.cos, &self.sin)?;
        let key = rope(&heads(&block.key)?, &self.cos, &self.sin)?;

        let mask = self.causal_mask.narrow(0, 0, len)?.narrow(1, 0, len)?;
        let scores =
            (matmul(&query, &key.t()?)? / (HEAD_DIM as f64).sqrt())?.broadcast_add(&mask)?;
        let weights = if self.stock {
            candle_nn::ops::softmax(&scores.to_dtype(DType::F32)?, D::Minus1)?
                .to_dtype(x.dtype())?
        } else {
            candle_fused::ops::softmax_last_dim(&scores)?
        };
        let mixed = matmul(&weights, &heads(&block.value)?)?;
        block
            .attention_out
            .forward(&mixed.transpose(1, 2)?.reshape(x.shape())?)
    }
}

fn angle(position: f32, pair: f32) -> f32 {
    position * 1000f32.powf(-2.0 * pair / HEAD_DIM as f32)
}
