//! What attention can be asked for.

use candle_core::Tensor;

/// Options for [`attention_with`](crate::ops::attention_with) and
/// [`attention_qkv`](crate::ops::attention_qkv).
///
/// A query sees a key if every option lets it. In a sequence of `Tq` queries and `Tk` keys, query
/// `i` is *aligned* with key `i + Tk - Tq`: the last with the last.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{ops, AttentionOptions};
/// // Each token averages its own value and the one before.
/// let q = Tensor::zeros((1, 3, 1, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::new(&[2f32, 4., 8.], &Device::Cpu)?.reshape(q.shape())?;
/// let options = AttentionOptions::new(1.).with_window(1, 0);
/// let y = ops::attention_with(&q, &q, &v, &options)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [2., 3., 6.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// The factor of `q . k`.
    pub scale: f32,
    /// Whether a query sees no key after the one that it is aligned with.
    pub causal: bool,
    /// How many keys a query sees before, and after, the one that it is aligned with.
    pub window: Option<(usize, usize)>,
    /// The bound of the logits' soft cap, `cap * tanh(logits / cap)`.
    pub soft_cap: Option<f64>,
    /// 0 for the keys that no query sees.
    pub key_mask: Option<Tensor>,
    /// Where the packed sequences' queries start, and where their keys do.
    pub offsets: Option<(Tensor, Tensor)>,
    /// What is added to the logits.
    pub additive_mask: Option<Tensor>,
}

impl AttentionOptions {
    /// Every query sees every key. The usual `scale` is `1 / sqrt(head size)`.
    pub fn new(scale: f32) -> Self {
        Self {
            scale,
            causal: false,
            window: None,
            soft_cap: None,
            key_mask: None,
            offsets: None,
            additive_mask: None,
        }
    }

    /// Hides the keys after the one that a query is aligned with.
    #[must_use]
    pub fn with_causal(mut self, causal: bool) -> Self {
        self.causal = causal;
        self
    }

    /// A query sees the key that it is aligned with, `before` earlier keys and `after` later ones.
    /// So Mistral's `sliding_window` of `n` is `with_window(n - 1, 0)`.
    #[must_use]
    pub fn with_window(mut self, before: usize, after: usize) -> Self {
        self.window = Some((before, after));
        self
    }

    /// Replaces the logits, `scale * q . k`, by `cap * tanh(logits / cap)` before any mask.
    #[must_use]
    pub fn with_soft_cap(mut self, cap: f64) -> Self {
        self.soft_cap = Some(cap);
        self
    }

    /// Hides padding. `mask` is `[batch, keys]`, u8, u32 or i64, and 0 where a key is hidden, as a
    /// tokenizer's attention mask is. Hidden keys keep their positions.
    #[must_use]
    pub fn with_key_mask(mut self, mask: Tensor) -> Self {
        self.key_mask = Some(mask);
        self
    }

    /// Packs several sequences into a batch of 1, like FlashAttention's `cu_seqlens`. Sequence `s`
    /// has the tokens from `offsets[s]` up to `offsets[s + 1]`, and sees no others. Tokens outside
    /// all sequences see nothing and are not seen.
    ///
    /// Both are u32 on the device of `q`, and in self-attention they are the same. Offsets that
    /// decrease or pass the tokens are an error, which on CUDA comes from
    /// [`check_indices`](crate::check_indices).
    #[must_use]
    pub fn with_offsets(mut self, queries: Tensor, keys: Tensor) -> Self {
        self.offsets = Some((queries, keys));
        self
    }

    /// Adds `mask`, which broadcasts to `[batch, heads, queries, keys]`, to the logits. `-inf` hides
    /// a key. It has the dtype of `q` or is f32, and gets a gradient if it is tracked.
    ///
    /// No kernel takes it, so every score is stored: prefer the other options where they will do.
    #[must_use]
    pub fn with_additive_mask(mut self, mask: Tensor) -> Self {
        self.additive_mask = Some(mask);
        self
    }
}
