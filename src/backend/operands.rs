//! Keeps a kernel's inputs alive and locked for reading while it runs.

use std::cell::RefCell;

use candle_core::{Context, Result, Storage, StorageRef, Tensor};

use super::rows::RowLayout;

#[derive(Default)]
pub(crate) struct Operands {
    held: RefCell<Vec<Held>>,
}

/// The lock is declared first, so it is released before its tensor is dropped.
struct Held {
    storage: StorageRef<'static>,
    _tensor: Tensor,
}

impl Operands {
    /// The storage of `tensor`, of any dtype, as rows of its last `axes` axes.
    pub(super) fn read(&self, tensor: &Tensor, axes: usize) -> Result<(&Storage, RowLayout)> {
        let (tensor, layout) = match RowLayout::of(tensor.layout(), axes) {
            Some(layout) => (tensor.clone(), layout),
            None => {
                let copy = tensor.detach().force_contiguous()?;
                let layout = RowLayout::of(copy.layout(), axes).context("a copy has no rows")?;
                (copy, layout)
            }
        };
        Ok((self.hold(tensor), layout))
    }

    /// The storage of `tensor`, as it is.
    pub(super) fn hold(&self, tensor: Tensor) -> &Storage {
        let lock = tensor.storage_and_layout().0;
        // SAFETY: the lock lives behind the tensor's `Arc`, so it does not move with the tensor,
        // and `Held` keeps the tensor for as long as the guard.
        let storage = unsafe { std::mem::transmute::<StorageRef<'_>, StorageRef<'static>>(lock) };
        let locked: *const Storage = &*storage;
        self.held.borrow_mut().push(Held {
            storage,
            _tensor: tensor,
        });
        // SAFETY: nothing leaves `held` before `self` is dropped.
        unsafe { &*locked }
    }

    #[cfg(feature = "cuda")]
    pub(super) fn count(&self) -> usize {
        self.held.borrow().len()
    }

    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(super) fn for_each(&self, visit: impl Fn(&Storage)) {
        self.held
            .borrow()
            .iter()
            .for_each(|held| visit(&held.storage));
    }
}
