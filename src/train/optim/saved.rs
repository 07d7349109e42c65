//! The file that resumes a run. docs/training.md describes its format.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::str::FromStr;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{ParamsAdamW, VarMap};

use super::adamw::{AdamW, NAME};
use super::options::{ParamGroup, is_loss_scale};
use super::rule::{State, Status};
use crate::autograd::versions::mark_updated;
use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::backend::lock;
use crate::backend::rng::RandomKey;
use crate::nn::batch_norm::is_running_statistic;
use crate::train::safetensors_io::{TensorFile, check_finite, write_tensors};

const VERSION: u32 = 1;
const VERSION_KEY: &str = "candle_fused_adamw";
const STATE: &str = "adamw/";
const NOTE: &str = "note/";
const PARTS: [&str; 4] = ["steps", "first_moment", "second_moment", "master"];

/// Options for [`AdamW::save_with`].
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
    /// Text that [`AdamW::load`] returns.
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

fn sorted(variables: &VarMap) -> BTreeMap<String, Var> {
    lock(variables.data()).clone().into_iter().collect()
}

fn key(name: &str, part: &str) -> String {
    format!("{STATE}{name}/{part}")
}

impl AdamW {
    /// Writes the optimizer's state and dropout's to a safetensors file, under the names that its
    /// variables have in `variables`. The file is replaced whole or not at all, and not if a variable
    /// is no longer finite.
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
            return fail(NAME, "a save", "come after a step", "accumulated gradients");
        }
        // `load` would refuse these.
        ParamGroup::new().applied_to(&self.params)?;
        let (variables, mut tensors) = (sorted(variables), Vec::new());
        for (name, variable) in &variables {
            check_finite(path.as_ref(), name, variable)?;
        }
        for (param, name) in self.param_states().zip(self.names(&variables)?) {
            let blank;
            let State {
                steps,
                exp_avg,
                exp_avg_sq,
                master,
            } = match &param.state {
                Some(state) => state,
                None => {
                    blank = State::new(&param.variable, &Device::Cpu)?;
                    &blank
                }
            };
            let parts = PARTS
                .iter()
                .zip([steps, exp_avg, exp_avg_sq].into_iter().chain(master));
            tensors.extend(parts.map(|(part, tensor)| (key(name, part), tensor.clone())));
        }
        if options.variables {
            tensors.extend(
                variables
                    .iter()
                    .map(|(name, variable)| (name.clone(), variable.as_detached_tensor())),
            );
        }

        let (
            ParamsAdamW {
                lr,
                beta1,
                beta2,
                eps,
                weight_decay,
            },
            random,
        ) = (&self.params, RandomKey::next());
        let mut fields: Vec<(&str, String)> = vec![
            (VERSION_KEY, VERSION.to_string()),
            ("steps", self.steps.to_string()),
            ("lr", lr.to_string()),
            ("beta1", beta1.to_string()),
            ("beta2", beta2.to_string()),
            ("eps", eps.to_string()),
            ("weight_decay", weight_decay.to_string()),
            ("random_seed", random.seed.to_string()),
            ("random_stream", random.stream.to_string()),
        ];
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
        write_tensors(path.as_ref(), tensors, fields.chain(notes).collect())
    }

    /// Restores what [`Self::save`] wrote, with [`Self::params`] and [`Self::steps`], and the variables
    /// if the file has them. Groups and options stay as they are. It returns the file's notes.
    ///
    /// After an error nothing has changed.
    pub fn load(
        &mut self,
        variables: &VarMap,
        path: impl AsRef<Path>,
    ) -> Result<BTreeMap<String, String>> {
        let (file, variables) = (Saved::open(path.as_ref())?, sorted(variables));
        let names = self.names(&variables)?;
        let states = file.states(self.param_states().map(|param| &param.variable).zip(names))?;
        let values = file.values(&variables)?;
        let params = ParamsAdamW {
            lr: file.field("lr")?,
            beta1: file.field("beta1")?,
            beta2: file.field("beta2")?,
            eps: file.field("eps")?,
            weight_decay: file.field("weight_decay")?,
        };
        if let Err(error) = ParamGroup::new().applied_to(&params) {
            return file.0.fail(format!("is damaged: {error}"));
        }
        let random = RandomKey::new(file.field("random_seed")?, file.field("random_stream")?);
        let (steps, mut status) = (file.field("steps")?, Status::initial(self.options));
        if self.options.growth_interval().is_some() && file.0.metadata().contains_key("loss_scale")
        {
            (status.loss_scale, status.good_steps) =
                (file.field("loss_scale")?, file.field("good_steps")?);
            if !is_loss_scale(status.loss_scale) {
                return file
                    .0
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
        (self.params, self.steps, self.has_report) = (params, steps, false);
        random.make_next();
        let notes = file.0.metadata().iter();
        Ok(notes
            .filter_map(|(key, value)| Some((key.strip_prefix(NOTE)?.to_string(), value.clone())))
            .collect())
    }

    /// Each slot's name; the first, if it has several.
    fn names<'a>(&self, variables: &'a BTreeMap<String, Var>) -> Result<Vec<&'a str>> {
        let names: HashMap<_, _> = variables
            .iter()
            .rev()
            .map(|(name, variable)| (variable.id(), &**name))
            .collect();
        let name = |variable: &Var| match names.get(&variable.id()) {
            Some(name) => Ok(*name),
            None => {
                let got = format!("one of shape {:?} without", variable.dims());
                fail(NAME, "each variable", "have a name in the VarMap", got)
            }
        };
        self.param_states()
            .map(|param| name(&param.variable))
            .collect()
    }
}

