//! One model's tensors, over any number of files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::fp8::Fp8Weights;
use super::layer_of;
use super::nf4::{self, Nf4Weights};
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
    pub nf4: Nf4Weights,
    /// The `quant_method` of a `config.json` beside the files.
    method: Option<String>,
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
            nf4: Nf4Weights::default(),
            method: None,
        };
        let config = paths.first().map(|path| path.with_file_name("config.json"));
        let config = config
            .as_deref()
            .filter(|path| path.is_file())
            .map(read_json)
            .transpose()?;
        let method = |config: &Value| {
            Some(
                config["quantization_config"]["quant_method"]
                    .as_str()?
                    .into(),
            )
        };
        shards.method = config.as_ref().and_then(method);
        shards.nf4 = Nf4Weights::find(&shards)?;
        shards.fp8 = Fp8Weights::find(&shards, config.as_ref());
        shards.ties = Ties::find(&shards, config.as_ref())?;
        Ok(shards)
    }

    /// Those that the files have, in order, without the scales of quantised weights.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.homes
            .keys()
            .map(String::as_str)
            .filter(|name| !self.is_spent(name))
    }

    /// Whether `name` only serves to read a quantised weight.
    pub fn is_spent(&self, name: &str) -> bool {
        self.fp8.spent.contains(name) || self.nf4.spent.contains(name)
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
        if let Some(found) = self.find(name) {
            return Ok(found);
        }
        // Other formats keep a layer's codes under a name of their own.
        let others =
            ["qweight", "weight_packed", "W_q"].map(|codes| format!("{}.{codes}", layer_of(name)));
        match others.iter().find_map(|codes| self.find(codes)) {
            Some((file, codes)) => file.fail(format!(
                "is quantised with {}, which is not supported: it has {codes} in place of {name}",
                self.method
                    .as_deref()
                    .unwrap_or("another method than NF4 or FP8")
            )),
            None => Err(Error::CannotFindTensor { path: name.into() }.bt()),
        }
    }

    pub fn dims(&self, name: &str) -> Option<&[usize]> {
        let (file, name) = self.find(name)?;
        self.nf4
            .weights
            .get(name)
            .map(|stored| &stored.shape[..])
            .or(file.dims(name))
    }

    /// A quantised weight comes as its values, in f32.
    pub fn read(&self, name: &str, device: &Device) -> Result<Tensor> {
        if let Some((name, stored)) = self.nf4.weights.get_key_value(self.locate(name)?.1) {
            return nf4::values(stored.read(self, name)?, stored.is_double(), stored.shape)?
                .to_device(device);
        }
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
        dtype.is_some_and(|dtype| dtype.is_float()) || self.is_quantised(name)
    }

    /// In FP8 or NF4.
    fn is_quantised(&self, name: &str) -> bool {
        self.scale_of(name).is_some()
            || self
                .find(name)
                .is_some_and(|(_, name)| self.nf4.weights.contains_key(name))
    }

    /// Whether two stored tensors have the same bytes, and so have any scales. Most that differ do so at once.
    pub fn are_equal(&self, first: &str, second: &str) -> Result<bool> {
        const CHUNK: usize = 1 << 20;
        if (self.dims(first), self.dtype(first)) != (self.dims(second), self.dtype(second)) {
            return Ok(false);
        }
        match (self.scale_of(first), self.scale_of(second)) {
            (None, None) if !self.is_quantised(first) && !self.is_quantised(second) => {}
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
            .filter(|dtype| dtype.bitsize() <= 8 && !self.is_quantised(name))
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
