//! What surrounds a model in training: optimizers, pretrained weights and activation checkpointing.

pub(crate) mod checkpoint;
pub(crate) mod gradient_check;
pub mod optim;
pub(crate) mod pretrained;
mod safetensors_io;
mod unclaimed;
