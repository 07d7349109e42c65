//! Caches that keep a sliding window in a ring buffer.

use candle_core::{Context, Device, Result, Tensor};

use super::{delegate, key_value_pair, splice};
use crate::autograd::mode::{detach_under_no_grad, is_tracked};
use crate::autograd::versions::{appending, mark_updated};
use crate::backend::rng::tape::LastAppend;

/// The last `max_seq_len` positions of one tensor.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::kv_cache::RotatingCache;
/// let k = Var::new(&[1f32, 2.], &Device::Cpu)?;
/// let mut cache = RotatingCache::new(0, 3);
/// cache.append(&k)?;
/// assert_eq!(cache.append(&k)?.to_vec1::<f32>()?, [2., 2., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RotatingCache {
    stock: candle_nn::kv_cache::RotatingCache,
    /// The ring, if any of it is tracked.
    tracked: Option<Tensor>,
    /// The positions since the last tracked one.
    untracked: usize,
    last_append: LastAppend,
}

impl RotatingCache {
    /// An empty cache that appends along `dim`.
    pub fn new(dim: usize, max_seq_len: usize) -> Self {
        Self {
            stock: candle_nn::kv_cache::RotatingCache::new(dim, max_seq_len),
            tracked: None,
            untracked: 0,
            last_append: LastAppend::default(),
        }
    }

    delegate! { stock:
        fn offset(&self) -> usize;
        fn dim(&self) -> usize;
        fn current_seq_len(&self) -> usize;
        fn max_seq_len(&self) -> usize;
        fn positions(&self, seq_len: usize) -> Vec<usize>;
        fn attn_mask(&self, seq_len: usize, device: &Device) -> Result<Option<Tensor>>;
    }

    /// The whole ring.
    pub fn all_data(&self) -> &Option<Tensor> {
        if self.tracked.is_some() {
            &self.tracked
        } else {
            self.stock.all_data()
        }
    }

    /// The part of the ring that has been written.
    pub fn current_data(&self) -> Result<Option<Tensor>> {
        let filled = self.current_seq_len().min(self.max_seq_len());
        let ring = self.all_data().as_ref();
        ring.map(|ring| ring.narrow(self.dim(), 0, filled).map(detach_under_no_grad))
            .transpose()
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        *self = Self::new(self.dim(), self.max_seq_len());
    }

    /// Adds positions and returns the window, or `src` itself if that fills one.
    pub fn append(&mut self, src: &Tensor) -> Result<Tensor> {
        let (dim, capacity, offset) = (self.dim(), self.max_seq_len(), self.offset());
        self.last_append.note()?;
        let (src, len) = (&detach_under_no_grad(src.clone()), src.dim(dim)?);
        let window = appending(|| self.stock.append(&src.detach()))?;
        if self.current_seq_len() > capacity {
            mark_updated("an append to a KV cache", self.stock.all_data());
        }
        self.untracked = if is_tracked(src) {
            0
        } else {
            self.untracked + len
        };
        let history = self.tracked.take().filter(|_| self.untracked < capacity);
        if history.is_none() && !is_tracked(src) {
            return Ok(window);
        }
        if len >= capacity {
            self.tracked = Some(src.narrow(dim, len - capacity, capacity)?);
            return Ok(src.clone());
        }
        let ring = history.as_ref().or(self.stock.all_data().as_ref());
        let ring = ring.context("the cache is empty")?;
        let before_end = len.min(capacity - offset);
        let mut ring = splice(ring, dim, offset, &src.narrow(dim, 0, before_end)?)?;
        if before_end < len {
            ring = splice(
                &ring,
                dim,
                0,
                &src.narrow(dim, before_end, len - before_end)?,
            )?;
        }
        self.tracked = Some(ring);
        self.current_data()?.context("the cache is empty")
    }
}

/// A [`RotatingCache`] each for keys and values.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::kv_cache::RotatingKvCache;
/// let k = Var::new(&[1f32, 2.], &Device::Cpu)?;
/// let mut cache = RotatingKvCache::new(0, 16);
/// cache.append(&k, &k)?;
/// let (keys, _) = cache.append(&k, &k)?;
/// assert_eq!(keys.to_vec1::<f32>()?, [1., 2., 1., 2.]);
/// assert_eq!(keys.backward()?.get(&k).unwrap().to_vec1::<f32>()?, [2., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RotatingKvCache {
    k: RotatingCache,
    v: RotatingCache,
}

impl RotatingKvCache {
    key_value_pair!(RotatingCache);

    delegate! { k:
        fn offset(&self) -> usize;
        fn positions(&self, seq_len: usize) -> Vec<usize>;
        fn attn_mask(&self, seq_len: usize, device: &Device) -> Result<Option<Tensor>>;
    }

    /// Adds positions, and returns the windows of keys and values.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        Ok((self.k.append(k)?, self.v.append(v)?))
    }
}
