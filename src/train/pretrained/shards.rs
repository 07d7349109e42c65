//! One model's tensors, over any number of files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor};
use safetensors::Dtype;
use serde::Deserialize;

use super::fp8::Fp8Weights;
use super::layer_of;
use super::ties::Ties;
use crate::train::safetensors_io::{TensorFile, fail_on, read_json};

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

#[derive(Clone)]
pub(super) struct Shards {
    files: Arc<[TensorFile]>,
    /// Each tensor's file.
    homes: BTreeMap<String, usize>,
    /// A second name that no file has reads the weight that it is tied to.
    pub ties: Ties,
    pub fp8: Fp8Weights,
}

impl Shards {
    pub fn open(paths: &[&Path]) -> Result<Self> {
        let (files, mut homes) = (
            paths
                .iter()
                .copied()
                .map(TensorFile::open)
                .collect::<Result<Vec<_>>>()?,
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
        let mut shards = Self {
            files: files.into(),
            homes,
            ties: Ties::default(),
            fp8: Fp8Weights::default(),
        };
        let config = paths.first().map(|path| path.with_file_name("config.json"));
        let config = config
            .as_deref()
            .filter(|path| path.is_file())
            .map(read_json)
            .transpose()?;
        shards.fp8 = Fp8Weights::find(&shards, config.as_ref());
        shards.ties = Ties::find(&shards, config.as_ref())?;
        Ok(shards)
    }

    /// Those that the files have, in order, without the scales of FP8 weights.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.homes
            .keys()
            .map(String::as_str)
            .filter(|name| !self.fp8.spent.contains(*name))
    }

    /// With the second names that no file has.
    pub fn all_names(&self) -> impl Iterator<Item = &str> {
        let tied = self.ties.sources.keys().map(String::as_str);
        self.names().chain(tied.filter(|name| !self.has(name)))
    }

    pub fn has(&self, name: &str) -> bool {
        self.homes.contains_key(name)
    }

    /// The file, and the name there.
    fn find(&self, name: &str) -> Option<(&TensorFile, &str)> {
        let tied = || self.homes.get_key_value(self.ties.sources.get(name)?);
        let (name, &home) = self.homes.get_key_value(name).or_else(tied)?;
        Some((&self.files[home], name))
    }

    pub fn locate(&self, name: &str) -> Result<(&TensorFile, &str)> {
        (self.find(name)).ok_or_else(|| Error::CannotFindTensor { path: name.into() }.bt())
    }

    pub fn dims(&self, name: &str) -> Option<&[usize]> {
        let (file, name) = self.find(name)?;
        file.dims(name)
    }

    /// An FP8 weight comes as its values, in f32.
    pub fn read(&self, name: &str, device: &Device) -> Result<Tensor> {
        match self.fp8.dequantise(self, self.locate(name)?.1)? {
            Some(values) => values.to_device(device),
            None => self.read_stored(name, device),
        }
    }

    /// The name of its scale, if it is an FP8 weight.
    pub fn scale_of(&self, name: &str) -> Option<&str> {
        self.fp8.scale_of(self.find(name)?.1)
    }

    pub fn read_stored(&self, name: &str, device: &Device) -> Result<Tensor> {
        let (file, name) = self.locate(name)?;
        file.read(name, device)
    }

    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        let (file, name) = self.find(name)?;
        file.dtype(name)
    }

    pub fn is_float(&self, name: &str) -> bool {
        let dtype = self
            .dtype(name)
            .and_then(|dtype| DType::try_from(dtype).ok());
        dtype.is_some_and(|dtype| dtype.is_float()) || self.scale_of(name).is_some()
    }

    /// Whether two stored tensors have the same bytes, and so have any scales. Most that differ do so at once.
    pub fn are_equal(&self, first: &str, second: &str) -> Result<bool> {
        const CHUNK: usize = 1 << 20;
        if (self.dims(first), self.dtype(first)) != (self.dims(second), self.dtype(second)) {
            return Ok(false);
        }
        match (self.scale_of(first), self.scale_of(second)) {
            (None, None) => {}
            (Some(first), Some(second)) if self.are_equal(first, second)? => {}
            _ => return Ok(false),
        }
        let both = [self.locate(first)?, self.locate(second)?];
        let mut start = 0;
        loop {
            let [first, second] = both.map(|(file, name)| file.bytes(name, start..start + CHUNK));
            let (first, second) = (first?, second?);
            if first.is_empty() || first != second {
                return Ok(first == second);
            }
            start += CHUNK;
        }
    }

    /// Fails if `name` holds codes, which mean nothing without scales of a kind that is not known.
    pub fn check_not_quantised(&self, name: &str) -> Result<()> {
        const MARKS: [&str; 4] = ["scale", "absmax", "SCB", "quant"];
        let Some(dtype) = self
            .dtype(name)
            .filter(|dtype| dtype.bitsize() <= 8 && self.scale_of(name).is_none())
        else {
            return Ok(());
        };
        let ((file, name), layer) = (self.locate(name)?, layer_of(name));
        let is_scale = |other: &str| {
            let rest = other.strip_prefix(layer).filter(|_| other != name);
            (layer_of(other) == layer || layer_of(other) == name)
                && rest.is_some_and(|rest| MARKS.iter().any(|mark| rest.contains(mark)))
        };
        match self.names().find(|other| is_scale(other)) {
            Some(scale) => file.fail(format!(
                "is quantised in a way that is not supported: it has {name} as {dtype}, and {scale}"
            )),
            None => Ok(()),
        }
    }
}
