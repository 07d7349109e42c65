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

mod api;
mod autograd;
mod backend;
#[cfg(patched)]
mod engine;
mod kernels;
mod nn;
mod train;

pub use api::{
    activation, attention, backward, cpu_flash_attention, forward, gemm, loss, moe, ops,
    rotary_emb, varlen_attention,
};
pub use nn::{
    batch_norm, conv, decoder, embedding, group_norm, kv_cache, layer_norm, linear, poly_norm, rnn,
    sublayer,
};
pub use train::optim;

pub use activation::{Activation, PReLU, prelu};
pub use autograd::autocast::{Fp8Options, fp8_autocast};
pub use autograd::leaf_grads::gradients;
pub use autograd::mode::{no_grad, without_adapters};
#[doc(hidden)]
pub use backend::collectives;
pub use backend::fp8::Fp8Format;
pub use backend::index_error::check_indices;
pub use backend::memory::{
    DriverMemory, driver_memory, peak_memory, reset_peak_memory, retain_freed_memory,
};
pub use backend::rng::{RandomKey, set_seed};
pub use batch_norm::{BatchNorm, batch_norm, batch_norm_no_running_stats};
#[doc(no_inline)]
pub use candle_nn::*;
pub use conv::{
    Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, conv_transpose1d, conv_transpose1d_no_bias,
    conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use embedding::{Embedding, embedding, embedding_with};
pub use gemm::GroupedGemmOptions;
pub use group_norm::{GroupNorm, group_norm};
pub use kernels::fp8::weights::reuse_fp8_weights;
pub use kernels::linear::Lora;
pub use layer_norm::{
    LayerNorm, RmsNorm, layer_norm, layer_norm_no_affine, layer_norm_no_bias, layer_norm_over,
    rms_norm, rms_norm_with,
};
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use loss::CrossEntropyOptions;
pub use moe::{Moe, MoeConfig, moe};
pub use ops::{
    AttentionOptions, BatchNormOptions, ConvOptions, Dropout, EmbeddingOptions, GeluOptions,
    GroupNormOptions, GroupedLinearOptions, LayerNormOptions, PoolOptions, ResizeOptions,
    RmsNormOptions, SoftmaxOptions,
};
pub use optim::{AdamW, AdamWOptions, Muon, SGD, SaveOptions, without_gradient};
pub use poly_norm::{PolyNorm, poly_norm};
pub use rnn::{GRU, LSTM, gru, lstm};
pub use train::checkpoint::{Checkpointed, CheckpointedT, checkpoint, checkpoint_many};
pub use train::gradient_check::{GradientCheck, check_gradients};
pub use train::pass_graph::{GraphInputs, PassGraph, Passes};
pub use train::pretrained::{LoraConfig, Nf4Options, Pretrained};
pub use train::world::World;

/// The manual's Rust snippets are doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/attention.md")]
    mod attention {}
    #[doc = include_str!("../docs/convolutions.md")]
    mod convolutions {}
    #[doc = include_str!("../docs/data-parallel.md")]
    mod data_parallel {}
    #[doc = include_str!("../docs/decoder.md")]
    mod decoder {}
    #[doc = include_str!("../docs/drop-in.md")]
    mod drop_in {}
    #[doc = include_str!("../docs/experts.md")]
    mod experts {}
    #[doc = include_str!("../docs/fp8.md")]
    mod fp8 {}
    #[doc = include_str!("../docs/getting-started.md")]
    mod getting_started {}
    #[doc = include_str!("../docs/memory.md")]
    mod memory {}
    #[doc = include_str!("../docs/models.md")]
    mod models {}
    #[doc = include_str!("../docs/operators.md")]
    mod operators {}
    #[doc = include_str!("../docs/optimizers.md")]
    mod optimizers {}
    #[doc = include_str!("../docs/pretrained.md")]
    mod pretrained {}
    #[doc = include_str!("../docs/sublayers.md")]
    mod sublayers {}
    #[doc = include_str!("../docs/training.md")]
    mod training {}
}
