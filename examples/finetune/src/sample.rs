//! Lets the model continue a prompt.

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use candle_fused::decoder::{Decoder, DecoderCache};
use candle_fused::ops::softmax_last_dim;
use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand_chacha::ChaCha8Rng;

use crate::config::Config;
use crate::data::{Batches, Encoder, check_tokens};
use crate::options::Options;
use crate::stop;
use crate::vocabulary::Vocabulary;

const TEMPERATURE: f64 = 0.7;
/// A prompt goes through the model in parts, so that it takes less memory than a step.
const MAX_PREFILL_TOKENS: usize = 128;

pub struct Sampler<'a> {
    prompt: Vec<u32>,
    /// The most that a sample takes, with its prompt.
    positions: usize,
    prefill_tokens: usize,
    seed: u64,
    vocabulary: &'a Vocabulary,
    end_tokens: Vec<u32>,
}

impl<'a> Sampler<'a> {
    /// `None` with `--sample 0`.
    pub fn new(
        options: &Options,
        encoder: &Encoder<'a>,
        config: &Config,
        batches: &Batches,
    ) -> Result<Option<Self>> {
        if options.sample == 0 {
            return Ok(None);
        }
        let prompt = match &options.prompt {
            Some(text) => encoder
                .prompt(text, batches.is_chat())
                .context("--prompt")?,
            None => batches.prompt.clone(),
        };
        ensure!(!prompt.is_empty(), "--prompt is empty");
        check_tokens(&prompt, config)?;
        let (positions, context) = (
            prompt.len().saturating_add(options.sample),
            config.context(),
        );
        // A long first record is no fault of the user's flags, so its sample is only shorter.
        ensure!(
            positions <= context || (options.prompt.is_none() && options.sample < context),
            "the prompt and --sample take {positions} positions, and `max_position_embeddings` is {context}"
        );
        let learned = [encoder.vocabulary.end_token(), batches.end_token()];
        Ok(Some(Self {
            prompt,
            positions: positions.min(context),
            prefill_tokens: MAX_PREFILL_TOKENS.min(batches.sequence),
            seed: options.seed,
            vocabulary: encoder.vocabulary,
            end_tokens: (config.model.eos_token_ids.iter().copied())
                .chain(learned.into_iter().flatten())
                .collect(),
        }))
    }

    /// Every sample draws the same random numbers, so only the model differs.
    pub fn sample(&self, model: &Decoder) -> Result<String> {
        let (mut tokens, mut cache) = (self.prompt.clone(), DecoderCache::new());
        let (mut rng, mut seen) = (ChaCha8Rng::seed_from_u64(self.seed), 0);
        while tokens.len() < self.positions && !stop::is_requested() {
            let end = tokens.len().min(seen + self.prefill_tokens);
            let unseen = Tensor::new(&tokens[seen..end], model.head().device())?;
            let logits = model
                .next_logits(&unseen.unsqueeze(0)?, &mut cache)?
                .squeeze(0)?;
            seen = end;
            if seen < tokens.len() {
                continue;
            }
            let odds = softmax_last_dim(&(logits / TEMPERATURE)?)?.to_vec1::<f32>()?;
            let token = WeightedIndex::new(odds)
                .context("the model's logits are not finite")?
                .sample(&mut rng) as u32;
            if self.end_tokens.contains(&token) {
                break;
            }
            tokens.push(token);
        }
        self.vocabulary.decode(&tokens)
    }
}
