//! Chooses the batches' shape, splits the data into training and validation, and deals it out.

use std::hash::Hasher;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_fused::World;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use twox_hash::XxHash3_64;

use super::IGNORED;
use super::corpus::{Corpus, Record, Records};
use super::layout::{Batch, Piece, Split};
use super::packing::Packer;
use super::record::Encoder;
use crate::config::Config;
use crate::options::Options;
use crate::ranks::{Portion, portions};

const USUAL_SEQUENCE: usize = 256;
const USUAL_BATCH: usize = 4;
/// The defaults let a batch grow beyond this only for a single labelled record, since memory grows with it.
const MAX_USUAL_TOKENS: usize = 4096;
const MAX_USUAL_VALIDATION: usize = 32;
const USUAL_PROMPT_TOKENS: usize = 8;
/// A grown length is a multiple of this, which suits the GEMMs' tiles.
const ALIGNMENT: usize = 64;

pub struct Batches {
    corpus: Corpus,
    pub sequence: usize,
    pub size: usize,
    training: Split,
    validation: Split,
    packer: Packer,
    /// The start of the first record, for a sample to continue.
    pub prompt: Vec<u32>,
    /// What was read, for the user to check.
    pub summary: String,
}

impl Batches {
    pub fn new(encoder: &Encoder, config: &Config, options: &Options) -> Result<Self> {
        let mut corpus = Corpus::default();
        let mut read = |path| corpus.read(path, encoder, config, options);
        let records = read(options.data()?)?;
        let held_out = options.eval_data.as_deref().map(read).transpose()?;
        let all = || {
            records
                .all
                .iter()
                .chain(held_out.iter().flat_map(|file| &file.all))
        };
        let [size, sequence] = shape(all(), config, options);
        options.check_step(size, sequence)?;

        let mut training = cut(&records.all, sequence);
        let validation = match &held_out {
            Some(file) => cut(&file.all, sequence),
            None => hold_out(&mut training, records.all.len() == 1, sequence, options)?,
        };
        let mut summary = describe(&records, training.len(), sequence);
        summary += &format!(", with {} held out", validation.len());
        for (path, file) in [
            (&options.data, Some(&records)),
            (&options.eval_data, held_out.as_ref()),
        ] {
            summary.extend(
                path.iter()
                    .zip(file)
                    .flat_map(|(path, file)| losses(path, file)),
            );
        }
        let [training, validation] =
            [training, validation].map(|pieces| Split::new(pieces, size, sequence));
        let seed = (!options.in_order).then_some(options.seed);
        Ok(Self {
            prompt: prompt(&corpus, &records.all[0]),
            packer: training.packer(seed, options.epochs),
            corpus,
            sequence,
            size,
            training,
            validation,
            summary,
        })
    }

    pub fn is_chat(&self) -> bool {
        self.corpus.is_chat
    }

    /// The token that the data ends its answers with.
    pub fn end_token(&self) -> Option<u32> {
        self.corpus.end_token
    }

    pub fn held_out(&self) -> usize {
        self.validation.pieces.len()
    }

    /// How many training batches are left. Only with `--epochs` is there an end.
    pub fn count(&self) -> usize {
        self.packer.clone().count()
    }

    /// Passes over the batches that a resumed run has had.
    pub fn skip(&mut self, count: usize) {
        self.packer.by_ref().take(count).for_each(drop);
    }

    /// This rank's share of the next `count` training batches, or of fewer at the end of the last epoch. And
    /// the number of targets in all of them.
    pub fn take(&mut self, count: usize, world: &World) -> (Vec<Batch>, f64) {
        let all = Vec::from_iter(self.packer.by_ref().take(count));
        let own = portions(all.len(), world.rank(), world.size()).filter_map(
            |Portion { batch, part, parts }| {
                let indices = Vec::from_iter(all[batch].iter().copied().skip(part).step_by(parts));
                (!indices.is_empty())
                    .then(|| self.training.batch(&self.corpus, &indices, parts > 1))
            },
        );
        (
            own.collect(),
            self.training.weight(&self.corpus, &all.concat()) as f64,
        )
    }

    /// This rank's share.
    pub fn validation(&self, world: &World) -> impl Iterator<Item = Batch> {
        let all = self.validation.packer(None, Some(1.0));
        (all.skip(world.rank()).step_by(world.size()))
            .map(|indices| self.validation.batch(&self.corpus, &indices, false))
    }

