//! Parallel loops on rayon's threads.
//!
//! All of them go through one function that takes a trait object, because rayon's generic code would
//! otherwise be compiled again for every kernel and dtype.

use std::ops::Range;
use std::sync::Mutex;

use candle_core::Result;
use rayon::prelude::*;

use crate::backend::lock;
use crate::backend::task_local::waiting;

/// Waking another thread costs about as much as this many elements.
pub(super) const ELEMENTS_PER_TASK: usize = 1 << 16;

/// How many consecutive tasks a thread takes at once.
#[derive(Clone, Copy)]
pub(crate) enum Grain {
    /// All of them, on the calling thread.
    Serial,
    /// One, for tasks that are long or uneven.
    Single,
    AtLeast(usize),
}

/// Calls `run` on each task in `0..tasks`.
pub(crate) fn parallel_for(tasks: usize, grain: Grain, run: &(dyn Fn(usize) + Sync)) {
    let (least, most) = match grain {
        Grain::Serial => return (0..tasks).for_each(run),
        Grain::Single => (1, 1),
        Grain::AtLeast(least) => (least, usize::MAX),
    };
    let tasks = (0..tasks).into_par_iter();
    waiting(|| tasks.with_min_len(least).with_max_len(most).for_each(run));
}

/// [`parallel_for`], which returns each task's result, in their order.
pub(crate) fn parallel_map<R: Send>(
    tasks: usize,
    grain: Grain,
    run: &(dyn Fn(usize) -> R + Sync),
) -> Vec<R> {
    let results: Vec<Mutex<Option<R>>> = (0..tasks).map(|_| Mutex::new(None)).collect();
    parallel_for(tasks, grain, &|task| {
        *lock(&results[task]) = Some(run(task))
    });
    results
        .iter()
        .filter_map(|result| lock(result).take())
        .collect()
}

/// Hands each of the `items` to `run`, on several threads if there is more than one.
pub(crate) fn parallel_consume<T: Send>(
    items: impl Iterator<Item = T>,
    run: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let items: Vec<_> = items.map(|item| Mutex::new(Some(item))).collect();
    let grain = if items.len() > 1 {
        Grain::AtLeast(1)
    } else {
        Grain::Serial
    };
    let run = |task: usize| lock(&items[task]).take().map_or(Ok(()), &run);
    parallel_map(items.len(), grain, &run).into_iter().collect()
}

/// Calls `run` on ranges that cover `0..items`, on several threads if the items are worth it.
pub(crate) fn for_ranges(items: usize, item_elements: usize, run: &(dyn Fn(Range<usize>) + Sync)) {
    if items * item_elements < 2 * ELEMENTS_PER_TASK {
        return run(0..items);
    }
    let step = ELEMENTS_PER_TASK.div_ceil(item_elements);
    parallel_for(items.div_ceil(step), Grain::AtLeast(1), &|task| {
        run(task * step..items.min((task + 1) * step))
    });
}

/// [`for_ranges`], which returns one of the errors if there is any.
#[cfg(patched)]
pub(crate) fn try_for_ranges(
    items: usize,
    item_elements: usize,
    run: &(dyn Fn(Range<usize>) -> Result<()> + Sync),
) -> Result<()> {
    let failure = std::sync::OnceLock::new();
    for_ranges(items, item_elements, &|range| {
        if let Err(error) = run(range) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
