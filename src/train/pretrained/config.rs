//! What describes adapters: [`LoraConfig`], and PEFT's `adapter_config.json`.

use std::path::Path;

use candle_core::Result;
use serde_json::{Map, Value, json};

use super::ends_in;
use crate::train::safetensors_io::fail_on;

pub(super) type PeftConfig = Map<String, Value>;

/// Which layers get new adapters, and of what size.
///
/// An adapter adds `alpha / rank * b a` to its weight. [`Pretrained`](crate::Pretrained) takes it.
///
/// ```
/// # use candle_fused::LoraConfig;
/// let config = LoraConfig::new(8, ["q_proj", "v_proj"]).with_alpha(16.);
/// assert_eq!(config.alpha / config.rank as f64, 2.);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The width between an adapter's two matrices.
    pub rank: usize,
    /// An adapter's scale is `alpha / rank`.
    pub alpha: f64,
    /// Each matches the layers whose names are it, or end in it after a dot.
    pub targets: Vec<String>,
    /// As for [`Lora::with_dropout`](crate::Lora::with_dropout).
    pub dropout: f32,
}

impl LoraConfig {
    /// With a scale of 1.
    pub fn new(rank: usize, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            rank,
            alpha: rank as f64,
            targets: targets.into_iter().map(Into::into).collect(),
            dropout: 0.0,
        }
    }

    /// Makes the scale `alpha / rank`.
    #[must_use]
    pub fn with_alpha(mut self, alpha: f64) -> Self {
        self.alpha = alpha;
        self
    }

    /// Drops each element of an adapter's input with probability `p`, except under
    /// [`no_grad`](crate::no_grad).
    #[must_use]
    pub fn with_dropout(mut self, p: f32) -> Self {
        self.dropout = p;
        self
    }
}

/// `lora_alpha` and `use_rslora`. Settings that would make the adapters mean something else are errors.
pub(super) fn check_config(config: &PeftConfig, path: &Path) -> Result<(f64, bool)> {
    const VARIANTS: [&str; 9] = [
        "use_dora",
        "use_qalora",
        "fan_in_fan_out",
        "lora_bias",
        "alpha_pattern",
        "layer_replication",
        "alora_invocation_tokens",
        "target_parameters",
        "trainable_token_indices",
    ];
    let get = |key: &str| config.get(key).unwrap_or(&Value::Null);
    let unsupported = |key: &str| {
        fail_on(
            path,
            format!("has {key} = {}, which is not supported", get(key)),
        )
    };
    if get("peft_type") != "LORA" {
        return unsupported("peft_type");
    }
    let is_set = |key: &&str| ![Value::Null, json!(false), json!({}), json!([])].contains(get(key));
    if let Some(key) = VARIANTS.into_iter().find(is_set) {
        return unsupported(key);
    }
    // The other named ways to start also change the base weights.
    if get("init_lora_weights")
        .as_str()
        .is_some_and(|start| !["gaussian", "eva", "orthogonal"].contains(&start))
    {
        return unsupported("init_lora_weights");
    }
    match get("lora_alpha").as_f64() {
        Some(alpha) => Ok((alpha, get("use_rslora") == true)),
        None => unsupported("lora_alpha"),
    }
}

/// Whether the adapter is for a model that has no output layer over the vocabulary.
pub(super) fn has_no_lm_head(config: &PeftConfig) -> bool {
    const TASKS: [&str; 4] = ["SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"];
    let task = config.get("task_type").and_then(Value::as_str);
    task.is_some_and(|task| TASKS.contains(&task))
}

/// Whether PEFT gives the tensor of this name a copy of its layer. It loads any other into the base
/// model, and so into both names of a tie.
pub(super) fn is_copied(config: &PeftConfig, name: &str) -> bool {
    let modules = config.get("modules_to_save").and_then(Value::as_array);
    let mut modules = modules.into_iter().flatten().filter_map(Value::as_str);
    modules.any(|module| {
        name.rmatch_indices('.')
            .any(|(end, _)| ends_in(&name[..end], module))
    })
}

/// Whether a saved embedding, the tensor of `layer`, is the output layer too.
pub(super) fn keeps_tied(config: &PeftConfig, layer: &str) -> bool {
    // Release 0.1.0 wrote exactly these keys, with the layer's full name, and meant it to stay tied.
    const KEYS: [&str; 5] = [
        "peft_type",
        "r",
        "lora_alpha",
        "target_modules",
        "modules_to_save",
    ];
    let is_from_0_1 = config.len() == KEYS.len()
        && KEYS.iter().all(|key| config.contains_key(*key))
        && config["lora_alpha"].is_f64()
        && (config["modules_to_save"].as_array()).is_some_and(|all| all.contains(&json!(layer)));
    is_from_0_1 || config.get("ensure_weight_tying") == Some(&json!(true))
}
