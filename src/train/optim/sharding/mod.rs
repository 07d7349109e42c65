//! Data parallelism with sharded optimizer state (ZeRO-1). A step reduce-scatters the gradients, updates this
//! rank's shards, and all-gathers the variables.

mod plan;
mod reduction;
pub(super) mod saving;
mod step;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::{self, Write};
use std::ops::Range;

use candle_core::{Result, Tensor};
use candle_nn::VarMap;

use super::FusedOptimizer;
use super::algorithm::{Algorithm, Method};
use super::saved::sorted;
use crate::autograd::dispatch::has_kernel;
use crate::autograd::versions::mark_updated;
use crate::backend::check::fail;
use crate::backend::clock::created_at;
use crate::backend::collectives::Transfer;
use crate::nn::batch_norm::is_running_statistic;
use crate::train::world::World;
pub(super) use plan::Shards;
use reduction::{Forecast, Reduction};

pub(super) struct Sharding {
    /// It is there from the last batch's backward pass to the step.
    reduction: Option<Reduction>,
    pub world: World,
    /// The places of the variables whose gradients are sent, in the order in which they are.
    order: Vec<usize>,
    /// Ranges of that order.
    buckets: Vec<Range<usize>>,
    forecasts: Vec<Forecast>,
    /// BatchNorm's, which every step sets to rank 0's.
    running_statistics: Vec<Tensor>,
}

impl Sharding {
    pub fn is_reducing(&self) -> bool {
        self.reduction.is_some()
    }

    pub fn forget_gradients(&mut self) {
        self.reduction = None;
    }
}

impl fmt::Debug for Sharding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Sharding({:?})", self.world)
    }
}

fn from_first_rank<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<Transfer>> {
    let broadcast = |tensor: &Tensor| {
        Ok(Transfer::Broadcast {
            tensor: plan::flat(tensor, 0..tensor.elem_count())?,
            root: 0,
        })
    };
    tensors
        .into_iter()
        .filter(|tensor| tensor.elem_count() > 0)
        .map(broadcast)
        .collect()
}

impl<P: Algorithm> FusedOptimizer<P> {
    /// Whether its steps go through collectives. Those of a process that is alone do not.
    pub fn is_distributed(&self) -> bool {
        self.sharding.is_some()
    }

    /// Makes this one optimizer with those of the `world`'s other ranks. [`World`] has an example.
    ///
    /// All `variables` become rank 0's, and ranks that differ in their names, their shapes or the optimizer's
    /// settings are an error. From here on a step takes the mean of the ranks' gradients, where a missing one
    /// counts as zero, and each rank keeps only its share of the state. Every rank must take every step, and
    /// make every save and load.
    ///
    /// Call it after the last [`Self::add_group`], and before any step or [`Self::load`].
    pub fn distribute(&mut self, world: &World, variables: &VarMap) -> Result<()> {
        let has_state = self.param_states().any(|param| param.state.is_some());
        if self.sharding.is_some() || has_state || self.is_accumulating() {
            return fail(
                P::NAME,
                "`distribute`",
                "come once, before any step or load",
                "a later call",
            );
        }
        let variables = sorted(variables);
        let names = self.names(&variables)?;
        if !world.is_connected() {
            return Ok(());
        }
        if let Some((name, variable)) = variables.iter().find(|(_, variable)| {
            !variable.device().same_device(world.device())
                || (variable.dtype().is_float() && !has_kernel(variable))
        }) {
            let got = format!("{} on {:?}", variable.dtype().as_str(), variable.device());
            let expected = format!(
                "be f32, f16 or bf16, on the world's own device, {:?}",
                world.device()
            );
            return fail(P::NAME, name, expected, got);
        }
        if names.is_empty() {
            return fail(P::NAME, "a distributed optimizer", "have variables", "none");
        }
        let places: HashMap<&str, usize> = names.iter().copied().zip(0..).collect();
        let params = &self.device_states[0].param_states;
        let mut description = format!("{:?}\n{:?}\n", self.params, self.options);
        for (name, variable) in &variables {
            let group = places.get(&**name).map(|&i| self.groups[params[i].group]);
            _ = writeln!(
                description,
                "{name:?} {} {:?} {group:?}",
                variable.dtype().as_str(),
                variable.dims()
            );
        }
        world.check_equal("the model or the optimizer", &description)?;

        // The backward pass of most models reaches their variables from the youngest to the oldest.
        let mut sequence = Vec::from_iter(names.iter().map(|name| name.to_string()));
        sequence.sort_by_key(|name| Reverse(created_at(&variables[name])));
        let sequence = world.broadcast("distributing an optimizer", sequence)?;
        world.or_abort(|| {
            world.start(from_first_rank(
                variables.values().map(|variable| &**variable),
            )?)
        })?;
        mark_updated(
            "`distribute`",
            variables.values().map(|variable| &**variable),
        );

        let mut order = Vec::from_iter(sequence.iter().map(|name| places[&**name]));
        let tensors = order.iter().map(|&i| {
            // Muon orthogonalises whole matrices.
            (
                params[i].variable.elem_count(),
                !matches!(self.method(&params[i]), Method::Muon(_)),
            )
        });
        let all_shards = Shards::of_all(&Vec::from_iter(tensors), world.rank(), world.size());
        let params = &mut self.device_states[0].param_states;
        for (&i, shards) in order.iter().zip(all_shards) {
            (params[i].owned, params[i].shards) = (shards.view(&params[i].variable)?, shards);
        }
        order.retain(|&i| params[i].variable.elem_count() > 0 && !is_running_statistic(names[i]));
        let bytes = |&i: &usize| {
            params[i].variable.elem_count()
                * self
                    .options
                    .state
                    .sum_dtype(&params[i].variable)
                    .size_in_bytes()
        };
        let statistics = variables
            .iter()
            .filter(|(name, _)| is_running_statistic(name));
        self.sharding = Some(Sharding {
            reduction: None,
            world: world.clone(),
            buckets: plan::buckets(&Vec::from_iter(order.iter().map(bytes))),
            forecasts: vec![Forecast::Unknown; order.len()],
            order,
            running_statistics: statistics
                .map(|(_, variable)| variable.as_detached_tensor())
                .collect(),
        });
        Ok(())
    }
}
