//! A JSON object whose fields must all be taken, so that none is overlooked.

use anyhow::{Context, Result, anyhow, bail, ensure};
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

    /// Takes a field that may only have its `neutral` value.
    pub fn expect<T>(&mut self, name: &str, neutral: T) -> Result<()>
    where
        T: DeserializeOwned + PartialEq + Into<Value>,
    {
        match self.take::<T>(name)? {
            Some(value) if value != neutral => {
                let [value, neutral] = [value, neutral].map(Into::<Value>::into);
                bail!("`{name}` is {value}, and only {neutral} is supported")
            }
            _ => Ok(()),
        }
    }

    pub fn finish(mut self, ignored: &[String]) -> Result<()> {
        (self.0).retain(|name, value| !value.is_null() && !ignored.contains(name));
        let names: Vec<_> = self.0.keys().map(|name| format!("`{name}`")).collect();
        ensure!(
            names.is_empty(),
            "unsupported field {}; if it does not change the model, pass it to --ignore-field",
            names.join(", ")
        );
        Ok(())
    }
}
