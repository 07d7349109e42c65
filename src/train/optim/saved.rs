//! The file that resumes a run. docs/optimizers.md describes its format.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_nn::VarMap;

use super::algorithm::{Algorithm, Method};
use super::options::{ParamGroup, is_loss_scale};
use super::sharding::saving::{self, Part};
use super::sharding::{Sharding, Shards};
use super::shell::ParamState;
use super::state::{Moment, State};
use super::step::Status;
use super::{FusedOptimizer, StatePrecision};
use crate::autograd::versions::mark_updated;
use crate::backend::check::fail;
use crate::backend::lock;
use crate::backend::rng::RandomKey;
use crate::nn::batch_norm::is_running_statistic;
use crate::train::safetensors_io::{TensorFile, check_finite, write_tensors};

/// Version 2 adds state below f32. A file without that keeps version 1, which every release reads.
const VERSION: u32 = 2;
const PRECISION: &str = "state";
/// What follows a moment's name in that of its blocks' tops.
const TOPS: &str = "_max";
/// Metadata under this and the optimizer's key has the version.
const VERSION_PREFIX: &str = "candle_fused_";
const NOTE: &str = "note/";
const STEPS: &str = "steps";
const MASTER: &str = "master";

/// Options for [`FusedOptimizer::save_with`].
///
/// ```
/// # use candle_fused::{AdamW, SaveOptions, VarMap};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.safetensors");
/// let variables = VarMap::new();
/// let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.1)?;
/// let options = SaveOptions::new().with_variables(true).with_note("epoch", 3);
/// optimizer.save_with(&variables, &path, &options)?;
/// assert_eq!(optimizer.load(&variables, &path)?["epoch"], "3");
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SaveOptions {
    /// Whether the file also holds every variable of the `VarMap`.
    pub variables: bool,
    /// Text that [`FusedOptimizer::load`] returns.
    pub notes: BTreeMap<String, String>,
}

impl SaveOptions {
    /// The optimizer's and dropout's state alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes one atomic write hold the whole run. `VarMap::load` can read such a file too.
    #[must_use]
    pub fn with_variables(mut self, variables: bool) -> Self {
        self.variables = variables;
        self
    }

    /// Keeps something of your own, such as a place in the data.
    #[must_use]
    pub fn with_note(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.notes.insert(key.into(), value.to_string());
        self
    }
}

pub(super) fn sorted(variables: &VarMap) -> BTreeMap<String, Var> {
    lock(variables.data()).clone().into_iter().collect()
}

fn key(optimizer: &str, name: &str, part: &str) -> String {
    format!("{optimizer}/{name}/{part}")
}

impl<P: Algorithm> FusedOptimizer<P> {
    /// Writes the optimizer's state and dropout's to a safetensors file, under the names that its
    /// variables have in `variables`. The file is replaced whole or not at all, and not if a variable
    /// is no longer finite. After [`Self::distribute`] every rank must call it, and rank 0 writes the file that a
    /// single process would.
    pub fn save(&self, variables: &VarMap, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(variables, path, &SaveOptions::new())
    }

