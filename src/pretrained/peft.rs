//! A model's adapters, and the two files in which PEFT keeps them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::VarMap;
use serde_json::{Map, Value, json};

use super::shards::Shards;
use super::{NAME, for_pytorch};
use crate::files::{TensorFile, fail_on, read_json, replace, write_tensors, writing};
use crate::lora::{Lora, MATRIX_NAMES};
use crate::plumbing::check::fail;
use crate::plumbing::lock;
use crate::plumbing::route::compute_dtype;

const CONFIG_FILE: &str = "adapter_config.json";
const TENSOR_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";

/// Which layers get new adapters, and of what size.
///
/// An adapter adds `alpha / rank * b a` to its weight. [`Pretrained`](crate::Pretrained) takes it.
///
/// ```
/// # use candle_fused::LoraConfig;
/// let config = LoraConfig::new(8, ["q_proj", "v_proj"]).with_alpha(16.);
/// assert_eq!(config.alpha / config.rank as f64, 2.);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The width between an adapter's two matrices.
    pub rank: usize,
    /// An adapter's scale is `alpha / rank`.
    pub alpha: f64,
    /// Each matches the layers whose names are it, or end in it after a dot.
    pub targets: Vec<String>,
}

impl LoraConfig {
    /// With a scale of 1.
    pub fn new(rank: usize, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            rank,
            alpha: rank as f64,
            targets: targets.into_iter().map(Into::into).collect(),
        }
    }

    /// Makes the scale `alpha / rank`.
    #[must_use]
    pub fn with_alpha(mut self, alpha: f64) -> Self {
        self.alpha = alpha;
        self
    }
}

enum Start {
    /// The weight's shape, and the rank.
    New([usize; 2], usize),
    Loaded(Lora),
}

pub(super) struct Adapters {
    /// Each with its scale.
    layers: BTreeMap<String, (Start, f64)>,
    /// Tensors that the adapter's file has whole.
    whole: BTreeMap<String, Tensor>,
    /// Written back as it was read.
    config: Map<String, Value>,
}

fn matches(layer: &str, target: &str) -> bool {
    layer
        .strip_suffix(target)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The shape of the layer's weight, if it is a matrix.
fn matrix_of(shards: &Shards, layer: &str) -> Option<[usize; 2]> {
    shards.dims(&format!("{layer}.weight"))?.try_into().ok()
}

fn layer_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(layer, _)| layer)
}

impl Adapters {
    pub fn new(
        LoraConfig {
            rank,
            alpha,
            targets,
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
                .names()
                .map(layer_of)
                .filter(|layer| matches(layer, target));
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
        Ok(Self {
            layers,
            whole,
            config,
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

    pub fn whole_names(&self) -> impl Iterator<Item = &str> {
        self.whole.keys().map(String::as_str)
    }

    /// Ahead of the model, so that an adapter which no layer takes shows as having no gradient.
    pub fn add_to(&self, variables: &VarMap, dtype: DType, device: &Device) -> Result<()> {
        let (mut variables, dtype) = (lock(variables.data()), compute_dtype(dtype));
        for (layer, (start, scale)) in &self.layers {
            let names = MATRIX_NAMES.map(|matrix| format!("{layer}.{matrix}"));
            if names.iter().all(|name| variables.contains_key(name)) {
                continue;
            }
            let lora = match start {
                Start::New(shape, rank) => Lora::initial_for(*shape, *rank, *scale, dtype, device)?,
                Start::Loaded(lora) => lora.clone(),
            };
            for (name, matrix) in names.into_iter().zip([lora.a(), lora.b()]) {
                let variable = Var::from_tensor(&matrix.to_dtype(dtype)?.to_device(device)?)?;
                variables.entry(name).or_insert(variable);
            }
        }
        Ok(())
    }

    pub fn save(
        &self,
        variables: &BTreeMap<String, Tensor>,
        shards: &Shards,
        folder: &Path,
    ) -> Result<()> {
        let mut others = self.whole.clone();
        others.extend(variables.clone());
        let mut tensors = BTreeMap::new();
        for name in self
            .layers
            .keys()
            .flat_map(|layer| MATRIX_NAMES.map(|matrix| format!("{layer}.{matrix}")))
        {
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
            .filter(|name| !self.whole.contains_key(*name))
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
                .names()
                .filter(|name| is_inside(name) && !others.contains_key(*name))
            {
                tensors.insert(name.into(), shards.read(name, &Device::Cpu)?);
            }
        }
        let mut config = self.config.clone();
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

/// `lora_alpha` and `use_rslora`. Settings that would make the adapters mean something else are errors.
fn check_config(config: &Map<String, Value>, path: &Path) -> Result<(f64, bool)> {
    const VARIANTS: [&str; 9] = [
        "use_dora",
        "use_qalora",
        "fan_in_fan_out",
        "lora_bias",
        "alpha_pattern",
        "layer_replication",
        "alora_invocation_tokens",
        "target_parameters",
        "trainable_token_indices",
    ];
    let get = |key: &str| config.get(key).unwrap_or(&Value::Null);
    let unsupported = |key: &str| {
        fail_on(
            path,
            format!("has {key} = {}, which is not supported", get(key)),
        )
    };
    if get("peft_type") != "LORA" {
        return unsupported("peft_type");
    }
    let is_set = |key: &&str| ![Value::Null, json!(false), json!({}), json!([])].contains(get(key));
    if let Some(key) = VARIANTS.into_iter().find(is_set) {
        return unsupported(key);
    }
    // The other named ways to start also change the base weights.
    if get("init_lora_weights")
        .as_str()
        .is_some_and(|start| !["gaussian", "eva", "orthogonal"].contains(&start))
    {
        return unsupported("init_lora_weights");
    }
    match get("lora_alpha").as_f64() {
        Some(alpha) => Ok((alpha, get("use_rslora") == true)),
        None => unsupported("lora_alpha"),
    }
}
