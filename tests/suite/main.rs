//! One test binary, so that it is cheap to take to a GPU host.

mod activations;
mod attention;
mod calls;
mod candle_nn_items;
mod channel_norms;
mod checkpoint;
mod conv;
mod data_parallel;
mod decoder;
mod drop_in;
mod dropout;
mod elementwise_losses;
#[cfg(patched)]
mod engine;
mod environment;
mod errors;
mod fp8;
mod gemm;
mod gradient_check;
mod gradients;
mod grouped_poly_norm;
mod hard_inputs;
mod harness;
mod head_losses;
mod huge;
mod indexing;
mod kv_cache;
mod layers;
mod linear;
mod load;
mod losses;
mod memory;
mod modes;
mod moe;
mod non_finite;
mod operators;
mod optim;
mod pass_graph;
mod pool;
mod pretrained;
mod properties;
mod resume;
mod rope;
mod sampling;
mod sizes;
mod softmax;
mod stale;
#[cfg(feature = "cuda")]
mod streams;
mod sublayer;
mod support;
#[cfg(feature = "cuda")]
mod thread_exit;
mod whisper;
