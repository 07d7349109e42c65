//! What surrounds a model in training: optimizers, pretrained weights, activation checkpointing, CUDA
//! graphs and data parallelism.

pub(crate) mod checkpoint;
pub(crate) mod gradient_check;
pub mod optim;
pub(crate) mod pass_graph;
pub(crate) mod pretrained;
mod safetensors_io;
mod unclaimed;
pub(crate) mod world;
