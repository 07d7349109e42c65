//! What a kind of sublayer must say: the `f` of `x + f(norm(x))`.

use std::fmt::Debug;
use std::sync::Arc;

use candle_core::{Context, DType, Result, Tensor};

use super::balance::Balance;
use super::passes::BackwardPass;
use super::sequences::Sequences;
use crate::backend::output::Output;
use crate::kernels::nf4::Nf4Weight;
use crate::nn::kv_cache::ConcatKvCache;

pub(super) trait SublayerKind: Debug + Send + Sync {
    /// What errors call it.
    fn name(&self) -> &'static str;

    /// Each with what errors call it.
    fn parameters(&self) -> Vec<(&'static str, &Tensor)>;

    /// The quantised weights, whose stand-ins are among the parameters.
    fn nf4(&self) -> Vec<&Arc<Nf4Weight>>;

    /// How many tokens it takes at a time when it is checkpointed, if it treats each alone.
    fn chunk_tokens(&self, _: DType) -> Option<usize> {
        None
    }

    /// Itself, with its adapters as one call applies them.
    fn for_call(&self) -> Result<Arc<dyn SublayerKind>>;

    /// Whether tokens see each other, so that generation needs a cache.
    fn attends(&self) -> bool {
        false
    }

    /// The definition, in differentiable operators.
    fn reference(&self, normed: &Tensor, call: &mut Call) -> Result<Tensor>;

    /// The same outside the graph, with the backward pass that belongs to it. The output is absent
    /// only for [`Wanted::Nothing`].
    fn forward(
        self: Arc<Self>,
        normed: Tensor,
        wanted: Wanted,
        call: &mut Call,
    ) -> Result<(Option<Output>, Backward)>;
}

/// Takes the gradient of the kind's output. It holds what the forward pass saved, and frees that as it
/// goes.
pub(super) type Backward = Box<dyn FnOnce(&Tensor, &mut BackwardPass) -> Result<()> + Send>;

/// What a forward pass is to make of its last product.
#[derive(Clone, Copy)]
pub(super) enum Wanted<'a> {
    /// The output, added to this residual.
    Onto(&'a Tensor),
    /// The output alone, since a norm follows.
    Alone,
    /// The pass only recomputes what its backward pass reads.
    Nothing,
}

impl<'a> Wanted<'a> {
    pub fn is_anything(self) -> bool {
        !matches!(self, Self::Nothing)
    }

    /// Runs `product`, which takes the residual, unless nothing is wanted.
    pub fn make(
        self,
        product: impl FnOnce(Option<&'a Tensor>) -> Result<Output>,
    ) -> Result<Option<Output>> {
        match self {
            Self::Onto(residual) => product(Some(residual)).map(Some),
            Self::Alone => product(None).map(Some),
            Self::Nothing => Ok(None),
        }
    }
}

/// What a sublayer is told beside its input.
#[derive(Default)]
pub(super) struct Call<'a> {
    pub sequences: Option<&'a Sequences>,
    /// Only a reference appends to one.
    pub cache: Option<&'a mut ConcatKvCache>,
    /// Routers add to it, if their balance loss is asked for.
    pub balance: Option<&'a mut Balance>,
    /// Whether the forward pass's own backward pass may run.
    pub saves: bool,
    /// The FP8 scale of the normed input, if the norm has found it.
    pub normed_scale: Option<Tensor>,
}

impl<'a> Call<'a> {
    pub fn sequences(&self) -> Result<&'a Sequences> {
        self.sequences
            .context("self_attention: there are no sequences")
    }
}