    /// [`Self::save`] with options.
    pub fn save_with(
        &self,
        variables: &VarMap,
        path: impl AsRef<Path>,
        options: &SaveOptions,
    ) -> Result<()> {
        if self.is_accumulating() {
            return fail(
                P::NAME,
                "a save",
                "come after a step",
                "accumulated gradients",
            );
        }
        // `load` would refuse these.
        self.params.check(ParamGroup::new())?;
        let (variables, precision, mut parts) = (sorted(variables), self.options.state, Vec::new());
        for (name, variable) in &variables {
            check_finite(path.as_ref(), name, variable)?;
        }
        for (param, name) in self.param_states().zip(self.names(&variables)?) {
            let (method, blank) = (self.method(param), &mut None);
            let state = match &param.state {
                Some(state) => state,
                None => blank.insert(State::new(&param.owned, &method, precision, &Device::Cpu)?),
            };
            let mut add = |part: &str, own: Option<&Tensor>, whole: &(Shards, Shape)| {
                parts.extend(own.map(|own| Part {
                    key: key(P::KEY, name, part),
                    own: own.clone(),
                    shards: Some(whole.clone()),
                }));
            };
            let (shards, tops) = (param.shards, precision.tops(&param.variable).unwrap_or(0));
            let elements = (shards, param.variable.shape().clone());
            add(STEPS, Some(&state.steps), &(shards.of_scalar(), ().into()));
            for (part, moment) in method.moments().iter().zip(&state.moments) {
                add(part, Some(&moment.values), &elements);
                add(
                    &[part, TOPS].concat(),
                    moment.tops.as_ref(),
                    &(shards.of_blocks(), tops.into()),
                );
            }
            add(MASTER, state.master.as_ref(), &elements);
        }
        if options.variables {
            parts.extend(variables.iter().map(|(name, variable)| Part {
                key: name.clone(),
                own: variable.as_detached_tensor(),
                shards: None,
            }));
        }

        let (version_key, random) = ([VERSION_PREFIX, P::KEY].concat(), RandomKey::next());
        let mut fields: Vec<(&str, String)> = vec![
            (
                &version_key,
                if precision.is_small() { VERSION } else { 1 }.to_string(),
            ),
            ("steps", self.steps.to_string()),
            ("random_seed", random.seed.to_string()),
            ("random_stream", random.stream.to_string()),
        ];
        fields.extend(
            precision
                .is_small()
                .then(|| (PRECISION, precision.name().into())),
        );
        fields.extend(self.params.fields());
        if let Some(device_state) = self
            .device_states
            .first()
            .filter(|_| self.options.growth_interval().is_some())
        {
            let status = Status::of(&device_state.status)?;
            fields.extend([
                ("loss_scale", status.loss_scale.to_string()),
                ("good_steps", status.good_steps.to_string()),
            ]);
        }
        let notes = options
            .notes
            .iter()
            .map(|(key, value)| (format!("{NOTE}{key}"), value.clone()));
        let fields = fields
            .into_iter()
            .map(|(key, value)| (key.to_string(), value));
        let (path, metadata) = (path.as_ref(), fields.chain(notes).collect());
        match &self.sharding {
            Some(sharding) => saving::write(&sharding.world, path, parts, metadata),
            None => write_tensors(
                path,
                parts.into_iter().map(|part| (part.key, part.own)).collect(),
                metadata,
            ),
        }
    }

    /// Restores what [`Self::save`] wrote, with [`Self::params`] and [`Self::steps`], and the variables
    /// if the file has them. Groups and options stay as they are, so state of another precision is
    /// converted. It returns the file's notes.
    ///
    /// After an error nothing has changed. After [`Self::distribute`] every rank must call it, and reads its own
    /// share of the state, however many ranks saved it.
    pub fn load(
        &mut self,
        variables: &VarMap,
        path: impl AsRef<Path>,
    ) -> Result<BTreeMap<String, String>> {
        let (saved, variables) = (Saved::open::<P>(path.as_ref())?, sorted(variables));
        let names = self.names(&variables)?;
        let all = self.param_states().zip(names);
        let states = saved.states(
            all.map(|(param, name)| (param, name, self.method(param))),
            self.options.state,
        )?;
        let values = saved.values(&variables)?;
        let params = P::from_fields(&saved)?;
        if let Err(error) = params.check(ParamGroup::new()) {
            return saved.file.fail(format!("is damaged: {error}"));
        }
        let random = RandomKey::new(saved.field("random_seed")?, saved.field("random_stream")?);
        let (steps, mut status) = (saved.field("steps")?, Status::initial(self.options));
        if self.options.growth_interval().is_some()
            && saved.file.metadata().contains_key("loss_scale")
        {
            (status.loss_scale, status.good_steps) =
                (saved.field("loss_scale")?, saved.field("good_steps")?);
            if !is_loss_scale(status.loss_scale) {
                return saved
                    .file
                    .fail(format!("has a loss scale of {}", status.loss_scale));
            }
        }
        let statuses = self
            .device_states
            .iter()
            .map(|device_state| status.to_tensor(device_state.status.device()));
        let statuses = statuses.collect::<Result<Vec<_>>>()?;

        for (variable, value) in values.iter().filter(|(_, value)| value.elem_count() > 0) {
            variable.set(&value.to_device(variable.device())?)?;
            mark_updated("loading a saved run", [variable.as_tensor()]);
        }
        for (param, state) in self.param_states_mut().zip(states) {
            (param.state, param.sum) = (state, None);
        }
        self.device_states
            .iter_mut()
            .zip(statuses)
            .for_each(|(device_state, status)| device_state.status = status);
        (self.params, self.steps, self.terms, self.has_report) = (params, steps, 0, false);
        self.sharding
            .iter_mut()
            .for_each(Sharding::forget_gradients);
        random.make_next();
        let notes = saved.file.metadata().iter();
        Ok(notes
            .filter_map(|(key, value)| Some((key.strip_prefix(NOTE)?.to_string(), value.clone())))
            .collect())
    }

