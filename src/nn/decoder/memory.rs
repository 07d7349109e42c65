//! How much memory a decoder takes, worked out from its sizes.

use super::Decoder;
use super::config::Layer;
use crate::autograd::node::carries_gradient;

/// What [`Decoder::expected_memory`] returns, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExpectedMemory {
    /// All weights as they are stored, with any adapters.
    pub weights: usize,
    /// The peak of the activations and the gradients together.
    pub passes: usize,
}

impl Decoder {
    /// An estimate for the [`loss`](Self::loss) and the gradients of a batch of so many `tokens`.
    pub fn expected_memory(&self, tokens: usize) -> ExpectedMemory {
        let (config, head) = (self.config(), self.head());
        let (size, hidden) = (head.dtype().size_in_bytes(), config.attention.hidden_size);
        let (stream, of_head) = (tokens * hidden * size, head.elem_count() * size);
        let of_tokens = of_head * if config.tie_word_embeddings { 1 } else { 2 };
        let [stored, trained] = self.layers.parameter_bytes();

        let (attention, count) = (config.attention, config.layers.len());
        let queries = attention.heads * attention.head_size;
        let keys = attention.kv_heads * attention.head_size;
        let qkv = tokens * size * (queries + 2 * keys);
        let raw = if attention.qk_norm {
            tokens * size * (queries + keys)
        } else {
            0
        };
        let of_attention = qkv + raw + tokens * size * queries;
        // The gate's two inputs, and for experts their results.
        let of_mlp = |layer: &Layer, tokens: usize| match config.moe.filter(|_| layer.has_experts) {
            Some((moe, _)) => tokens * size * moe.top_k * (2 * moe.intermediate_size + hidden),
            None => tokens * size * 2 * config.mlp.intermediate_size,
        };
        let inputs = stream * if config.mlp.post_norm { 4 } else { 2 };
        let whole = |layer: &Layer| inputs + of_attention + of_mlp(layer, tokens);
        let at_once = self
            .layers
            .chunk_tokens(head.dtype())
            .filter(|_| config.is_checkpointed());
        let at_once = at_once.map_or(tokens, |chunk| chunk.min(tokens));
        let widest = config
            .layers
            .iter()
            .map(|layer| of_mlp(layer, at_once))
            .max()
            .unwrap_or(0);
        let (kept, recomputed) = match (
            config.is_checkpointed(),
            config.offload && head.device().is_cuda(),
        ) {
            (false, _) => (config.layers.iter().map(whole).sum(), 0),
            (true, false) => (count * stream, stream + of_attention + widest),
            (true, true) => (stream, 3 * stream + of_attention + widest),
        };

        // The LM head has a chunk of logits, and its gradients in f32 beside their rounded copies.
        let trains_head = carries_gradient(head);
        let logits = self.logit_rows().unwrap_or(tokens).min(tokens) * config.vocab_size * size;
        let most_logits = if head.device().is_cpu() {
            128 << 20
        } else {
            840_000_000
        };
        let wide_head = usize::from(trains_head) * 4 * head.elem_count();
        let in_head = kept + 3 * stream + 4 * tokens * hidden + wide_head + logits.min(most_logits);

        // A layer's backward pass has the gradients of its activations, and a copy of its widest weights.
        let copy = 2 * hidden * config.mlp.intermediate_size * size;
        let working = recomputed + 4 * stream + copy + (widest * 3 / 2).max(2 * qkv + 2 * stream);
        let in_layers = kept.max(trained) + working + usize::from(trains_head) * of_head;
        // A tied head and embedding have a gradient each, and then their sum.
        let at_end = trained + usize::from(trains_head) * (3 * of_head + 4 * stream);
        ExpectedMemory {
            weights: stored + of_tokens,
            passes: in_head.max(in_layers).max(at_end),
        }
    }
}
