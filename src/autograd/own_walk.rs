//! The backward pass of a graph that has only this crate's nodes, on the published candle-core.
//!
//! candle's engine adds every gradient to a tensor of zeros. On a GPU that costs two launches an edge, and on a
//! first run several seconds, in which the driver compiles all of candle's binary kernels.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use candle_core::backprop::GradStore;
use candle_core::{Context, Result, Tensor, TensorId};

use super::custom_op::Rule;
use super::leaf_grads::add;
use crate::backend::clock::{Time, created_at};
use crate::backend::in_place::storage_address;
use crate::backend::lock;

/// The rule and the edges of each of this crate's nodes, which candle does not show. A hash map
/// would grow at a random step, as removals fill it with tombstones.
type Known = BTreeMap<Time, (Weak<Rule>, Vec<TensorId>)>;

static KNOWN: Mutex<Known> = Mutex::new(BTreeMap::new());

/// A node's entry in [`KNOWN`], which its rule holds.
pub(super) struct Registration(Time);

impl Registration {
    #[cfg_attr(patched, expect(dead_code))]
    pub fn new(node: &Tensor, rule: &Arc<Rule>, edges: &[&Tensor]) -> Self {
        let edges = edges.iter().map(|edge| edge.id()).collect();
        let time = created_at(node);
        lock(&KNOWN).insert(time, (Arc::downgrade(rule), edges));
        Self(time)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&KNOWN).remove(&self.0);
    }
}

enum Step<'g> {
    Node(Arc<Rule>, Vec<&'g Tensor>),
    /// A view with all elements of this tensor, in their order.
    Reshape(&'g Tensor),
}

pub(super) struct Walk<'g>(Vec<(&'g Tensor, Step<'g>)>);

impl<'g> Walk<'g> {
    /// `None` unless the sorted `nodes` are this crate's, variables, or reshapes of those.
    pub fn of(nodes: &[&'g Tensor]) -> Option<Self> {
        let addresses = Vec::from_iter(nodes.iter().map(|node| storage_address(node)));
        let (known, mut steps) = (lock(&KNOWN), Vec::new());
        let (mut by_id, mut owners) = (HashMap::new(), HashMap::new());
        for (&node, address) in nodes.iter().zip(addresses).rev() {
            by_id.insert(node.id(), node);
            if let Some((rule, edges)) = known.get(&created_at(node)) {
                let edges = edges
                    .iter()
                    .map(|id| by_id.get(id).copied())
                    .collect::<Option<_>>()?;
                steps.push((node, Step::Node(rule.upgrade()?, edges)));
            } else if !node.is_variable() {
                let is_whole = |owner: &&Tensor| {
                    node.is_contiguous() && node.elem_count() == owner.elem_count()
                };
                steps.push((
                    node,
                    Step::Reshape(owners.get(&address).copied().filter(is_whole)?),
                ));
                continue;
            }
            owners.insert(address, node);
        }
        (!steps.is_empty()).then_some(Self(steps))
    }

    /// What `loss.backward()` would return.
    pub fn run(self, loss: &Tensor) -> Result<GradStore> {
        let mut sums = GradStore::default();
        sums.insert(loss, loss.ones_like()?);
        for (node, step) in self.0.into_iter().rev() {
            // It lives through the step, since it may keep deferred sums alive.
            let held = match (sums.remove(node), &step) {
                // A view of this view has passed its gradient straight to the owner.
                (None, Step::Reshape(_)) => continue,
                (held, _) => held.context("a node has no gradient")?,
            };
            let dy = held.detach().contiguous()?;
            let (inputs, terms) = match step {
                Step::Node(rule, inputs) => (inputs.clone(), rule.gradients(&inputs, node, &dy)?),
                Step::Reshape(owner) => (vec![owner], vec![Some(dy.reshape(owner.shape())?)]),
            };
            for (input, term) in inputs.into_iter().zip(terms) {
                let Some(term) = term else { continue };
                let sum = sums
                    .remove(input)
                    .map_or(Ok(term.clone()), |earlier| add(&earlier, &term))?;
                sums.insert(input, sum);
            }
        }
        Ok(sums)
    }
}

#[cfg(not(patched))]
#[cfg(test)]
mod tests {
    use candle_core::Var;

    use super::*;
    use crate::backend::test_devices;
    use crate::{gradients, loss, ops};

    #[test]
    fn it_takes_only_what_it_can_and_gives_what_the_engine_gives() -> Result<()> {
        type View = fn(&Tensor) -> Result<Tensor>;
        let views: [(View, bool); 6] = [
            (|x| Ok(x.clone()), true),
            (|x| x.unsqueeze(0)?.flatten_all()?.reshape((2, 2)), true),
            (|x| x.t()?.t(), false),
            (|x| x.t(), false),
            (|x| x.narrow(0, 1, 1)?.broadcast_as((2, 2)), false),
            (|x| x.affine(2.0, 0.0), false),
        ];
        for device in test_devices() {
            for (view, is_own) in views {
                let x = Var::new(&[[1f32, -2.], [3., 0.5]], &device)?;
                let weight = Var::new(&[[0.5f32, 1.], [-1., 2.]], &device)?;
                // `hidden` has three uses, and each variable is reached directly and through the view.
                let hidden = ops::linear(&view(&x)?, &weight, None)?;
                let gated = ops::silu_mul(&view(&hidden)?, &hidden)?;
                let y = ops::linear(&ops::silu_mul(&gated, &x)?, &view(&weight)?, None)?;
                let loss = loss::mse(&y, &hidden)?;
                assert_eq!(Walk::of(&loss.sorted_nodes()).is_some(), is_own);
                let (got, expected) = (gradients(&loss)?, loss.backward()?);
                for variable in [&x, &weight] {
                    let [got, expected] =
                        [&got, &expected].map(|store| store.get(variable).unwrap());
                    let error = ((got - expected)? / expected)?
                        .abs()?
                        .max_all()?
                        .to_scalar::<f32>()?;
                    assert!(error < 1e-6, "{got} is not {expected}");
                }
            }
        }
        Ok(())
    }
}
