//! Pretrained weights for a model that is built from a [`VarBuilder`], with no edit to it.

mod builder;
mod config;
mod fp8;
mod nf4;
mod peft;
mod saving;
mod shards;
mod ties;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};

use crate::backend::check::fail;
use crate::backend::lock;
use crate::kernels::linear::lora::check_dropout;
use builder::Builder;
pub use config::LoraConfig;
use config::{PeftConfig, has_no_lm_head, keeps_tied};
pub use nf4::Nf4Options;
use peft::Adapters;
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
    trainable: Option<Choice>,
    new: Option<Choice>,
    is_untied: bool,
    adapters: Option<Arc<Adapters>>,
    dropout: Option<f32>,
    nf4: Option<Nf4Options>,
    /// The weights that layers have taken in NF4 under those options, with the dtype that each had first.
    quantised: Arc<Mutex<BTreeMap<String, DType>>>,
    /// What the caller has said for `adapter_config.json`.
    peft_fields: PeftConfig,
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
    ///
    /// An output layer is tied to the embedding if the files lack it or hold equal values for it,
    /// unless a `config.json` beside them has `tie_word_embeddings` false. Both names then give one
    /// tensor. An FP8 weight is read as its codes times their scales, and bitsandbytes' NF4 weights as
    /// in [`Self::with_nf4`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_files(&shards::files_at(path.as_ref())?)
    }

    /// Opens these shards. No two may have the same name in them.
    pub fn from_files(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let paths: Vec<&Path> = paths.iter().map(AsRef::as_ref).collect();
        Ok(Self {
            shards: Arc::new(Shards::open(&paths)?),
            trainable: None,
            new: None,
            is_untied: false,
            adapters: None,
            dropout: None,
            nf4: None,
            quantised: Arc::default(),
            peft_fields: PeftConfig::new(),
        })
    }

    /// Makes variables of the tensors whose full names in the files `choose` accepts.
    #[must_use]
    pub fn with_trainable(self, choose: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self {
            trainable: Some(Arc::new(choose)),
            ..self
        }
    }

    /// Makes variables of these too, which the model initialises whatever the files hold, as for a new
    /// classifier. Any other name that the files lack is an error.
    #[must_use]
    pub fn with_new(self, choose: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self {
            new: Some(Arc::new(choose)),
            ..self
        }
    }

    /// Makes `name` a second name of `source`, for a tie that [`Self::open`] does not know. If the
    /// files have both, their values must be equal.
    pub fn with_tie(mut self, name: &str, source: &str) -> Result<Self> {
        let shards = Arc::make_mut(&mut self.shards);
        let ties = &shards.ties.sources;
        let source = ties.get(source).map_or(source, String::as_str).to_string();
        if !shards.has(&source) {
            return fail(NAME, "source", "be a tensor of the files", source);
        }
        if name == source || ties.values().any(|other| other == name) {
            return fail(NAME, "name", "not be the source of a tie", name);
        }
        if shards.has(name) && !shards.are_equal(name, &source)? {
            return fail(
                NAME,
                name,
                format!("equal {source} to be tied"),
                "other values",
            );
        }
        shards.ties.sources.insert(name.into(), source);
        shards.ties.are_certain = true;
        Ok(self)
    }

    /// Makes each tied name a tensor of its own, for a model that is built without the tie. Only then
    /// can an adapter change the output layer or the embedding alone.
    #[must_use]
    pub fn untied(self) -> Self {
        Self {
            is_untied: true,
            ..self
        }
    }

    /// Quantises each frozen weight to NF4 as [`linear`](crate::linear()) or a sibling reads it, with the codes
    /// of bitsandbytes. With adapters that is QLoRA. Tied weights keep their precision, and so do routers,
    /// shared experts, and whatever else a model asks the builder for itself.
    #[must_use]
    pub fn with_nf4(self, options: Nf4Options) -> Self {
        Self {
            nf4: Some(options),
            quantised: Arc::default(),
            ..self
        }
    }

    /// Gives the targets new adapters, which [`linear`](crate::linear()) and its siblings attach. A
    /// target that matches no matrix in the files is an error.
    pub fn with_lora(self, config: LoraConfig) -> Result<Self> {
        check_dropout(NAME, config.dropout)?;
        Ok(Self {
            adapters: Some(Arc::new(Adapters::new(&config, &self.shards)?)),
            dropout: Some(config.dropout).filter(|p| *p > 0.0),
            ..self
        })
    }

    /// The same, with the adapters that PEFT or [`Self::save_adapter`] wrote to `folder`. Any whole
    /// tensors there replace those of the files, as variables. As after loading in PEFT, their dropout
    /// is off; see [`Self::with_adapter_dropout`].
    pub fn with_adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self {
            adapters: Some(Arc::new(Adapters::load(folder.as_ref(), &self.shards)?)),
            ..self
        })
    }

    /// Gives loaded adapters the dropout of [`LoraConfig::with_dropout`], to train them further.
    pub fn with_adapter_dropout(self, p: f32) -> Result<Self> {
        check_dropout(NAME, p)?;
        Ok(Self {
            dropout: Some(p),
            ..self
        })
    }

    /// Names these weights in a saved adapter, by their Hugging Face name or their folder, so that
    /// PEFT's `AutoPeftModelForCausalLM` loads it alone.
    #[must_use]
    pub fn with_base_model(mut self, name: impl Into<String>) -> Self {
        (self.peft_fields).insert("base_model_name_or_path".into(), name.into().into());
        self
    }

    /// The branch, tag or commit of [`Self::with_base_model`]'s model, where it is not `main`.
    #[must_use]
    pub fn with_base_revision(mut self, revision: impl Into<String>) -> Self {
        (self.peft_fields).insert("revision".into(), revision.into().into());
        self
    }

    /// PEFT's `task_type` for a saved adapter, such as `SEQ_CLS`. With a base model it is `CAUSAL_LM`
    /// otherwise, unless a loaded adapter has its own.
    #[must_use]
    pub fn with_task_type(mut self, task: impl Into<String>) -> Self {
        (self.peft_fields).insert("task_type".into(), task.into().into());
        self
    }

    /// A builder that casts the tensors to `dtype`, and keeps its variables in `variables`. Those
    /// that are there already are used as they are, but another adapter's are an error. So is a
    /// [`Self::with_trainable`] that leaves nothing to train.
    ///
    /// Adapters are added at once, in f32. One that no layer takes is an error from the builder, a step
    /// or a save. If anything is trained, BatchNorm's running statistics are variables too.
    pub fn var_builder(
        &self,
        variables: &VarMap,
        dtype: DType,
        device: &Device,
    ) -> Result<VarBuilder<'static>> {
        let floats = || {
            self.shards
                .names()
                .filter(|name| self.shards.is_float(name))
        };
        if self.trainable.is_some()
            && (self.new.is_none() && self.adapters.is_none())
            && !floats().any(|name| self.is_chosen(name))
        {
            let expected = match floats().next() {
                Some(name) => format!("accept a name in the files, such as {name}"),
                None => "accept a name in the files".into(),
            };
            return fail(NAME, "with_trainable", expected, "none");
        }
        if let Some(adapters) = &self.adapters {
            self.check_stays_tied(adapters)?;
            adapters.add_to(variables, dtype, device)?;
        }
        let is_changed = |name| self.is_chosen(name) || self.is_new(name);
        let builder = Builder {
            source: self.clone(),
            changes_base: floats().any(is_changed),
            variables: variables.clone(),
            scale_users: Default::default(),
        };
        Ok(VarBuilder::from_backend(
            Box::new(builder),
            dtype,
            device.clone(),
        ))
    }

    /// Whether the tensor of this name is a variable that starts from a file.
    fn is_chosen(&self, name: &str) -> bool {
        let accepts = |name: &str| self.trainable.as_ref().is_some_and(|choose| choose(name));
        let is_chosen_as =
            |(second, source)| source == name && self.shards.has(second) && accepts(second);
        accepts(name) || self.in_adapter(name).is_some() || self.ties().any(is_chosen_as)
    }

    fn is_new(&self, name: &str) -> bool {
        self.new.as_ref().is_some_and(|choose| choose(name)) && self.in_adapter(name).is_none()
    }

    /// If a layer gets the weight `name` in NF4, whether with double quantisation.
    fn nf4_of(&self, name: &str) -> Option<bool> {
        let mut ties = self.shards.ties.sources.iter();
        if self.is_chosen(name)
            || self.is_new(name)
            || ties.any(|(second, own)| second == name || own == name)
        {
            return None;
        }
        if let Some(stored) = self.shards.nf4.weights.get(name) {
            return Some(stored.is_double());
        }
        let is_matrix = self.shards.is_float(name)
            && matches!(self.shards.dims(name), Some([rows, columns]) if rows * columns > 0);
        let options = self
            .nf4
            .as_ref()
            .filter(|options| is_matrix && !options.skips(layer_of(name)));
        options.map(|options| options.double_quantisation)
    }

    /// The allocation of such a weight, for a model in `dtype`.
    fn read_nf4(&self, name: &str, dtype: DType) -> Result<Vec<u8>> {
        match self.shards.nf4.weights.get(name) {
            Some(stored) => stored.read(&self.shards, name),
            None => {
                lock(&self.quantised).insert(name.into(), dtype);
                self.nf4
                    .clone()
                    .unwrap_or_default()
                    .quantise(&self.shards, name, dtype)
            }
        }
    }

    /// A frozen tensor on the host, as the model has it.
    fn read_frozen(&self, name: &str) -> Result<Tensor> {
        let dtype = lock(&self.quantised).get(name).copied();
        match (dtype, self.nf4_of(name), self.shards.dims(name)) {
            (Some(dtype), Some(is_double), Some(&[rows, columns])) => {
                nf4::values(self.read_nf4(name, dtype)?, is_double, [rows, columns])
            }
            _ => self.shards.read(name, &Device::Cpu),
        }
    }

    fn trains_anything(&self) -> bool {
        self.trainable.is_some() || self.new.is_some() || self.adapters.is_some()
    }

    fn in_adapter(&self, name: &str) -> Option<&Tensor> {
        self.adapters.as_ref()?.whole(name)
    }

    /// Each second name, with the weight's own. A new output layer on the old embedding ends a tie.
    fn ties(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.shards.ties.sources.iter();
        all.map(|(name, source)| (name.as_str(), source.as_str()))
            .filter(|(name, source)| !self.is_untied && (!self.is_new(name) || self.is_new(source)))
    }

    /// What an adapter's `adapter_config.json` says, with the caller's fields.
    fn peft_config(&self, adapters: &Adapters) -> PeftConfig {
        let mut config = adapters.config.clone();
        config.extend(self.peft_fields.clone());
        if self.peft_fields.contains_key("base_model_name_or_path")
            && config.get("task_type").is_none_or(|task| task.is_null())
        {
            config.insert("task_type".into(), "CAUSAL_LM".into());
        }
        if let Some(p) = self.dropout {
            // By way of its digits, so that 0.05 stays 0.05.
            config.insert(
                "lora_dropout".into(),
                p.to_string().parse::<f64>().ok().into(),
            );
        }
        config
    }

    /// A model that ties a weight reads it once, and would miss a change to one of its two uses.
    fn check_stays_tied(&self, adapters: &Adapters) -> Result<()> {
        let config = self.peft_config(adapters);
        for (name, source) in self.ties().filter(|_| !has_no_lm_head(&config)) {
            let [ours, theirs] = [name, source].map(|name| adapters.whole(name).is_some());
            let adapts = |name| adapters.scale(layer_of(name)).is_some();
            let follows = !ours && (!theirs || keeps_tied(&adapters.config, layer_of(source)));
            let value = |name| self.read(name, &Device::Cpu);
            if adapts(name)
                || adapts(source)
                || !(follows || are_equal(&value(name)?, &value(source)?)?)
            {
                let got =
                    "one that changes them apart: build the model without the tie, on `untied()`";
                return fail(
                    NAME,
                    "the adapter",
                    format!("keep {name} tied to {source}"),
                    got,
                );
            }
        }
        Ok(())
    }

    /// From the adapter's file if that has it.
    fn read(&self, name: &str, device: &Device) -> Result<Tensor> {
        match self.in_adapter(name) {
            Some(tensor) => tensor.to_device(device),
            None => self.shards.read(name, device),
        }
    }
}

fn are_equal(first: &Tensor, second: &Tensor) -> Result<bool> {
    let values = |t: &Tensor| t.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>();
    Ok(first.dims() == second.dims()
        && (first.elem_count() == 0 || values(first)? == values(second)?))
}

/// Whether `name` is `ending`, or has it after a dot.
fn ends_in(name: &str, ending: &str) -> bool {
    let rest = name.strip_suffix(ending);
    rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn layer_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(layer, _)| layer)
}

/// transformers looks for this.
fn for_pytorch() -> HashMap<String, String> {
    HashMap::from([("format".into(), "pt".into())])
}
