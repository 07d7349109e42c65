//! One test binary, so that it is cheap to take to a GPU host.

mod attention;
mod bounded;
mod environment;
mod errors;
mod hard_inputs;
mod harness;
mod kv_cache;
mod layers;
mod memory;
mod operators;
mod records;
mod reference;
mod softmax_and_rope;
mod support;
