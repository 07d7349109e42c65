//! A model's adapters, and the two files in which PEFT keeps them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::Path;
use std::sync::Mutex;

use candle_core::{DType, Device, Result, Tensor, TensorId, Var};
use candle_nn::VarMap;
use serde_json::{Value, json};

use super::config::{LoraConfig, PeftConfig, check_config, is_copied};
use super::shards::Shards;
use super::{NAME, are_equal, ends_in, for_pytorch, layer_of};
use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::backend::lock;
use crate::kernels::linear::Lora;
use crate::nn::builder::MATRIX_NAMES;
use crate::train::safetensors_io::{TensorFile, read_json, replace, write_tensors, writing};
use crate::train::unclaimed;

const CONFIG_FILE: &str = "adapter_config.json";
const TENSOR_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";

enum Start {
    /// The weight's shape, and the rank.
    New([usize; 2], usize),
    Loaded(Lora),
}

pub(super) struct Adapters {
    /// Each with its scale.
    layers: BTreeMap<String, (Start, f64)>,
    /// Tensors that the adapter's file has whole.
    pub whole: BTreeMap<String, Tensor>,
    /// Written back as it was read.
    pub config: PeftConfig,
    /// The variables that were made of these adapters, in any map.
    variables: Mutex<HashSet<TensorId>>,
}

/// The shape of the layer's weight, if it is a matrix.
fn matrix_of(shards: &Shards, layer: &str) -> Option<[usize; 2]> {
    shards.dims(&format!("{layer}.weight"))?.try_into().ok()
}

/// The names of the layer's two LoRA matrices.
pub(super) fn matrix_names(layer: &str) -> [String; 2] {
    MATRIX_NAMES.map(|matrix| format!("{layer}.{matrix}"))
}

impl Adapters {
    pub fn new(
        LoraConfig {
            rank,
            alpha,
            targets,
            ..
        }: &LoraConfig,
        shards: &Shards,
    ) -> Result<Self> {
        if *rank == 0 {
            return fail(NAME, "rank", "be at least 1", rank);
        }
        if !alpha.is_finite() {
            return fail(NAME, "alpha", "be finite", alpha);
        }
        if targets.is_empty() {
            return fail(NAME, "targets", "name a layer", "none");
        }
        let mut layers = BTreeMap::new();
        for target in targets {
            let named = shards
                .all_names()
                .map(layer_of)
                .filter(|layer| ends_in(layer, target));
            let found: Vec<_> = named
                .filter_map(|layer| Some((layer, matrix_of(shards, layer)?)))
                .collect();
            if found.is_empty() {
                return fail(
                    NAME,
                    "each target",
                    "match a layer whose weight is a matrix",
                    target,
                );
            }
            let adapter = |(layer, shape): (&str, _)| {
                (
                    layer.into(),
                    (Start::New(shape, *rank), alpha / *rank as f64),
                )
            };
            layers.extend(found.into_iter().map(adapter));
        }
        let config = [
            ("peft_type", json!("LORA")),
            ("r", json!(rank)),
            ("lora_alpha", json!(alpha)),
            ("target_modules", json!(targets)),
        ];
        let config = config
            .into_iter()
            .map(|(key, value)| (key.into(), value))
            .collect();
        Ok(Self {
            layers,
            whole: BTreeMap::new(),
            config,
            variables: Mutex::default(),
        })
    }

    pub fn load(folder: &Path, shards: &Shards) -> Result<Self> {
        let config_path = folder.join(CONFIG_FILE);
        let config = read_json(&config_path)?;
        let (alpha, is_stabilised) = check_config(&config, &config_path)?;
        let file = TensorFile::open(&folder.join(TENSOR_FILE))?;
        let (mut layers, mut whole) = (BTreeMap::new(), BTreeMap::new());
        for key in file.names() {
            let name = key.strip_prefix(PREFIX).unwrap_or(key);
            let Some(layer) = MATRIX_NAMES
                .iter()
                .find_map(|matrix| name.strip_suffix(matrix)?.strip_suffix('.'))
            else {
                if name.contains(".lora_") {
                    return file.fail(format!(
                        "has {key}, which is not part of a linear layer's adapter"
                    ));
                }
                whole.insert(
                    name.replace(".base_layer.", "."),
                    file.read(key, &Device::Cpu)?,
                );
                continue;
            };
            if layers.contains_key(layer) {
                continue;
            }
            let stem = &key[..key.len() - MATRIX_NAMES[0].len()];
            let [a, b] =
                MATRIX_NAMES.map(|matrix| file.read(&format!("{stem}{matrix}"), &Device::Cpu));
            let (a, b) = (a?, b?);
            let rank = match (matrix_of(shards, layer), a.dims(), b.dims()) {
                (Some(shape), &[rank, inputs], &[outputs, same])
                    if shape == [outputs, inputs] && rank == same && rank > 0 =>
                {
                    rank as f64
                }
                (shape, a, b) => {
                    let weight = shape.map_or("no such matrix".into(), |shape| {
                        format!("a weight of {shape:?}")
                    });
                    return file.fail(format!(
                        "is for another model: {layer} has {a:?} and {b:?}, for {weight}"
                    ));
                }
            };
            let scale = alpha / if is_stabilised { rank.sqrt() } else { rank };
            layers.insert(
                layer.into(),
                (Start::Loaded(Lora::new(a, b, scale)?), scale),
            );
        }
        if layers.is_empty() {
            return file.fail("has no adapter");
        }
        let ties = shards.ties.sources.iter();
        for (name, other) in ties.flat_map(|(name, source)| [(name, source), (source, name)]) {
            if let Some(tensor) = whole.get(name)
                && !is_copied(&config, name)
                && !whole.contains_key(other)
                && !are_equal(tensor, &shards.read(other, &Device::Cpu)?)?
            {
                whole.insert(other.clone(), tensor.clone());
            }
        }
        Ok(Self {
            layers,
            whole,
            config,
            variables: Mutex::default(),
        })
    }

