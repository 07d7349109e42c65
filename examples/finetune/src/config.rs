//! A model's config.json.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use candle_fused::decoder::DecoderConfig;
use serde_json::{Map, Value};

use crate::source::read_json;

/// Marks a saved model that was trained without a tokenizer.
pub const READS_BYTES: &str = "tokens_are_bytes";

pub struct Config {
    /// As it was read.
    pub json: Map<String, Value>,
    pub model: DecoderConfig,
    pub reads_bytes: bool,
}

impl Config {
    pub fn read(path: &Path, ignored: &[String]) -> Result<Self> {
        let json = read_json(path)?;
        let ignored: Vec<&str> = ignored
            .iter()
            .map(String::as_str)
            .chain([READS_BYTES])
            .collect();
        let model = DecoderConfig::from_json_ignoring(&serde_json::to_string(&json)?, &ignored);
        let with_remedy = |error: candle_core::Error| match error
            .to_string()
            .contains("unsupported field")
        {
            true => anyhow!("{error}; if it does not change the model, pass it to --ignore-field"),
            false => error.into(),
        };
        Ok(Self {
            model: model
                .map_err(with_remedy)
                .with_context(|| path.display().to_string())?,
            reads_bytes: json.get(READS_BYTES) == Some(&true.into()),
            json,
        })
    }

    /// The most tokens that the model takes at once.
    pub fn context(&self) -> usize {
        self.model.max_position_embeddings.unwrap_or(usize::MAX)
    }
}
