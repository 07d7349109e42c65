//! Where the model's weights come from: a checkpoint, or a seed.

use std::hash::Hasher;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Shape, Tensor, Var};
use candle_fused::var_builder::SimpleBackend;
use candle_fused::{Init, LoraConfig, Pretrained, VarBuilder, VarMap};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;

use crate::fields::Fields;
use crate::options::Options;
use crate::source::{ADAPTER_CONFIG, Source};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

pub struct Weights {
    /// What is trained.
    pub variables: VarMap,
    pub dtype: DType,
    pub has_adapters: bool,
    /// Whether the frozen layers are in NF4.
    pub is_quantised: bool,
    /// `None` for new weights.
    pretrained: Option<Pretrained>,
}

impl Weights {
    pub fn open(source: &Source, options: &Options, dtype: DType) -> Result<Self> {
        let has_adapters = options.lora.is_some() || source.adapter.is_some();
        ensure!(
            has_adapters
                || (!options.merge && options.lora_dropout.is_none() && options.quantize.is_none()),
            "--quantize, --merge and --lora-dropout need --lora, or an adapter as --model"
        );
        let own_dropout = Fields(source.json(ADAPTER_CONFIG)?).take("lora_dropout")?;
        let dropout = options.lora_dropout.or(own_dropout).unwrap_or(0.0);
        let open = |folder: &Path| {
            let all = options
                .nf4()
                .into_iter()
                .fold(Pretrained::open(folder)?, Pretrained::with_nf4);
            if source.config.model.tie_word_embeddings {
                check_tied(&all)?;
            }
            let adapted = match (&source.adapter, options.lora) {
                (Some(adapter), _) => all.with_adapter(adapter)?.with_adapter_dropout(dropout)?,
                (None, Some(rank)) => {
                    let lora = LoraConfig::new(
                        rank.get(),
                        options.lora_targets(&source.config.model.lora_targets()),
                    );
                    all.with_lora(lora.with_alpha(options.lora_alpha()).with_dropout(dropout))?
                }
                (None, None) => return Ok(all.with_trainable(|_| true)),
            };
            let named = adapted.with_base_model(&*source.name);
            anyhow::Ok(match source.commit.as_ref().filter(|_| source.is_pinned) {
                Some(commit) => named.with_base_revision(commit),
                None => named,
            })
        };
        let method = source
            .config
            .json
            .get("quantization_config")
            .map(|config| &config["quant_method"]);
        let folder = source.folder.as_deref().filter(|_| !options.random_init);
        Ok(Self {
            variables: VarMap::new(),
            dtype,
            has_adapters,
            is_quantised: has_adapters
                && (options.quantize.is_some() || method == Some(&"bitsandbytes".into())),
            pretrained: folder.map(open).transpose()?,
        })
    }

    /// How many parameters are trained, once the model has been built.
    pub fn count(&self) -> usize {
        self.variables
            .all_vars()
            .iter()
            .map(|variable| variable.elem_count())
            .sum()
    }

    /// Those of the two that are trained.
    pub fn embedding_and_head(&self) -> Vec<Var> {
        let variables = self
            .variables
            .data()
            .lock()
            .expect("no thread has panicked");
        [EMBEDDING, HEAD]
            .iter()
            .filter_map(|name| variables.get(*name).cloned())
            .collect()
    }

    pub fn builder(
        &self,
        source: &Source,
        options: &Options,
        device: &Device,
    ) -> Result<VarBuilder<'static>> {
        let dtype = self.dtype;
        candle_fused::set_seed(options.seed);
        if let Some(pretrained) = &self.pretrained {
            return Ok(pretrained.var_builder(&self.variables, dtype, device)?);
        }
        let deviation = source.config.model.initializer_range as f32;
        ensure!(deviation > 0.0, "`initializer_range` must be positive");
        let drawn = Box::new(Drawn {
            variables: self.variables.clone(),
            seed: options.seed,
            deviation,
        });
        Ok(VarBuilder::from_backend(drawn, dtype, device.clone()))
    }

    /// PEFT's two files.
    pub fn save_adapter(&self, folder: &Path) -> Result<()> {
        let save = |base: &Pretrained| base.save_adapter(&self.variables, folder);
        Ok(self.pretrained.iter().try_for_each(save)?)
    }

    /// The base's weights with the adapters added in, and the dtype to load them in. Half precision would round
    /// much of the update away, but a quantised base is one that a host could not hold in f32.
    pub fn save_merged(&self, file: &Path) -> Result<DType> {
        let half = if self.dtype == DType::F16 {
            DType::F16
        } else {
            DType::BF16
        };
        let save = |base: &Pretrained| match self.is_quantised {
            true => base.save_merged_as(&self.variables, file, half),
            false => base.save_merged(&self.variables, file),
        };
        self.pretrained.iter().try_for_each(save)?;
        Ok(if self.is_quantised { half } else { DType::F32 })
    }

    /// The variables alone, so that a tied weight is stored once.
    pub fn save_whole(&self, file: &Path) -> Result<()> {
        Ok(Pretrained::from_files(&[] as &[&Path])?.save_merged(&self.variables, file)?)
    }
}

/// Some checkpoints store a tied weight twice.
fn check_tied(frozen: &Pretrained) -> Result<()> {
    let vb = frozen.var_builder(&VarMap::new(), DType::F32, &Device::Cpu)?;
    if vb.contains_tensor(HEAD) {
        let values = |name: &str| vb.get_unchecked(name)?.to_vec2::<f32>();
        ensure!(
            values(HEAD)? == values(EMBEDDING)?,
            "`tie_word_embeddings` is true, but {HEAD} differs from the embedding"
        );
    }
    Ok(())
}

/// Starts a model as transformers does, from a seed. candle's own CPU generator has none.
struct Drawn {
    variables: VarMap,
    seed: u64,
    deviation: f32,
}

impl SimpleBackend for Drawn {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        // Norms ask for their constant, and biases start at zero.
        let constant = if let Init::Const(value) = init {
            value as f32
        } else {
            0.0
        };
        let mut values = vec![constant; shape.elem_count()];
        if let &[_, width] = shape.dims() {
            let rows = values.par_chunks_mut(width).enumerate();
            rows.for_each(|(row, values)| {
                let mut hasher = fnv::FnvHasher::default();
                hasher.write(format!("{} {name} {row}", self.seed).as_bytes());
                let mut rng = SmallRng::seed_from_u64(hasher.finish());
                values.fill_with(|| self.deviation * rng.sample::<f32, _>(StandardNormal));
            });
        }
        let variable =
            Var::from_tensor(&Tensor::from_vec(values, shape, device)?.to_dtype(dtype)?)?;
        let mut variables = self
            .variables
            .data()
            .lock()
            .expect("no thread has panicked");
        variables.insert(name.into(), variable.clone());
        Ok(variable.into_inner())
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} has no known shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
