//! A tensor seen as rows of adjacent elements, without a copy.

use candle_core::{Layout, Tensor};

#[derive(Clone, Copy)]
pub(crate) struct RowShape {
    pub rows: usize,
    pub width: usize,
}

impl RowShape {
    /// The last `axes` axes form a row.
    pub fn of(tensor: &Tensor, axes: usize) -> Self {
        let (leading, trailing) = tensor.dims().split_at(tensor.rank() - axes);
        Self {
            rows: leading.iter().product(),
            width: trailing.iter().product(),
        }
    }
}

/// How many trailing axes an elementwise kernel should take as a row: those that are adjacent in
/// every tensor, except in tensors whose runs are so short that a copy is faster.
pub(crate) fn adjacent_axes(tensors: &[Option<&Tensor>]) -> usize {
    const SHORTEST_RUN: usize = 16;
    let of = |tensor: &&Tensor| {
        let (mut axes, mut run) = (0, 1);
        for (&size, &stride) in tensor.dims().iter().zip(tensor.stride()).rev() {
            if size != 1 && stride != run {
                break;
            }
            (axes, run) = (axes + 1, run * size);
        }
        if run < SHORTEST_RUN {
            tensor.rank()
        } else {
            axes
        }
    };
    tensors.iter().flatten().map(of).min().unwrap_or(0)
}

/// The shape of `per_row` statistics for each row of `x`.
pub(crate) fn stats_dims(x: &Tensor, axes: usize, per_row: usize) -> Vec<usize> {
    [&x.dims()[..x.rank() - axes], &[per_row]].concat()
}

/// Where rows start. Three strided axes cover a slice of a packed tensor, a broadcast gradient
/// and transposed attention heads.
#[derive(Clone, Copy)]
pub(crate) struct RowLayout {
    pub offset: usize,
    /// Outermost first.
    pub strides: [usize; 3],
    /// The sizes of the two inner axes. Both are 1 when one stride is enough.
    pub sizes: [u32; 2],
}

impl RowLayout {
    /// `None` when the rows cannot be described, and need a copy.
    pub fn of(layout: &Layout, axes: usize) -> Option<Self> {
        let split = layout.dims().len() - axes;
        if layout.is_contiguous() {
            return Some(Self {
                offset: layout.start_offset(),
                strides: [layout.dims()[split..].iter().product(), 0, 0],
                sizes: [1, 1],
            });
        }
        let merged = |range: std::ops::Range<usize>| {
            merge_axes(&layout.dims()[range.clone()], &layout.stride()[range])
        };
        if !matches!(merged(split..split + axes)[..], [] | [(_, 1)]) {
            return None;
        }
        Self::over(layout.start_offset(), &merged(0..split))
    }

    /// Describes the rows from the merged axes that index them.
    pub fn over(offset: usize, leading: &[(usize, usize)]) -> Option<Self> {
        if leading.len() > 1 {
            // The GPU splits a row number with 32-bit division.
            u32::try_from(leading.iter().map(|axis| axis.0).product::<usize>()).ok()?;
        }
        let (strides, sizes) = match *leading {
            [] => ([0; 3], [1, 1]),
            [(_, outer)] => ([outer, 0, 0], [1, 1]),
            [(_, outer), (size, inner)] => ([outer, 0, inner], [1, size]),
            [(_, outer), middle, inner] => ([outer, middle.1, inner.1], [middle.0, inner.0]),
            _ => return None,
        };
        Some(Self {
            offset,
            strides,
            sizes: sizes.map(|size| size as u32),
        })
    }

    #[inline(always)]
    pub fn start(&self, row: usize) -> usize {
        let [middle, inner] = self.sizes.map(|size| size as usize);
        if inner == 1 {
            return self.offset + row * self.strides[0];
        }
        let outer = row / inner;
        self.offset
            + outer / middle * self.strides[0]
            + outer % middle * self.strides[1]
            + row % inner * self.strides[2]
    }
}

/// The fewest `(size, stride)` axes that visit the same elements in the same order.
pub(crate) fn merge_axes(dims: &[usize], strides: &[usize]) -> Vec<(usize, usize)> {
    let mut axes: Vec<(usize, usize)> = Vec::new();
    for (&size, &stride) in dims.iter().zip(strides).filter(|(size, _)| **size != 1) {
        match axes.last_mut() {
            Some(outer) if outer.1 == size * stride => *outer = (outer.0 * size, stride),
            _ => axes.push((size, stride)),
        }
    }
    axes
}
