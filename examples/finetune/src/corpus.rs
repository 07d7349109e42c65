//! The data file, as one stream of tokens.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;
use serde_json::{Map, Value};

use crate::config::Config;
use crate::fields::Fields;
use crate::vocabulary::Vocabulary;

#[derive(Debug, Default, PartialEq)]
pub struct Corpus {
    pub tokens: Vec<u32>,
    /// For each token, whether the model learns to predict it.
    pub is_target: Vec<bool>,
}

impl Corpus {
    pub fn read(path: &Path, vocabulary: &Vocabulary, config: &Config) -> Result<Self> {
        let read = || {
            let text = decode(std::fs::read(path)?)?;
            let is_blank = |line: &str| line.trim().is_empty();
            let lines = (1..).zip(text.lines()).filter(|(_, line)| !is_blank(line));
            let lines: Vec<(usize, &str)> = lines.collect();
            ensure!(!lines.is_empty(), "it is empty");
            let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
            if !["jsonl", "ndjson", "json"].contains(&&*extension.to_string_lossy()) {
                let text: String = lines.iter().flat_map(|(_, line)| [line, "\n"]).collect();
                return Self::of_parts(Vec::new(), vocabulary.encode(&text, true)?, config);
            }
            let parse = |(number, line): &(usize, &str)| {
                Self::of_record(line, vocabulary, config).with_context(|| format!("line {number}"))
            };
            let mut whole = Self::default();
            for record in lines.par_iter().map(parse).collect::<Vec<_>>() {
                let record = record?;
                whole.tokens.extend(record.tokens);
                whole.is_target.extend(record.is_target);
            }
            Ok(whole)
        };
        read().with_context(|| path.display().to_string())
    }

    fn of_record(line: &str, vocabulary: &Vocabulary, config: &Config) -> Result<Self> {
        let object: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            let message = error.to_string().replace(" at line 1 column", " at column");
            anyhow!("each line must be one JSON object: {message}")
        })?;
        let names: Vec<String> = object.keys().cloned().collect();
        let mut fields = Fields(object);
        let mut string = |name| fields.take::<String>(name);
        let texts = (string("text")?, string("prompt")?, string("completion")?);
        let (prompt, mut learned) = match (texts, fields.take("input_ids")?) {
            ((Some(text), None, None), None) => (Vec::new(), vocabulary.encode(&text, true)?),
            ((None, Some(prompt), Some(completion)), None) => (
                vocabulary.encode(&prompt, true)?,
                vocabulary.encode(&completion, false)?,
            ),
            ((None, None, None), Some(tokens)) => {
                return Self::of_parts(Vec::new(), tokens, config);
            }
            _ => bail!(
                r#"it must have either "text", or "prompt" and "completion", or "input_ids", but has {names:?}"#
            ),
        };
        learned.extend(config.end_tokens.first());
        Self::of_parts(prompt, learned, config)
    }

    fn of_parts(prompt: Vec<u32>, learned: Vec<u32>, config: &Config) -> Result<Self> {
        let mut is_target = vec![false; prompt.len()];
        let tokens = [prompt, learned].concat();
        is_target.resize(tokens.len(), true);
        check_tokens(&tokens, config)?;
        Ok(Self { tokens, is_target })
    }
}

pub fn check_tokens(tokens: &[u32], config: &Config) -> Result<()> {
    match tokens.iter().find(|&&id| id as usize >= config.words) {
        Some(id) => bail!("token {id} is outside the model's {} words", config.words),
        None => Ok(()),
    }
}

/// Without a byte-order mark, and with every kind of line end as `\n`.
fn decode(bytes: Vec<u8>) -> Result<String> {
    let text = String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        anyhow!("line {line} is not UTF-8; save the file in that encoding")
    })?;
    if let Some((before, _)) = text.split_once('\0') {
        let line = before.split('\n').count();
        bail!("line {line} has a zero byte; if the file is UTF-16, save it as UTF-8");
    }
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
