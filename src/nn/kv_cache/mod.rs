//! candle-nn's key-value caches, without the gradient cut.
//!
//! candle-nn's caches hold the data. Once a cache has tracked entries, it returns a copy of its
//! contents that passes gradients to all of them, until it is reset.

mod concat;
mod linear;
mod rotating;
mod scattered;

use candle_core::{Result, Tensor};
#[doc(no_inline)]
pub use candle_nn::kv_cache::*;

use crate::autograd::mode::{detach_under_no_grad, enable_grad, is_tracked};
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
    // Earlier entries keep their gradient through an append under `no_grad`.
    enable_grad(|| {
        let mut parts = vec![entries.clone()];
        if start > 0 {
            parts.insert(0, history.narrow(dim, 0, start)?);
        }
        if end < len {
            parts.push(history.narrow(dim, end, len - end)?);
        }
        Tensor::cat(&parts, dim)?.contiguous()
    })
}

/// A growing cache's contents, up to the end of its last tracked append.
#[derive(Clone, Debug, Default)]
struct TrackedPrefix(Option<Tensor>);

impl TrackedPrefix {
    /// `contents`, which end in `entries`, in the graph; `None` if none of them is tracked.
    fn extend(
        &mut self,
        contents: &Tensor,
        dim: usize,
        entries: &Tensor,
    ) -> Result<Option<Tensor>> {
        let start = contents.dim(dim)? - entries.dim(dim)?;
        let (mut parts, mut known) = (Vec::new(), 0);
        if let Some(prefix) = &self.0 {
            known = prefix.dim(dim)?;
            parts.push(prefix.clone());
        } else if !is_tracked(entries) {
            return Ok(None);
        }
        if known < start {
            parts.push(contents.narrow(dim, known, start - known)?);
        }
        parts.push(detach_under_no_grad(entries.clone()));
        let joined = enable_grad(|| Tensor::cat(&parts, dim)?.contiguous())?;
        if is_tracked(entries) {
            self.0 = Some(joined.clone());
        }
        Ok(Some(joined))
    }
}
