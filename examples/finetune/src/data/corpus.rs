//! The tokens of all records, in four bytes each.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;
use std::io::BufRead;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::format::{self, Contents};
use super::record::{Encoder, Example, Kind};
use super::{IGNORED, RawRecord, text};
use crate::config::Config;
use crate::options::Options;
use crate::vocabulary::Vocabulary;

/// Set in a token that is not learned. No vocabulary needs this bit.
const MASKED: u32 = 1 << 31;
/// Records are tokenised in parallel, this much of them at a time.
const BLOCK_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Corpus {
    tokens: Vec<u32>,
    /// The few labels that are not their place's token.
    other_labels: BTreeMap<usize, u32>,
    /// Whether any record is a conversation.
    pub is_chat: bool,
    /// The token with which the first record that has an end token teaches the model to stop.
    pub end_token: Option<u32>,
}

/// The records of one file.
#[derive(Default)]
pub struct Records {
    pub all: Vec<Record>,
    /// Empty for a plain text.
    pub kinds: BTreeSet<Kind>,
    pub truncated: usize,
    /// How many were left out because none of their tokens is learned.
    pub unlearned: usize,
}

pub struct Record {
    pub tokens: Range<usize>,
    /// A record with a prompt makes no sense in parts.
    pub is_labelled: bool,
    pub is_plain_text: bool,
}

impl Corpus {
    /// Adds a file's tokens.
    pub fn read(
        &mut self,
        path: &Path,
        encoder: &Encoder,
        config: &Config,
        options: &Options,
    ) -> Result<Records> {
        let mut reading = Reading {
            corpus: self,
            records: Records::default(),
            block: Vec::new(),
            block_bytes: 0,
            encoder,
            config,
            options,
        };
        let mut read = || {
            let contents = format::read(path, options.format, &mut |record| reading.push(record));
            // A fault in an earlier record goes before one in the file's syntax.
            reading.flush()?;
            if let Contents::Text(stream) = contents? {
                reading.add_text(stream)?;
            }
            let Records { all, unlearned, .. } = &reading.records;
            ensure!(all.len() + unlearned > 0, "it is empty");
            ensure!(
                !all.is_empty(),
                "none of its {unlearned} records has a token to learn"
            );
            Ok(())
        };
        read().with_context(|| path.display().to_string())?;
        Ok(reading.records)
    }

    pub fn token(&self, at: usize) -> u32 {
        self.tokens[at] & !MASKED
    }

    /// What the model should predict for the place `at`.
    pub fn label(&self, at: usize) -> u32 {
        match self.tokens[at] {
            token if token & MASKED == 0 => token,
            _ => *self.other_labels.get(&at).unwrap_or(&IGNORED),
        }
    }

    pub fn hash(&self, hasher: &mut impl Hasher) {
        for block in self.tokens.chunks(1 << 12) {
            hasher.write(
                &block
                    .iter()
                    .flat_map(|token| token.to_le_bytes())
                    .collect::<Vec<_>>(),
            );
        }
        (self.other_labels.values()).for_each(|label| hasher.write(&label.to_le_bytes()));
    }
}

struct Reading<'a> {
    corpus: &'a mut Corpus,
    records: Records,
    block: Vec<RawRecord>,
    block_bytes: usize,
    encoder: &'a Encoder<'a>,
    config: &'a Config,
    options: &'a Options,
}

impl Reading<'_> {
    fn push(&mut self, record: RawRecord) -> Result<()> {
        self.block_bytes += record.bytes;
        self.block.push(record);
        match self.block_bytes < BLOCK_BYTES {
            true => Ok(()),
            false => self.flush(),
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.block_bytes = 0;
        let encoder = self.encoder;
        let encode = |record: RawRecord| (record.location, encoder.encode(record.fields));
        let examples: Vec<_> = self.block.par_drain(..).map(encode).collect();
        for (location, example) in examples {
            example
                .and_then(|example| self.add(example))
                .context(location)?;
        }
        Ok(())
    }

    fn add(&mut self, mut example: Example) -> Result<()> {
        check_tokens(&example.tokens, self.config)?;
        self.records.kinds.insert(example.kind);
        self.corpus.is_chat |= example.is_chat;
        let is_labelled = example.labels.is_some();
        let mut labels = example.labels.unwrap_or_else(|| example.tokens.clone());
        if is_labelled && let Some(most) = self.limit_passed_by(labels.len())? {
            self.records.truncated += 1;
            example.tokens.truncate(most);
            labels.truncate(most);
        }
        let learned: Vec<u32> = labels
            .iter()
            .skip(1)
            .copied()
            .filter(|&id| id != IGNORED)
            .collect();
        check_tokens(&learned, self.config)?;
        if learned.is_empty() {
            self.records.unlearned += 1;
            return Ok(());
        }
        let (corpus, vocabulary) = (&mut *self.corpus, self.encoder.vocabulary);
        if corpus.end_token.is_none() && example.kind != Kind::Tokens {
            // A line end may follow it.
            let last = learned.iter().rev().take(2);
            corpus.end_token = last.copied().find(|&id| vocabulary.is_added(id));
        }
        let start = corpus.tokens.len();
        for (token, label) in example.tokens.into_iter().zip(labels) {
            if label != token && label != IGNORED {
                corpus.other_labels.insert(corpus.tokens.len(), label);
            }
            corpus.tokens.push(if label == token {
                token
            } else {
                token | MASKED
            });
        }
        let tokens = start..corpus.tokens.len();
        self.records.all.push(Record {
            tokens,
            is_labelled,
            is_plain_text: false,
        });
        Ok(())
    }

    /// The length that `--truncate` cuts a labelled record to, if it is longer.
    fn limit_passed_by(&self, length: usize) -> Result<Option<usize>> {
        let (most, name, remedy) = match (
            self.options.sequence,
            self.config.model.max_position_embeddings,
        ) {
            (Some(most), _) => (most.get(), "--sequence", "raise that, or "),
            (None, Some(most)) => (most, "the model's context", ""),
            (None, None) => return Ok(None),
        };
        ensure!(
            length <= most || self.options.truncate,
            "it has {length} tokens, and {name} is {most}: {remedy}pass --truncate to keep the start \
             of such records"
        );
        Ok((length > most).then_some(most))
    }

    /// A plain text is one record, with no end token of ours.
    fn add_text(&mut self, stream: impl BufRead) -> Result<()> {
        let (tokens, vocabulary): (_, &Vocabulary) =
            (&mut self.corpus.tokens, self.encoder.vocabulary);
        let start = tokens.len();
        if !text::encode_stream(vocabulary, stream, tokens)? {
            return Ok(());
        }
        let missing = vocabulary.missing_start(&tokens[start..]);
        tokens.splice(start..start, missing.iter().copied());
        check_tokens(&tokens[start..], self.config)?;
        ensure!(tokens.len() - start > 1, "it is only one token long");
        self.records.all.push(Record {
            tokens: start..tokens.len(),
            is_labelled: false,
            is_plain_text: true,
        });
        Ok(())
    }
}

pub fn check_tokens(tokens: &[u32], config: &Config) -> Result<()> {
    match tokens
        .iter()
        .find(|&&id| id as usize >= config.model.vocab_size)
    {
        Some(id) => bail!(
            "token {id} is outside the model's vocabulary of {}",
            config.model.vocab_size
        ),
        None => Ok(()),
    }
}
