//! One model's tensors, over any number of files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use candle_core::{Device, Error, Result, Tensor};
use serde::Deserialize;

use crate::files::{TensorFile, fail_on, read_json};

/// The safetensors files that `path` stands for.
pub(super) fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }

    if path.is_dir() {
        const NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
        return match NAMES
            .map(|name| path.join(name))
            .iter()
            .find(|file| file.is_file())
        {
            Some(file) => files_at(file),
            None => fail_on(path, format!("has neither {}", NAMES.join(" nor "))),
        };
    }
    if path.extension().is_none_or(|extension| extension != "json") {
        return Ok(vec![path.into()]);
    }
    let shards: BTreeSet<_> = read_json::<Index>(path)?.weight_map.into_values().collect();
    Ok(shards
        .into_iter()
        .map(|shard| path.with_file_name(shard))
        .collect())
}

pub(super) struct Shards {
    files: Vec<TensorFile>,
    /// Each tensor's file.
    homes: BTreeMap<String, usize>,
}

impl Shards {
    pub fn open<'a>(paths: impl Iterator<Item = &'a Path>) -> Result<Self> {
        let (files, mut homes) = (
            paths.map(TensorFile::open).collect::<Result<Vec<_>>>()?,
            BTreeMap::new(),
        );
        for (index, file) in files.iter().enumerate() {
            if let Some(name) = file
                .names()
                .find(|&name| homes.insert(name.to_string(), index).is_some())
            {
                return file.fail(format!("has {name}, and so has another shard"));
            }
        }
        Ok(Self { files, homes })
    }

    /// In order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.homes.keys().map(String::as_str)
    }

    pub fn dims(&self, name: &str) -> Option<&[usize]> {
        self.files[*self.homes.get(name)?].dims(name)
    }

    pub fn read(&self, name: &str, device: &Device) -> Result<Tensor> {
        match self.homes.get(name) {
            Some(&home) => self.files[home].read(name, device),
            None => Err(Error::CannotFindTensor { path: name.into() }.bt()),
        }
    }
}
