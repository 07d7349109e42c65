//! Caches that grow a preallocated buffer.

use std::sync::OnceLock;

use candle_core::{Context, Result, Tensor};

use super::{TrackedPrefix, delegate, key_value_pair, splice};
use crate::autograd::mode::detach_under_no_grad;
use crate::autograd::versions::appending;
use crate::backend::rng::tape::LastAppend;

/// One growing tensor.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::kv_cache::Cache;
/// let k = Var::new(&[1f32, 2.], &Device::Cpu)?;
/// let mut cache = Cache::new(0, 16);
/// cache.append(&k)?;
/// let keys = cache.current_data()?.unwrap();
/// assert_eq!(keys.backward()?.get(&k).unwrap().to_vec1::<f32>()?, [1., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Cache {
    stock: candle_nn::kv_cache::Cache,
    prefix: TrackedPrefix,
    tracked: Option<Tracked>,
    last_append: LastAppend,
}

/// The contents, if any of them is tracked.
#[derive(Clone, Debug)]
struct Tracked {
    current: Tensor,
    /// Built on demand, as the whole buffer can be far longer than its contents.
    all: OnceLock<Option<Tensor>>,
}

impl Cache {
    /// An empty cache that appends along `dim`, and grows by `max_seq_len` at a time.
    pub fn new(dim: usize, max_seq_len: usize) -> Self {
        Self {
            stock: candle_nn::kv_cache::Cache::new(dim, max_seq_len),
            prefix: TrackedPrefix::default(),
            tracked: None,
            last_append: LastAppend::default(),
        }
    }

    delegate! { stock:
        fn dim(&self) -> usize;
        fn current_seq_len(&self) -> usize;
        fn max_seq_len(&self) -> usize;
    }

    /// The whole buffer. After a tracked append it is a copy, or `None` if there is no memory for one.
    pub fn all_data(&self) -> &Option<Tensor> {
        match (&self.tracked, self.stock.all_data()) {
            (Some(Tracked { current, all }), Some(buffer)) => {
                all.get_or_init(|| splice(buffer, self.dim(), 0, current).ok())
            }
            (_, buffer) => buffer,
        }
    }

    /// The positions so far.
    pub fn current_data(&self) -> Result<Option<Tensor>> {
        match &self.tracked {
            Some(tracked) => Ok(Some(detach_under_no_grad(tracked.current.clone()))),
            None => self.stock.current_data(),
        }
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        self.stock.reset();
        (self.prefix, self.tracked, self.last_append) = Default::default();
    }

    /// Adds positions at the end.
    pub fn append(&mut self, src: &Tensor) -> Result<()> {
        self.last_append.note()?;
        appending(|| self.stock.append(&src.detach().contiguous()?))?;
        let contents = self.stock.current_data()?.context("the cache is empty")?;
        let current = self.prefix.extend(&contents, self.stock.dim(), src)?;
        self.tracked = current.map(|current| Tracked {
            current,
            all: OnceLock::new(),
        });
        Ok(())
    }
}

/// A [`Cache`] each for keys and values.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_fused::kv_cache::KvCache;
/// let k = Var::new(&[1f32, 2.], &Device::Cpu)?;
/// let mut cache = KvCache::new(0, 16);
/// cache.append(&k, &k)?;
/// let (keys, _) = cache.append(&k, &k)?;
/// assert_eq!(keys.to_vec1::<f32>()?, [1., 2., 1., 2.]);
/// assert_eq!(keys.backward()?.get(&k).unwrap().to_vec1::<f32>()?, [2., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KvCache {
    k: Cache,
    v: Cache,
}

impl KvCache {
    key_value_pair!(Cache);

    /// Adds positions, and returns all keys and values so far.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        self.k.append(k)?;
        self.v.append(v)?;
        self.k()?.zip(self.v()?).context("the cache is empty")
    }
}
