//! Sublayers in a row.

use candle_core::{Result, Tensor};

use super::common::{Sublayer, SublayerKind};
use super::{GatedMlp, SelfAttention, Sequences, node};
use crate::backend::check::fail;
use crate::nn::kv_cache::ConcatKvCache;

/// Sublayers in a row, as one node of the graph, so that the gradients between them cost nothing.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{sublayer, VarBuilder, VarMap, sublayer::GatedMlpConfig};
/// # use candle_fused::{sublayer::Sequences, sublayer::Stack};
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let mut stack = Stack::new();
/// stack.push_mlp(sublayer::gated_mlp(GatedMlpConfig::new(8, 16, 1e-5), vb)?);
/// let angles = Tensor::zeros((3, 2), DType::F32, &Device::Cpu)?;
/// let sequences = Sequences::new(angles.cos()?, angles.sin()?);
/// let x = Tensor::ones((1, 3, 8), DType::F32, &Device::Cpu)?;
/// assert_eq!(stack.forward(&x, &sequences)?.dims(), [1, 3, 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Stack(Vec<Sublayer>);

impl Stack {
    /// Without sublayers it returns its input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `sublayer`.
    pub fn push_attention(&mut self, sublayer: SelfAttention) {
        self.0.push(sublayer.0);
    }

    /// Appends `sublayer`.
    pub fn push_mlp(&mut self, sublayer: GatedMlp) {
        self.0.push(sublayer.0);
    }

    /// `x` is `[batch, tokens, hidden size]`.
    pub fn forward(&self, x: &Tensor, sequences: &Sequences) -> Result<Tensor> {
        node::apply(&self.0, x, Some(sequences))
    }

    /// As [`SelfAttention::forward_cached`]. `caches` starts empty, and gets one for each of those.
    pub fn forward_cached(
        &self,
        x: &Tensor,
        sequences: &Sequences,
        caches: &mut Vec<ConcatKvCache>,
    ) -> Result<Tensor> {
        let attends = |sublayer: &&Sublayer| matches!(sublayer.kind, SublayerKind::Attention(_));
        let count = self.0.iter().filter(attends).count();
        if ![0, count].contains(&caches.len()) {
            let expected = format!("be empty, or have {count} entries");
            return fail("Stack", "caches", expected, caches.len());
        }
        let mut longer = caches.clone();
        longer.resize(count, ConcatKvCache::new(1));
        let (mut unused, mut x) = (longer.iter_mut(), x.clone());
        for sublayer in &self.0 {
            sublayer.check(&x)?;
            let cache = attends(&sublayer).then(|| unused.next()).flatten();
            x = sublayer.reference(&x, Some(sequences), cache)?;
        }
        *caches = longer;
        Ok(x)
    }
}
