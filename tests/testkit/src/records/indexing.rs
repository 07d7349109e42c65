//! index_select and embedding, with as many indices as there are slices to choose from.

use candle_core::{Device, Result, Tensor};
use candle_fused::{EmbeddingOptions, backward, ops};

use super::Argument::Activation;
use super::{LAST, Operator, SECOND, USUAL, dim, only};
use crate::reference::indexing as reference;

/// Some repeat, some are missing, and every seventh selects nothing.
fn ids<const AXIS: u8>(dims: &[usize], device: &Device) -> Result<Vec<Tensor>> {
    let size = dims[dim(AXIS, dims.len())];
    let id = |i: usize| {
        if i % 7 == 3 {
            u32::MAX
        } else {
            (i * i / 2 % size) as u32
        }
    };
    Ok(vec![Tensor::from_iter((0..size).map(id), device)?])
}

const fn index_select<const AXIS: u8>(name: &'static str) -> Operator {
    Operator {
        name,
        constants: ids::<AXIS>,
        axes: if AXIS == SECOND { 2 } else { 1 },
        apply: |a| {
            Ok(vec![ops::index_select(
                &a[0],
                &a[1],
                dim(AXIS, a[0].rank()),
            )?])
        },
        backward: |s, w| {
            let (x, ids) = (&s.arguments[0], &s.arguments[1]);
            only(
                w,
                backward::index_select(&s.dys[0], x, ids, dim(AXIS, x.rank())),
            )
        },
        reference: |given| reference::index_select(given, dim(AXIS, given.dims.len())),
        ..USUAL
    }
}

pub const EMBEDDING: Operator = Operator {
    name: "embedding",
    arguments: &[("weight", Activation)],
    constants: ids::<{ super::FIRST }>,
    axes: 2,
    apply: |a| Ok(vec![ops::embedding(&a[0], &a[1], EmbeddingOptions::new())?]),
    backward: |s, w| {
        let (weight, ids) = (&s.arguments[0], &s.arguments[1]);
        only(
            w,
            backward::embedding(&s.dys[0], weight, ids, EmbeddingOptions::new()),
        )
    },
    reference: |given| reference::index_select(given, 0),
    ..USUAL
};

pub const ALONG_SECOND: Operator = index_select::<SECOND>("index_select along axis 1");

pub const KERNELS: &[Operator] = &[EMBEDDING];

pub const VARIANTS: &[Operator] = &[
    ALONG_SECOND,
    index_select::<LAST>("index_select along the last axis"),
];
