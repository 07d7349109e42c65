//! Causal language models, from their `config.json` and transformers' weights: Llama, Mistral, Qwen2,
//! Qwen3, Gemma 2, Gemma 3 (text), Phi-3, SmolLM3, Mixtral and Qwen3-MoE.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use candle_fused::decoder::{Decoder, DecoderConfig};
//! use candle_fused::{VarBuilder, VarMap};
//!
//! let config = DecoderConfig::from_json(
//!     r#"{ "model_type": "qwen3", "vocab_size": 50, "hidden_size": 16, "intermediate_size": 32,
//!          "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1 }"#,
//! )?;
//! let variables = VarMap::new();
//! let model = Decoder::new(&config, VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
//!
//! let tokens = Tensor::new(&[[3u32, 14, 15]], &Device::Cpu)?;
//! let targets = Tensor::new(&[[14u32, 15, 9]], &Device::Cpu)?;
//! let gradients = model.loss(&model.inputs(&tokens)?, &targets)?.backward()?;
//! assert!(candle_fused::without_gradient(&variables, &gradients).is_empty());
//!
//! let greedy = |logits: &Tensor| logits.argmax(0)?.to_scalar().map(Some);
//! assert_eq!(model.generate(&[3, 14], 5, greedy)?.len(), 5);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod config;
mod families;
mod fields;
mod generation;
mod inputs;
mod memory;
mod model;
mod rope;
mod tables;

pub use config::DecoderConfig;
pub use generation::DecoderCache;
pub use inputs::DecoderInputs;
pub use memory::ExpectedMemory;
pub use model::Decoder;

const NAME: &str = "Decoder";
