//! A JSON object whose fields are taken by type, with errors that name them.

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub struct Fields(pub Map<String, Value>);

impl Fields {
    /// `null` counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| anyhow!("`{name}`: {error}"))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?
            .with_context(|| format!("`{name}` is missing"))
    }
}
