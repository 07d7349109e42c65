//! Cuts the stream of tokens into sequences, and deals those out.

use std::hash::Hasher;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::corpus::Corpus;
use crate::options::Options;

/// A target that the loss leaves out.
const IGNORED: u32 = u32::MAX;
const MOST_VALIDATION_SEQUENCES: usize = 32;

pub struct Batches {
    corpus: Corpus,
    length: usize,
    size: usize,
    /// Where the sequences start.
    training: Vec<usize>,
    validation: Vec<usize>,
    /// `None` keeps their order.
    seed: Option<u64>,
    /// The latest epoch, and its order.
    shuffled: Option<(usize, Vec<usize>)>,
}

pub struct Batch {
    inputs: Vec<u32>,
    targets: Vec<u32>,
    length: usize,
}

impl Batch {
    /// How many targets the loss is the mean of.
    pub fn weight(&self) -> f64 {
        self.targets.iter().filter(|&&id| id != IGNORED).count() as f64
    }

    /// `[sequences, length]`, and the flat targets.
    pub fn to_device(&self, device: &Device) -> Result<[Tensor; 2]> {
        let inputs = Tensor::from_slice(&self.inputs, ((), self.length), device)?;
        Ok([inputs, Tensor::new(&*self.targets, device)?])
    }
}

impl Batches {
    pub fn new(corpus: Corpus, options: &Options) -> Result<Self> {
        let (length, tokens) = (options.sequence.get(), corpus.tokens.len());
        let has_target = |start: &usize| {
            corpus.is_target[start + 1..]
                .iter()
                .take(length)
                .any(|t| *t)
        };
        let mut training: Vec<_> = (0..tokens).step_by(length).filter(has_target).collect();
        let count = training.len();
        let usual = (count / 10).clamp(1, MOST_VALIDATION_SEQUENCES);
        let held_out = options.validation.unwrap_or(usual);
        ensure!(
            count > held_out,
            "{} is too short: its {tokens} tokens make {count} sequences of {length}, and validation \
             takes {held_out}; lower --sequence or --validation",
            options.data.display()
        );
        Ok(Self {
            validation: training.split_off(count - held_out),
            training,
            corpus,
            length,
            size: options.batch.get(),
            seed: (!options.in_order).then_some(options.seed),
            shuffled: None,
        })
    }

    pub fn corpus(&self) -> &Corpus {
        &self.corpus
    }

    /// Of training, and of validation.
    pub fn counts(&self) -> [usize; 2] {
        [self.training.len(), self.validation.len()]
    }

    /// It depends on `index` alone, so that a resumed run gets the same.
    pub fn training(&mut self, index: usize) -> Batch {
        let starts: Vec<usize> = (index * self.size..(index + 1) * self.size)
            .map(|sequence| self.start_of(sequence))
            .collect();
        self.batch(&starts)
    }

    pub fn validation(&self) -> impl Iterator<Item = Batch> {
        (self.validation.chunks(self.size)).map(|starts| self.batch(starts))
    }

    fn start_of(&mut self, sequence: usize) -> usize {
        let (epoch, place) = (
            sequence / self.training.len(),
            sequence % self.training.len(),
        );
        let Some(seed) = self.seed else {
            return self.training[place];
        };
        self.shuffled.take_if(|(latest, _)| *latest != epoch);
        let shuffle = || {
            let (mut order, mut rng) = (self.training.clone(), ChaCha8Rng::seed_from_u64(seed));
            rng.set_stream(epoch as u64);
            order.shuffle(&mut rng);
            (epoch, order)
        };
        self.shuffled.get_or_insert_with(shuffle).1[place]
    }

    /// The last sequence is padded, after all that has a target.
    fn batch(&self, starts: &[usize]) -> Batch {
        let Corpus { tokens, is_target } = &self.corpus;
        let places = || starts.iter().flat_map(|&start| start..start + self.length);
        let target = |at: usize| match is_target.get(at + 1) {
            Some(true) => tokens[at + 1],
            _ => IGNORED,
        };
        Batch {
            inputs: places().map(|at| *tokens.get(at).unwrap_or(&0)).collect(),
            targets: places().map(target).collect(),
            length: self.length,
        }
    }

    /// Tells this data from other data, the same way in every build.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = fnv::FnvHasher::default();
        for (token, is_target) in self.corpus.tokens.iter().zip(&self.corpus.is_target) {
            hasher.write(&token.to_le_bytes());
            hasher.write_u8(u8::from(*is_target));
        }
        hasher.finish()
    }
}
