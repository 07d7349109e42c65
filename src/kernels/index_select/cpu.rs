//! The CPU kernels.

use std::ops::Range;

use candle_core::{DType, IntDType, Result, Tensor};

use super::op::{FAN_IN, IndexSelectOp};
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{Element, ElementwiseKernel, Row, Simd, elementwise};
use crate::backend::index_error::IndexError;
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

/// Stands for the index type's maximum if that is out of range, and for an index to skip.
const NOTHING: usize = usize::MAX;

pub(crate) fn checked_ids(
    operator: &'static str,
    ids: &Tensor,
    limit: usize,
) -> Result<Vec<usize>> {
    fn read<I: IntDType + Into<i64>>(
        operator: &'static str,
        ids: &Tensor,
        limit: usize,
    ) -> Result<Vec<usize>> {
        let operands = Operands::default();
        let check = |(position, &id): (usize, &I)| match usize::try_from(id.into()) {
            Ok(index) if index < limit => Ok(index),
            _ if id == I::max_value() => Ok(NOTHING),
            _ => Err(IndexError {
                operator,
                argument: "ids",
                index: id.into(),
                position,
                allowed: 0..limit,
            }
            .into()),
        };
        operands
            .flat::<I>(ids)?
            .iter()
            .enumerate()
            .map(check)
            .collect()
    }
    match ids.dtype() {
        DType::U8 => read::<u8>(operator, ids, limit),
        DType::U32 => read::<u32>(operator, ids, limit),
        _ => read::<i64>(operator, ids, limit),
    }
}

pub(super) fn forward<T: Element>(select: &IndexSelectOp) -> Result<Output> {
    let operands = Operands::default();
    let kernel = Forward::<T> {
        ids: checked_ids(select.name, &select.ids, select.size())?,
        x: operands.rows(&select.x, select.axes())?,
        size: select.size(),
        y: Buffer::new(&select.result_dims())?,
    };
    let (rows, width) = (select.outer() * select.count(), select.width());
    elementwise(&kernel, RowShape { rows, width })?;
    // SAFETY: every piece has been written.
    Ok(unsafe { kernel.y.finish() })
}

struct Forward<'a, T> {
    ids: Vec<usize>,
    x: Rows<'a, T>,
    size: usize,
    y: Buffer<T>,
}

impl<T: Element> ElementwiseKernel for Forward<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, _: &mut [f32]) {
        let (outer, position) = (
            piece.index() / self.ids.len(),
            piece.index() % self.ids.len(),
        );
        let source = |position: usize| {
            let index = self.ids.get(position).filter(|&&index| index != NOTHING)?;
            Some(self.x.get(outer * self.size + index))
        };
        piece.copy_or_zero(source(position), source(position + 1), &self.y);
    }
}

/// Positions by index and then position, and where each index's begin: a counting sort.
fn sort(ids: &[usize], size: usize) -> (Vec<usize>, Vec<usize>) {
    let selected = || {
        ids.iter()
            .enumerate()
            .filter(|(_, index)| **index != NOTHING)
    };
    let mut starts = vec![0; size + 1];
    selected().for_each(|(_, &index)| starts[index] += 1);
    (0..size).for_each(|index| starts[index + 1] += starts[index]);
    let mut positions = vec![0; starts[size]];
    for (position, &index) in selected().rev() {
        starts[index] -= 1;
        positions[starts[index]] = position;
    }
    (positions, starts)
}

pub(super) fn backward<T: Element>(select: &IndexSelectOp, dy: &Tensor) -> Result<Output> {
    let mut ids = checked_ids(select.name, &select.ids, select.size())?;
    let padding = ids
        .iter_mut()
        .filter(|index| Some(**index) == select.options.padding_idx);
    padding.for_each(|index| *index = NOTHING);
    let (positions, starts) = sort(&ids, select.size());
    let (operands, outer, width) = (Operands::default(), select.outer(), select.width());
    let mut tree = Tree::<T> {
        dy: operands.rows(dy, select.axes())?,
        count: ids.len(),
        positions,
        width,
        levels: Vec::new(),
    };

    for (level, _) in select.levels().into_iter().enumerate() {
        let leaves = FAN_IN.pow(level as u32 + 1);
        let shares_index = |leaves: &[usize]| ids[leaves[0]] == ids[leaves[leaves.len() - 1]];
        let all = tree.positions.chunks_exact(leaves).enumerate();
        let nodes: Vec<usize> = all
            .filter(|(_, leaves)| shares_index(leaves))
            .map(|(node, _)| node)
            .collect();
        let rows = outer * nodes.len();
        let kernel = SumNodes {
            tree: &tree,
            nodes: &nodes,
            sums: Buffer::new(&[rows, width])?,
        };
        elementwise(&kernel, RowShape { rows, width })?;
        // SAFETY: every piece has been written.
        let sums = unsafe { kernel.sums.into_vec() };
        tree.levels.push(Level { nodes, sums });
    }

    let kernel = SumSelected {
        tree,
        starts,
        averages: select.options.scale_grad_by_freq,
        dx: Buffer::new(select.x.dims())?,
    };
    let rows = outer * select.size();
    elementwise(&kernel, RowShape { rows, width })?;
    // SAFETY: every piece has been written.
    Ok(unsafe { kernel.dx.finish() })
}

