//! Thread-local state that does not leak into another rayon task.
//!
//! A rayon worker that waits for a parallel loop steals other tasks meanwhile. Those must not run under
//! its `no_grad`, or draw from its checkpoint's keys.

use std::cell::{Cell, RefCell};
use std::thread::LocalKey;

thread_local!(static OPEN_WAITS: Cell<usize> = const { Cell::new(0) });

/// Runs `work`, which may wait for rayon. Until it returns, every [`TaskLocal`] starts afresh.
pub(crate) fn waiting<R>(work: impl FnOnce() -> R) -> R {
    /// Also ends the wait in a panic.
    struct Wait;

    impl Drop for Wait {
        fn drop(&mut self) {
            mark_wait(false);
        }
    }

    mark_wait(true);
    let _wait = Wait;
    work()
}

/// Opens a wait, or ends the latest.
pub(crate) fn mark_wait(opens: bool) {
    let open = OPEN_WAITS.get();
    OPEN_WAITS.set(if opens { open + 1 } else { open - 1 });
}

/// A value for each of a thread's open waits. Whoever changes one must restore it.
pub(crate) struct TaskLocal<T: 'static>(pub &'static LocalKey<RefCell<Vec<T>>>);

macro_rules! task_local {
    ($(#[$doc:meta])* static $name:ident: $type:ty) => {
        $(#[$doc])*
        static $name: $crate::backend::task_local::TaskLocal<$type> = {
            use std::cell::RefCell;
            thread_local!(static VALUES: RefCell<Vec<$type>> = const { RefCell::new(Vec::new()) });
            $crate::backend::task_local::TaskLocal(&VALUES)
        };
    };
}
pub(crate) use task_local;

impl<T: Default> TaskLocal<T> {
    pub fn with<R>(&self, visit: impl FnOnce(&mut T) -> R) -> R {
        let depth = OPEN_WAITS.get();
        self.0.with_borrow_mut(|values| {
            if values.len() <= depth {
                values.resize_with(depth + 1, T::default);
            }
            visit(&mut values[depth])
        })
    }

    pub fn replace(&self, value: T) -> T {
        self.with(|current| std::mem::replace(current, value))
    }

    /// Holds `value` while `function` runs.
    pub fn scoped<R>(&self, value: T, function: impl FnOnce() -> R) -> R {
        /// Also restores the outer value in a panic.
        struct Outer<'a, T: Default + 'static>(&'a TaskLocal<T>, T);

        impl<T: Default> Drop for Outer<'_, T> {
            fn drop(&mut self) {
                self.0.replace(std::mem::take(&mut self.1));
            }
        }

        let _outer = Outer(self, self.replace(value));
        function()
    }
}