    /// Each variable's name; the first, if it has several.
    pub(super) fn names<'a>(&self, variables: &'a BTreeMap<String, Var>) -> Result<Vec<&'a str>> {
        let names: HashMap<_, _> = variables
            .iter()
            .rev()
            .map(|(name, variable)| (variable.id(), &**name))
            .collect();
        let name = |variable: &Var| match names.get(&variable.id()) {
            Some(name) => Ok(*name),
            None => {
                let got = format!("one of shape {:?} without", variable.dims());
                fail(P::NAME, "each variable", "have a name in the VarMap", got)
            }
        };
        self.param_states()
            .map(|param| name(&param.variable))
            .collect()
    }
}

/// An open file, and the key of the optimizer that wrote it.
pub(super) struct Saved {
    file: TensorFile,
    optimizer: &'static str,
}

impl Saved {
    fn open<P: Algorithm>(path: &Path) -> Result<Self> {
        let saved = Self {
            file: TensorFile::open(path)?,
            optimizer: P::KEY,
        };
        let version_key = [VERSION_PREFIX, P::KEY].concat();
        if !saved.file.metadata().contains_key(&version_key) {
            let mut keys = saved.file.metadata().keys();
            let other = keys.find_map(|key| key.strip_prefix(VERSION_PREFIX));
            let other = other.map_or(String::new(), |other| format!(", but that of {other}"));
            return saved
                .file
                .fail(format!("holds no {} state{other}", P::NAME));
        }
        match saved.field::<u64>(&version_key)? {
            1 | 2 => Ok(saved),
            0 => saved.file.fail("has format version 0, which never existed"),
            newer => saved.file.fail(format!(
                "has format version {newer}, and this release reads up to {VERSION}: upgrade candle-fused"
            )),
        }
    }

    pub fn field<T: FromStr>(&self, key: &str) -> Result<T> {
        match self.file.metadata().get(key) {
            Some(text) => text
                .parse()
                .or_else(|_| self.file.fail(format!("is damaged: its {key} is `{text}`"))),
            None => self.file.fail(format!("is damaged: it has no {key}")),
        }
    }

    fn precision(&self) -> Result<StatePrecision> {
        let Some(name) = self.file.metadata().get(PRECISION) else {
            return Ok(StatePrecision::F32);
        };
        let known = StatePrecision::ALL
            .into_iter()
            .find(|known| known.name() == name);
        known.map_or_else(
            || {
                self.file
                    .fail(format!("is damaged: its {PRECISION} is `{name}`"))
            },
            Ok,
        )
    }

    fn foreign<T>(&self, cause: String) -> Result<T> {
        self.file.fail(format!("is from another model: {cause}"))
    }

