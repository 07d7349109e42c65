//! What all optimizers share: their variables, and what happens around a step.

use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var};
use candle_nn::Optimizer;

use super::algorithm::{Algorithm, Method, check_finite};
use super::rounding::Noise;
use super::scaling::Scaler;
use super::sharding::{Sharding, Shards};
use super::state::State;
use super::step::{self, Status, Term, Update};
use super::{AdamWOptions, DeferredReport, ParamGroup, StatePrecision, StepReport};
use crate::autograd::dispatch::has_kernel;
use crate::autograd::leaf_grads::gradients;
use crate::autograd::versions::mark_updated;
use crate::backend::check::{Check, fail};
use crate::backend::in_place::storage_address;
use crate::train::unclaimed;

/// An optimizer that updates in place: [`AdamW`](super::AdamW), [`Muon`](super::Muon) or
/// [`MomentumSGD`](super::MomentumSGD), as its settings' type says.
///
/// All have groups, accumulation, clipping, loss scaling, and a file to resume from. By default their
/// state is f32, with master weights for half-precision variables.
///
/// ```
/// use candle_core::{Device, Result, Var};
/// use candle_fused::Optimizer;
/// use candle_fused::optim::{Algorithm, FusedOptimizer, ParamsSGD};
///
/// fn after_a_step<P: Algorithm>(params: P) -> Result<f32> {
///     let weight = Var::new(3f32, &Device::Cpu)?;
///     FusedOptimizer::new(vec![weight.clone()], params)?.backward_step(&weight.sqr()?)?;
///     weight.to_vec0()
/// }
/// assert_eq!(after_a_step(ParamsSGD::new(0.25))?, 1.5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct FusedOptimizer<P> {
    pub(super) device_states: Vec<DeviceState>,
    pub(super) groups: Vec<ParamGroup>,
    pub(super) params: P,
    pub(super) options: AdamWOptions,
    pub(super) steps: u64,
    /// How many batches have been accumulated since the last step.
    pub(super) terms: u64,
    /// Whether the last step had any gradient.
    pub(super) has_report: bool,
    /// The scaler exists with a loss scale, once there are variables.
    scaler: Option<Scaler>,
    pub(super) sharding: Option<Sharding>,
}

/// The variables of one device.
#[derive(Debug)]
pub(super) struct DeviceState {
    pub param_states: Vec<ParamState>,
    /// A [`Status`].
    pub status: Tensor,
}

#[derive(Debug)]
pub(super) struct ParamState {
    pub variable: Var,
    pub group: usize,
    pub shards: Shards,
    /// What this rank updates, and has state for: the variable, or a view of a shard.
    pub owned: Tensor,
    /// It exists from the variable's first gradient on.
    pub state: Option<State>,
    /// The sum of the gradients that wait for a step.
    pub sum: Option<Tensor>,
}

impl ParamState {
    pub fn allocate_state(&mut self, method: &Method, precision: StatePrecision) -> Result<()> {
        if self.state.is_none() && self.owned.elem_count() > 0 {
            self.state = Some(State::new(
                &self.owned,
                method,
                precision,
                self.owned.device(),
            )?);
        }
        Ok(())
    }

    /// `None` without state.
    pub fn update(&mut self, gradient: Tensor, method: Method) -> Option<Update<'_>> {
        Some(Update {
            variable: &self.owned,
            first: self.shards.range().start,
            gradient,
            state: self.state.as_mut()?,
            method,
        })
    }
}

/// One entry for each variable of each device.
pub(super) type Gradients = Vec<Vec<Option<Tensor>>>;

impl<P: Algorithm> Optimizer for FusedOptimizer<P> {
    type Config = P;

    fn new(vars: Vec<Var>, params: P) -> Result<Self> {
        Self::new_with(vars, params, AdamWOptions::new())
    }

    /// Updates the variables that have a gradient in `grads`, or from [`Self::accumulate`], which is
    /// added. Under loss scaling, gradients that are not those of [`Self::scale_loss`] are an error.
    fn step(&mut self, grads: &GradStore) -> Result<()> {
        for &group in &self.groups {
            self.params.check(group)?;
        }
        unclaimed::check(
            P::NAME,
            self.param_states().map(|param| param.variable.as_tensor()),
        )?;
        self.has_report = match self.sharding {
            Some(_) => self.sharded_step(grads)?,
            None => self.local_step(grads)?,
        };
        self.scaler.iter().for_each(Scaler::use_all_passes);
        (self.steps, self.terms) = (self.steps + 1, 0);
        Ok(())
    }

