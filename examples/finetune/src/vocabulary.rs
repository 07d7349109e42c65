//! From text to tokens and back.

use anyhow::{Result, anyhow, ensure};
use tokenizers::Tokenizer;

use crate::source::{Source, TOKENIZER};

pub enum Vocabulary {
    Tokenizer(Box<Tokenizer>),
    Bytes,
}

impl Vocabulary {
    pub fn of(source: &Source, is_new: bool) -> Result<Self> {
        let Some(path) = source.file(TOKENIZER) else {
            let reads_bytes = is_new || source.config.reads_bytes;
            ensure!(reads_bytes, "{} has no {TOKENIZER}", source.name);
            return Ok(Self::Bytes);
        };
        let named = |error| anyhow!("{}: {error}", path.display());
        let mut tokenizer = Tokenizer::from_file(&path).map_err(named)?;
        // A saved tokenizer may still have these switched on.
        (tokenizer.with_padding(None).with_truncation(None)).map_err(named)?;
        Ok(Self::Tokenizer(Box::new(tokenizer)))
    }

    /// A text that `starts` a document gets what the tokenizer adds, such as Llama's first token.
    pub fn encode(&self, text: &str, starts: bool) -> Result<Vec<u32>> {
        match self {
            Self::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Self::Tokenizer(tokenizer) => match tokenizer.encode_fast(text, starts) {
                Ok(encoding) => Ok(encoding.get_ids().into()),
                Err(error) => Err(anyhow!(error)),
            },
        }
    }

    /// Without control characters, which must not reach the terminal.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let mut text = match self {
            Self::Tokenizer(tokenizer) => tokenizer.decode(tokens, true).map_err(|e| anyhow!(e))?,
            Self::Bytes => {
                let bytes = tokens.iter().map(|&id| id.try_into().unwrap_or(b'?'));
                String::from_utf8_lossy(&bytes.collect::<Vec<u8>>()).into()
            }
        };
        text.retain(|c| !c.is_control() || matches!(c, '\n' | '\t'));
        Ok(text)
    }
}
