//! Finds graphs that are older than an in-place update of a tensor that they read, as PyTorch's
//! version counters do.
//!
//! candle numbers its tensors in the order of their creation, which serves as the clock. So a forward
//! pass records nothing, and nodes of candle's own ops have a time too.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Result, Tensor, bail};

use super::mode::Mode;
use crate::backend::clock::{Time, created_at, now};
use crate::backend::in_place::storage_address;

/// When each storage was last updated, and by what. The patched candle-core keeps that with it.
#[cfg(patched)]
mod updates {
    use super::{Tensor, Time};
    use candle_core::seams::notes;

    pub fn get(tensor: &Tensor) -> (Time, &'static str) {
        *notes(tensor).update.lock()
    }

    pub fn set(tensor: &Tensor, update: (Time, &'static str)) {
        *notes(tensor).update.lock() = update;
    }
}

/// Otherwise it is kept by address. An entry outlives its storage, which does no harm: whatever gets
/// the address next is younger than the entry.
#[cfg(not(patched))]
mod updates {
    use std::collections::BTreeMap;
    use std::sync::Mutex;

    use super::{Tensor, Time, address};
    use crate::backend::lock;

    static UPDATES: Mutex<BTreeMap<usize, (Time, &str)>> = Mutex::new(BTreeMap::new());

    pub fn get(tensor: &Tensor) -> (Time, &'static str) {
        let address = address(tensor);
        lock(&UPDATES).get(&address).copied().unwrap_or_default()
    }

    pub fn set(tensor: &Tensor, update: (Time, &'static str)) {
        let address = address(tensor);
        lock(&UPDATES).insert(address, update);
    }
}

static LATEST_UPDATE: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn latest_update() -> Time {
    LATEST_UPDATE.load(Relaxed)
}

/// Notes that `writer` has changed `tensors` in place.
pub(crate) fn mark_updated<'a>(
    writer: &'static str,
    tensors: impl IntoIterator<Item = &'a Tensor>,
) {
    let time = now();
    for tensor in tensors {
        updates::set(tensor, (time, writer));
    }
    LATEST_UPDATE.fetch_max(time, Relaxed);
}

/// Runs a KV cache's `append`, whose writes leave earlier entries alone unless it says otherwise.
pub(crate) fn appending<R>(append: impl FnOnce() -> R) -> R {
    let mode = Mode {
        is_appending: true,
        ..Mode::current()
    };
    mode.run(append)
}

fn address(tensor: &Tensor) -> usize {
    storage_address(tensor).addr()
}

pub(crate) fn updated_at(tensor: &Tensor) -> Time {
    updates::get(tensor).0
}

/// Fails if `input` has been updated since `time`, when `operator` read it.
pub(crate) fn check_unchanged(operator: &str, input: &Tensor, time: Time) -> Result<()> {
    let (updated, writer) = updates::get(input);
    if updated > time {
        bail!(
            "{operator}: {writer} has changed a tensor of shape {:?} since the forward pass that \
             used it. Compute the loss again, and detach what you keep from an earlier step",
            input.dims()
        );
    }
    Ok(())
}

/// Fails if `node` is older than an update of one of its `inputs`, or if one of those was already
/// stale. `update_before` is the [`latest_update`] when the node was made.
pub(super) fn check_node(
    operator: &str,
    node: &Tensor,
    inputs: &[Tensor],
    update_before: Time,
) -> Result<()> {
    let time = created_at(node);
    for input in inputs {
        if time < latest_update() {
            check_unchanged(operator, input, time)?;
        }
        let is_old = input.track_op() && !input.is_variable() && created_at(input) < update_before;
        // This crate's own engine checks every node that it visits.
        if is_old && !cfg!(patched) {
            check_graph(operator, &input.sorted_nodes())?;
        }
    }
    Ok(())
}

/// Fails if any of the sorted `nodes` was computed from a variable that has been updated since.
pub(super) fn check_graph(operator: &str, nodes: &[&Tensor]) -> Result<()> {
    let latest = latest_update();
    let is_old = |node: &&Tensor| !node.is_variable() && created_at(node) < latest;
    let mut old: Vec<&Tensor> = nodes.iter().copied().filter(is_old).collect();
    if old.is_empty() {
        return Ok(());
    }
    let variables = nodes.iter().filter(|node| node.is_variable());
    let updates: HashMap<_, _> = variables.map(|v| (address(v), updated_at(v))).collect();
    // A view of a variable changes with it.
    old.retain(|node| !updates.contains_key(&address(node)));
    for update in updates.into_values().collect::<BTreeSet<_>>() {
        let mut seen = HashSet::new();
        for &node in old.iter().filter(|node| created_at(node) < update) {
            if seen.contains(&node.id()) {
                continue;
            }
            for source in node.sorted_nodes() {
                if seen.insert(source.id()) && source.is_variable() {
                    check_unchanged(operator, source, created_at(node))?;
                }
            }
        }
    }
    Ok(())
}
