//! The model: an embedding, a stack of sublayers, a norm and an output layer.

use anyhow::{Result, ensure};
use candle_core::{DType, Module, Tensor};
use candle_fused::kv_cache::ConcatKvCache;
use candle_fused::sublayer::{self, Sequences, Stack};
use candle_fused::{Embedding, EmbeddingOptions, RmsNorm, VarBuilder, loss, ops};

use crate::config::Config;
use crate::options::Options;

pub const EMBEDDING: &str = "model.embed_tokens";
pub const HEAD: &str = "lm_head.weight";

pub struct Model {
    embedding: Embedding,
    /// One, unless each sublayer is to be a node.
    stacks: Vec<Stack>,
    norm: RmsNorm,
    head: Tensor,
    sequences: Sequences,
    #[cfg(feature = "cuda")]
    pub gate_elements: usize,
}

/// The keys and values so far, for each stack.
pub type Caches = Vec<Vec<ConcatKvCache>>;

impl Model {
    pub fn new(
        config: &Config,
        options: &Options,
        positions: usize,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let (hidden, layers) = (config.attention.hidden_size, config.windows.len());
        let mut lookup = EmbeddingOptions::new();
        lookup.padding_idx = config.padding_token;
        let embedding = candle_fused::embedding(config.words, hidden, vb.pp(EMBEDDING))?;

        let count = match options.plain_backward {
            true => 2 * layers,
            false => 1,
        };
        let mut stacks = vec![Stack::new(); count];
        for (layer, window) in config.windows.iter().enumerate() {
            let vb = vb.pp("model.layers").pp(layer);
            let mut attention = sublayer::self_attention(config.attention, vb.clone())?;
            if let Some(tokens) = *window {
                attention = attention.with_sliding_window(tokens)?;
            }
            let mlp = sublayer::gated_mlp(config.mlp, vb)?.with_activation(config.activation)?;
            let recomputes = options.checkpointing;
            stacks[2 * layer % count].push_attention(attention.with_checkpointing(recomputes));
            stacks[(2 * layer + 1) % count].push_mlp(mlp.with_checkpointing(recomputes));
        }
        ensure!(
            !vb.contains_tensor(&format!("model.layers.{layers}.input_layernorm.weight")),
            "the weights have more than the {layers} layers of `num_hidden_layers`"
        );
        Ok(Self {
            head: match config.is_tied {
                true => embedding.embeddings().clone(),
                false => vb.get((config.words, hidden), HEAD)?,
            },
            embedding: embedding.with_options(lookup),
            stacks,
            norm: candle_fused::rms_norm(hidden, config.attention.eps, vb.pp("model.norm"))?,
            sequences: (config.rope).tables(config.attention.head_size, positions, vb.device())?,
            #[cfg(feature = "cuda")]
            gate_elements: hidden * config.mlp.intermediate_size,
        })
    }

    fn hidden(&self, inputs: &Tensor) -> Result<Tensor> {
        let mut x = self.embedding.forward(inputs)?;
        for stack in &self.stacks {
            x = stack.forward(&x, &self.sequences)?;
        }
        Ok(self.norm.forward(&x)?.flatten_to(1)?)
    }

    pub fn loss(&self, [inputs, targets]: &[Tensor; 2]) -> Result<Tensor> {
        Ok(loss::linear_cross_entropy(
            &self.hidden(inputs)?,
            &self.head,
            targets,
        )?)
    }

    /// The f32 logits of what follows `tokens`, which follow those in `caches`.
    pub fn next_logits(&self, tokens: &[u32], caches: &mut Caches) -> Result<Tensor> {
        let inputs = Tensor::new(tokens, self.head.device())?.unsqueeze(0)?;
        let mut x = self.embedding.forward(&inputs)?;
        caches.resize(self.stacks.len(), Vec::new());
        for (stack, caches) in self.stacks.iter().zip(caches) {
            x = stack.forward_cached(&x, &self.sequences, caches)?;
        }
        let last = self.norm.forward(&x.get(0)?.get(tokens.len() - 1)?)?;
        let logits = ops::linear(&last, &self.head, None)?;
        Ok(logits.to_dtype(DType::F32)?)
    }
}
