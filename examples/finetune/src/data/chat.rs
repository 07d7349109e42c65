//! Conversations in their usual layouts, and where the assistant's turns lie in a rendered one.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value as Jinja;
use serde_json::{Value, json};

use super::Object;
use super::template::{ChatTemplate, to_jinja};
use crate::fields::Fields;

const ASSISTANT: &str = "assistant";
/// Stands in for a turn's content. No text has it, since Unicode keeps U+FFFF for such use.
const PLACEHOLDER: &str = "\u{ffff}turn\u{ffff}";

pub struct Conversation {
    messages: Vec<Jinja>,
    /// The indices of the messages that are learned.
    learned: Vec<usize>,
    /// What the template gets beside the messages.
    variables: Object,
}

/// A learned turn's bytes in the rendered conversation.
pub struct Turn {
    pub bytes: Range<usize>,
    /// Whether they stop before the end token.
    pub lacks_end: bool,
}

impl Conversation {
    /// The assistant's turns in `completion` are learned. `fields` has the rest of the record.
    pub fn new(prompt: Vec<Object>, completion: Vec<Object>, fields: &mut Fields) -> Result<Self> {
        let mut variables: Object = fields.take("chat_template_kwargs")?.unwrap_or_default();
        let tools = fields.take::<Vec<Value>>("tools")?;
        variables.extend(
            tools
                .filter(|tools| !tools.is_empty())
                .map(|tools| ("tools".into(), tools.into())),
        );

        let (given, mut messages, mut learned) = (prompt.len(), Vec::new(), Vec::new());
        let mut has_answer = false;
        let system = fields
            .take::<String>("system")?
            .filter(|text| !text.is_empty());
        for (index, message) in prompt.into_iter().chain(completion).enumerate() {
            let message = normalize(message).with_context(|| format!("message {}", index + 1))?;
            if index == 0 && message["role"] != "system" {
                messages.extend(system.iter().map(|text| to_jinja(&turn("system", text))));
            }
            if index >= given && message["role"] == ASSISTANT {
                has_answer = true;
                // OpenAI's format leaves a turn out with a weight of 0.
                if message.get("weight").and_then(Value::as_f64) != Some(0.0) {
                    learned.push(messages.len());
                }
            }
            messages.push(to_jinja(&message));
        }
        ensure!(
            has_answer,
            "it has no turn with the role \"assistant\" to learn"
        );
        Ok(Self {
            messages,
            learned,
            variables,
        })
    }

    /// Alpaca's `instruction`, `input` and `output`, after any pairs in `history`.
    pub fn from_alpaca(fields: &mut Fields) -> Result<Self> {
        let instruction: String = fields.require("instruction")?;
        let question = match fields.take::<String>("input")? {
            Some(input) if !input.trim().is_empty() => format!("{instruction}\n\n{input}"),
            _ => instruction,
        };
        let mut pairs: Vec<[String; 2]> = fields.take("history")?.unwrap_or_default();
        pairs.push([question, fields.require("output")?]);
        let turns =
            |[question, answer]: &[String; 2]| [turn("user", question), turn(ASSISTANT, answer)];
        Self::new(Vec::new(), pairs.iter().flat_map(turns).collect(), fields)
    }

    /// The whole text, and its learned turns.
    pub fn render(&self, template: &ChatTemplate) -> Result<(String, Vec<Turn>)> {
        let text = template.render(&self.messages, &self.variables, false)?;
        let turns = self
            .learned
            .iter()
            .map(|&index| self.locate(index, &text, template));
        let turns = turns.collect::<Result<_>>()?;
        Ok((text, turns))
    }