    /// Tells this data from other data, the same way in every build.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = XxHash3_64::new();
        self.corpus.hash(&mut hasher);
        (self.training.pieces.iter())
            .for_each(|piece| hasher.write(&(piece.end as u64).to_le_bytes()));
        hasher.finish()
    }
}

/// `--batch` and `--sequence`, as given or as the records need them.
fn shape<'a>(
    records: impl Iterator<Item = &'a Record>,
    config: &Config,
    options: &Options,
) -> [usize; 2] {
    let size = options.batch.map(NonZeroUsize::get);
    if let Some(sequence) = options.sequence {
        return [size.unwrap_or(USUAL_BATCH), sequence.get()];
    }
    let context = config.context();
    let stays_whole = |record: &&Record| {
        record.is_labelled
            || (!record.is_plain_text && record.tokens.len() <= context.min(MAX_USUAL_TOKENS))
    };
    let longest = records
        .filter(stays_whole)
        .map(|record| record.tokens.len())
        .max();
    let usual = options.former.sequence.unwrap_or(USUAL_SEQUENCE);
    let grown = longest.filter(|&longest| longest > usual);
    let sequence = grown
        .map_or(usual, |longest| longest.next_multiple_of(ALIGNMENT))
        .min(context);
    [
        size.unwrap_or((MAX_USUAL_TOKENS / sequence).clamp(1, USUAL_BATCH)),
        sequence,
    ]
}

/// A record's last token is only a target, so it takes no position.
fn cut(records: &[Record], sequence: usize) -> Vec<Piece> {
    let pieces = |record: &Record| {
        let (start, end) = (record.tokens.start, record.tokens.end - 1);
        (start..end)
            .step_by(sequence)
            .map(move |start| start..end.min(start + sequence))
    };
    records.iter().flat_map(pieces).collect()
}

/// Moves a seeded sample out of `pieces`. One long text gives its end, which continues nothing that is trained.
fn hold_out(
    pieces: &mut Vec<Piece>,
    is_one_text: bool,
    sequence: usize,
    options: &Options,
) -> Result<Vec<Piece>> {
    let total = pieces.len();
    let usual = (total / 10).clamp(1, MAX_USUAL_VALIDATION).min(total - 1);
    let former = options
        .former
        .validation
        .filter(|&count| count <= total / 2);
    let count = options.validation.or(former).unwrap_or(usual);
    ensure!(
        count < total,
        "{} is too short: it makes {total} records or sequences of up to {sequence} tokens, and \
         --validation takes {count}",
        options.data()?.display()
    );
    if !is_one_text {
        let mut rng = ChaCha8Rng::seed_from_u64(options.seed);
        // The epochs' orders use the streams from 0 up.
        rng.set_stream(u64::MAX);
        pieces.shuffle(&mut rng);
    }
    let mut held_out = pieces.split_off(total - count);
    pieces.sort_unstable_by_key(|piece| piece.start);
    held_out.sort_unstable_by_key(|piece| piece.start);
    Ok(held_out)
}

fn prompt(corpus: &Corpus, first: &Record) -> Vec<u32> {
    let given = first
        .tokens
        .clone()
        .take_while(|&at| corpus.label(at) == IGNORED)
        .count();
    let length = if given > 1 {
        given
    } else {
        USUAL_PROMPT_TOKENS.min(first.tokens.len() - 1)
    };
    (first.tokens.clone().take(length).map(|at| corpus.token(at))).collect()
}

fn describe(records: &Records, count: usize, sequence: usize) -> String {
    if records.kinds.is_empty() {
        return format!("{count} sequences of {sequence} tokens");
    }
    let fields: Vec<&str> = records
        .kinds
        .iter()
        .flat_map(|kind| kind.fields())
        .copied()
        .collect();
    format!(
        "{count} records ({}) of up to {sequence} tokens",
        fields.join(", ")
    )
}

/// A line for each way in which part of a file is not learned.
fn losses(path: &Path, records: &Records) -> impl Iterator<Item = String> {
    let counts = [
        (records.truncated, "are truncated"),
        (
            records.unlearned,
            "are left out, since they have no token to learn",
        ),
    ];
    let counts = counts.into_iter().filter(|(count, _)| *count > 0);
    counts.map(move |(count, fate)| format!("\n{count} records of {} {fate}", path.display()))
}
