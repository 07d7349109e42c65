//! Caches that grow by concatenation.

use candle_core::{Result, Tensor};

use super::{TrackedPrefix, delegate};
use crate::autograd::mode::{detach_under_no_grad, is_tracked};
use crate::backend::rng::tape::LastAppend;

/// Keys and values, each one tensor.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::kv_cache::ConcatKvCache;
/// let k = Var::new(&[1f32, 2.], &Device::Cpu)?;
/// let mut cache = ConcatKvCache::new(0);
/// cache.append(&k, &k)?;
/// let (keys, _) = cache.append(&k, &k)?;
/// assert_eq!(keys.to_vec1::<f32>()?, [1., 2., 1., 2.]);
/// assert_eq!(keys.backward()?.get(&k).unwrap().to_vec1::<f32>()?, [2., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ConcatKvCache {
    stock: candle_nn::kv_cache::ConcatKvCache,
    /// One belongs to the keys, and one to the values.
    prefixes: [TrackedPrefix; 2],
    last_append: LastAppend,
}

impl ConcatKvCache {
    /// An empty cache that appends along `dim`.
    pub fn new(dim: usize) -> Self {
        Self {
            stock: candle_nn::kv_cache::ConcatKvCache::new(dim),
            prefixes: Default::default(),
            last_append: LastAppend::default(),
        }
    }

    delegate! { stock:
        fn current_seq_len(&self) -> usize;
        fn is_empty(&self) -> bool;
        fn dim(&self) -> usize;
        fn k(&self) -> Option<&Tensor>;
        fn v(&self) -> Option<&Tensor>;
    }

    /// Adds positions, and returns all keys and values so far.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        self.last_append.note()?;
        for (prefix, held) in self
            .prefixes
            .iter_mut()
            .zip([self.stock.k(), self.stock.v()])
        {
            // The caller may have replaced what the cache holds.
            if prefix.0.is_none() {
                prefix.0 = held.filter(|held| held.track_op()).cloned();
            }
        }
        // candle-nn detaches all that it holds.
        let (dim, (all_k, all_v)) = (self.dim(), self.stock.append(k, v)?);
        let retrack = |prefix: &mut TrackedPrefix, all, entries, held: Option<&mut Tensor>| {
            let all = prefix.extend(&all, dim, entries)?.unwrap_or(all);
            held.into_iter().for_each(|held| held.clone_from(&all));
            Result::Ok(detach_under_no_grad(all))
        };
        let all_k = retrack(&mut self.prefixes[0], all_k, k, self.stock.k_mut())?;
        Ok((
            all_k,
            retrack(&mut self.prefixes[1], all_v, v, self.stock.v_mut())?,
        ))
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        *self = Self::new(self.dim());
    }

    /// The keys, to change.
    pub fn k_mut(&mut self) -> Option<&mut Tensor> {
        self.prefixes[0] = TrackedPrefix::default();
        self.stock.k_mut()
    }

    /// The values, to change.
    pub fn v_mut(&mut self) -> Option<&mut Tensor> {
        self.prefixes[1] = TrackedPrefix::default();
        self.stock.v_mut()
    }

    /// The keys and values, unless the cache is empty.
    pub fn into_inner(self) -> Option<(Tensor, Tensor)> {
        self.stock.into_inner()
    }
}

/// Keys and values side by side, as `[sequence, heads, 2 * head_dim]`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::kv_cache::InterleavedKvCache;
/// let k = Tensor::ones((1, 2, 3, 4), DType::F32, &Device::Cpu)?;
/// assert_eq!(InterleavedKvCache::new(4).append(&k, &k)?.dims(), [3, 2, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct InterleavedKvCache {
    stock: candle_nn::kv_cache::InterleavedKvCache,
    prefix: TrackedPrefix,
    /// The contents, if any of them is tracked.
    tracked: Option<Tensor>,
    last_append: LastAppend,
}

impl InterleavedKvCache {
    /// An empty cache.
    pub fn new(head_dim: usize) -> Self {
        Self {
            stock: candle_nn::kv_cache::InterleavedKvCache::new(head_dim),
            prefix: TrackedPrefix::default(),
            tracked: None,
            last_append: LastAppend::default(),
        }
    }

    delegate! { stock:
        fn current_seq_len(&self) -> usize;
        fn is_empty(&self) -> bool;
        fn head_dim(&self) -> usize;
    }

    /// Adds `[1, heads, sequence, head_dim]` keys and values, and returns the contents.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.last_append.note()?;
        let all = self.stock.append(k, v)?;
        if self.tracked.is_none() && !is_tracked(k) && !is_tracked(v) {
            return Ok(all);
        }
        let entries = Tensor::cat(&[k.squeeze(0)?, v.squeeze(0)?], 2)?.transpose(0, 1)?;
        self.tracked = self.prefix.extend(&all, 0, &entries)?;
        Ok(detach_under_no_grad(self.tracked.clone().unwrap_or(all)))
    }

    /// The contents, unless the cache is empty.
    pub fn kv(&self) -> Option<&Tensor> {
        self.tracked.as_ref().or(self.stock.kv())
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        *self = Self::new(self.head_dim());
    }
}
