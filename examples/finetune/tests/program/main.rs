//! Runs the program as a user does, on the small models in tests/data.

mod configuration;
mod data;
#[cfg(feature = "hub")]
mod download;
mod saving;
mod support;
mod training;
