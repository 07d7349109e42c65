//! Lets the model continue a prompt.

use anyhow::{Result, ensure};
use candle_fused::no_grad;
use candle_fused::ops::softmax_last_dim;
use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand_chacha::ChaCha8Rng;

use crate::config::Config;
use crate::corpus::{Corpus, check_tokens};
use crate::model::{Caches, Model};
use crate::options::Options;
use crate::vocabulary::Vocabulary;

const TEMPERATURE: f64 = 0.7;
const USUAL_PROMPT_TOKENS: usize = 8;

pub struct Sampler<'a> {
    prompt: Vec<u32>,
    options: &'a Options,
    vocabulary: &'a Vocabulary,
    end_tokens: &'a [u32],
}

impl<'a> Sampler<'a> {
    pub fn new(
        options: &'a Options,
        vocabulary: &'a Vocabulary,
        config: &'a Config,
        corpus: &Corpus,
    ) -> Result<Self> {
        let prompt = match &options.prompt {
            Some(text) => vocabulary.encode(text, true)?,
            None => {
                let given = corpus.is_target.iter().take_while(|is_target| !**is_target);
                let length = Some(given.count()).filter(|&length| length > 1);
                let tokens = corpus.tokens.iter().copied();
                tokens.take(length.unwrap_or(USUAL_PROMPT_TOKENS)).collect()
            }
        };
        ensure!(!prompt.is_empty(), "--prompt is empty");
        check_tokens(&prompt, config)?;
        Ok(Self {
            prompt,
            options,
            vocabulary,
            end_tokens: &config.end_tokens,
        })
    }

    /// The most that a sample takes.
    pub fn positions(&self) -> usize {
        self.prompt.len().saturating_add(self.options.sample)
    }

    /// Every sample draws the same random numbers, so only the model differs.
    pub fn sample(&self, model: &Model) -> Result<String> {
        let (mut tokens, mut caches) = (self.prompt.clone(), Caches::new());
        let (mut rng, mut seen) = (ChaCha8Rng::seed_from_u64(self.options.seed), 0);
        while tokens.len() < self.positions() {
            let logits = no_grad(|| model.next_logits(&tokens[seen..], &mut caches))?;
            let odds = softmax_last_dim(&(logits / TEMPERATURE)?)?.to_vec1::<f32>()?;
            let token = WeightedIndex::new(odds)?.sample(&mut rng) as u32;
            if self.end_tokens.contains(&token) {
                break;
            }
            seen = tokens.len();
            tokens.push(token);
        }
        self.vocabulary.decode(&tokens)
    }
}
