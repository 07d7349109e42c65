//! The attention mask: which keys each query attends to. cuda/attention/work.cuh mirrors it.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::options::AttentionOptions;
use crate::backend::index_error::read_ends;

pub(crate) const OFFSETS_NAMES: [&str; 2] = ["the queries' offsets", "the keys' offsets"];

/// How far a query attends from the key that it is aligned with. A causal mask has an `after` of 0.
#[derive(Clone, Copy)]
pub(crate) struct SlidingWindow {
    pub before: i64,
    pub after: i64,
}

impl SlidingWindow {
    pub fn of(options: &AttentionOptions) -> Self {
        const UNLIMITED: i64 = i64::MAX / 4;
        let limit = |keys: usize| i64::try_from(keys).map_or(UNLIMITED, |keys| keys.min(UNLIMITED));
        let (before, after) = options.window.unwrap_or((usize::MAX, usize::MAX));
        Self {
            before: limit(before),
            after: if options.causal { 0 } else { limit(after) },
        }
    }
}

/// Tokens of one sample.
#[derive(Clone)]
pub(crate) struct Sequence {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Sequence {
    /// Covers the `tokens`, queries and keys, in order. Those outside the offsets get sequences that
    /// lack the other kind.
    pub fn all(
        name: &'static str,
        tokens: [usize; 2],
        offsets: Option<&(Tensor, Tensor)>,
    ) -> Result<Vec<Self>> {
        let new = |queries, keys| Self { queries, keys };
        let Some((queries, keys)) = offsets else {
            return Ok(vec![new(0..tokens[0], 0..tokens[1])]);
        };
        let queries = read_ends(name, OFFSETS_NAMES[0], queries, tokens[0])?;
        let keys = read_ends(name, OFFSETS_NAMES[1], keys, tokens[1])?;
        let last = queries.len() - 1;
        let mut all = vec![new(0..queries[0], 0..0), new(0..0, 0..keys[0])];
        all.extend((0..last).map(|s| new(queries[s]..queries[s + 1], keys[s]..keys[s + 1])));
        all.push(new(queries[last]..tokens[0], 0..0));
        all.push(new(0..0, keys[last]..tokens[1]));
        Ok(all)
    }

    /// Neither end decreases from one query to the next.
    pub fn seen_by(&self, query: usize, window: SlidingWindow) -> Range<usize> {
        let aligned = self.keys.end as i64 - (self.queries.end - query) as i64;
        let clip = |key: i64| key.clamp(self.keys.start as i64, self.keys.end as i64) as usize;
        clip(aligned - window.before)..clip(aligned + window.after + 1)
    }
}