    /// Takes [`gradients`](crate::gradients) of the loss, which is scaled if the options ask for it.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        if self.sharding.is_none() {
            return self.step(&gradients(&self.scale_loss(loss)?)?);
        }
        self.accumulate_last(loss, 1.0)?;
        self.step_accumulated()
    }

    fn learning_rate(&self) -> f64 {
        self.params.learning_rate()
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.set_learning_rate(lr);
    }
}

impl<P: Algorithm> FusedOptimizer<P> {
    /// [`Optimizer::new`] with options. Any of them needs all variables on one device.
    pub fn new_with(vars: Vec<Var>, params: P, options: AdamWOptions) -> Result<Self> {
        options.check(P::NAME)?;
        let mut optimizer = Self {
            device_states: Vec::new(),
            groups: Vec::new(),
            params,
            options,
            steps: 0,
            terms: 0,
            has_report: false,
            scaler: None,
            sharding: None,
        };
        optimizer.add_group(vars, ParamGroup::new())?;
        Ok(optimizer)
    }

    /// Adds variables with settings of their own. One that is listed twice counts once, and one that
    /// is already in a group is an error. Those of no float dtype are left out.
    pub fn add_group(&mut self, mut vars: Vec<Var>, group: ParamGroup) -> Result<()> {
        self.params.check(group)?;
        if self.sharding.is_some() {
            return fail(
                P::NAME,
                "a group",
                "be added before `distribute`",
                "one after it",
            );
        }
        let mut seen = HashSet::new();
        vars.retain(|variable| variable.dtype().is_float() && seen.insert(variable.id()));
        if let Some(param) = self
            .param_states()
            .find(|param| seen.contains(&param.variable.id()))
        {
            let got = format!("one of shape {:?} again", param.variable.dims());
            return fail(P::NAME, "a variable", "be in one group only", got);
        }
        if let Some(other) = vars
            .iter()
            .find(|variable| self.options.state.is_small() && !has_kernel(variable))
        {
            let expected = "be f32, f16 or bf16, on the CPU or CUDA, for state below f32";
            let got = format!(
                "{} on {:?}",
                other.dtype().as_str(),
                other.device().location()
            );
            return fail(P::NAME, "a variable", expected, got);
        }
        let mut devices: Vec<&Device> = self
            .device_states
            .iter()
            .map(|device_state| device_state.status.device())
            .collect();
        let mut homes = HashMap::new();
        for variable in &vars {
            let home = devices
                .iter()
                .position(|device| device.same_device(variable.device()));
            homes.insert(variable.id(), home.unwrap_or(devices.len()));
            devices.extend(home.is_none().then(|| variable.device()));
        }
        if devices.len() > 1 && self.options.needs_norm() {
            let expected = "be on one device for clipping, skipping or loss scaling";
            return fail(P::NAME, "the variables", expected, format!("{devices:?}"));
        }
        let device_state = |device: &&Device| {
            Ok(DeviceState {
                param_states: Vec::new(),
                status: Status::initial(self.options).to_tensor(device)?,
            })
        };
        let added = devices[self.device_states.len()..]
            .iter()
            .map(device_state)
            .collect::<Result<Vec<_>>>()?;
        if let Some(device_state) = added.first().filter(|_| self.options.loss_scale.is_some()) {
            self.scaler = Some(Scaler::new(P::NAME, device_state.status.device())?);
        }
        self.device_states.extend(added);
        for variable in vars {
            let param_states = &mut self.device_states[homes[&variable.id()]].param_states;
            param_states.push(ParamState {
                shards: Shards::undivided(variable.elem_count()),
                owned: variable.as_tensor().clone(),
                variable,
                group: self.groups.len(),
                state: None,
                sum: None,
            });
        }
        self.groups.push(group);
        Ok(())
    }

    /// The settings, from which each [`ParamGroup`] may differ.
    pub fn params(&self) -> &P {
        &self.params
    }

    /// Replaces the settings. The next step checks them.
    pub fn set_params(&mut self, params: P) {
        self.params = params;
    }

