//! A cache whose sequences each have their own position.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::kv_cache as stock;
use candle_nn::kv_cache::IndicesAndMask;

use super::delegate;
use crate::autograd::mode::{detach_under_no_grad, enable_grad, is_tracked};
use crate::autograd::versions::{appending, mark_updated};
use crate::backend::rng::tape::LastAppend;

/// Keys and values of shape `[batch, heads, context, head_dim]`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::kv_cache::ScatteredCacheBuilder;
/// let mut builder = ScatteredCacheBuilder::new(1, 4, DType::F32, &Device::Cpu)?;
/// let k = Tensor::ones((1, 1, 2, 1), DType::F32, &Device::Cpu)?;
/// let places = builder.indices_and_mask(2, &[true])?;
/// let (keys, _) = builder.make_cache(1, 1)?.append(&k, &k, &places)?;
/// assert_eq!(keys.flatten_all()?.to_vec1::<f32>()?, [1., 1., 0., 0.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ScatteredKvCache {
    stock: stock::ScatteredKvCache,
    /// The contents, since the first tracked append.
    tracked: Option<(Tensor, Tensor)>,
    last_append: LastAppend,
}

impl ScatteredKvCache {
    /// Writes entries where `iam` says, and returns the contents, or the entries themselves if
    /// they fill the context.
    pub fn append(
        &mut self,
        k: &Tensor,
        v: &Tensor,
        iam: &IndicesAndMask,
    ) -> Result<(Tensor, Tensor)> {
        let (batch, _, context, _) = self.stock.k().dims4()?;
        let ([k, v], len) = ([k, v].map(|t| detach_under_no_grad(t.clone())), k.dim(2)?);
        if len >= context {
            return Ok((k, v));
        }
        self.last_append.note()?;
        let (all_k, all_v) = appending(|| self.stock.append(&k.detach(), &v.detach(), iam))?;
        mark_updated("an append to a KV cache", [&all_k, &all_v]);
        let has_tracked = self.tracked.is_some() || is_tracked(&k) || is_tracked(&v);
        let (all_k, all_v) = self.tracked.clone().unwrap_or((all_k, all_v));
        if len == 0 || !has_tracked {
            return Ok((detach_under_no_grad(all_k), detach_under_no_grad(all_v)));
        }

        // The indices are private, so a scratch cache shows where each entry lands: it gets the
        // entries' numbers from 1, and keeps 0 elsewhere.
        let device = k.device();
        let numbers = Tensor::arange(1.0, len as f32 + 1.0, device)?.reshape((1, 1, len, 1))?;
        let numbers = numbers.broadcast_as((batch, 1, len, 1))?.contiguous()?;
        let scratch = stock::ScatteredCacheBuilder::new(batch, context, DType::F32, device)?;
        let (landed, _) = scratch.make_cache(1, 1)?.append(&numbers, &numbers, iam)?;
        let source = (&landed - 1.0)?.relu()?.to_dtype(DType::U32)?;
        let source = source.broadcast_as(all_k.shape())?.contiguous()?;
        let is_new = landed.gt(0.0)?.broadcast_as(all_k.shape())?;
        let join = |entries: &Tensor, history: &Tensor| {
            enable_grad(|| is_new.where_cond(&entries.contiguous()?.gather(&source, 2)?, history))
        };
        let (all_k, all_v) = (join(&k, &all_k)?, join(&v, &all_v)?);
        self.tracked = Some((all_k.clone(), all_v.clone()));
        Ok((detach_under_no_grad(all_k), detach_under_no_grad(all_v)))
    }

    /// The keys.
    pub fn k(&self) -> &Tensor {
        self.tracked.as_ref().map_or(self.stock.k(), |(k, _)| k)
    }

    /// The values.
    pub fn v(&self) -> &Tensor {
        self.tracked.as_ref().map_or(self.stock.v(), |(_, v)| v)
    }
}

/// Makes [`ScatteredKvCache`]s, and keeps the positions that they share.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_fused::kv_cache::ScatteredCacheBuilder;
/// let mut builder = ScatteredCacheBuilder::new(1, 4, DType::F32, &Device::Cpu)?;
/// builder.indices_and_mask(2, &[true])?;
/// assert_eq!(builder.positions(), [2]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ScatteredCacheBuilder {
    stock: stock::ScatteredCacheBuilder,
}

impl ScatteredCacheBuilder {
    /// A builder with every sequence at position 0.
    pub fn new(batch_size: usize, context: usize, dtype: DType, device: &Device) -> Result<Self> {
        let stock = stock::ScatteredCacheBuilder::new(batch_size, context, dtype, device)?;
        Ok(Self { stock })
    }

    delegate! { stock:
        fn positions(&self) -> &[usize];
        fn batch_size(&self) -> usize;
        fn device(&self) -> &Device;
    }

    /// A cache of zeros.
    pub fn make_cache(&self, num_heads: usize, head_dim: usize) -> Result<ScatteredKvCache> {
        Ok(ScatteredKvCache {
            stock: self.stock.make_cache(num_heads, head_dim)?,
            tracked: None,
            last_append: LastAppend::default(),
        })
    }

    /// Rewinds every sequence.
    pub fn reset(&mut self) {
        self.stock.reset();
    }

    /// Rewinds one sequence.
    pub fn reset_batch_index(&mut self, batch_index: usize) {
        self.stock.reset_batch_index(batch_index);
    }

    /// Advances the sequences in `batch_mask` by `seq_len`, and says where their entries go.
    pub fn indices_and_mask(
        &mut self,
        seq_len: usize,
        batch_mask: &[bool],
    ) -> Result<IndicesAndMask> {
        self.stock.indices_and_mask(seq_len, batch_mask)
    }
}
