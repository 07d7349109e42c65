//! Finds a checkpoint's tied weights, under transformers' names.

use std::collections::BTreeMap;

use candle_core::Result;
use serde_json::Value;

use super::ends_in;
use super::shards::Shards;

/// The endings of the names of the input embeddings that language models tie.
const EMBEDDINGS: [&str; 6] = [
    "shared.weight",
    "embed_tokens.weight",
    "wte.weight",
    "word_embeddings.weight",
    "tok_embeddings.weight",
    "backbone.embeddings.weight",
];
const LM_HEAD: &str = "lm_head.weight";
/// Output layers with another name, each after a tensor that only such models have.
const OTHER_HEADS: [(&str, &str); 4] = [
    ("cls.predictions.bias", "cls.predictions.decoder.weight"),
    ("lm_head.dense.weight", "lm_head.decoder.weight"),
    ("vocab_projector.bias", "vocab_projector.weight"),
    ("model.encoder.conv1.weight", "proj_out.weight"),
];
/// Each a second name, and the weight's own.
const TIED_BIASES: [(&str, &str); 2] = [
    ("cls.predictions.decoder.bias", "cls.predictions.bias"),
    ("lm_head.decoder.bias", "lm_head.bias"),
];

#[derive(Clone, Default)]
pub(super) struct Ties {
    /// From each second name to the weight's own, which the files have.
    pub sources: BTreeMap<String, String>,
    /// Without a configuration, a head that the files lack may be tied, or may have been left out.
    pub are_certain: bool,
}

impl Ties {
    /// As in transformers, two stored tensors that differ are not tied, whatever `config` says.
    pub fn find(shards: &Shards, config: Option<&Value>) -> Result<Self> {
        let flag = config.and_then(|config| {
            let levels = [config, &config["text_config"]];
            levels
                .into_iter()
                .find_map(|level| level["tie_word_embeddings"].as_bool())
        });
        let mut candidates = Vec::new();
        let embedding = embedding_of(shards);
        if let Some(shared) = embedding
            && let Some(prefix) = shared.strip_suffix(EMBEDDINGS[0])
        {
            let copy = |stack| (format!("{prefix}{stack}.embed_tokens.weight"), shared);
            candidates.extend(["encoder", "decoder"].map(copy));
        }
        if flag != Some(false) {
            let head = head_of(shards, embedding);
            let sources: Vec<&str> = match (embedding, head) {
                (None, Some(head)) if shards.has(head) => {
                    shards.names().filter(|name| name.contains("emb")).collect()
                }
                _ => embedding.into_iter().collect(),
            };
            for (head, source) in head.into_iter().cycle().zip(sources) {
                candidates.push((head.to_string(), source));
            }
            let is_beside_head = |(bias, _): &(&str, _)| {
                head.is_some_and(|head| head.strip_suffix("weight") == bias.strip_suffix("bias"))
            };
            let biases = TIED_BIASES.into_iter().filter(is_beside_head);
            candidates.extend(biases.map(|(name, source)| (name.to_string(), source)));
        }
        let mut sources = BTreeMap::new();
        for (name, source) in candidates {
            if shards.has(source) && (!shards.has(&name) || shards.are_equal(&name, source)?) {
                sources.entry(name).or_insert_with(|| source.to_string());
            }
        }
        Ok(Self {
            sources,
            are_certain: config.is_some(),
        })
    }
}

/// The one tensor with the first of the endings that any has.
fn embedding_of(shards: &Shards) -> Option<&str> {
    let named = |ending| Vec::from_iter(shards.names().filter(|name| ends_in(name, ending)));
    match EMBEDDINGS
        .into_iter()
        .map(named)
        .find(|all| !all.is_empty())?[..]
    {
        [only] => Some(only),
        ref several => (several.iter().copied()).find(|name| name.contains("decoder")),
    }
}

fn head_of<'a>(shards: &'a Shards, embedding: Option<&str>) -> Option<&'a str> {
    let other = OTHER_HEADS
        .iter()
        .find(|(mark, head)| shards.has(mark) || shards.has(head));
    let stored = || shards.names().find(|name| ends_in(name, LM_HEAD));
    // An encoder without a head of its own has none.
    let is_encoder =
        embedding.is_some_and(|name| ends_in(name, "embeddings.word_embeddings.weight"));
    (other.map(|(_, head)| *head).or_else(stored)).or((!is_encoder).then_some(LM_HEAD))
}