    /// How many steps have been asked for, whether they were taken or left out.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The bytes that its state takes once every variable has had a gradient, with or without the sums of
    /// an accumulation. After [`Self::distribute`] they are this rank's, with its share of the gradients' sum.
    pub fn state_bytes(&self, accumulates: bool) -> usize {
        let precision = self.options.state;
        let of = |param: &ParamState| {
            let (owned, count) = (&param.owned, param.owned.elem_count());
            let moment = count * precision.dtype(owned).size_in_bytes()
                + 2 * precision.tops(owned).unwrap_or(0);
            let summed = match (accumulates, &self.sharding) {
                (true, _) => param.variable.elem_count(),
                (false, Some(_)) => count,
                (false, None) => 0,
            };
            self.method(param).moments().len() * moment
                + usize::from(precision.has_master(owned)) * 4 * count
                + summed * precision.sum_dtype(owned).size_in_bytes()
        };
        self.param_states().map(of).sum()
    }

    /// `loss` times the loss scale, in f32 for half precision. Without loss scaling it is `loss`.
    pub fn scale_loss(&self, loss: &Tensor) -> Result<Tensor> {
        match self.scaler_and_scale()? {
            Some((scaler, scale)) => scaler.scale(loss, &scale),
            None => Ok(loss.clone()),
        }
    }

    pub(crate) fn scaler_and_scale(&self) -> Result<Option<(&Scaler, Tensor)>> {
        let both = self.scaler.as_ref().zip(self.device_states.first());
        both.map(|(scaler, device_state)| Ok((scaler, device_state.status.get(0)?)))
            .transpose()
    }

    /// Adds `weight * grads` to sums, which the next step uses and clears. They are f32 if the state is.
    /// For the mean of `n` batches, give each a weight of `1 / n`.
    pub fn accumulate(&mut self, grads: &GradStore, weight: f64) -> Result<()> {
        check_finite(P::NAME, "weight", weight)?;
        self.add_to_sums(self.gradients(grads)?, self.weighing(weight))?;
        self.terms += 1;
        Ok(())
    }

    /// [`Self::accumulate`] for the last batch before [`Self::step_accumulated`], from its loss, which is
    /// scaled if the options ask for it. After [`Self::distribute`], the ranks sum their gradients during this
    /// backward pass. It returns this rank's own gradients of that batch.
    pub fn accumulate_last(&mut self, loss: &Tensor, weight: f64) -> Result<GradStore> {
        check_finite(P::NAME, "weight", weight)?;
        let loss = self.scale_loss(loss)?;
        if self
            .sharding
            .as_ref()
            .is_some_and(|sharding| !sharding.is_reducing())
        {
            return self.reduce_during_backward(&loss, weight);
        }
        let store = gradients(&loss)?;
        self.accumulate(&store, weight).map(|()| store)
    }

    /// What a batch of this `weight` is multiplied by in a sum that is the ranks' mean, and its rounding noise.
    pub(super) fn weighing(&self, weight: f64) -> (f64, Noise) {
        let world = self.sharding.as_ref().map(|sharding| &sharding.world);
        let (rank, ranks) =
            world.map_or((0, 1), |world| (world.rank() as u64, world.size() as u64));
        (
            weight / ranks as f64,
            Noise::of_sum(self.steps, self.terms * ranks + rank),
        )
    }

    pub(super) fn add_to_sums(
        &mut self,
        gradients: Gradients,
        (weight, noise): (f64, Noise),
    ) -> Result<()> {
        for (device_state, gradients) in self.device_states.iter_mut().zip(gradients) {
            let terms = device_state.param_states.iter_mut().zip(gradients);
            let terms = terms.filter_map(|(param, gradient)| {
                Some(Term {
                    gradient: gradient?,
                    sum_dtype: self.options.state.sum_dtype(&param.variable),
                    sum: &mut param.sum,
                })
            });
            let mut terms: Vec<_> = terms.collect();
            if !terms.is_empty() {
                step::accumulate(&mut terms, weight, noise)?;
                self.scaler.iter().for_each(Scaler::use_one_pass);
            }
        }
        Ok(())
    }

    /// A step on what [`Self::accumulate`] has summed.
    pub fn step_accumulated(&mut self) -> Result<()> {
        self.step(&GradStore::default())
    }

