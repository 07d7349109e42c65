//! What the ranks say and send in one step.
//!
//! A message opens the reduction. A second one, before the last bucket, tells which variables have a gradient
//! and which need a second round. The host waits for that, and prepares the update while the bucket travels.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use candle_core::backprop::GradStore;
use candle_core::{Context, DType, Result, Tensor};
use candle_nn::ParamsAdamW;
use serde::{Deserialize, Serialize};

use super::reduction::{Entry, Forecast, Reduction};
use super::{Sharding, from_first_rank};
use crate::autograd::early_grads::listening;
use crate::autograd::leaf_grads::gradients;
use crate::autograd::versions::mark_updated;
use crate::backend::lock;
use crate::train::optim::FusedOptimizer;
use crate::train::optim::algorithm::{Algorithm, Method};
use crate::train::optim::shell::{DeviceState, Gradients, ParamState};
use crate::train::optim::state::State;
use crate::train::optim::step::{self, Term, Update};

/// Places in the order of the buckets.
#[derive(Deserialize, Serialize)]
struct Report {
    without_gradient: BTreeSet<usize>,
    /// Those with terms that came after their bucket had left.
    late: BTreeSet<usize>,
}

type Shared = Arc<Mutex<Reduction>>;

impl<P: Algorithm> FusedOptimizer<P> {
    fn parts(&mut self) -> Result<(&mut Sharding, &mut [ParamState])> {
        let sharding = self
            .sharding
            .as_mut()
            .context("the optimizer is not distributed")?;
        Ok((sharding, &mut self.device_states[0].param_states))
    }

    /// The backward pass of a scaled loss, during which the buckets leave.
    pub(in crate::train::optim) fn reduce_during_backward(
        &mut self,
        loss: &Tensor,
        weight: f64,
    ) -> Result<GradStore> {
        let mut store = GradStore::default();
        let forecasts = self.reduce(weight, |optimizer, reduction| {
            store = listening(reduction, || gradients(loss))?;
            optimizer.gradients(&store)
        })?;
        self.parts()?.0.forecasts = forecasts;
        Ok(store)
    }

    /// Sends the sums, and `weight` times what `pass` returns. After an error this rank has left the world.
    fn reduce(
        &mut self,
        weight: f64,
        pass: impl FnOnce(&Self, Shared) -> Result<Gradients>,
    ) -> Result<Vec<Forecast>> {
        let ((weight, noise), precision) = (self.weighing(weight), self.options.state);
        let (sharding, params) = self.parts()?;
        let (world, order) = (sharding.world.clone(), sharding.order.clone());
        world.all_gather("taking a step", ())?;
        let entries = order
            .iter()
            .zip(&sharding.forecasts)
            .map(|(&i, &forecast)| Entry {
                variable: params[i].variable.as_tensor().clone(),
                shards: params[i].shards,
                sum_dtype: precision.sum_dtype(&params[i].variable),
                forecast,
                sum: params[i].sum.take(),
            });
        let reduction = Reduction::new(&world, entries.collect(), &sharding.buckets, weight, noise);
        let shared = Arc::new(Mutex::new(reduction));

        let outcome = pass(self, shared.clone()).and_then(|mut gradients| {
            let in_order = order.iter().map(|&i| gradients[0][i].take()).collect();
            let missed = lock(&shared).end_pass(in_order)?;
            order
                .iter()
                .zip(missed)
                .for_each(|(&i, missed)| gradients[0][i] = missed);
            self.add_to_sums(gradients, (weight, noise))
        });
        if let Err(error) = &outcome {
            _ = world.or_abort(|| lock(&shared).send_blanks());
            world.leave(error);
        }
        outcome?;
        self.terms += 1;
        let reduction = Arc::into_inner(shared).and_then(|shared| shared.into_inner().ok());
        let reduction = reduction.context("the backward pass has not ended")?;
        Ok(self.parts()?.0.reduction.insert(reduction).forecasts())
    }

