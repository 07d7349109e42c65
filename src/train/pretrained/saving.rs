//! Writes what has been learned: as an adapter, or merged into the whole model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarMap;

use super::config::{has_no_lm_head, is_copied};
use super::peft::{Adapters, matrix_names};
use super::{NAME, Pretrained, are_equal, for_pytorch, layer_of};
use crate::backend::check::fail;
use crate::backend::dtype::compute_dtype;
use crate::backend::lock;
use crate::kernels::linear::Lora;
use crate::nn::batch_norm::is_running_statistic;
use crate::train::safetensors_io::{check_finite, write_tensors};
use crate::train::unclaimed;

type Tensors = BTreeMap<String, Tensor>;

impl Pretrained {
    /// Writes `adapter_model.safetensors` and `adapter_config.json` to `folder`, for PEFT or
    /// [`Self::with_adapter`]. Layers with other variables, or with running statistics that have moved,
    /// go there whole, as `modules_to_save`. A variable that is not finite is an error.
    pub fn save_adapter(&self, variables: &VarMap, folder: impl AsRef<Path>) -> Result<()> {
        let Some(adapters) = &self.adapters else {
            let expected = "follow with_lora or with_adapter";
            return fail(NAME, "save_adapter", expected, "no adapters");
        };
        let (mut tensors, mut config) = (Tensors::new(), self.peft_config(adapters));
        for (name, tensor) in self.learned(variables, folder.as_ref())? {
            let is_unmoved = is_running_statistic(&name)
                && self.in_adapter(&name).is_none()
                && self.shards.has(&name)
                && are_equal(&tensor, &self.shards.read(&name, &Device::Cpu)?)?;
            if !is_unmoved {
                tensors.insert(name, tensor);
            }
        }
        // PEFT copies each module that it saves, so a tied weight goes there under all its names.
        let (has_lm_head, mut tied) = (!has_no_lm_head(&config), Vec::new());
        for (name, source) in self.ties().filter(|_| has_lm_head) {
            if let Some(weight) = tensors.get(source) {
                tensors.insert(name.into(), weight.clone());
                tied.push(name);
            }
        }
        // PEFT can also train the two as one, but gives such an output layer no bias.
        if let [head] = tied[..]
            && self
                .shards
                .dims(&format!("{}.bias", layer_of(head)))
                .is_none()
        {
            config.insert("ensure_weight_tying".into(), true.into());
        } else if self.is_untied {
            config.remove("ensure_weight_tying");
        }
        let copies = self.keep_apart(adapters, &mut tensors)?;
        adapters.save(tensors, &copies, config, &self.shards, folder.as_ref())
    }

    /// The tied names that have been trained apart, and that PEFT would load into one tensor unless it
    /// copied their layers. They are added to `tensors`.
    fn keep_apart(&self, adapters: &Adapters, tensors: &mut Tensors) -> Result<Vec<&str>> {
        let mut copies = Vec::new();
        for (name, source) in self.shards.ties.sources.iter().filter(|_| self.is_untied) {
            let pair = [name.as_str(), source.as_str()];
            let is_shared =
                |name: &&str| adapters.whole(name).is_some() && !is_copied(&adapters.config, name);
            if !pair.iter().any(is_shared) {
                continue;
            }
            let value = |name| match tensors.get(name) {
                Some(tensor) => Ok(tensor.clone()),
                None => self.shards.read(name, &Device::Cpu),
            };
            let values = [value(pair[0])?, value(pair[1])?];
            if are_equal(&values[0], &values[1])? {
                continue;
            }
            for (name, value) in pair.into_iter().zip(values) {
                if adapters.scale(layer_of(name)).is_none() && !is_copied(&adapters.config, name) {
                    tensors.insert(name.into(), value);
                    copies.push(name);
                }
            }
        }
        Ok(copies)
    }

