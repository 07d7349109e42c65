//! Turns one record's fields into tokens, and chooses those that are learned.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::chat::{self, Conversation};
use super::template::ChatTemplate;
use super::{IGNORED, Object, text};
use crate::fields::Fields;
use crate::vocabulary::Vocabulary;

/// The fields that are read, and are usually strings.
const TEXT_FIELDS: [&str; 7] = [
    "text",
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "system",
];
/// The fields that are lists or objects. A table's cell holds them as JSON.
pub const LIST_FIELDS: [&str; 10] = [
    "messages",
    "conversations",
    "history",
    "tools",
    "chat_template_kwargs",
    "input_ids",
    "labels",
    "attention_mask",
    "completion_mask",
    "assistant_masks",
];
pub const WANTED_FIELDS: &str = r#""text", "prompt" and "completion", "messages", "conversations", "instruction" and "output", or "input_ids""#;
/// PyTorch's label for a token that is not learned.
const IGNORE_INDEX: i64 = -100;

/// Which fields a record is read from. If it has those of several kinds, the first counts, as in TRL.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Kind {
    Tokens,
    Pair,
    Messages,
    ShareGpt,
    Alpaca,
    Text,
}

impl Kind {
    const ALL: [Self; 6] = [
        Self::Tokens,
        Self::Pair,
        Self::Messages,
        Self::ShareGpt,
        Self::Alpaca,
        Self::Text,
    ];

    pub fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Tokens => &["input_ids"],
            Self::Pair => &["prompt", "completion"],
            Self::Messages => &["messages"],
            Self::ShareGpt => &["conversations"],
            Self::Alpaca => &["instruction", "output"],
            Self::Text => &["text"],
        }
    }

    fn is_in(self, has: impl Fn(&str) -> bool) -> bool {
        self.fields().iter().all(|name| has(name))
    }

    pub fn is_chat(self) -> bool {
        matches!(self, Self::Messages | Self::ShareGpt | Self::Alpaca)
    }
}

/// Whether any kind of record has a field of this name.
pub fn is_read(name: &str) -> bool {
    TEXT_FIELDS.contains(&name) || LIST_FIELDS.contains(&name)
}

/// Whether a table with these columns holds records.
pub fn names_record(columns: &[String]) -> bool {
    (Kind::ALL.iter()).any(|kind| kind.is_in(|name| columns.iter().any(|column| column == name)))
}

pub struct Example {
    pub kind: Kind,
    pub tokens: Vec<u32>,
    /// What is learned in each token's place, or `IGNORED`. Without them every token is learned, and
    /// the record may be cut.
    pub labels: Option<Vec<u32>>,
    /// Whether the chat template wrote it.
    pub is_chat: bool,
}

pub struct Encoder<'a> {
    pub vocabulary: &'a Vocabulary,
    /// A broken template is an error only for data that needs it.
    pub template: Result<Option<ChatTemplate>>,
}

