//! Layers: the operators with their parameters.

pub(crate) mod activation;
pub mod batch_norm;
pub(crate) mod builder;
pub mod conv;
pub mod decoder;
pub(crate) mod dropout;
pub mod embedding;
pub mod group_norm;
pub mod kv_cache;
pub mod layer_norm;
pub mod linear;
pub(crate) mod moe;
pub mod poly_norm;
pub(crate) mod prelu;
pub mod rnn;
pub mod sublayer;
