//! Pretrained weights for a model that is built from a [`VarBuilder`], with no edit to it.

mod builder;
mod peft;
mod shards;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};

use crate::files::write_tensors;
use crate::lora::{Lora, MATRIX_NAMES};
use crate::plumbing::check::fail;
use crate::plumbing::lock;
use builder::Builder;
use peft::Adapters;
pub use peft::LoraConfig;
use shards::Shards;

const NAME: &str = "Pretrained";

type Choice = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// Weights in safetensors files, and which of them to train. All others are frozen.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # let folder = tempfile::tempdir()?;
/// # let weight = Tensor::ones((4, 4), DType::F32, &Device::Cpu)?;
/// # weight.save_safetensors("layer.q_proj.weight", folder.path().join("model.safetensors"))?;
/// use candle_fused::{LoraConfig, Pretrained, VarMap};
///
/// let weights = Pretrained::open(&folder)?.with_lora(LoraConfig::new(2, ["q_proj"]))?;
/// let variables = VarMap::new();
/// let vb = weights.var_builder(&variables, DType::BF16, &Device::Cpu)?;
/// let layer = candle_fused::linear_no_bias(4, 4, vb.pp("layer.q_proj"))?;
///
/// let gradients = layer.forward(&Tensor::ones(4, DType::BF16, &Device::Cpu)?)?.backward()?;
/// assert!(candle_fused::without_gradient(&variables, &gradients).is_empty());
/// weights.save_adapter(&variables, folder.path().join("adapter"))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Pretrained {
    shards: Arc<Shards>,
    is_trainable: Choice,
    is_new: Choice,
    adapters: Option<Arc<Adapters>>,
}

impl fmt::Debug for Pretrained {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let tensors = self.shards.names().count();
        formatter
            .debug_struct(NAME)
            .field("tensors", &tensors)
            .finish_non_exhaustive()
    }
}

impl Pretrained {
    /// Opens a safetensors file, a `.json` index of shards, or a folder with `model.safetensors` or
    /// `model.safetensors.index.json`. Tensors are read when the model asks for them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_files(&shards::files_at(path.as_ref())?)
    }

    /// Opens these shards. No two may have the same name in them.
    pub fn from_files(paths: &[impl AsRef<Path>]) -> Result<Self> {
        Ok(Self {
            shards: Arc::new(Shards::open(paths.iter().map(AsRef::as_ref))?),
            is_trainable: Arc::new(|_| false),
            is_new: Arc::new(|_| false),
            adapters: None,
        })
    }

    /// Makes variables of the tensors whose full names `choose` accepts.
    #[must_use]
    pub fn with_trainable(self, choose: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self {
            is_trainable: Arc::new(choose),
            ..self
        }
    }

    /// Makes variables of these too, which the model initialises whatever the files hold, as for a new
    /// classifier. Any other name that the files lack is an error.
    #[must_use]
    pub fn with_new(self, choose: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self {
            is_new: Arc::new(choose),
            ..self
        }
    }

    /// Gives the targets new adapters, which [`linear`](crate::linear()) and its siblings attach. A
    /// target that matches no matrix in the files is an error.
    pub fn with_lora(self, config: LoraConfig) -> Result<Self> {
        Ok(Self {
            adapters: Some(Arc::new(Adapters::new(&config, &self.shards)?)),
            ..self
        })
    }

    /// The same, with the adapters that PEFT or [`Self::save_adapter`] wrote to `folder`. Any whole
    /// tensors there replace those of the files, as variables.
    pub fn with_adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self {
            adapters: Some(Arc::new(Adapters::load(folder.as_ref(), &self.shards)?)),
            ..self
        })
    }

    /// A builder that casts the tensors to `dtype`, and keeps its variables in `variables`. Those
    /// that are there already are used as they are. Adapters are added at once, in f32.
    pub fn var_builder(
        &self,
        variables: &VarMap,
        dtype: DType,
        device: &Device,
    ) -> Result<VarBuilder<'static>> {
        if let Some(adapters) = &self.adapters {
            adapters.add_to(variables, dtype, device)?;
        }
        let builder = Builder {
            source: self.clone(),
            variables: variables.clone(),
        };
        Ok(VarBuilder::from_backend(
            Box::new(builder),
            dtype,
            device.clone(),
        ))
    }

    /// Writes `adapter_model.safetensors` and `adapter_config.json` to `folder`, for PEFT or
    /// [`Self::with_adapter`]. Layers with other variables go there whole, as `modules_to_save`.
    pub fn save_adapter(&self, variables: &VarMap, folder: impl AsRef<Path>) -> Result<()> {
        match &self.adapters {
            Some(adapters) => adapters.save(&tensors_of(variables), &self.shards, folder.as_ref()),
            None => fail(
                NAME,
                "save_adapter",
                "follow with_lora or with_adapter",
                "no adapters",
            ),
        }
    }

    /// Writes the whole model as it is now to one safetensors file, with its adapters merged. Variables
    /// keep their dtype, and other tensors that of the files. It needs host memory for all of them.
    pub fn save_merged(&self, variables: &VarMap, path: impl AsRef<Path>) -> Result<()> {
        let mut tensors = tensors_of(variables);
        for name in self.shards.names().chain(
            self.adapters
                .iter()
                .flat_map(|adapters| adapters.whole_names()),
        ) {
            if !tensors.contains_key(name) {
                tensors.insert(name.into(), self.read(name, &Device::Cpu)?);
            }
        }
        for (layer, scale) in self.adapters.iter().flat_map(|adapters| adapters.scales()) {
            let [a, b] = MATRIX_NAMES.map(|matrix| tensors.remove(&format!("{layer}.{matrix}")));
            let (Some(a), Some(b), Some(weight)) =
                (a, b, tensors.get_mut(&format!("{layer}.weight")))
            else {
                return fail(
                    NAME,
                    "variables",
                    "be those of var_builder",
                    format!("no adapter for {layer}"),
                );
            };
            *weight = Lora::new(a, b, scale)?.merge_into(&weight.to_device(&Device::Cpu)?)?;
        }
        write_tensors(path.as_ref(), tensors.into_iter().collect(), for_pytorch())
    }

    /// From the adapter's file if that has it.
    fn read(&self, name: &str, device: &Device) -> Result<Tensor> {
        let whole = self
            .adapters
            .as_ref()
            .and_then(|adapters| adapters.whole(name));
        whole.map_or_else(
            || self.shards.read(name, device),
            |tensor| tensor.to_device(device),
        )
    }
}

fn tensors_of(variables: &VarMap) -> BTreeMap<String, Tensor> {
    let variables = lock(variables.data());
    variables
        .iter()
        .map(|(name, variable)| (name.clone(), variable.as_detached_tensor()))
        .collect()
}

/// transformers looks for this.
fn for_pytorch() -> HashMap<String, String> {
    HashMap::from([("format".into(), "pt".into())])
}