    /// A turn starts after the prompt that generation would get, and ends where the conversation up to
    /// it does. Some templates write a conversation's start differently once more follows, as Qwen3's
    /// drops earlier reasoning. The turn is then what changes when its content is replaced.
    fn locate(&self, index: usize, text: &str, template: &ChatTemplate) -> Result<Turn> {
        let render =
            |messages: &[Jinja], prompts| template.render(messages, &self.variables, prompts);
        let length_as_prefix = |start: &str| text.starts_with(start).then_some(start.len());
        let prompt = render(&self.messages[..index], true).unwrap_or_default();
        let start = length_as_prefix(&prompt).filter(|&start| start > 0);
        // Llama 3's first template opens the next answer unasked, and that is no part of this one.
        let opens_answer = |whole: &String| {
            let shared =
                (whole.chars().rev().zip(prompt.chars().rev())).take_while(|(a, b)| a == b);
            shared.map(|(a, _)| a).any(char::is_alphanumeric)
                && render(&self.messages[..=index], true).is_ok_and(|asked| asked == *whole)
        };
        let end = render(&self.messages[..=index], false).ok();
        let end = (end.filter(|whole| !opens_answer(whole)))
            .and_then(|end| length_as_prefix(&end).or(length_as_prefix(end.trim_end())));
        if let Some((start, end)) = start.zip(end).filter(|(start, end)| start < end) {
            return Ok(Turn {
                bytes: start..end,
                lacks_end: false,
            });
        }
        let mut messages = self.messages.clone();
        messages[index] = to_jinja(&turn(ASSISTANT, PLACEHOLDER));
        let marked = render(&messages, false)?;
        let (before, after) = (marked.split_once(PLACEHOLDER))
            .with_context(|| format!("the chat template leaves out message {}", index + 1))?;
        let start = start.unwrap_or(common_length(text.bytes(), before.bytes()));
        let end = end.filter(|&end| end > start);
        let content_end =
            text.len() - common_length(text.bytes().skip(start).rev(), after.bytes().rev());
        Ok(Turn {
            bytes: start..end.unwrap_or(content_end),
            lacks_end: end.is_none(),
        })
    }
}

/// A conversation's start, for the model to answer.
pub fn question(template: &ChatTemplate, text: &str) -> Result<String> {
    template.render(&[to_jinja(&turn("user", text))], &Object::new(), true)
}

fn common_length(a: impl Iterator<Item = u8>, b: impl Iterator<Item = u8>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}

fn turn(role: &str, content: &str) -> Object {
    Object::from_iter([
        ("role".into(), json!(role)),
        ("content".into(), json!(content)),
    ])
}

/// Gives a message the `role` and `content` that templates read.
fn normalize(mut message: Object) -> Result<Object> {
    message.retain(|_, value| !value.is_null());
    let mut fields = Fields(message);
    let role: String = match fields.take("role")? {
        Some(role) => role,
        None => fields.take("from")?.context("it has no `role`")?,
    };
    // A template passes over a role that it does not know, or writes it out as if it were one.
    let role = match &*role.to_lowercase() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "bot" | "model" => ASSISTANT,
        "system" => "system",
        "developer" => "developer",
        "tool" | "observation" => "tool",
        "ipython" => "ipython",
        _ => bail!("its role is {role:?}, and not system, user, assistant or tool"),
    };
    let content = match fields.take("content")?.or(fields.take("value")?) {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let texts: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
            texts.context("its `content` has a part that is not text")?
        }
        None if fields.0.contains_key("tool_calls") => String::new(),
        None => bail!("it has no `content`"),
        Some(_) => bail!("its `content` is not text"),
    };
    let mut message = turn(role, &content);
    message.extend(fields.0);
    // Llama 3's template takes a message that has this key for a call.
    message.retain(|name, value| name != "tool_calls" || *value != json!([]));
    for call in (message.get_mut("tool_calls").and_then(Value::as_array_mut))
        .into_iter()
        .flatten()
    {
        // OpenAI's format has the arguments as a string, which most templates would quote again.
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str::<Object>)
        {
            *arguments = parsed.into();
        }
    }
    Ok(message)
}