impl Encoder<'_> {
    pub(super) fn encode(&self, mut object: Object) -> Result<Example> {
        let names: Vec<String> = object.keys().cloned().collect();
        let is_unfilled = |name: &str, value: &Value| {
            value.is_null()
                || (LIST_FIELDS.contains(&name)
                    && value.as_str().is_some_and(|s| s.trim().is_empty()))
        };
        object.retain(|name, value| !is_unfilled(name, value));
        for (_, value) in object
            .iter_mut()
            .filter(|(name, _)| LIST_FIELDS.contains(&name.as_str()))
        {
            // A field that fails here is an error only if it is read.
            if let Some(Ok(parsed)) = value.as_str().map(serde_json::from_str) {
                *value = parsed;
            }
        }
        let kind = self.kind_of(&object);
        let kind =
            kind.with_context(|| format!("it must have {WANTED_FIELDS}, but has {names:?}"))?;
        let fields = &mut Fields(object);
        let (tokens, labels) = match kind {
            Kind::Tokens => given_tokens(fields)?,
            Kind::Text => (self.text(&fields.require::<String>("text")?)?, None),
            Kind::Pair if fields.0["prompt"].is_string() => {
                let (prompt, completion): (String, String) =
                    (fields.require("prompt")?, fields.require("completion")?);
                self.pair(&prompt, &completion)?
            }
            _ => return self.conversation(kind, fields),
        };
        Ok(Example {
            kind,
            tokens,
            labels,
            is_chat: false,
        })
    }

    fn kind_of(&self, object: &Object) -> Option<Kind> {
        let has = |name: &str| object.contains_key(name);
        // A table has all columns in each row, so the filled ones go first.
        let is_filled = |name: &str| object.get(name).is_some_and(|value| value != "");
        let kinds = || Kind::ALL.into_iter().filter(|kind| kind.is_in(has));
        let kind = (kinds().find(|kind| kind.fields().iter().any(|name| is_filled(name))))
            .or(kinds().next())?;
        match kind {
            // The text is then the conversation, already written out.
            _ if kind.is_chat() && is_filled("text") && matches!(self.template, Ok(None)) => {
                Some(Kind::Text)
            }
            Kind::Text if is_filled("prompt") || is_filled("completion") => None,
            _ => Some(kind),
        }
    }

    fn text(&self, text: &str) -> Result<Vec<u32>> {
        if text.trim().is_empty() {
            return Ok(Vec::new());
        }
        let tokens = text::encode(self.vocabulary, text)?;
        let [start, end] = [
            self.vocabulary.missing_start(&tokens),
            self.vocabulary.missing_end(text),
        ];
        Ok([start, &tokens, end].concat())
    }

    /// A token that spans the seam belongs to the completion.
    fn pair(&self, prompt: &str, completion: &str) -> Result<(Vec<u32>, Option<Vec<u32>>)> {
        let (tokens, spans) = self.vocabulary.encode(&[prompt, completion].concat())?;
        let [start, end] = [
            self.vocabulary.missing_start(&tokens),
            self.vocabulary.missing_end(completion),
        ];
        let given = start.len() + spans.partition_point(|(_, end)| *end <= prompt.len());
        let tokens = [start, &tokens, end].concat();
        let mut labels = tokens.clone();
        labels[..given].fill(IGNORED);
        Ok((tokens, Some(labels)))
    }

    fn template(&self) -> Result<&ChatTemplate> {
        match &self.template {
            Ok(Some(template)) => Ok(template),
            Ok(None) => bail!(
                "it is a conversation, and the model has no chat template: pass an instruct model to \
                 --model, or a Jinja file to --chat-template"
            ),
            Err(error) => bail!("{error:#}"),
        }
    }

    fn conversation(&self, kind: Kind, fields: &mut Fields) -> Result<Example> {
        let conversation = match kind {
            Kind::Alpaca => Conversation::from_alpaca(fields)?,
            Kind::Pair => Conversation::new(
                fields.require("prompt")?,
                fields.require("completion")?,
                fields,
            )?,
            _ => Conversation::new(Vec::new(), fields.require(kind.fields()[0])?, fields)?,
        };
        let (text, turns) = conversation.render(self.template()?)?;
        let (tokens, spans) = self.vocabulary.encode(&text)?;
        let mut labels = vec![IGNORED; tokens.len()];
        for turn in turns {
            let first = spans.partition_point(|(_, end)| *end <= turn.bytes.start);
            let mut end = spans
                .partition_point(|(start, _)| *start < turn.bytes.end)
                .max(first);
            if turn.lacks_end {
                let is_space = |&&(start, end): &&(usize, usize)| {
                    text.get(start..end).is_some_and(|s| s.trim().is_empty())
                };
                let after_spaces =
                    |from: usize| from + spans[from..].iter().take_while(is_space).count();
                let next = after_spaces(end);
                if tokens
                    .get(next)
                    .is_some_and(|&id| self.vocabulary.is_added(id))
                {
                    end = after_spaces(next + 1);
                }
            }
            labels[first..end].copy_from_slice(&tokens[first..end]);
        }
        Ok(Example {
            kind,
            tokens,
            labels: Some(labels),
            is_chat: true,
        })
    }

    /// The tokens that a sample continues. For a model that learns to chat, `text` is the user's turn.
    pub fn prompt(&self, text: &str, is_chat: bool) -> Result<Vec<u32>> {
        if is_chat {
            return Ok(self
                .vocabulary
                .encode(&chat::question(self.template()?, text)?)?
                .0);
        }
        let (tokens, _) = self.vocabulary.encode(text)?;
        Ok([self.vocabulary.missing_start(&tokens), &tokens].concat())
    }
}

fn given_tokens(fields: &mut Fields) -> Result<(Vec<u32>, Option<Vec<u32>>)> {
    let tokens: Vec<u32> = fields.require("input_ids")?;
    let mut column = |name: &str| {
        let values = fields.take::<Vec<Value>>(name)?;
        let count = values.as_ref().map_or(tokens.len(), Vec::len);
        ensure!(
            count == tokens.len(),
            "`{name}` has {count} values, and `input_ids` {}",
            tokens.len()
        );
        let number = |value: &Value| value.as_i64().or(value.as_bool().map(i64::from));
        let numbers = values.map(|values| values.iter().map(number).collect::<Option<Vec<_>>>());
        (numbers
            .map(|numbers| numbers.with_context(|| format!("`{name}` must have whole numbers"))))
        .transpose()
    };
    let mut labels = tokens.clone();
    for (label, given) in labels.iter_mut().zip(column("labels")?.unwrap_or_default()) {
        *label = match u32::try_from(given) {
            Ok(id) if id != IGNORED => id,
            _ if given == IGNORE_INDEX => IGNORED,
            _ => bail!("`labels` has {given}, which is neither a token nor {IGNORE_INDEX}"),
        };
    }
    for name in ["completion_mask", "assistant_masks"] {
        let marked = labels.iter_mut().zip(column(name)?.unwrap_or_default());
        marked
            .filter(|(_, mark)| *mark == 0)
            .for_each(|(label, _)| *label = IGNORED);
    }
    // Nothing attends to padding, so it is the same as if it were not there.
    let mask = column("attention_mask")?;
    let is_kept = |at: &usize| mask.as_ref().is_none_or(|mask| mask[*at] != 0);
    let kept = (0..tokens.len())
        .filter(is_kept)
        .map(|at| (tokens[at], labels[at]));
    let (tokens, labels): (Vec<_>, Vec<_>) = kept.unzip();
    // The first token is never a target.
    let is_labelled = tokens.get(1..) != labels.get(1..);
    Ok((tokens, is_labelled.then_some(labels)))
}
