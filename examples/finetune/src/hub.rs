//! Downloads into the cache that Hugging Face's Python libraries use too.

use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel, split_id};
use indicatif::{ProgressBar, ProgressStyle};

use crate::config::Config;
use crate::console;
use crate::options::Options;
use crate::source::{COMPANIONS, CONFIG, INDEX, WEIGHTS, commit_of, shards};

const OFFLINE: &str = "HF_HUB_OFFLINE";
const TIMEOUT: &str = "HF_HUB_DOWNLOAD_TIMEOUT";
const USUAL_TIMEOUT: Duration = Duration::from_secs(30);

/// The folder that has the model's files.
pub fn download(model: &str, revision: Option<&str>, options: &Options) -> Result<PathBuf> {
    let repository = Repository::new(model)?;
    let at = revision
        .map(|name| format!(" at the revision {name}"))
        .unwrap_or_default();
    let failure = |file: &str| format!("cannot download {file} of {model}{at}");
    let (config, is_online) = repository
        .config(revision)
        .with_context(|| failure(CONFIG))?;
    // Before the gigabytes.
    Config::read(&config, &options.ignore_field)?;
    let folder = config.parent().context("the cache has no folder")?;

    // All other files must come from the same commit. Offline, a file that the cache lacks is taken not
    // to exist, since Python's `hf download` leaves no marker for those that don't.
    let optional = |file: &str| {
        if !is_online {
            return Ok(Some(folder.join(file)).filter(|path| path.is_file()));
        }
        match repository.fetch(file, commit_of(folder), Cache::Use) {
            Err(error) if matches!(error.downcast_ref(), Some(HFError::EntryNotFound { .. })) => {
                Ok(None)
            }
            outcome => outcome.map(Some).with_context(|| failure(file)),
        }
    };
    for file in COMPANIONS {
        optional(file)?;
    }
    if !options.random_init && optional(WEIGHTS)?.is_none() {
        let place = if is_online { "" } else { " in the cache" };
        let index =
            optional(INDEX)?.with_context(|| format!("{model} has no safetensors{place}"))?;
        for shard in shards(&index)? {
            ensure!(optional(&shard)?.is_some(), "{model} has no {shard}{place}");
        }
    }
    Ok(folder.into())
}

struct Repository {
    name: String,
    remote: HFRepositorySync<RepoTypeModel>,
    /// How long a request may bring no bytes.
    timeout: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Cache {
    Use,
    Only,
    Refresh,
}

enum Event {
    Length(u64),
    Position(u64),
    Done(Box<Result<PathBuf, HFError>>),
}

impl Repository {
    fn new(model: &str) -> Result<Self> {
        let seconds =
            |text: String| Some(Duration::from_secs(text.trim().parse::<u32>().ok()?.into()));
        let timeout = env::var(TIMEOUT).map_or(Some(USUAL_TIMEOUT), seconds);
        ensure!(
            ["HF_HOME", "XDG_CACHE_HOME", "HOME"]
                .iter()
                .any(|name| env::var(name).is_ok()),
            "this user has no home folder: set HF_HOME to one for the downloads"
        );
        let (owner, name) = split_id(model);
        Ok(Self {
            name: model.into(),
            remote: HFClientSync::new()?.model(owner, name),
            timeout: timeout
                .with_context(|| format!("{TIMEOUT} must be a whole number of seconds"))?,
        })
    }

    /// The revision's config.json, and whether the Hub was reached.
    fn config(&self, revision: Option<&str>) -> Result<(PathBuf, bool)> {
        let cached = || {
            self.fetch(CONFIG, revision, Cache::Only)
                .ok()
                .map(|path| (path, false))
        };
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
        if env::var(OFFLINE).is_ok_and(is_on) {
            return cached()
                .with_context(|| format!("{OFFLINE} is set, and the cache does not have it"));
        }
        // Told that a cached file is unchanged, hf-hub would stay at its old commit and miss new weights.
        let error = match self.fetch(CONFIG, revision, Cache::Refresh) {
            Ok(path) => return Ok((path, true)),
            Err(error) => error,
        };
        let is_unreachable = match error.downcast_ref() {
            None | Some(HFError::Request { .. } | HFError::RateLimited { .. }) => true,
            Some(HFError::Http { context }) => context.status.is_server_error(),
            Some(_) => false,
        };
        if !is_unreachable {
            return Err(
                error.context("no folder has that name either, and a gated model needs HF_TOKEN")
            );
        }
        let found = cached().ok_or(error)?;
        console::log(format!(
            "the Hub cannot be reached, so {} comes from the cache",
            self.name
        ));
        Ok(found)
    }

    /// hf-hub has no time-out, so it works on a thread that can be left behind.
    fn fetch(&self, file: &str, revision: Option<&str>, cache: Cache) -> Result<PathBuf> {
        let (sender, events) = mpsc::channel();
        let (remote, name, revision) = (
            self.remote.clone(),
            file.to_string(),
            revision.map(String::from),
        );
        thread::spawn(move || {
            let request = remote
                .download_file()
                .filename(name)
                .maybe_revision(revision);
            let request = request
                .local_files_only(cache == Cache::Only)
                .force_download(cache == Cache::Refresh);
            let outcome = request.progress(Reporter(sender.clone())).send();
            sender.send(Event::Done(outcome.into())).ok()
        });
        let style =
            ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}  {eta} left")?;
        let bar = ProgressBar::no_length()
            .with_style(style)
            .with_message(file.to_string());
        let mut last_news = Instant::now();
        let outcome = loop {
            match events.recv_timeout(self.timeout.saturating_sub(last_news.elapsed())) {
                Ok(Event::Length(bytes)) => bar.set_length(bytes),
                Ok(Event::Position(bytes)) if bytes == bar.position() => continue,
                Ok(Event::Position(bytes)) => bar.set_position(bytes),
                Ok(Event::Done(outcome)) => break outcome.map_err(Into::into),
                Err(_) => {
                    let seconds = self.timeout.as_secs();
                    break Err(anyhow!(
                        "nothing came from the Hub for {seconds} s; {TIMEOUT} sets that limit"
                    ));
                }
            }
            last_news = Instant::now();
        };
        bar.finish_and_clear();
        outcome
    }
}

struct Reporter(Sender<Event>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let event = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                Event::Length(*total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                Event::Position(files[0].bytes_completed)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => Event::Position(*bytes_completed),
            _ => return,
        };
        // Nobody listens after a time-out.
        self.0.send(event).ok();
    }
}