    /// What became of the last step, if it had any gradient. This waits for the GPU.
    pub fn last_step(&self) -> Result<Option<StepReport>> {
        let pending = self.last_step_deferred()?;
        pending.as_ref().map(DeferredReport::read).transpose()
    }

    /// [`Self::last_step`] without the wait, for a log that is read many steps later.
    pub fn last_step_deferred(&self) -> Result<Option<DeferredReport>> {
        let Some(device_state) = self.device_states.first().filter(|_| self.has_report) else {
            return Ok(None);
        };
        Ok(Some(DeferredReport {
            // The next step overwrites it.
            status: device_state.status.copy()?,
            has_norm: self.options.needs_norm(),
        }))
    }

    /// The rule that updates this variable, with its group's settings.
    pub(super) fn method(&self, param: &ParamState) -> Method {
        self.params
            .method(self.groups[param.group], &param.variable)
    }

    pub(super) fn param_states(&self) -> impl Iterator<Item = &ParamState> {
        self.device_states
            .iter()
            .flat_map(|device_state| &device_state.param_states)
    }

    pub(super) fn param_states_mut(&mut self) -> impl Iterator<Item = &mut ParamState> {
        self.device_states
            .iter_mut()
            .flat_map(|device_state| &mut device_state.param_states)
    }

    pub(super) fn is_accumulating(&self) -> bool {
        self.param_states().any(|param| param.sum.is_some())
            || self.sharding.as_ref().is_some_and(Sharding::is_reducing)
    }

    /// Returns whether there was any gradient.
    fn local_step(&mut self, grads: &GradStore) -> Result<bool> {
        let methods = Vec::from_iter(self.param_states().map(|param| self.method(param)));
        let mut gradients = self.gradients(grads)?;
        // The large allocations come first, so that running out of memory changes nothing.
        let precision = self.options.state;
        let all = self.param_states_mut().zip(gradients.iter().flatten());
        for ((param, gradient), method) in all.zip(&methods) {
            if gradient.is_some() || param.sum.is_some() {
                param.allocate_state(method, precision)?;
            }
        }
        if self.is_accumulating() {
            self.accumulate(grads, 1.0)?;
            let sums = |device_state: &DeviceState| {
                (device_state.param_states.iter())
                    .map(|param| param.sum.clone())
                    .collect()
            };
            gradients = self.device_states.iter().map(sums).collect();
        }
        self.has_report = false;
        let (mut methods, mut has_any) = (methods.into_iter(), false);
        for (
            DeviceState {
                param_states,
                status,
            },
            gradients,
        ) in self.device_states.iter_mut().zip(gradients)
        {
            let all = param_states.iter_mut().zip(gradients).zip(&mut methods);
            let updates =
                all.filter_map(|((param, gradient), method)| param.update(gradient?, method));
            let mut updates: Vec<_> = updates.collect();
            if !updates.is_empty() {
                step::step(&mut updates, status, self.options, None)?;
                mark_updated(P::STEP, updates.iter().map(|update| update.variable));
                has_any = true;
            }
            param_states.iter_mut().for_each(|param| param.sum = None);
        }
        Ok(has_any)
    }

    /// The gradients that are not empty, checked, and apart from what a step writes.
    pub(super) fn gradients(&self, grads: &GradStore) -> Result<Gradients> {
        let written: HashSet<_> = self
            .param_states()
            .map(|param| storage_address(&param.variable))
            .collect();
        let of = |ParamState { variable, .. }: &ParamState| {
            let Some(gradient) = grads.get(variable).filter(|_| variable.elem_count() > 0) else {
                return Ok(None);
            };
            Check::any(P::NAME, "its variable", variable).parameter(
                "a gradient",
                Some(gradient),
                variable.dims(),
            )?;
            let gradient = gradient.detach();
            match written.contains(&storage_address(&gradient)) {
                true => gradient.force_contiguous().map(Some),
                false => Ok(Some(gradient)),
            }
        };
        let of_device =
            |device_state: &DeviceState| device_state.param_states.iter().map(of).collect();
        let gradients: Gradients = self
            .device_states
            .iter()
            .map(of_device)
            .collect::<Result<_>>()?;
        if let Some(scaler) = &self.scaler
            && gradients.iter().flatten().any(Option::is_some)
        {
            scaler.check(grads)?;
        }
        Ok(gradients)
    }
}