struct Saved(TensorFile);

impl Saved {
    fn open(path: &Path) -> Result<Self> {
        let file = Self(TensorFile::open(path)?);
        if !file.0.metadata().contains_key(VERSION_KEY) {
            return file.0.fail("holds no AdamW state");
        }
        match file.field::<u64>(VERSION_KEY)? {
            1 => Ok(file),
            0 => file.0.fail("has format version 0, which never existed"),
            newer => file.0.fail(format!(
                "has format version {newer}, and this release reads up to {VERSION}: upgrade candle-fused"
            )),
        }
    }

    fn field<T: FromStr>(&self, key: &str) -> Result<T> {
        match self.0.metadata().get(key) {
            Some(text) => text
                .parse()
                .or_else(|_| self.0.fail(format!("is damaged: its {key} is `{text}`"))),
            None => self.0.fail(format!("is damaged: it has no {key}")),
        }
    }

    fn foreign<T>(&self, cause: String) -> Result<T> {
        self.0.fail(format!("is from another model: {cause}"))
    }

    fn read(&self, key: &str, dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        if self.0.dims(key).is_none() {
            return self.foreign(format!("it has no {key}"));
        }
        let tensor = self.0.read(key, device)?;
        if (tensor.dims(), tensor.dtype()) != (dims, dtype) {
            let (got, kind) = (tensor.dims(), tensor.dtype().as_str());
            return self.foreign(format!(
                "its {key} is {kind} {got:?}, not {} {dims:?}",
                dtype.as_str()
            ));
        }
        Ok(tensor)
    }

    /// Fails if the file has a name among those that `concern` it, but not among `expected`.
    fn check_no_other(
        &self,
        expected: &BTreeSet<String>,
        concerns: impl Fn(&str) -> bool,
    ) -> Result<()> {
        match self
            .0
            .names()
            .find(|name| concerns(name) && !expected.contains(*name))
        {
            Some(name) => self.foreign(format!("nothing here takes its {name}")),
            None => Ok(()),
        }
    }

    /// Files from 0.1.0 lack the running statistics of frozen layers, which then stay as they are.
    fn may_lack(&self, name: &str, key: &str) -> bool {
        is_running_statistic(name) && self.0.dims(key).is_none()
    }

    fn states<'a>(
        &self,
        named: impl Iterator<Item = (&'a Var, &'a str)>,
    ) -> Result<Vec<Option<State>>> {
        let (mut states, mut keys) = (Vec::new(), BTreeSet::new());
        for (variable, name) in named {
            if self.may_lack(name, &key(name, PARTS[0])) {
                states.push(None);
                continue;
            }
            let mut read = |part, dims: &[usize], dtype| {
                keys.insert(key(name, part));
                self.read(&key(name, part), dims, dtype, variable.device())
            };
            let steps = read(PARTS[0], &[], DType::U32)?;
            let mut wide = |part| read(part, variable.dims(), compute_dtype(variable.dtype()));
            states.push(Some(State {
                steps,
                exp_avg: wide(PARTS[1])?,
                exp_avg_sq: wide(PARTS[2])?,
                master: State::has_master(variable)
                    .then(|| wide(PARTS[3]))
                    .transpose()?,
            }));
        }
        self.check_no_other(&keys, |name| name.starts_with(STATE))?;
        Ok(states)
    }

    /// Each variable with its value on the host; none if they were not saved.
    fn values<'a>(&self, variables: &'a BTreeMap<String, Var>) -> Result<Vec<(&'a Var, Tensor)>> {
        if self.0.names().all(|name| name.starts_with(STATE)) {
            return Ok(Vec::new());
        }
        self.check_no_other(&variables.keys().cloned().collect(), |name| {
            !name.starts_with(STATE)
        })?;
        let read = |(name, variable): (&String, &'a Var)| {
            let value = self.read(name, variable.dims(), variable.dtype(), &Device::Cpu)?;
            Ok((variable, value))
        };
        let saved = variables
            .iter()
            .filter(|(name, _)| !self.may_lack(name, name));
        saved.map(read).collect()
    }
}