    /// Returns whether any rank had a gradient.
    pub(in crate::train::optim) fn sharded_step(&mut self, grads: &GradStore) -> Result<bool> {
        match self.parts()?.0.is_reducing() {
            true => self.accumulate(grads, 1.0)?,
            false => drop(self.reduce(1.0, |optimizer, _| optimizer.gradients(grads))?),
        }
        let (sharding, params) = self.parts()?;
        let (world, order) = (sharding.world.clone(), sharding.order.clone());
        let reduction = sharding.reduction.take().context("no reduction is open")?;
        let is_late = |place: &usize| params[order[*place]].sum.is_some();
        let is_missing = |place: &usize| !reduction.has_gradient(*place) && !is_late(place);
        let own = Report {
            without_gradient: (0..order.len()).filter(is_missing).collect(),
            late: (0..order.len()).filter(is_late).collect(),
        };
        // The large allocations come while the other ranks can still be told of a failure.
        (0..order.len())
            .filter(|place| !own.without_gradient.contains(place))
            .try_for_each(|place| self.allocate_state(order[place]))
            .inspect_err(|error| world.leave(error))?;
        let reports = world.all_gather("ending a step", own)?;

        world.or_abort(|| {
            let mut reduced = reduction.finish()?;
            let late = reports
                .iter()
                .flat_map(|report| &report.late)
                .copied()
                .collect();
            self.second_round(late, &mut reduced)?;
            let is_present = |place| {
                reports
                    .iter()
                    .any(|report| !report.without_gradient.contains(&place))
            };
            let present = order
                .iter()
                .zip(reduced)
                .enumerate()
                .filter(|(place, _)| is_present(*place));
            let present = Vec::from_iter(present.map(|(_, (&i, gradient))| (i, gradient)));
            let has_any = !present.is_empty();
            if has_any {
                self.update_shards(&present)?;
            }
            self.gather(present.iter().map(|(i, _)| *i))
                .map(|()| has_any)
        })
    }

    fn allocate_state(&mut self, i: usize) -> Result<()> {
        let method = self.method(&self.device_states[0].param_states[i]);
        self.device_states[0].param_states[i].allocate_state(&method, self.options.state)
    }

    /// Adds the ranks' `late` terms to what has been `reduced`.
    fn second_round(
        &mut self,
        late: BTreeSet<usize>,
        reduced: &mut [Option<Tensor>],
    ) -> Result<()> {
        let ((_, noise), precision) = (self.weighing(1.0), self.options.state);
        let (sharding, params) = self.parts()?;
        for place in late {
            let ParamState {
                variable,
                shards,
                sum,
                ..
            } = &mut params[sharding.order[place]];
            let (sum_dtype, mut transfers) = (precision.sum_dtype(variable), Vec::new());
            let whole = sum.take().map_or_else(
                || Tensor::zeros(variable.shape(), sum_dtype, variable.device()),
                Ok,
            )?;
            let part = shards.reduce(&whole, &mut transfers)?;
            drop(sharding.world.start(transfers)?);
            if let Some(gradient) = part {
                step::accumulate(
                    &mut [Term {
                        gradient,
                        sum: &mut reduced[place],
                        sum_dtype,
                    }],
                    1.0,
                    noise,
                )?;
            }
        }
        Ok(())
    }

    /// Takes this rank's part of each gradient, if it has one, with its variable's place.
    fn update_shards(&mut self, gradients: &[(usize, Option<Tensor>)]) -> Result<()> {
        let mut own = vec![None; self.device_states[0].param_states.len()];
        for (i, gradient) in gradients {
            self.allocate_state(*i)?;
            own[*i].clone_from(gradient);
        }
        let (methods, options) = (
            Vec::from_iter(self.param_states().map(|param| self.method(param))),
            self.options,
        );
        let world = &self.parts()?.0.world.clone();
        let DeviceState {
            param_states,
            status,
        } = &mut self.device_states[0];
        let all = param_states.iter_mut().zip(own).zip(methods);
        let mut updates = Vec::from_iter(
            all.filter_map(|((param, gradient), method)| param.update(gradient?, method)),
        );
        // A rank without a shard still needs the norm and the loss scale, which come with an update.
        let (zero, mut state);
        if updates.is_empty() {
            let method = Method::AdamW(ParamsAdamW::default());
            zero = Tensor::zeros(1, DType::F32, world.device())?;
            state = State::new(&zero, &method, options.state, world.device())?;
            updates.push(Update {
                variable: &zero,
                first: 0,
                gradient: zero.zeros_like()?,
                state: &mut state,
                method,
            });
        }
        step::step(&mut updates, status, options, Some(world))
    }

    fn gather(&mut self, updated: impl Iterator<Item = usize>) -> Result<()> {
        let (sharding, params) = self.parts()?;
        let updated = Vec::from_iter(updated.map(|i| &params[i]));
        let mut transfers = from_first_rank(&sharding.running_statistics)?;
        for param in &updated {
            transfers.extend(param.shards.gather(&param.variable)?);
        }
        drop(sharding.world.start(transfers)?);
        mark_updated(
            P::STEP,
            updated.iter().map(|param| param.variable.as_tensor()),
        );
        Ok(())
    }
}
