//! Takes the gradients of variables past candle's engine, which would add each to a tensor of zeros.

use std::cell::RefCell;
use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

use super::route::keeps_graph_of_gradients;

/// One running call of [`gradients`].
struct Collection {
    /// An operator may run a `backward()` of its own, whose nodes are not these.
    nodes: HashSet<TensorId>,
    found: GradStore,
}

thread_local! {
    /// The innermost is last.
    static RUNNING: RefCell<Vec<Collection>> = const { RefCell::new(Vec::new()) };
}

/// `loss.backward()`, without the tensor that candle fills and adds to for each variable's gradient.
///
/// This crate's operators hand those over as they are, so several may be parts of one allocation.
/// Where a variable is used more than twice, its terms may be added in another order.
/// [`AdamW`](crate::AdamW)'s `backward_step` calls this.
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
    /// Also ends the collection in a panic.
    struct Depth(usize);

    impl Drop for Depth {
        fn drop(&mut self) {
            RUNNING.with_borrow_mut(|running| running.truncate(self.0));
        }
    }

    if keeps_graph_of_gradients() {
        return loss.backward();
    }
    let collection = Collection {
        nodes: loss.sorted_nodes().into_iter().map(Tensor::id).collect(),
        found: GradStore::default(),
    };
    let _depth = Depth(RUNNING.with_borrow(Vec::len));
    RUNNING.with_borrow_mut(|running| running.push(collection));
    let mut gradients = loss.backward()?;
    if let Some(collection) = RUNNING.with_borrow_mut(Vec::pop) {
        gradients.extend(collection.found)?;
    }
    Ok(gradients)
}

/// What is left for the engine of the `gradient` that `node` has for its `input`.
pub(super) fn offer(node: &Tensor, input: &Tensor, gradient: Tensor) -> Result<Option<Tensor>> {
    if !input.is_variable() {
        return Ok(Some(gradient));
    }
    RUNNING.with_borrow_mut(|running| {
        let innermost = running.last_mut();
        let Some(Collection { found, .. }) = innermost.filter(|c| c.nodes.contains(&node.id()))
        else {
            return Ok(Some(gradient));
        };
        let sum = match found.get(input) {
            Some(earlier) => earlier.add(&gradient.detach())?,
            None => gradient.detach().contiguous()?,
        };
        found.insert(input, sum);
        Ok(None)
    })
}
