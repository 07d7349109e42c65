//! A model's chat template, rendered as transformers' `apply_chat_template` renders it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use jiff::civil::DateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Value as Jinja};
use regex::Regex;
use serde::Serialize;
use serde_json::Value;

use super::Object;
use super::to_json::{invalid, to_json};
use crate::source::{CHAT_TEMPLATE, Source, TOKENIZER_CONFIG, read_text};
use crate::vocabulary::Vocabulary;

const DEFAULT: &str = "default";
/// The name of a second template, for conversations that have tools.
const TOOL_USE: &str = "tool_use";
/// Instructions for one rendering. A template comes with a download, and may never end.
const FUEL: u64 = 100_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// The template in `file`, or else the model's, if it has one.
    pub fn find(
        file: Option<&Path>,
        source: &Source,
        vocabulary: &Vocabulary,
        now: DateTime,
    ) -> Result<Option<Self>> {
        let texts = match file.map(Path::to_path_buf).or(source.file(CHAT_TEMPLATE)) {
            Some(path) => [(DEFAULT.into(), read_text(&path)?)].into(),
            None => named_templates(&source.json(TOKENIZER_CONFIG)?),
        };
        if texts.is_empty() {
            return Ok(None);
        }
        Self::new(texts, vocabulary.special_tokens(), now).map(Some)
    }

    pub fn new(
        texts: BTreeMap<String, String>,
        special_tokens: &BTreeMap<String, String>,
        now: DateTime,
    ) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?;
        environment.set_syntax(syntax);
        environment.set_auto_escape_callback(|_| minijinja::AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        // minijinja's own differ from Jinja2's, on none and on strings and maps.
        for name in ["iterable", "sequence"] {
            environment.add_test(name, |value: &Jinja| {
                value.kind() != ValueKind::None && value.try_iter().is_ok()
            });
        }
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(invalid(message))
        });
        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, now).map_err(invalid)
        });
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        // These tags of transformers' mark the assistant's turns, which are found without them here.
        let marks = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")?;
        for (name, text) in texts {
            let text = text.replace("\r\n", "\n");
            let text = marks.replace_all(&text, "${1}${2}with${3}").into_owned();
            (environment.add_template_owned(name, text))
                .map_err(|error| anyhow!("the chat template is broken: {error}"))?;
        }
        Ok(Self { environment })
    }

    /// `variables` has the conversation's `tools`, and its `chat_template_kwargs`.
    pub fn render(
        &self,
        messages: &[Jinja],
        variables: &Object,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let for_tools =
            (variables.contains_key("tools")).then(|| self.environment.get_template(TOOL_USE));
        let template = (for_tools.and_then(Result::ok))
            .or(self.environment.get_template(DEFAULT).ok())
            .context("none of the model's chat templates is named \"default\": pass one to --chat-template")?;
        let mut context =
            BTreeMap::from([("tools", Jinja::from(())), ("documents", Jinja::from(()))]);
        context.extend(
            variables
                .iter()
                .map(|(name, value)| (&**name, to_jinja(value))),
        );
        context.insert("messages", messages.iter().cloned().collect());
        context.insert("add_generation_prompt", add_generation_prompt.into());
        (template.render(context))
            .map_err(|error| anyhow!("the chat template fails on it: {error}"))
    }
}

pub fn to_jinja(value: &impl Serialize) -> Jinja {
    Jinja::from(Serde(value))
}

/// `chat_template` is one template, or a list of named ones.
fn named_templates(tokenizer_config: &Object) -> BTreeMap<String, String> {
    let named = |entry: &Value| {
        Some((
            entry["name"].as_str()?.into(),
            entry["template"].as_str()?.into(),
        ))
    };
    match tokenizer_config.get("chat_template") {
        Some(Value::String(text)) => [(DEFAULT.into(), text.clone())].into(),
        Some(Value::Array(several)) => several.iter().filter_map(named).collect(),
        _ => BTreeMap::new(),
    }
}
