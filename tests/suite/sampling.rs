//! Runs for compute-sanitizer: on the GPU alone, one test at a time, with a sample of its cases.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::LazyLock;

const SETTING: &str = "CANDLE_FUSED_TEST_SMALL";

/// The choice of a full run, of a small one, or of a tiny one.
pub fn by_size<T: Copy>(choices: [T; 3]) -> T {
    static LEVEL: LazyLock<usize> = LazyLock::new(|| match std::env::var(SETTING).as_deref() {
        Err(_) => 0,
        Ok("1") => 1,
        Ok("2") => 2,
        Ok(other) => panic!("{SETTING} must be 1 or 2, got {other}"),
    });
    choices[*LEVEL]
}

/// Tiny runs too.
pub fn is_small() -> bool {
    by_size([false, true, true])
}

pub fn is_tiny() -> bool {
    by_size([false, false, true])
}

/// One of `count` numbers, which depends on `case` and on the test that asks.
pub fn pick(case: impl Hash, count: usize) -> usize {
    let thread = std::thread::current();
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    hasher.hash_one((thread.name(), case)) as usize % count
}

/// The first case on a test's own thread is always taken, so that no test is empty.
pub fn is_left_out(case: impl Hash) -> bool {
    thread_local!(static IS_FIRST: Cell<bool> = Cell::new(rayon::current_thread_index().is_none()));
    !IS_FIRST.take() && pick(case, by_size([1, 6, 18])) > 0
}

/// All of `cases`, but in a tiny run one in `share`, and at least one.
pub fn thinned<T>(cases: impl IntoIterator<Item = T>, share: usize) -> impl Iterator<Item = T> {
    let (cases, share): (Vec<T>, _) = (cases.into_iter().collect(), by_size([1, 1, share]));
    let first = pick((), cases.len().clamp(1, share));
    cases.into_iter().skip(first).step_by(share)
}
