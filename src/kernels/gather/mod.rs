//! `gather` and the sum of a `scatter_add`, as `index_select` and its gradient on flattened tensors.
//! So the sums are deterministic, and taken in f32.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

use crate::kernels::index_select::{checked_ids, index_select, index_select_backward};

/// Flat indices are u32, whose largest value selects nothing.
pub(crate) const MOST_ELEMENTS: usize = u32::MAX as usize - 1;

/// The indices are `[outer, picks, inner]`, and the tensor `[outer, size, inner]`. Mirrors `Extents`
/// in cuda/gather/gather.cu.
#[repr(C)]
struct Extents {
    outer: u32,
    picks: u32,
    size: u32,
    inner: u32,
}

/// `ids` has the shape of `x`, but along `axis`.
fn flat_ids(name: &'static str, x: &Tensor, ids: &Tensor, axis: usize) -> Result<Tensor> {
    let product = |dims: &[usize]| dims.iter().product::<usize>() as u32;
    let extents = Extents {
        outer: product(&x.dims()[..axis]),
        picks: ids.dims()[axis] as u32,
        size: x.dims()[axis] as u32,
        inner: product(&x.dims()[axis + 1..]),
    };
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() {
        return cuda::flat_ids(name, ids, &extents);
    }
    let Extents {
        picks, size, inner, ..
    } = extents;
    let flatten = |(index, position): (usize, u32)| match u32::try_from(index) {
        Ok(index) if index < size => {
            (position / inner / picks * size + index) * inner + position % inner
        }
        _ => u32::MAX,
    };
    let indices = checked_ids(name, ids, size as usize)?.into_iter();
    Tensor::from_iter(indices.zip(0..).map(flatten), x.device())
}

/// Outside the graph.
pub(crate) fn gather(x: &Tensor, ids: &Tensor, axis: usize) -> Result<Tensor> {
    let flat = flat_ids("gather", x, ids, axis)?;
    index_select(&x.detach().flatten_all()?, &flat, 0)?.reshape(ids.shape())
}

/// What `scatter_add` adds to `base`, outside the graph.
pub(crate) fn scattered(
    base: &Tensor,
    ids: &Tensor,
    source: &Tensor,
    axis: usize,
) -> Result<Tensor> {
    let (flat, source) = (
        flat_ids("scatter_add", base, ids, axis)?,
        source.detach().flatten_all()?,
    );
    // Only the table's shape is read.
    let table = source.narrow(0, 0, 1)?.broadcast_as(base.elem_count())?;
    index_select_backward(&source, &table, &flat, 0)?.reshape(base.shape())
}
