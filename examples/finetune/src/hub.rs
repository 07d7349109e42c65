//! Downloads into the cache that Hugging Face's Python libraries use too.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, split_id};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;

use crate::config::Config;
use crate::options::Options;
use crate::source::{COMPANIONS, CONFIG, WEIGHTS};

const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The folder that has the model's files.
pub fn download(options: &Options) -> Result<PathBuf> {
    let model = &options.model;
    let (owner, name) = split_id(model);
    let repository = HFClientSync::new()?.model(owner, name);
    let style = ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}  {eta} left")?;
    let fetch = |file: &str, commit: Option<&str>| {
        let bar = ProgressBar::no_length().with_style(style.clone());
        let request = repository.download_file().filename(file);
        let request = request.progress(Bar(bar.clone().with_message(file.to_string())));
        let outcome = request.maybe_revision(commit).send();
        bar.finish_and_clear();
        outcome
    };
    let failure = |file: &str| format!("cannot download {file} of {model}");

    let config = fetch(CONFIG, None).with_context(|| {
        let advice = "no folder has that name either, and a gated model needs HF_TOKEN";
        format!("{} ({advice})", failure(CONFIG))
    })?;
    // Before the gigabytes.
    Config::read(&config, &options.ignore_field)?;
    let folder = config.parent().context("the cache has no folder")?;
    // A snapshot's folder is named after its commit, from which all other files must come too.
    let commit = folder.file_name().and_then(|name| name.to_str());
    let optional = |file: &str| match fetch(file, commit) {
        Err(HFError::EntryNotFound { .. }) => Ok(None),
        outcome => outcome.map(Some).with_context(|| failure(file)),
    };
    for file in COMPANIONS {
        optional(file)?;
    }
    if !options.random_init && optional(WEIGHTS)?.is_none() {
        let index = optional(INDEX)?.with_context(|| format!("{model} has no safetensors"))?;
        let index: Index = serde_json::from_slice(&std::fs::read(index)?).context(INDEX)?;
        for shard in index.weight_map.values().collect::<BTreeSet<_>>() {
            fetch(shard, commit).with_context(|| failure(shard))?;
        }
    }
    Ok(folder.into())
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.0.set_length(*total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                (files.iter()).for_each(|file| self.0.set_position(file.bytes_completed))
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => self.0.set_position(*bytes_completed),
            _ => {}
        }
    }
}