    /// A `range` of the elements, flat unless it is all of them.
    fn read(&self, key: &str, dims: &[usize], dtype: DType, range: Range<usize>) -> Result<Tensor> {
        let Some(got) = self.file.dims(key) else {
            return self.foreign(format!("it has no {key}"));
        };
        let kind = self.file.candle_dtype(key)?;
        if (got, kind) != (dims, dtype) {
            let (kind, expected) = (kind.as_str(), dtype.as_str());
            return self.foreign(format!(
                "its {key} is {kind} {got:?}, not {expected} {dims:?}"
            ));
        }
        match range.len() {
            all if all == dims.iter().product::<usize>() => self.file.read(key, &Device::Cpu),
            0 => Tensor::zeros(0, dtype, &Device::Cpu),
            length => {
                let size = dtype.size_in_bytes();
                let bytes = self.file.bytes(key, range.start * size..range.end * size)?;
                Tensor::from_raw_buffer(&bytes, dtype, &[length], &Device::Cpu)
            }
        }
    }

    /// Fails if the file has a name among those that `concern` it, but not among `expected`.
    fn check_no_other(
        &self,
        expected: &BTreeSet<String>,
        concerns: impl Fn(&str) -> bool,
    ) -> Result<()> {
        match self
            .file
            .names()
            .find(|name| concerns(name) && !expected.contains(*name))
        {
            Some(name) => self.foreign(format!("nothing here takes its {name}")),
            None => Ok(()),
        }
    }

    fn is_state(&self, name: &str) -> bool {
        name.split_once('/')
            .is_some_and(|(first, _)| first == self.optimizer)
    }

    /// Files from 0.1.0 lack the running statistics of frozen layers, which then stay as they are.
    fn may_lack(&self, name: &str, key: &str) -> bool {
        is_running_statistic(name) && self.file.dims(key).is_none()
    }

    fn states<'a>(
        &self,
        named: impl Iterator<Item = (&'a ParamState, &'a str, Method)>,
        wanted: StatePrecision,
    ) -> Result<Vec<Option<State>>> {
        let precision = self.precision()?;
        let (mut states, mut keys) = (Vec::new(), BTreeSet::new());
        for (
            ParamState {
                variable,
                shards,
                owned,
                ..
            },
            name,
            method,
        ) in named
        {
            if self.may_lack(name, &key(self.optimizer, name, STEPS)) {
                states.push(None);
                continue;
            }
            let mut read = |part: &str, dims: &[usize], dtype, range| {
                let key = key(self.optimizer, name, part);
                keys.insert(key.clone());
                self.read(&key, dims, dtype, range)
            };
            let (steps, dims) = (read(STEPS, &[], DType::U32, 0..1)?, variable.dims());
            let mut moments = Vec::new();
            for part in method.moments() {
                let values = read(part, dims, precision.dtype(variable), shards.range())?;
                let tops = precision.tops(variable).map(|count| {
                    read(
                        &[part, TOPS].concat(),
                        &[count],
                        DType::BF16,
                        shards.of_blocks().range(),
                    )
                });
                moments.push(Moment {
                    values,
                    tops: tops.transpose()?,
                });
            }
            let master = precision
                .has_master(variable)
                .then(|| read(MASTER, dims, DType::F32, shards.range()));
            let state = State {
                precision,
                steps,
                moments,
                master: master.transpose()?,
            };
            if precision.is_small() && variable.dtype() == DType::F64 {
                return self.foreign(format!("its {name} is not {}", variable.dtype().as_str()));
            }
            let has_part = shards.is_whole() || owned.elem_count() > 0;
            states.push(
                has_part
                    .then(|| state.converted(owned, wanted))
                    .transpose()?,
            );
        }
        self.check_no_other(&keys, |name| self.is_state(name))?;
        Ok(states)
    }

    /// Each variable with its value on the host; none if they were not saved.
    fn values<'a>(&self, variables: &'a BTreeMap<String, Var>) -> Result<Vec<(&'a Var, Tensor)>> {
        if self.file.names().all(|name| self.is_state(name)) {
            return Ok(Vec::new());
        }
        self.check_no_other(&variables.keys().cloned().collect(), |name| {
            !self.is_state(name)
        })?;
        let read = |(name, variable): (&String, &'a Var)| {
            let value = self.read(
                name,
                variable.dims(),
                variable.dtype(),
                0..variable.elem_count(),
            )?;
            Ok((variable, value))
        };
        let saved = variables
            .iter()
            .filter(|(name, _)| !self.may_lack(name, name));
        saved.map(read).collect()
    }
}
