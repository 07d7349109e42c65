//! Runs the program as a user does, on the small models in tests/data.

mod chat;
mod configuration;
#[cfg(feature = "hub")]
mod download;
mod families;
mod formats;
mod fp8;
#[cfg(unix)]
mod interruption;
mod memory;
#[cfg(unix)]
mod ranks;
mod records;
mod resuming;
mod saving;
mod support;
mod tokens;
mod training;