    pub fn scale(&self, layer: &str) -> Option<f64> {
        self.layers.get(layer).map(|(_, scale)| *scale)
    }

    pub fn scales(&self) -> impl Iterator<Item = (&str, f64)> {
        self.layers
            .iter()
            .map(|(layer, (_, scale))| (&**layer, *scale))
    }

    pub fn whole(&self, name: &str) -> Option<&Tensor> {
        self.whole.get(name)
    }

    /// Ahead of the model, so that an adapter which no layer takes is noticed.
    pub fn add_to(&self, variables: &VarMap, dtype: DType, device: &Device) -> Result<()> {
        let (mut variables, dtype) = (lock(variables.data()), compute_dtype(dtype));
        let mut own = lock(&self.variables);
        let is_first = !variables.values().any(|v| own.contains(&v.id()));
        let is_foreign = |(name, variable): &(&String, &Var)| {
            let is_matrix = MATRIX_NAMES.iter().any(|matrix| ends_in(name, matrix));
            (is_matrix && !own.contains(&variable.id()))
                || (is_first && self.whole.contains_key(*name))
        };
        if let Some(name) = variables
            .iter()
            .filter(is_foreign)
            .map(|(name, _)| name)
            .min()
        {
            let expected = "hold no other adapter: give each a `VarMap` of its own";
            return fail(NAME, "variables", expected, name);
        }
        for (layer, (start, scale)) in &self.layers {
            let names = matrix_names(layer);
            if names.iter().all(|name| variables.contains_key(name)) {
                continue;
            }
            let lora = match start {
                Start::New(shape, rank) => Lora::initial_for(*shape, *rank, *scale, dtype, device)?,
                Start::Loaded(lora) => lora.clone(),
            };
            for (name, matrix) in names.into_iter().zip([lora.a(), lora.b()]) {
                let variable = Var::from_tensor(&matrix.to_dtype(dtype)?.to_device(device)?)?;
                let variable = variables.entry(name).or_insert(variable);
                own.insert(variable.id());
                unclaimed::add(variable, layer);
            }
        }
        Ok(())
    }

    /// `others` has their variables, and any further tensors to save. `copies` names those of them that
    /// must be in `modules_to_save`.
    pub fn save(
        &self,
        mut others: BTreeMap<String, Tensor>,
        copies: &[&str],
        mut config: PeftConfig,
        shards: &Shards,
        folder: &Path,
    ) -> Result<()> {
        let mut tensors = BTreeMap::new();
        for name in self.layers.keys().flat_map(|layer| matrix_names(layer)) {
            let Some(matrix) = others.remove(&name) else {
                return fail(
                    NAME,
                    "variables",
                    "be those of var_builder",
                    format!("no {name}"),
                );
            };
            tensors.insert(name, matrix);
        }
        // The configuration already accounts for what came with it.
        let added: BTreeSet<&str> = others
            .keys()
            .filter(|name| !self.whole.contains_key(*name) || copies.contains(&name.as_str()))
            .map(|name| layer_of(name))
            .collect();
        for layer in &added {
            let is_inside = |name: &str| {
                layer.is_empty()
                    || name
                        .strip_prefix(layer)
                        .is_some_and(|rest| rest.starts_with('.'))
            };
            if tensors.keys().any(|name| is_inside(name)) {
                let expected =
                    "be outside the layers that have adapters, or be saved by save_merged";
                return fail(
                    NAME,
                    "other variables",
                    expected,
                    format!("one in `{layer}`"),
                );
            }
            for name in shards
                .all_names()
                .filter(|name| is_inside(name) && !others.contains_key(*name))
            {
                tensors.insert(name.into(), shards.read(name, &Device::Cpu)?);
            }
        }
        if !added.is_empty() {
            let mut modules = config
                .get("modules_to_save")
                .and_then(Value::as_array)
                .cloned()
                .unwrap_or_default();
            modules.extend(added.iter().map(|layer| json!(layer)));
            config.insert("modules_to_save".into(), modules.into());
        }
        let stored_name = |name: &str| match name.rsplit_once('.') {
            Some((layer, last)) if self.layers.contains_key(layer) => {
                format!("{PREFIX}{layer}.base_layer.{last}")
            }
            _ => format!("{PREFIX}{name}"),
        };
        let tensors = tensors
            .iter()
            .chain(&others)
            .map(|(name, tensor)| (stored_name(name), tensor.clone()));
        writing(folder, fs::create_dir_all(folder))?;
        write_tensors(&folder.join(TENSOR_FILE), tensors.collect(), for_pytorch())?;
        replace(&folder.join(CONFIG_FILE), |draft| {
            fs::write(draft, format!("{:#}\n", Value::Object(config)))
        })
    }
}
