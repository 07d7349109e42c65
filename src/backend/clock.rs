//! A logical clock: candle numbers its tensors in the order of their creation.

use std::hash::{Hash as _, Hasher};

use candle_core::Tensor;

use super::output::Output;

pub(crate) type Time = usize;

pub(crate) fn created_at(tensor: &Tensor) -> Time {
    /// A `TensorId` shows its number only to a hasher.
    struct Number(usize);

    impl Hasher for Number {
        fn write_usize(&mut self, number: usize) {
            self.0 = number;
        }

        fn write(&mut self, _: &[u8]) {}

        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }

    let mut number = Number(0);
    tensor.id().hash(&mut number);
    number.0
}

pub(crate) fn now() -> Time {
    created_at(&Output::from_vec(Vec::<u8>::new(), &[0]).into_tensor())
}
