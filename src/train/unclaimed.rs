//! Adapters that a [`Pretrained`](crate::Pretrained) has made variables of, and no layer has taken yet.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use candle_core::{Result, Tensor, TensorId};

use crate::backend::check::fail;
use crate::backend::lock;

/// Each with its layer's name. An optimizer knows its variables by nothing else.
static UNCLAIMED: LazyLock<Mutex<HashMap<TensorId, String>>> = LazyLock::new(Mutex::default);

pub(crate) fn add(variable: &Tensor, layer: &str) {
    lock(&UNCLAIMED).insert(variable.id(), layer.into());
}

pub(crate) fn claim(variable: &Tensor) {
    lock(&UNCLAIMED).remove(&variable.id());
}

/// Fails if any of the `variables` is such an adapter's.
pub(crate) fn check<'a>(
    operator: &str,
    variables: impl IntoIterator<Item = &'a Tensor>,
) -> Result<()> {
    let unclaimed = lock(&UNCLAIMED);
    let layers = variables.into_iter().filter_map(|v| unclaimed.get(&v.id()));
    let Some(layer) = layers.min() else {
        return Ok(());
    };
    let expected = "be taken by a layer that this crate's `linear*` builds";
    fail(
        operator,
        "each adapter",
        expected,
        format!("one for {layer} that is not"),
    )
}