/// See [`FAN_IN`].
struct Tree<'a, T> {
    dy: Rows<'a, T>,
    count: usize,
    positions: Vec<usize>,
    width: usize,
    /// The levels above the leaves.
    levels: Vec<Level>,
}

struct Level {
    /// The nodes that were computed, in order.
    nodes: Vec<usize>,
    /// `[outer, nodes, width]`.
    sums: Vec<f32>,
}

impl<T: Element> Tree<'_, T> {
    /// The row of `dy` that is `term` of level 0.
    #[inline(always)]
    fn leaf(&self, outer: usize, term: usize) -> Option<&[T]> {
        Some(self.dy.get(outer * self.count + self.positions.get(term)?))
    }

    /// Adds a piece of each of a level's `terms` to `sums`.
    #[inline(always)]
    fn add<S: Simd>(
        &self,
        piece: Row<S>,
        outer: usize,
        level: usize,
        terms: Range<usize>,
        sums: &mut [f32],
    ) {
        if level == 0 {
            for row in terms.filter_map(|term| self.leaf(outer, term)) {
                add_row(piece, row, sums);
            }
            return;
        }
        let Level { nodes, sums: rows } = &self.levels[level - 1];
        let first = outer * nodes.len() + nodes.partition_point(|&node| node < terms.start);
        for row in first..first + terms.len() {
            add_row(piece, &rows[row * self.width..], sums);
        }
    }
}

#[inline(always)]
fn add_row<S: Simd, T: Element>(piece: Row<S>, row: &[T], sums: &mut [f32]) {
    let row = piece.columns_of(row);
    piece.for_each(
        #[inline(always)]
        |span| {
            span.prefetch_next(row);
            span.add_to(sums, span.load(row));
        },
    );
}

#[inline(always)]
fn store_scaled<S: Simd, T: Element>(piece: Row<S>, sums: &[f32], scale: f32, output: &Buffer<T>) {
    let target = piece.target(output);
    piece.for_each_onto(
        target,
        #[inline(always)]
        |span| span.store(target, span.load(sums) * scale),
    );
}

/// Computes the tree's next level.
struct SumNodes<'a, T> {
    tree: &'a Tree<'a, T>,
    nodes: &'a [usize],
    sums: Buffer<f32>,
}

impl<T: Element> ElementwiseKernel for SumNodes<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, sums: &mut [f32]) {
        let (outer, node) = (
            piece.index() / self.nodes.len(),
            self.nodes[piece.index() % self.nodes.len()],
        );
        sums.fill(0.0);
        self.tree.add(
            piece,
            outer,
            self.tree.levels.len(),
            node * FAN_IN..(node + 1) * FAN_IN,
            sums,
        );
        store_scaled(piece, sums, 1.0, &self.sums);
    }
}

struct SumSelected<'a, T> {
    tree: Tree<'a, T>,
    starts: Vec<usize>,
    averages: bool,
    dx: Buffer<T>,
}

impl<T: Element> ElementwiseKernel for SumSelected<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, sums: &mut [f32]) {
        let size = self.starts.len() - 1;
        let (outer, index) = (piece.index() / size, piece.index() % size);
        let mut terms = self.starts[index]..self.starts[index + 1];
        if terms.len() < 2 {
            let next = self
                .tree
                .leaf(outer, terms.end)
                .filter(|_| !terms.is_empty());
            let only = terms.next().and_then(|term| self.tree.leaf(outer, term));
            return piece.copy_or_zero(only, next, &self.dx);
        }
        let divisor = if self.averages { terms.len() } else { 1 };
        sums.fill(0.0);
        for level in 0.. {
            let above = terms.start.div_ceil(FAN_IN)..terms.end / FAN_IN;
            if level == self.tree.levels.len() || above.is_empty() {
                self.tree.add(piece, outer, level, terms, sums);
                break;
            }
            for edge in [
                terms.start..above.start * FAN_IN,
                above.end * FAN_IN..terms.end,
            ] {
                self.tree.add(piece, outer, level, edge, sums);
            }
            terms = above;
        }
        store_scaled(piece, sums, (divisor as f32).recip(), &self.dx);
    }
}
