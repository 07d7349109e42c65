//! Collects the gradients of leaves past candle's autograd engine, which would add each to a tensor
//! of zeros.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Context, DType, Result, Tensor, TensorId};

use super::deferred::{self, Sum};
use super::dispatch::keeps_graph_of_gradients;
use super::own_walk::Walk;
use super::{early_grads, versions};
use crate::backend::clock::{Time, created_at};

/// One running call of [`gradients`].
#[derive(Default)]
struct Collection {
    /// An operator may run a `backward()` of its own, whose nodes are not these.
    nodes: HashSet<TensorId>,
    /// Each with the dtype of its variable, which a sum does not have yet.
    found: HashMap<TensorId, (Tensor, DType)>,
    /// Older nodes belong to an enclosing pass.
    start: Time,
    /// The gradients that were deferred for the enclosing pass.
    deferred: Vec<Arc<Sum>>,
}

thread_local! {
    /// The innermost is last.
    static RUNNING: RefCell<Vec<Collection>> = const { RefCell::new(Vec::new()) };
}

/// `loss.backward()`, without the tensor that candle fills and adds to for each variable's gradient.
///
/// This crate's operators hand those over as they are, so several may be parts of one allocation.
/// Where a variable is used more than twice, its terms may be added in another order.
/// It fails if an optimizer has changed a variable since any op, candle's included, used it.
/// [`AdamW`](crate::AdamW)'s `backward_step` calls this. Under `cargo fused` it is `loss.backward()`.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
///
/// let weight = Var::new(&[[2f32, 3.]], &Device::Cpu)?;
/// let y = candle_fused::ops::linear(&Tensor::new(&[5f32, 7.], &Device::Cpu)?, &weight, None)?;
/// let gradients = candle_fused::gradients(&y)?;
/// assert_eq!(gradients.get(&weight).unwrap().to_vec2::<f32>()?, [[5., 7.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gradients(loss: &Tensor) -> Result<GradStore> {
    match cfg!(patched) {
        true => loss.backward(),
        false => Ok(collect(loss, 0)?.0),
    }
}

/// [`gradients`] inside another backward pass. This crate's nodes from before `start` do not run, and
/// get their gradient in that pass instead, as long as the returned sums are held.
#[cfg(not(patched))]
pub(crate) fn nested_gradients(loss: &Tensor, start: Time) -> Result<(GradStore, Vec<Arc<Sum>>)> {
    super::custom_op::nested(|| collect(loss, start))
}

fn collect(loss: &Tensor, start: Time) -> Result<(GradStore, Vec<Arc<Sum>>)> {
    /// Also ends the collection in a panic.
    struct Depth(usize);

    impl Drop for Depth {
        fn drop(&mut self) {
            RUNNING.with_borrow_mut(|running| running.truncate(self.0));
        }
    }

    let nodes = loss.sorted_nodes();
    versions::check_graph("backward", &nodes)?;
    if keeps_graph_of_gradients() {
        return Ok((loss.backward()?, Vec::new()));
    }
    let walk = Walk::of(&nodes);
    let collection = Collection {
        nodes: nodes.into_iter().map(Tensor::id).collect(),
        start,
        ..Collection::default()
    };
    let _depth = Depth(RUNNING.with_borrow(Vec::len));
    RUNNING.with_borrow_mut(|running| running.push(collection));
    let mut gradients = walk.map_or_else(|| loss.backward(), |walk| walk.run(loss))?;
    let collection = RUNNING.with_borrow_mut(Vec::pop).unwrap_or_default();
    let mut found = GradStore::default();
    for (variable, (gradient, dtype)) in collection.found {
        found.insert_id(variable, gradient.to_dtype(dtype)?);
    }
    gradients.extend(found)?;
    Ok((gradients, deferred::open_sums()))
}

/// Calls `visit` if `node` is being visited by [`gradients`].
fn with_collection<R>(node: &Tensor, visit: impl FnOnce(&mut Collection) -> R) -> Option<R> {
    RUNNING.with_borrow_mut(|running| {
        let innermost = running.last_mut();
        innermost
            .filter(|c| c.nodes.contains(&node.id()))
            .map(visit)
    })
}

/// Whether `node` belongs to an enclosing pass, for which `dy` has then been put aside.
pub(super) fn defers(node: &Tensor, dy: &Tensor) -> Result<bool> {
    let defer = |collection: &mut Collection| {
        let is_outside = created_at(node) < collection.start;
        if is_outside {
            let opened = deferred::add(node.id(), Some(dy.clone()))?;
            collection.deferred.extend(opened);
        }
        Ok(is_outside)
    };
    with_collection(node, defer).unwrap_or(Ok(false))
}

/// candle's own kernel takes four times as long, and its first launch several seconds.
pub(crate) fn add(first: &Tensor, second: &Tensor) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if first.device().is_cuda()
        && first.elem_count() > 1
        && !super::dispatch::lacks_kernel(first)
        && !(first.track_op() || second.track_op())
    {
        return crate::backend::cuda::add(first, second);
    }
    first.add(second)
}

/// What is left for the engine of the `gradient` that `node` has for its `input`. That of a
/// half-precision variable may come in f32.
pub(super) fn offer(node: &Tensor, input: &Tensor, gradient: Tensor) -> Result<Option<Tensor>> {
    // The engine must hold a tracked one, which may be a keeper of deferred sums.
    if !input.is_variable() || gradient.track_op() {
        return Ok(Some(gradient));
    }
    let take = |Collection { found, .. }: &mut Collection| {
        let sum = match found.get(&input.id()) {
            None => gradient.contiguous()?,
            Some((earlier, _)) if earlier.dtype() == gradient.dtype() => add(earlier, &gradient)?,
            Some((earlier, _)) => deferred::add_wide(earlier, &gradient)?,
        };
        found.insert(input.id(), (sum, input.dtype()));
        Ok::<_, candle_core::Error>(())
    };
    if with_collection(node, take).transpose()?.is_none() {
        return gradient.to_dtype(input.dtype()).map(Some);
    }
    let settle = |Collection { found, .. }: &mut Collection| {
        let (sum, dtype) = found.get_mut(&input.id())?;
        Some(
            sum.to_dtype(*dtype)
                .inspect(|rounded| *sum = rounded.clone()),
        )
    };
    early_grads::after_term(input, || {
        with_collection(node, settle)
            .flatten()
            .context("a gradient is missing")?
    })?;
    Ok(None)
}
