//! Fused, differentiable tensor operators for candle, as a drop-in for candle-nn.
//!
//! This crate re-exports all of candle-nn, and shadows what would lose its gradient there:
//!
//! ```toml
//! candle-nn = { package = "candle-fused", version = "0.1" }
//! ```
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use candle_fused::{Module, VarBuilder, VarMap};
//!
//! let variables = VarMap::new();
//! let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
//! let norm = candle_fused::rms_norm(2, 1e-5, vb)?;
//! let y = norm.forward(&Tensor::new(&[[3f32, 4.]], &Device::Cpu)?)?;
//! assert!(y.sum_all()?.backward()?.get(norm.weight()).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! [`ops`] has the operators as functions. [`forward`] and [`backward`] offer their two passes
//! outside the graph.
#![warn(missing_docs, missing_debug_implementations, unnameable_types)]

pub mod activation;
pub mod attention;
pub mod backward;
pub mod batch_norm;
mod channel_norm;
mod checkpoint;
pub mod conv;
pub mod cpu_flash_attention;
mod dense;
mod dropout;
pub mod embedding;
mod faults;
mod files;
pub mod forward;
pub mod gemm;
pub mod group_norm;
mod index_select;
mod join;
pub mod kv_cache;
pub mod layer_norm;
pub mod linear;
mod lora;
pub mod loss;
mod memory;
pub mod moe;
mod norm;
pub mod ops;
pub mod optim;
mod plumbing;
pub mod poly_norm;
mod pretrained;
mod random;
mod replay;
pub mod rnn;
pub mod rotary_emb;
mod simd;
mod softmax;
pub mod sublayer;
mod unclaimed;

/// The older path of [`attention::varlen`].
pub mod varlen_attention {
    pub use crate::attention::varlen::*;
}

pub use activation::{Activation, PReLU, prelu};
pub use batch_norm::{BatchNorm, batch_norm, batch_norm_no_running_stats};
#[doc(no_inline)]
pub use candle_nn::*;
pub use checkpoint::{Checkpointed, CheckpointedT, checkpoint, checkpoint_many};
pub use conv::{Conv2d, conv2d, conv2d_no_bias};
pub use embedding::{Embedding, embedding, embedding_with};
pub use faults::check_indices;
pub use gemm::GroupedGemmOptions;
pub use group_norm::{GroupNorm, group_norm};
pub use layer_norm::{
    LayerNorm, RmsNorm, layer_norm, layer_norm_no_affine, layer_norm_no_bias, layer_norm_over,
    rms_norm, rms_norm_with,
};
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use lora::Lora;
pub use loss::CrossEntropyOptions;
pub use memory::{peak_memory, reset_peak_memory, retain_freed_memory};
pub use moe::{Moe, MoeConfig, moe};
pub use ops::{
    AttentionOptions, BatchNormOptions, Dropout, EmbeddingOptions, GeluOptions, GroupNormOptions,
    GroupedLinearOptions, LayerNormOptions, RmsNormOptions, SoftmaxOptions,
};
pub use optim::{AdamW, AdamWOptions, SGD, SaveOptions, without_gradient};
pub use plumbing::mode::{no_grad, without_adapters};
pub use plumbing::shortcut::gradients;
pub use poly_norm::{PolyNorm, poly_norm};
pub use pretrained::{LoraConfig, Pretrained};
pub use random::{RandomKey, set_seed};
pub use rnn::{GRU, LSTM, gru, lstm};