    /// Writes the whole model as it is now to one safetensors file, with its adapters merged. It needs
    /// host memory for all of it. A variable that is not finite is an error.
    ///
    /// Merged weights are f32, since half precision would round much of an update away. Variables keep
    /// their dtype, and other tensors that of the files. Quantised weights become their values, in f32.
    pub fn save_merged(&self, variables: &VarMap, path: impl AsRef<Path>) -> Result<()> {
        self.write_merged(variables, path.as_ref(), None)
    }

    /// [`Self::save_merged`], with every float tensor rounded to `dtype`.
    pub fn save_merged_as(
        &self,
        variables: &VarMap,
        path: impl AsRef<Path>,
        dtype: DType,
    ) -> Result<()> {
        if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64) {
            return fail(NAME, "dtype", "be f16, bf16, f32 or f64", dtype.as_str());
        }
        self.write_merged(variables, path.as_ref(), Some(dtype))
    }

    fn write_merged(&self, variables: &VarMap, path: &Path, dtype: Option<DType>) -> Result<()> {
        let mut tensors = self.learned(variables, path)?;
        let (scales, mut adapters) = (
            self.adapters.iter().flat_map(|a| a.scales()),
            BTreeMap::new(),
        );
        for (layer, scale) in scales {
            let [Some(a), Some(b)] = matrix_names(layer).map(|name| tensors.remove(&name)) else {
                let got = format!("no adapter for {layer}");
                return fail(NAME, "variables", "be those of var_builder", got);
            };
            adapters.insert(format!("{layer}.weight"), Lora::new(a, b, scale)?);
        }
        let ties: BTreeMap<_, _> = self.ties().collect();
        let untied = self.shards.all_names().filter(|_| self.is_untied);
        let frozen = self.shards.names().chain(untied).map(String::from);
        let names: BTreeSet<String> = frozen.chain(tensors.keys().cloned()).collect();
        for name in names.into_iter().filter(|name| !ties.contains_key(&**name)) {
            let (lora, is_learned) = (adapters.get(&name), tensors.contains_key(&name));
            let mut tensor = match tensors.remove(&name) {
                Some(tensor) => tensor,
                None => self.read_frozen(&name)?,
            };
            let narrowed = dtype.filter(|_| tensor.dtype().is_float());
            if lora.is_some() || narrowed.is_some() {
                self.shards.check_not_quantised(&name)?;
            }
            if let Some(lora) = lora {
                let weight = tensor.to_device(&Device::Cpu)?;
                tensor = lora.merge_into(&weight.to_dtype(compute_dtype(weight.dtype()))?)?;
            }
            if let Some(dtype) = narrowed {
                tensor = tensor.to_device(&Device::Cpu)?.to_dtype(dtype)?;
            }
            if lora.is_some() || (is_learned && narrowed.is_some()) {
                check_finite(path, &name, &tensor)?;
            }
            tensors.insert(name, tensor);
        }
        // A weight is stored twice where the files did so, since some models read both names.
        for (name, source) in ties {
            match tensors.get(source).filter(|_| self.shards.has(name)) {
                Some(weight) => tensors.insert(name.into(), weight.clone()),
                None => tensors.remove(name),
            };
        }
        write_tensors(path, tensors.into_iter().collect(), for_pytorch())
    }

    /// The variables, and any other whole tensors of the adapter, if they are fit to go to `path`.
    fn learned(&self, variables: &VarMap, path: &Path) -> Result<Tensors> {
        let variables = lock(variables.data()).clone();
        unclaimed::check(NAME, variables.values().map(|v| v.as_tensor()))?;
        let mut tensors = Tensors::new();
        if let Some(adapters) = &self.adapters {
            self.check_stays_tied(adapters)?;
            tensors.clone_from(&adapters.whole);
        }
        for (name, variable) in variables {
            check_finite(path, &name, &variable)?;
            tensors.insert(name, variable.as_detached_tensor());
        }
        Ok(tensors)
    }
}
