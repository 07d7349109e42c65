//! candle-nn's key-value caches, without the gradient cut.
//!
//! candle-nn's caches hold the data. After an append of tracked entries, a cache returns its
//! detached history joined to those entries, so the gradient reaches the latest append alone.

mod concat;
mod linear;
mod rotating;
mod scattered;

use candle_core::{Result, Tensor};
#[doc(no_inline)]
pub use candle_nn::kv_cache::*;

pub use concat::{ConcatKvCache, InterleavedKvCache};
pub use linear::{Cache, KvCache};
pub use rotating::{RotatingCache, RotatingKvCache};
pub use scattered::{ScatteredCacheBuilder, ScatteredKvCache};

/// Methods that pass straight to the same-named ones of a field.
macro_rules! delegate {
    ($field:ident: $(fn $name:ident(&self $(, $arg:ident: $type:ty)*) -> $result:ty;)*) => {$(
        /// As in candle-nn.
        pub fn $name(&self $(, $arg: $type)*) -> $result {
            self.$field.$name($($arg),*)
        }
    )*};
}
use delegate;

/// The methods of a struct of two `$cache`s, `k` and `v`.
macro_rules! key_value_pair {
    ($cache:ident) => {
        /// Empty caches that append along `dim`.
        pub fn new(dim: usize, max_seq_len: usize) -> Self {
            Self {
                k: $cache::new(dim, max_seq_len),
                v: $cache::new(dim, max_seq_len),
            }
        }

        /// The cache of keys.
        pub fn k_cache(&self) -> &$cache {
            &self.k
        }

        /// The cache of values.
        pub fn v_cache(&self) -> &$cache {
            &self.v
        }

        /// The cache of keys, to change.
        pub fn k_cache_mut(&mut self) -> &mut $cache {
            &mut self.k
        }

        /// The cache of values, to change.
        pub fn v_cache_mut(&mut self) -> &mut $cache {
            &mut self.v
        }

        /// The keys so far.
        pub fn k(&self) -> Result<Option<Tensor>> {
            self.k.current_data()
        }

        /// The values so far.
        pub fn v(&self) -> Result<Option<Tensor>> {
            self.v.current_data()
        }

        /// How many positions have been appended.
        pub fn current_seq_len(&self) -> usize {
            self.k.current_seq_len()
        }

        /// Empties both caches.
        pub fn reset(&mut self) {
            self.k.reset();
            self.v.reset();
        }
    };
}
use key_value_pair;

/// `history` with `entries` in place of its positions from `start` on. The result never shares
/// the storage of `history`, which a later append may overwrite before the backward pass.
fn splice(history: &Tensor, dim: usize, start: usize, entries: &Tensor) -> Result<Tensor> {
    let (end, len) = (start + entries.dim(dim)?, history.dim(dim)?);
    let mut parts = vec![entries.clone()];
    if start > 0 {
        parts.insert(0, history.narrow(dim, 0, start)?);
    }
    if end < len {
        parts.push(history.narrow(dim, end, len - end)?);
    }
    Tensor::cat(&parts, dim)?.contiguous()
}
