//! What the tests and the benchmarks share.

pub mod bounded;
pub mod measurement;
pub mod memory;
pub mod models;
pub mod records;
pub mod reference;
pub mod seed;
pub mod stand_in;
pub mod timer;
