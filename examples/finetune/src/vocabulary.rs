//! From text to tokens and back.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::{PostProcessorWrapper, Tokenizer};

use crate::source::{SPECIAL_TOKENS, Source, TOKENIZER, TOKENIZER_CONFIG};

/// Where each token starts and ends in its text, in bytes.
pub type Spans = Vec<(usize, usize)>;

#[derive(Default)]
pub struct Vocabulary {
    /// `None` if bytes are tokens.
    tokenizer: Option<Tokenizer>,
    /// What the tokenizer puts before a text, such as Llama's BOS.
    start: Vec<u32>,
    /// EOS.
    end: Option<u32>,
    /// By the names that chat templates use, such as `eos_token`.
    special_tokens: BTreeMap<String, String>,
}

impl Vocabulary {
    pub fn of(source: &Source, is_new: bool) -> Result<Self> {
        let configured_end = source.config.model.eos_token_ids.first().copied();
        let Some(path) = source.file(TOKENIZER) else {
            let reads_bytes = is_new || source.config.reads_bytes;
            ensure!(reads_bytes, "{} has no {TOKENIZER}", source.name);
            return Ok(Self {
                end: configured_end,
                ..Self::default()
            });
        };
        let mut vocabulary = Self::from_file(&path)?;
        let (tokenizer, special_tokens) = (
            vocabulary.tokenizer.as_ref(),
            &mut vocabulary.special_tokens,
        );
        for file in [SPECIAL_TOKENS, TOKENIZER_CONFIG] {
            for (name, value) in source.json(file)? {
                let text = value.as_str().or(value["content"].as_str());
                special_tokens.extend(
                    text.filter(|_| name.ends_with("_token"))
                        .map(|text| (name, text.into())),
                );
            }
        }
        vocabulary.end = match special_tokens.get("eos_token") {
            Some(text) => Some(
                tokenizer
                    .and_then(|all| all.token_to_id(text))
                    .with_context(|| {
                        format!(
                            "the `eos_token` of {} is {text:?}, which is not in its {TOKENIZER}",
                            source.name
                        )
                    })?,
            ),
            None => vocabulary.end.or(configured_end),
        };
        for (name, id) in [
            ("bos_token", vocabulary.start.first().copied()),
            ("eos_token", vocabulary.end),
        ] {
            if let Some(text) = id.and_then(|id| tokenizer?.id_to_token(id)) {
                special_tokens.entry(name.into()).or_insert(text);
            }
        }
        Ok(vocabulary)
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let named = |error| anyhow!("{}: {error}", path.display());
        let mut tokenizer = Tokenizer::from_file(path).map_err(named)?;
        // A saved tokenizer may still have these switched on.
        (tokenizer.with_padding(None).with_truncation(None)).map_err(named)?;
        let framed = tokenizer.encode("a", true).map_err(named)?;
        let (ids, is_added) = (framed.get_ids(), framed.get_special_tokens_mask());
        let start = ids[..is_added
            .iter()
            .take_while(|&&is_added| is_added == 1)
            .count()]
            .to_vec();
        let end = ids
            .last()
            .copied()
            .filter(|_| is_added.last() == Some(&1) && start.len() < ids.len());
        // It would also trim the spaces off the spans.
        tokenizer.with_post_processor(None::<PostProcessorWrapper>);
        Ok(Self {
            tokenizer: Some(tokenizer),
            start,
            end,
            special_tokens: BTreeMap::new(),
        })
    }

    /// Adds neither BOS nor EOS.
    pub fn encode(&self, text: &str) -> Result<(Vec<u32>, Spans)> {
        let Some(tokenizer) = &self.tokenizer else {
            return Ok((text.bytes().enumerate())
                .map(|(at, byte)| (u32::from(byte), (at, at + 1)))
                .unzip());
        };
        let encoding = tokenizer
            .encode(text, false)
            .map_err(|error| anyhow!(error))?;
        Ok((encoding.get_ids().into(), encoding.get_offsets().into()))
    }

    /// What goes before a document's `tokens`, unless they have it.
    pub fn missing_start(&self, tokens: &[u32]) -> &[u32] {
        if tokens.starts_with(&self.start) {
            &[]
        } else {
            &self.start
        }
    }

    /// What goes after a record's `text`, unless it has it.
    pub fn missing_end(&self, text: &str) -> &[u32] {
        let end = self.special_tokens.get("eos_token");
        match end.is_some_and(|end| text.trim_end().ends_with(end) || text.ends_with(end)) {
            true => &[],
            false => self.end.as_slice(),
        }
    }

    pub fn end_token(&self) -> Option<u32> {
        self.end
    }

    /// Whether it is a control token, such as those that end a turn.
    pub fn is_added(&self, id: u32) -> bool {
        let is_in = |tokenizer: &Tokenizer| {
            tokenizer
                .get_added_vocabulary()
                .get_added_tokens_decoder()
                .contains_key(&id)
        };
        self.end == Some(id) || self.tokenizer.as_ref().is_some_and(is_in)
    }

    pub fn special_tokens(&self) -> &BTreeMap<String, String> {
        &self.special_tokens
    }

    /// Without control characters, which must not reach the terminal.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let mut text = match &self.tokenizer {
            Some(tokenizer) => tokenizer
                .decode(tokens, true)
                .map_err(|error| anyhow!(error))?,
            None => {
                let bytes = tokens.iter().map(|&id| id.try_into().unwrap_or(b'?'));
                String::from_utf8_lossy(&bytes.collect::<Vec<u8>>()).into()
            }
        };
        text.retain(|c| !c.is_control() || matches!(c, '\n' | '\t'));
        Ok(text)
    }
}
