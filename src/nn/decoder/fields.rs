//! A JSON object whose fields must all be taken, so that none is overlooked.

use candle_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub(super) type Object = Map<String, Value>;

/// What is wrong with a configuration is no fault of the program's, so it has no backtrace.
macro_rules! invalid {
    ($($message:tt)+) => {
        Err(candle_core::Error::Msg(format!($($message)+)))
    };
}
pub(super) use invalid;

pub(super) struct Fields<'a> {
    pub left: Object,
    /// Fields that may be left over.
    ignored: &'a [&'a str],
}

impl<'a> Fields<'a> {
    pub fn new(left: Object, ignored: &'a [&'a str]) -> Self {
        Self { left, ignored }
    }

    /// `null` counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.left.remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| Error::Msg(format!("`{name}`: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.map_or_else(|| missing(name), Ok)
    }

    /// A whole number from 1 on.
    pub fn size(&mut self, name: &str) -> Result<usize> {
        self.require(name).map(std::num::NonZeroUsize::get)
    }

    pub fn positive(&mut self, name: &str) -> Result<Option<f64>> {
        match self.take(name)? {
            Some(value) if value <= 0.0 => invalid!("`{name}` must be positive, not {value}"),
            value => Ok(value),
        }
    }

    pub fn require_positive(&mut self, name: &str) -> Result<f64> {
        self.positive(name)?.map_or_else(|| missing(name), Ok)
    }

    pub fn is_set(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    /// A list with an entry for each of so many `layers`.
    pub fn per_layer<T: DeserializeOwned>(
        &mut self,
        name: &str,
        layers: usize,
    ) -> Result<Option<Vec<T>>> {
        match self.take::<Vec<T>>(name)? {
            Some(list) if list.len() != layers => {
                invalid!("`{name}` has {} of {layers} layers", list.len())
            }
            list => Ok(list),
        }
    }

    /// Takes a field that may only have its `neutral` value.
    pub fn expect<T: DeserializeOwned + PartialEq + Into<Value>>(
        &mut self,
        name: &str,
        neutral: T,
    ) -> Result<()> {
        match self.take::<T>(name)? {
            Some(value) if value != neutral => {
                let [value, neutral] = [value, neutral].map(Into::<Value>::into);
                invalid!("`{name}` is {value}, and only {neutral} is supported")
            }
            _ => Ok(()),
        }
    }

    /// Takes fields that change neither the loss nor its gradients.
    pub fn skip(&mut self, names: &[&str]) {
        self.left.retain(|name, _| !names.contains(&&**name));
    }

    /// Reads all of `object`, which was the field `name`.
    pub fn within<T>(
        &self,
        name: &str,
        object: Object,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut inner = Self::new(object, self.ignored);
        let result = read(&mut inner).and_then(|result| inner.finish().map(|()| result));
        result.map_err(|error| Error::Msg(format!("`{name}`: {error}")))
    }

    pub fn finish(mut self) -> Result<()> {
        self.skip(self.ignored);
        let left = self.left.iter().filter(|(_, value)| !value.is_null());
        match Vec::from_iter(left.map(|(name, _)| format!("`{name}`"))).join(", ") {
            names if names.is_empty() => Ok(()),
            names => invalid!("unsupported field {names}"),
        }
    }
}

pub(super) fn missing<T>(name: &str) -> Result<T> {
    invalid!("`{name}` is missing")
}
