//! Write access to several tensors at once, for updates in place.

use std::cell::Cell;

use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, Result, Storage, Tensor, bail};

/// What candle calls these updates.
pub(crate) const NAME: &str = "candle-fused's in-place update";

/// A tensor's storage, locked for writing.
pub(crate) enum Writable<'a> {
    Cpu(&'a mut CpuStorage, &'a Layout),
    #[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code))]
    Cuda(&'a mut CudaStorage, &'a Layout),
}

/// Runs `update` with all of `tensors` writable, in their order. It must not read them otherwise.
pub(crate) fn update_in_place(
    operator: &'static str,
    tensors: &[&Tensor],
    update: impl for<'a> FnOnce(Vec<Writable<'a>>) -> Result<()>,
) -> Result<()> {
    check_apart(operator, tensors)?;
    lock_next(tensors, Vec::new(), Box::new(update))
}

pub(crate) fn check_apart(operator: &'static str, tensors: &[&Tensor]) -> Result<()> {
    let mut addresses: Vec<_> = tensors
        .iter()
        .map(|tensor| storage_address(tensor))
        .collect();
    addresses.sort_unstable();
    // Locking one storage twice would never return.
    if addresses.windows(2).any(|pair| pair[0] == pair[1]) {
        bail!("{operator}: tensors that are updated in place must not share storage");
    }
    Ok(())
}

/// For contiguous `outputs` that are locked one at a time, while `inputs` are read.
pub(crate) fn check_outputs<'a>(
    operator: &'static str,
    outputs: impl Iterator<Item = &'a Tensor>,
    mut inputs: impl Iterator<Item = &'a Tensor>,
) -> Result<()> {
    let span = |t: &Tensor| {
        (
            storage_address(t),
            t.layout().start_offset(),
            t.elem_count(),
        )
    };
    let mut spans: Vec<_> = outputs.map(span).collect();
    spans.sort_unstable();
    let is_written = |input| {
        spans
            .binary_search_by_key(&storage_address(input), |span| span.0)
            .is_ok()
    };
    if !spans.is_empty() && inputs.any(is_written) {
        bail!("{operator}: an output must not share storage with an input");
    }
    spans.retain(|span| span.2 > 0);
    if spans
        .windows(2)
        .any(|pair| pair[0].0 == pair[1].0 && pair[0].1 + pair[0].2 > pair[1].1)
    {
        bail!("{operator}: outputs must not overlap");
    }
    Ok(())
}

pub(crate) fn storage_address(tensor: &Tensor) -> *const Storage {
    // The patched candle-core reports a write while it still holds the lock.
    #[cfg(patched)]
    return candle_core::seams::storage_address(tensor);
    #[cfg(not(patched))]
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0)
}

type Update<'u> = Box<dyn for<'a> FnOnce(Vec<Writable<'a>>) -> Result<()> + 'u>;

/// candle lends one storage per in-place op, so the ops nest.
fn lock_next<'a>(tensors: &[&Tensor], held: Vec<Writable<'a>>, update: Update) -> Result<()> {
    match tensors.split_first() {
        None => update(held),
        Some((next, rest)) => next.inplace_op1(&Lock {
            rest,
            state: Cell::new(Some((held, update))),
        }),
    }
}

struct Lock<'a, 'u> {
    rest: &'a [&'a Tensor],
    state: Cell<Option<(Vec<Writable<'a>>, Update<'u>)>>,
}

impl Lock<'_, '_> {
    fn proceed(&self, locked: Writable) -> Result<()> {
        let Some((mut held, update)) = self.state.take() else {
            bail!("an in-place update ran twice")
        };
        held.push(locked);
        lock_next(self.rest, held, update)
    }
}

impl InplaceOp1 for Lock<'_, '_> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.proceed(Writable::Cpu(storage, layout))
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        self.proceed(Writable::Cuda(storage, layout))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::test_devices;

    #[test]
    fn several_tensors_are_writable_at_once() -> Result<()> {
        for device in test_devices() {
            let a = Tensor::new(&[1f32, 2.0], &device)?;
            let b = Tensor::new(&[3f32, 4.0], &device)?;
            update_in_place("test", &[&a, &b.narrow(0, 1, 1)?], |mut held| {
                let layout = match &mut held[..] {
                    [Writable::Cpu(a, _), Writable::Cpu(b, layout)] => {
                        std::mem::swap(*a, *b);
                        layout
                    }
                    [Writable::Cuda(a, _), Writable::Cuda(b, layout)] => {
                        std::mem::swap(*a, *b);
                        layout
                    }
                    _ => panic!("expected two tensors on one device"),
                };
                assert_eq!(layout.start_offset(), 1);
                Ok(())
            })?;
            assert_eq!(a.to_vec1::<f32>()?, [3.0, 4.0]);
            assert_eq!(b.to_vec1::<f32>()?, [1.0, 2.0]);
        }
        Ok(())
    }

    #[test]
    fn views_of_one_storage_are_an_error() -> Result<()> {
        for device in test_devices() {
            let whole = Tensor::new(&[1f32, 2.0], &device)?;
            let halves = whole.chunk(2, 0)?;
            let error = update_in_place("test", &[&halves[0], &halves[1]], |_| Ok(())).unwrap_err();
            assert!(error.to_string().contains("must not share storage"));
        }
        Ok(())
    }
}
