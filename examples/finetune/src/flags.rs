//! A run's flags as text, which are saved so that `--resume` can supply those that are left out.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{self, Path};

use anyhow::{Context, Result};
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use serde::{Deserialize, Serialize};

use crate::options::Options;
use crate::output::SavedRun;

/// They are about one invocation, not about the run.
const UNSAVED: [&str; 5] = ["output", "resume", "until", "report", "gradients"];
/// Each node may have these files in a place of its own.
const PATHS: [&str; 4] = ["model", "data", "eval-data", "chat-template"];
/// A saved flag yields to a given one that takes its place.
const RIVALS: [[&str; 2]; 7] = [
    ["steps", "epochs"],
    ["epochs", "steps"],
    ["validation", "eval-data"],
    ["eval-data", "validation"],
    ["revision", "model"],
    ["commit", "model"],
    ["commit", "revision"],
];

/// Each flag's values by its long name. A switch has none.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Flags(BTreeMap<String, Vec<String>>);

/// The command line, completed from the run that it resumes.
pub struct Invocation {
    pub options: Options,
    pub flags: Flags,
    pub resumed: Option<SavedRun>,
}

impl Invocation {
    pub fn parse(mut arguments: Vec<OsString>) -> Result<Self> {
        let mut matches = Options::command().get_matches_from(&arguments);
        let given = Options::from_arg_matches(&matches)?;
        let resumed = given
            .output
            .filter(|_| given.resume)
            .map(|folder| SavedRun::read(&folder))
            .transpose()?;
        if let Some(run) = &resumed {
            arguments.splice(1..1, run.flags.arguments_beside(&Flags::given_in(&matches)));
            matches = (Options::command().try_get_matches_from(arguments))
                .context("these flags do not go with those of the run")?;
        }
        let mut options = Options::from_arg_matches(&matches)?;
        options.former = resumed
            .as_ref()
            .map(SavedRun::former_shape)
            .unwrap_or_default();
        options.date = options.date.or_else(|| Some(jiff::Zoned::now().datetime()));
        options.check()?;

        let mut flags = Flags::given_in(&matches);
        flags.set("date", options.date);
        flags.set_path("data", options.data.as_deref());
        flags.set_path("eval-data", options.eval_data.as_deref());
        flags.set_path("chat-template", options.chat_template.as_deref());
        Ok(Self {
            options,
            flags,
            resumed,
        })
    }
}

impl Flags {
    fn given_in(matches: &ArgMatches) -> Self {
        let command = Options::command();
        let given = command.get_arguments().filter_map(|argument| {
            let (id, name) = (argument.get_id().as_str(), argument.get_long()?);
            if matches.value_source(id) != Some(ValueSource::CommandLine) || UNSAVED.contains(&name)
            {
                return None;
            }
            let values = matches
                .get_raw(id)?
                .filter(|_| argument.get_action().takes_values());
            Some((
                name.into(),
                values.map(|value| value.to_string_lossy().into()).collect(),
            ))
        });
        Self(given.collect())
    }

    /// These flags as arguments, without those that `given` has or replaces.
    fn arguments_beside(&self, given: &Self) -> Vec<OsString> {
        let yields = |name: &str| {
            let rivals = RIVALS
                .iter()
                .filter(|[own, _]| *own == name)
                .map(|[_, rival]| *rival);
            // Repeating the run's model keeps its commit.
            let is_new = |rival: &str| {
                given
                    .get(rival)
                    .is_some_and(|values| self.get(rival) != Some(values))
            };
            given.get(name).is_some() || rivals.into_iter().any(is_new)
        };
        let mut arguments = Vec::new();
        for (name, values) in self.0.iter().filter(|(name, _)| !yields(name)) {
            arguments.extend(values.is_empty().then(|| format!("--{name}").into()));
            arguments.extend(
                values
                    .iter()
                    .map(|value| format!("--{name}={value}").into()),
            );
        }
        arguments
    }

    pub fn lines_without_paths(&self) -> String {
        let others = self
            .0
            .iter()
            .filter(|(name, _)| !PATHS.contains(&name.as_str()));
        others
            .map(|(name, values)| format!("--{name} {}\n", values.join(",")))
            .collect()
    }

    pub fn get(&self, name: &str) -> Option<&Vec<String>> {
        self.0.get(name)
    }

    /// Without values, the flag is removed.
    pub fn set(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) {
        let values: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
        match values.is_empty() {
            true => self.0.remove(name),
            false => self.0.insert(name.into(), values),
        };
    }

    /// A run may be resumed from another folder. A pipe cannot be read again, so it is left out.
    pub fn set_path(&mut self, name: &str, path: Option<&Path>) {
        let lasts = |path: &&Path| {
            (path.is_file() || path.is_dir())
                && !path.starts_with("/dev/fd")
                && *path != Path::new("/dev/stdin")
        };
        let whole = path
            .filter(lasts)
            .and_then(|path| path::absolute(path).ok());
        self.set(name, whole.as_deref().map(Path::display));
    }

    pub fn switch_on(&mut self, name: &str) {
        self.0.insert(name.into(), Vec::new());
    }
}
