//! Writes a model or an adapter as transformers and PEFT load it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::DType;
use serde_json::{Map, Value};

use super::files::{write, write_json};
use crate::config::READS_BYTES;
use crate::source::{
    CHAT_TEMPLATE, COMPANIONS, CONFIG, GENERATION_CONFIG, Source, TOKENIZER, WEIGHTS, read_text,
};
use crate::weights::Weights;

pub struct Exporter<'a> {
    weights: &'a Weights,
    config: Map<String, Value>,
    /// They are read once, so that no save depends on files that may have gone since.
    companions: Vec<(&'static str, Vec<u8>)>,
}

impl<'a> Exporter<'a> {
    /// `end_token` is the one that the model learns to stop with.
    pub fn new(
        source: &Source,
        weights: &'a Weights,
        template: Option<&Path>,
        end_token: Option<u32>,
    ) -> Result<Self> {
        let mut config = source.config.json.clone();
        // Saved weights are never codes, whatever the base's were.
        config.remove("quantization_config");
        add_end_token(&mut config, end_token);
        if source.file(TOKENIZER).is_none() {
            config.insert(READS_BYTES.into(), true.into());
        }
        let mut generation = source.json(GENERATION_CONFIG)?;
        let is_changed = add_end_token(&mut generation, end_token);
        let mut companions = Vec::new();
        for name in COMPANIONS {
            let bytes = match (name, template, source.file(name)) {
                (CHAT_TEMPLATE, Some(path), _) => read_text(path)?.into_bytes(),
                (GENERATION_CONFIG, ..) if is_changed => serde_json::to_vec_pretty(&generation)?,
                (_, _, Some(path)) => {
                    fs::read(&path).with_context(|| path.display().to_string())?
                }
                _ => continue,
            };
            companions.push((name, bytes));
        }
        Ok(Self {
            weights,
            config,
            companions,
        })
    }

    /// What is trained: the adapter, or else the whole model.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.save_companions(folder)?;
        if self.weights.has_adapters {
            return self.weights.save_adapter(folder);
        }
        self.weights.save_whole(&folder.join(WEIGHTS))?;
        self.save_config(folder, self.weights.dtype)
    }

    pub fn save_merged(&self, folder: &Path) -> Result<()> {
        self.save_companions(folder)?;
        let dtype = self.weights.save_merged(&folder.join(WEIGHTS))?;
        self.save_config(folder, dtype)
    }

    fn save_companions(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        (self.companions.iter()).try_for_each(|(name, bytes)| write(&folder.join(name), bytes))
    }

    fn save_config(&self, folder: &Path, dtype: DType) -> Result<()> {
        let name = match dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        };
        let mut config = self.config.clone();
        // transformers 5 reads the first, and earlier ones the second.
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), name.into())));
        write_json(&folder.join(CONFIG), &config)
    }
}

/// Generation would otherwise run on past the end that was learned. Returns whether it was missing.
fn add_end_token(config: &mut Map<String, Value>, token: Option<u32>) -> bool {
    let Some((ends, token)) = config.get_mut("eos_token_id").zip(token.map(Value::from)) else {
        return false;
    };
    let mut all = ends
        .as_array()
        .cloned()
        .unwrap_or_else(|| vec![ends.clone()]);
    if all.contains(&token) {
        return false;
    }
    all.retain(|id| !id.is_null());
    all.push(token);
    *ends = all.into();
    true
}
