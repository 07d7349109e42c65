//! What stands behind a [`Pretrained`]'s `VarBuilder`.

use candle_core::{DType, Device, Error, Result, Shape, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarMap};

use super::Pretrained;
use crate::lora::SCALE_NAME;
use crate::plumbing::lock;

pub(super) struct Builder {
    pub source: Pretrained,
    pub variables: VarMap,
}

impl Builder {
    /// If `name` asks for the scale of a layer that has an adapter.
    fn scale(&self, name: &str) -> Option<f64> {
        let layer = name.strip_suffix(SCALE_NAME)?.strip_suffix('.')?;
        self.source.adapters.as_ref()?.scale(layer)
    }

    fn is_in_adapter(&self, name: &str) -> bool {
        self.source
            .adapters
            .as_ref()
            .is_some_and(|adapters| adapters.whole(name).is_some())
    }

    fn fetch(
        &self,
        name: &str,
        shape: Option<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let check = |tensor: Tensor| match shape {
            Some(expected) if expected != *tensor.shape() => {
                let (msg, got) = (format!("shape mismatch for {name}"), tensor.shape().clone());
                Err(Error::UnexpectedShape { msg, expected, got }.bt())
            }
            _ => Ok(tensor),
        };
        if let Some(variable) = lock(self.variables.data()).get(name) {
            return check(variable.as_tensor().clone());
        }
        let stored = check(self.source.read(name, device)?)?;
        let is_chosen = (self.source.is_trainable)(name) || self.is_in_adapter(name);
        let is_variable = is_chosen && stored.dtype().is_float() && dtype.is_float();
        let tensor = match stored.elem_count() {
            0 => Tensor::zeros(stored.shape(), dtype, device)?,
            _ => stored.to_dtype(dtype)?,
        };
        if !is_variable {
            return Ok(tensor);
        }
        let variable = Var::from_tensor(&tensor)?;
        Ok(lock(self.variables.data())
            .entry(name.into())
            .or_insert(variable)
            .as_tensor()
            .clone())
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
        if (self.source.is_new)(name) && !self.is_in_adapter(name) {
            return self.variables.get(shape, name, init, dtype, device);
        }
        self.fetch(name, Some(shape), dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        match self.scale(name) {
            Some(scale) => Tensor::new(scale, &Device::Cpu)?.to_dtype(dtype),
            None => self.fetch(name, None, dtype, device),
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.source.shards.dims(name).is_some()
            || self.is_in_adapter(name)
            || self.scale(name).is_some()
    }
}
