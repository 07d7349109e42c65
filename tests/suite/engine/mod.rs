//! `Tensor`'s own methods and `backward()`, under `cargo fused`. Run with scripts/with-patch.

mod cuts;
mod graph;
mod reductions;
mod rules;
mod strided;
