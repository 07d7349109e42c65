//! The model: an embedding, a stack of sublayers, a norm and an output layer.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_fused::kv_cache::ConcatKvCache;
use candle_fused::sublayer::{self, Sequences, Stack};
use candle_fused::{Embedding, EmbeddingOptions, RmsNorm, VarBuilder, loss, ops};

use crate::config::Config;
use crate::data::Batch;
use crate::inputs::Inputs;
use crate::options::Options;

pub const EMBEDDING: &str = "model.embed_tokens";
pub const HEAD: &str = "lm_head.weight";

pub struct Model {
    embedding: Embedding,
    /// One, unless each sublayer is to be a node.
    stacks: Vec<Stack>,
    norm: RmsNorm,
    head: Tensor,
    /// The rotary embedding's cosines and sines.
    tables: [Tensor; 2],
    #[cfg(feature = "cuda")]
    pub gate_elements: usize,
    #[cfg(feature = "cuda")]
    pub head_size: usize,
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
        let embedding = candle_fused::embedding(config.vocab_size, hidden, vb.pp(EMBEDDING))?;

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
                false => vb.get((config.vocab_size, hidden), HEAD)?,
            },
            embedding: embedding.with_options(lookup),
            stacks,
            norm: candle_fused::rms_norm(hidden, config.attention.eps, vb.pp("model.norm"))?,
            tables: (config.rope).tables(config.attention.head_size, positions, vb.device())?,
            #[cfg(feature = "cuda")]
            gate_elements: hidden * config.mlp.intermediate_size,
            #[cfg(feature = "cuda")]
            head_size: config.attention.head_size,
        })
    }

    pub fn device(&self) -> &Device {
        self.head.device()
    }

    pub fn inputs(&self, batch: &Batch) -> Result<Inputs> {
        Inputs::new(batch, &self.tables)
    }

    /// Each row of a batch is one sequence.
    fn rows(&self) -> Sequences {
        let [cos, sin] = self.tables.clone();
        Sequences::new(cos, sin)
    }

    pub fn loss(&self, inputs: &Inputs) -> Result<Tensor> {
        let sequences = inputs.packed_sequences().unwrap_or_else(|| self.rows());
        let mut x = self.embedding.forward(&inputs.tokens)?;
        for stack in &self.stacks {
            x = stack.forward(&x, &sequences)?;
        }
        x = self.norm.forward(&x)?.flatten_to(1)?;
        Ok(loss::linear_cross_entropy(&x, &self.head, &inputs.targets)?)
    }

    /// The f32 logits of what follows `tokens`, which follow those in `caches`.
    pub fn next_logits(&self, tokens: &[u32], caches: &mut Caches) -> Result<Tensor> {
        let inputs = Tensor::new(tokens, self.device())?.unsqueeze(0)?;
        let mut x = self.embedding.forward(&inputs)?;
        let sequences = self.rows();
        caches.resize(self.stacks.len(), Vec::new());
        for (stack, caches) in self.stacks.iter().zip(caches) {
            x = stack.forward_cached(&x, &sequences, caches)?;
        }
        let last = self.norm.forward(&x.get(0)?.get(tokens.len() - 1)?)?;
        let logits = ops::linear(&last, &self.head, None)?;
        Ok(logits.to_dtype(DType::F32)?)
    }
}
