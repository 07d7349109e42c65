//! What self-attention is told about a batch.

use candle_core::{Context, Result, Tensor};

/// The positions of a batch's tokens, and which of them see each other. All layers share one.
#[derive(Clone, Debug)]
pub struct Sequences {
    pub(super) cos: Tensor,
    pub(super) sin: Tensor,
    pub(super) key_mask: Option<Tensor>,
    pub(super) offsets: Option<Tensor>,
}

impl Sequences {
    /// With the tables of [`rope_thd`](crate::rotary_emb::rope_thd): `[positions, head size / 2]`, or
    /// with a batch axis in front. They may be longer than the sequences, and f32 under half precision.
    pub fn new(cos: Tensor, sin: Tensor) -> Self {
        Self {
            cos,
            sin,
            key_mask: None,
            offsets: None,
        }
    }

    /// Hides padding, as [`AttentionOptions::with_key_mask`](crate::AttentionOptions::with_key_mask).
    #[must_use]
    pub fn with_key_mask(mut self, mask: Tensor) -> Self {
        self.key_mask = Some(mask);
        self
    }

    /// Makes a batch of 1 several sequences, as
    /// [`AttentionOptions::with_offsets`](crate::AttentionOptions::with_offsets). The tables still
    /// have a row for each token of the whole.
    #[must_use]
    pub fn with_offsets(mut self, offsets: Tensor) -> Self {
        self.offsets = Some(offsets);
        self
    }

    pub(super) fn is_tracked(&self) -> bool {
        self.cos.track_op() || self.sin.track_op()
    }

    pub(super) fn required(sequences: Option<&Self>) -> Result<&Self> {
        sequences.context("self_attention: there are no sequences")
    }
}
