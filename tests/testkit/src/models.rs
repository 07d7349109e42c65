//! candle-transformers' five models behind one interface, for the tests and the benchmark.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use serde_json::{Value, json};

pub const MODELS: [&str; 5] = ["qwen2", "qwen3", "gemma3", "bert", "convnext"];

#[derive(Clone, Copy)]
pub struct Size {
    pub layers: usize,
    pub hidden: usize,
    pub inner: usize,
    /// The number of query heads, that of KV heads, and a head's size.
    pub heads: [usize; 3],
    pub vocab_size: usize,
}

impl Size {
    /// Every model's fields; each reads its own.
    pub fn config(self) -> Value {
        let [heads, kv_heads, head_size] = self.heads;
        json!({
            "vocab_size": self.vocab_size, "hidden_size": self.hidden, "intermediate_size": self.inner,
            "num_hidden_layers": self.layers, "num_attention_heads": heads,
            "num_key_value_heads": kv_heads, "head_dim": head_size,
            "max_position_embeddings": 512, "sliding_window": 512, "use_sliding_window": false,
            "max_window_layers": self.layers, "sliding_window_pattern": 2,
            "tie_word_embeddings": true, "attention_bias": false,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": head_size,
            "rms_norm_eps": 1e-6, "layer_norm_eps": 1e-12, "hidden_activation": "gelu_pytorch_tanh",
            "hidden_act": "silu", "hidden_dropout_prob": 0.0, "type_vocab_size": 2,
            "initializer_range": 0.02, "pad_token_id": 0,
        })
    }
}

/// From tokens or images, and the position of the first token. At 0 the KV cache is cleared.
pub type Model = Box<dyn FnMut(&Tensor, usize) -> Result<Tensor>>;
pub type Build = fn(&str, Size, VarBuilder) -> Result<Model>;

pub fn parse<C: serde::de::DeserializeOwned>(config: Value) -> Result<C> {
    serde_json::from_value(config).map_err(candle_core::Error::wrap)
}

macro_rules! decoder {
    ($model:expr) => {{
        let mut model = $model;
        Box::new(move |ids, position| {
            if position == 0 {
                model.clear_kv_cache();
            }
            model.forward(ids, position)
        })
    }};
}

macro_rules! build_from {
    ($function:ident, $library:ident) => {
        pub fn $function(name: &str, size: Size, vb: VarBuilder) -> Result<Model> {
            use $library::models::{bert, convnext, gemma3, qwen2, qwen3};

            let mut config = size.config();
            Ok(match name {
                "qwen2" => decoder!(qwen2::ModelForCausalLM::new(&parse(config)?, vb)?),
                "qwen3" => decoder!(qwen3::ModelForCausalLM::new(&parse(config)?, vb)?),
                "gemma3" => {
                    // As in Gemma3-1B. With more, candle-nn's cache refuses the model's values.
                    config["num_key_value_heads"] = 1.into();
                    decoder!(gemma3::Model::new(false, &parse(config)?, vb)?)
                }
                "bert" => {
                    config["hidden_act"] = "gelu".into();
                    let model = bert::BertModel::load(vb, &parse(config)?)?;
                    Box::new(move |ids, _| model.forward(ids, &ids.zeros_like()?, None))
                }
                _ => {
                    let model = convnext::convnext(&convnext::Config::atto(), size.vocab_size, vb)?;
                    Box::new(move |images, _| model.forward(images))
                }
            })
        }
    };
}

build_from!(fused, transformers_fused);
build_from!(stock, transformers_stock);
build_from!(composed, transformers_composed);

pub fn is_decoder(name: &str) -> bool {
    MODELS[..3].contains(&name)
}
