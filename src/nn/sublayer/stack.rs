//! Sublayers in a row.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::balance::Balance;
use super::kind::Call;
use super::node::{GradientHook, Node, refuse_hook};
use super::passes::Sublayer;
use super::visits::Keeping;
use super::{GatedMlp, MixtureOfExperts, SelfAttention, Sequences};
use crate::autograd::node::carries_gradient;
use crate::backend::check::{Check, fail};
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
pub struct Stack {
    sublayers: Vec<Sublayer>,
    hook: Option<GradientHook>,
    keeping: Keeping,
}

impl Stack {
    /// Without sublayers it returns its input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `sublayer`.
    pub fn push_attention(&mut self, sublayer: SelfAttention) {
        self.sublayers.push(sublayer.0.erased());
    }

    /// Appends `sublayer`.
    pub fn push_mlp(&mut self, sublayer: GatedMlp) {
        self.sublayers.push(sublayer.0.erased());
    }

    /// Appends `sublayer`.
    pub fn push_moe(&mut self, sublayer: MixtureOfExperts) {
        self.sublayers.push(sublayer.0.erased());
    }

    /// Turns on activation checkpointing of whole layers. An attention sublayer and the one after it then keep
    /// one input between them, and any other sublayer its own.
    pub fn set_layer_checkpointing(&mut self, checkpointing: bool) {
        self.keeping.checkpoints_layers = checkpointing;
    }

    /// On a GPU, the inputs that checkpointing keeps wait in pinned host memory. Their copies overlap the
    /// kernels. The stack holds that memory until it is dropped.
    pub fn set_offload(&mut self, offload: bool) {
        self.keeping.offloader = offload.then(Arc::default);
    }

    /// The bytes that all parameters are stored in, and those of the tracked ones.
    pub(crate) fn parameter_bytes(&self) -> [usize; 2] {
        let bytes = |tensor: &Tensor| tensor.elem_count() * tensor.dtype().size_in_bytes();
        let all = || {
            self.sublayers
                .iter()
                .flat_map(Sublayer::parameters)
                .map(|(_, parameter)| parameter)
        };
        let nf4 = self
            .sublayers
            .iter()
            .flat_map(|sublayer| sublayer.kind.nf4());
        let stored = nf4.fold(all().map(bytes).sum::<usize>(), |sum, weight| {
            sum + weight.stored_bytes() - bytes(weight.stand_in())
        });
        [
            stored,
            all()
                .filter(|parameter| carries_gradient(parameter))
                .map(bytes)
                .sum(),
        ]
    }

    /// The tokens that its last sublayer takes at a time when it is checkpointed.
    pub(crate) fn chunk_tokens(&self, dtype: DType) -> Option<usize> {
        self.sublayers.last()?.kind.chunk_tokens(dtype)
    }

    /// The backward pass calls `hook` as soon as it has finished a sublayer, from the last to the first,
    /// with each of that one's tracked parameters and its gradient, as for logging them.
    ///
    /// The gradients are this stack's terms alone, and those that the pass returns. A tracked pass that
    /// needs the single operators is an error, since it would not call the hook.
    pub fn set_gradient_hook(
        &mut self,
        hook: impl Fn(&[(Tensor, Tensor)]) -> Result<()> + Send + Sync + 'static,
    ) {
        self.hook = Some(GradientHook(Arc::new(hook)));
    }

    /// `x` is `[batch, tokens, hidden size]`.
    pub fn forward(&self, x: &Tensor, sequences: &Sequences) -> Result<Tensor> {
        self.node(sequences).apply(x, None)
    }

    /// [`Self::forward`], and the load-balancing loss of all its mixtures of experts together, as
    /// transformers computes it. Padding does not count. It is a scalar in f32, or f64 for f64, and 0
    /// without experts.
    pub fn forward_with_balance_loss(
        &self,
        x: &Tensor,
        sequences: &Sequences,
    ) -> Result<(Tensor, Tensor)> {
        Check::new("Stack", "x", x, 1)?;
        let mut balance = Balance::new(x, sequences)?;
        let y = self.node(sequences).apply(x, Some(&mut balance))?;
        Ok((y, balance.loss()?))
    }

    fn node<'a>(&'a self, sequences: &'a Sequences) -> Node<'a> {
        Node {
            sublayers: &self.sublayers,
            sequences: Some(sequences),
            hook: self.hook.as_ref(),
            keeping: &self.keeping,
        }
    }

    /// As [`SelfAttention::forward_cached`]. `caches` starts empty, and gets one for each of those.
    pub fn forward_cached(
        &self,
        x: &Tensor,
        sequences: &Sequences,
        caches: &mut Vec<ConcatKvCache>,
    ) -> Result<Tensor> {
        let attends = |sublayer: &&Sublayer| sublayer.kind.attends();
        let count = self.sublayers.iter().filter(attends).count();
        if ![0, count].contains(&caches.len()) {
            let expected = format!("be empty, or have {count} entries");
            return fail("Stack", "caches", expected, caches.len());
        }
        let mut longer = caches.clone();
        longer.resize(count, ConcatKvCache::new(1));
        let (mut unused, mut x) = (longer.iter_mut(), x.clone());
        for sublayer in &self.sublayers {
            sublayer.check(&x)?;
            let cache = attends(&sublayer).then(|| unused.next()).flatten();
            x = sublayer.reference(
                &x,
                &mut Call {
                    sequences: Some(sequences),
                    cache,
                    ..Call::default()
                },
            )?;
        }
        let x = refuse_hook(self.hook.as_ref(), x)?;
        *caches = longer;
        Ok(x)
    }
}
