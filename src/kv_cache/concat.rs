//! Caches that grow by concatenation.

use candle_core::{Result, Tensor};

use super::{delegate, splice};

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
/// assert_eq!(keys.backward()?.get(&k).unwrap().to_vec1::<f32>()?, [1., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ConcatKvCache {
    stock: candle_nn::kv_cache::ConcatKvCache,
}

impl ConcatKvCache {
    /// An empty cache that appends along `dim`.
    pub fn new(dim: usize) -> Self {
        let stock = candle_nn::kv_cache::ConcatKvCache::new(dim);
        Self { stock }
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
        let dim = self.dim();
        let (all_k, all_v) = self.stock.append(k, v)?;
        // candle-nn detaches what it holds at the next append.
        let retrack = |all: Tensor, entries: &Tensor, held: Option<&mut Tensor>| match held {
            Some(held) if entries.track_op() => {
                *held = splice(&all, dim, all.dim(dim)? - entries.dim(dim)?, entries)?;
                Result::Ok(held.clone())
            }
            _ => Ok(all),
        };
        let all_k = retrack(all_k, k, self.stock.k_mut())?;
        Ok((all_k, retrack(all_v, v, self.stock.v_mut())?))
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        self.stock.reset();
    }

    /// The keys, to change.
    pub fn k_mut(&mut self) -> Option<&mut Tensor> {
        self.stock.k_mut()
    }

    /// The values, to change.
    pub fn v_mut(&mut self) -> Option<&mut Tensor> {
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
    /// The contents after an append of tracked entries.
    tracked: Option<Tensor>,
}

impl InterleavedKvCache {
    /// An empty cache.
    pub fn new(head_dim: usize) -> Self {
        Self {
            stock: candle_nn::kv_cache::InterleavedKvCache::new(head_dim),
            tracked: None,
        }
    }

    delegate! { stock:
        fn current_seq_len(&self) -> usize;
        fn is_empty(&self) -> bool;
        fn head_dim(&self) -> usize;
    }

    /// Adds `[1, heads, sequence, head_dim]` keys and values, and returns the contents.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let start = self.current_seq_len();
        let all = self.stock.append(k, v)?;
        self.tracked = None;
        if !k.track_op() && !v.track_op() {
            return Ok(all);
        }
        let entries = Tensor::cat(&[k.squeeze(0)?, v.squeeze(0)?], 2)?.transpose(0, 1)?;
        Ok(self
            .tracked
            .insert(splice(&all, 0, start, &entries)?)
            .clone())
    }

    /// The contents, unless the cache is empty.
    pub fn kv(&self) -> Option<&Tensor> {
        self.tracked.as_ref().or(self.stock.kv())
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        self.stock.reset();
        self.tracked = None;
    }
}
