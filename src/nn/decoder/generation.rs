//! Generation, with a KV cache.

use candle_core::{DType, Module, Result, Tensor};

use super::{Decoder, NAME};
use crate::autograd::mode::no_grad;
use crate::backend::check::fail;
use crate::nn::kv_cache::ConcatKvCache;

/// A prompt goes through the model in parts, which bounds the memory that it takes.
const PREFILL_TOKENS: usize = 512;

/// What a [`Decoder`] remembers of the tokens so far, for [`Decoder::next_logits`].
#[derive(Clone, Debug, Default)]
pub struct DecoderCache {
    layers: Vec<ConcatKvCache>,
    /// LongRoPE reads them again when the sequence outgrows the original context.
    tokens: Vec<Tensor>,
    len: usize,
    padding_mask: Option<Tensor>,
}

impl DecoderCache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// For a batch of prompts that are padded at their start. `mask` is u8, `[batch, prompt's length]`,
    /// and 0 for padding.
    #[must_use]
    pub fn with_padding_mask(mut self, mask: &Tensor) -> Self {
        self.padding_mask = Some(mask.detach());
        self
    }

    /// How many tokens of each sequence it holds.
    pub fn current_seq_len(&self) -> usize {
        self.len
    }

    /// For the first `len` tokens. None after the prompt is padding.
    fn key_mask(&self, len: usize) -> Result<Option<Tensor>> {
        let of_len = |mask: &Tensor| match mask.dims2()? {
            (_, known) if known >= len => mask.narrow(1, 0, len),
            (batch, known) => Tensor::cat(
                &[
                    mask,
                    &Tensor::ones((batch, len - known), DType::U8, mask.device())?,
                ],
                1,
            ),
        };
        self.padding_mask.as_ref().map(of_len).transpose()
    }
}

impl Decoder {
    /// The [logits](Self::logits) of what follows `tokens`, as `[batch, vocabulary]`, without gradients.
    /// `tokens` is `[batch, tokens]`, follows those in `cache`, and joins them. An error leaves the
    /// cache as it was.
    pub fn next_logits(&self, tokens: &Tensor, cache: &mut DecoderCache) -> Result<Tensor> {
        let len = cache.len + self.check_tokens(tokens)?[1];
        let mut sequences = self.sequences(|tables| tables.of_sequence(len))?;
        if let Some(mask) = cache.key_mask(len)? {
            sequences = sequences.with_key_mask(mask);
        }
        let mut ropes = self.tables.iter().map(|tables| &tables.rope);
        let (new, mut layers) = match ropes.any(|rope| rope.is_long(len) != rope.is_long(cache.len))
        {
            true => (
                Tensor::cat(&Vec::from_iter(cache.tokens.iter().chain([tokens])), 1)?,
                Vec::new(),
            ),
            false => (tokens.clone(), cache.layers.clone()),
        };
        let logits = no_grad(|| {
            let x = self
                .layers
                .forward_cached(&self.embed(&new)?, &sequences, &mut layers)?;
            self.logits(&self.norm.forward(&x.get_on_dim(1, x.dim(1)? - 1)?)?)
        })?;
        cache.tokens.push(tokens.detach());
        (cache.layers, cache.len) = (layers, len);
        Ok(logits)
    }

    /// Continues `prompt` by up to `most` tokens, and returns those. `choose` gets each one's logits, as
    /// `[vocabulary]`. Generation ends when it gives none, or before a token of
    /// [`eos_token_ids`](super::DecoderConfig::eos_token_ids).
    pub fn generate(
        &self,
        prompt: &[u32],
        most: usize,
        mut choose: impl FnMut(&Tensor) -> Result<Option<u32>>,
    ) -> Result<Vec<u32>> {
        if prompt.is_empty() {
            return fail(NAME, "the prompt", "have a token", "none");
        }
        let (mut tokens, mut cache) = (prompt.to_vec(), DecoderCache::new());
        while tokens.len() - prompt.len() < most {
            let unseen = &tokens[cache.len..tokens.len().min(cache.len + PREFILL_TOKENS)];
            let logits = self.next_logits(
                &Tensor::new(unseen, self.head().device())?.unsqueeze(0)?,
                &mut cache,
            )?;
            if cache.len < tokens.len() {
                continue;
            }
            match choose(&logits.squeeze(0)?)?
                .filter(|token| !self.config().eos_token_ids.contains(token))
            {
                Some(token) => tokens.push(token),
                None => break,
            }
        }
        Ok(tokens.split_off(prompt.len()))
    }
}
