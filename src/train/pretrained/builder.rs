//! What stands behind a [`Pretrained`]'s `VarBuilder`.

use std::collections::HashMap;
use std::sync::Mutex;

use candle_core::{DType, Device, Error, Result, Shape, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarMap};

use super::peft::matrix_names;
use super::{NAME, Pretrained, ends_in};
use crate::backend::check::fail;
use crate::backend::lock;
use crate::nn::batch_norm::{VARIABLE_SUFFIX, is_running_statistic};
use crate::nn::builder::{NF4_NAMES, SETTINGS_NAME};
use crate::train::unclaimed;

pub(super) struct Builder {
    pub source: Pretrained,
    pub variables: VarMap,
    /// Whether any tensor of the files is trained or replaced.
    pub changes_base: bool,
    /// For each FP8 scale that has been read, whether the model asked for it.
    pub scale_users: Mutex<HashMap<String, bool>>,
}

impl Builder {
    /// If `name` asks for the settings of a layer that has an adapter.
    fn adapter_settings(&self, name: &str) -> Option<[f64; 3]> {
        let layer = name.strip_suffix(SETTINGS_NAME)?.strip_suffix('.')?;
        let scale = self.source.adapters.as_ref()?.scale(layer)?;
        let dropout = self.source.dropout.unwrap_or(0.0);
        Some([scale, dropout.into(), self.changes_base.into()])
    }

    /// If `name` asks for a layer's NF4 weight, and it has one of that kind: the weight's name.
    fn nf4_weight(&self, name: &str) -> Option<String> {
        let (kind, own) = NF4_NAMES
            .iter()
            .enumerate()
            .find(|(_, own)| ends_in(name, own))?;
        let weight = [&name[..name.len() - own.len()], "weight"].concat();
        (self.source.nf4_of(&weight) == Some(kind == 1) && self.variable(&weight).is_none())
            .then_some(weight)
    }

    /// Whether `name` is a running statistic that is not trained, but moves when other tensors are.
    fn is_moving_statistic(&self, name: &str) -> bool {
        let source = &self.source;
        is_running_statistic(name)
            && source.trains_anything()
            && source.shards.has(name)
            && !source.is_chosen(name)
    }

    /// If `name` asks for the variable behind such a statistic.
    fn statistic_behind<'a>(&self, name: &'a str) -> Option<&'a str> {
        (name.strip_suffix(VARIABLE_SUFFIX)).filter(|name| self.is_moving_statistic(name))
    }

    /// The weight's own name.
    fn resolve<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        let source = &self.source;
        let Some((_, own)) = source.ties().find(|(second, _)| *second == name) else {
            return Ok(name);
        };
        if !source.shards.ties.are_certain && !self.contains_tensor(name) && !source.is_new(own) {
            return Err(Error::CannotFindTensor { path: name.into() }.bt());
        }
        if source.is_chosen(name) && !source.is_chosen(own) && !source.is_new(own) {
            let expected = format!("accept {own} too, to train {name}, which is tied to it");
            return fail(NAME, "with_trainable", expected, "only the latter");
        }
        Ok(own)
    }

    fn variable(&self, name: &str) -> Option<Tensor> {
        let variables = lock(self.variables.data());
        variables
            .get(name)
            .map(|variable| variable.as_tensor().clone())
    }

    /// A layer that reads its weight without its adapter would leave that out of its output.
    fn check_adapter_is_taken(&self, name: &str) -> Result<()> {
        let matrices = name
            .strip_suffix(".weight")
            .into_iter()
            .flat_map(matrix_names);
        let matrices: Vec<Tensor> = matrices.filter_map(|name| self.variable(&name)).collect();
        unclaimed::check(NAME, &matrices)
    }

    /// An FP8 weight's codes if it is asked for in their dtype, and otherwise its values. A model that
    /// takes the values and the scale would apply that twice.
    fn read(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let shards = &self.source.shards;
        let scale = shards
            .scale_of(name)
            .filter(|_| self.source.in_adapter(name).is_none());
        if scale.is_some() && dtype == DType::F8E4M3 {
            return shards.read_stored(name, device);
        }
        if let Some(used) = scale.or(shards.fp8.spent.contains(name).then_some(name)) {
            let by_model = scale.is_none();
            if *lock(&self.scale_users)
                .entry(used.into())
                .or_insert(by_model)
                != by_model
            {
                let expected = "be read only beside the codes, as f8e4m3";
                return fail(NAME, used, expected, "a weight that already has it applied");
            }
        }
        self.source.read(name, device)
    }

    /// From the files. `trains` makes it a variable, if it is a float.
    fn load(&self, name: &str, trains: bool, dtype: DType, device: &Device) -> Result<Tensor> {
        let stored = self.read(name, dtype, device)?;
        if stored.dtype() != dtype && self.source.in_adapter(name).is_none() {
            self.source.shards.check_not_quantised(name)?;
        }
        let tensor = match stored.elem_count() {
            0 => Tensor::zeros(stored.shape(), dtype, device)?,
            _ => stored.to_dtype(dtype)?,
        };
        if !(trains && stored.dtype().is_float() && dtype.is_float()) {
            return Ok(tensor);
        }
        let (variable, mut variables) = (Var::from_tensor(&tensor)?, lock(self.variables.data()));
        Ok(variables
            .entry(name.into())
            .or_insert(variable)
            .as_tensor()
            .clone())
    }

    fn fetch(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.check_adapter_is_taken(name)?;
        match self.variable(name) {
            Some(variable) if self.is_moving_statistic(name) => variable.detach().to_dtype(dtype),
            Some(variable) => {
                unclaimed::claim(&variable);
                Ok(variable)
            }
            None => self.load(name, self.source.is_chosen(name), dtype, device),
        }
    }
}

impl SimpleBackend for Builder {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let nf4 = self.nf4_weight(name);
        let name = nf4.as_deref().unwrap_or(name);
        let own = self.resolve(name)?;
        if self.source.is_new(own) {
            self.check_adapter_is_taken(own)?;
            return self.variables.get(shape, own, init, dtype, device);
        }
        // Before it becomes a variable, so that a wrong request leaves none behind.
        let known = self
            .variable(own)
            .or_else(|| self.source.in_adapter(own).cloned());
        let dims = known.as_ref().map(Tensor::dims);
        if let Some(got) = dims
            .or(self.source.shards.dims(own))
            .filter(|got| *got != shape.dims())
        {
            let (msg, got) = (format!("shape mismatch for {name}"), got.into());
            return Err(Error::UnexpectedShape {
                msg,
                expected: shape,
                got,
            }
            .bt());
        }
        if nf4.is_some() {
            return Tensor::new(self.source.read_nf4(name, dtype)?, device);
        }
        self.fetch(own, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        if let Some(settings) = self.adapter_settings(name) {
            return Tensor::new(&settings, &Device::Cpu)?.to_dtype(dtype);
        }
        match self.statistic_behind(name) {
            Some(name) => {
                (self.variable(name)).map_or_else(|| self.load(name, true, dtype, device), Ok)
            }
            None => self.fetch(self.resolve(name)?, dtype, device),
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        let source = &self.source;
        (source.shards.has(name) && !source.shards.is_spent(name))
            || (source.is_untied && source.shards.dims(name).is_some())
            || source.in_adapter(name).is_some()
            || self.adapter_settings(name).is_some()
            || self.nf4_weight(name).is_some()
            || self.statistic_behind(name).is_some()
    }
}
