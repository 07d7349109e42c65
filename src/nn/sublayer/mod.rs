//! The halves of a decoder layer, each with its norm and its residual, and
//! each one node of the graph. A [`Stack`] makes any number of them one node.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use candle_fused::sublayer::{self, GatedMlpConfig, SelfAttentionConfig, Sequences, Stack};
//! use candle_fused::{VarBuilder, VarMap};
//!
//! let (variables, device) = (VarMap::new(), Device::Cpu);
//! let vb = VarBuilder::from_varmap(&variables, DType::F32, &device);
//! let mut layers = Stack::new();
//! for index in 0..2 {
//!     let vb = vb.pp("model.layers").pp(index);
//!     let config = SelfAttentionConfig::new(32, 4, 2, 1e-5);
//!     layers.push_attention(sublayer::self_attention(config, vb.clone())?);
//!     layers.push_mlp(sublayer::gated_mlp(GatedMlpConfig::new(32, 64, 1e-5), vb)?);
//! }
//! let speeds = Tensor::new(&[[1f32, 0.1, 0.01, 0.001]], &device)?;
//! let angles = Tensor::arange(0f32, 5., &device)?.unsqueeze(1)?.matmul(&speeds)?;
//! let sequences = Sequences::new(angles.cos()?, angles.sin()?);
//!
//! let y = layers.forward(&Tensor::randn(0f32, 1., (3, 5, 32), &device)?, &sequences)?;
//! let gradients = candle_fused::gradients(&y.sqr()?.mean_all()?)?;
//! assert!(candle_fused::without_gradient(&variables, &gradients).is_empty());
//! # Ok::<(), candle_core::Error>(())
//! ```

mod attention;
mod balance;
mod chunks;
mod kind;
mod mlp;
mod moe;
mod node;
mod packed;
mod passes;
mod projection;
mod sequences;
mod stack;
mod visits;

pub use attention::{SelfAttention, SelfAttentionConfig, self_attention};
pub use mlp::{GatedMlp, GatedMlpConfig, gated_mlp};
pub use moe::MixtureOfExperts;
pub use sequences::Sequences;
pub use stack::Stack;
