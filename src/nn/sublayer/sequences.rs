//! What self-attention is told about a batch.

use candle_core::Tensor;

use crate::autograd::mode::is_tracked;

/// The positions of a batch's tokens, and which of them see each other. All layers share one.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{sublayer, VarBuilder, VarMap, sublayer::SelfAttentionConfig};
/// # use candle_fused::sublayer::Sequences;
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = sublayer::self_attention(SelfAttentionConfig::new(8, 2, 1, 1e-5), vb)?;
/// // Two sequences in one row: the second starts at position 0 again.
/// let angles = Tensor::new(&[[0f32, 0.], [1., 0.1], [0., 0.]], &Device::Cpu)?;
/// let offsets = Tensor::new(&[0u32, 2, 3], &Device::Cpu)?;
/// let sequences = Sequences::new(angles.cos()?, angles.sin()?).with_offsets(offsets);
/// let x = Tensor::ones((1, 3, 8), DType::F32, &Device::Cpu)?;
/// assert_eq!(layer.forward(&x, &sequences)?.dims(), [1, 3, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sequences {
    /// Sets of cosines and sines.
    pub(super) tables: Vec<[Tensor; 2]>,
    pub(super) key_mask: Option<Tensor>,
    pub(super) offsets: Option<Tensor>,
}

impl Sequences {
    /// With the tables of [`rope_thd`](crate::rotary_emb::rope_thd): `[positions, rotary size / 2]`, or
    /// with a batch axis in front. They may be longer than the sequences, and f32 under half precision.
    pub fn new(cos: Tensor, sin: Tensor) -> Self {
        Self {
            tables: vec![[cos, sin]],
            key_mask: None,
            offsets: None,
        }
    }

    /// Adds another set of tables, for layers that [choose it](super::SelfAttention::with_tables). The
    /// sets count from 0.
    #[must_use]
    pub fn with_tables(mut self, cos: Tensor, sin: Tensor) -> Self {
        self.tables.push([cos, sin]);
        self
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
        self.tables.iter().flatten().any(is_tracked)
    }

    pub(crate) fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.tables
            .iter_mut()
            .flatten()
            .chain(&mut self.key_mask)
            .chain(&mut self.offsets)
    }
}
