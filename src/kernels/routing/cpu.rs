//! The CPU kernels.

use std::cmp::Reverse;

use candle_core::{Result, Tensor};

use super::{Choice, Terms};
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{
    Element, ElementwiseKernel, Lanes, Row, RowReduceKernel, Simd, elementwise, row_reduce,
};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

/// The fields of a `Routing`, and the routing weights.
pub(super) fn choose(choice: Choice) -> Result<([Output; 4], Output)> {
    let (operands, top_k) = (Operands::default(), choice.top_k);
    let (tokens, experts) = choice.probabilities.dims2()?;
    let (mut chosen, mut routing_weights, mut order) = (Vec::new(), Vec::new(), Vec::new());
    for row in operands
        .flat::<f32>(choice.probabilities)?
        .chunks_exact(experts)
    {
        // Probabilities are not negative, so their bits have their order, with NaN above all.
        order.clear();
        order.extend(
            row.iter()
                .zip(0u32..)
                .map(|(p, expert)| (Reverse(p.to_bits()), expert)),
        );
        order.select_nth_unstable(top_k - 1);
        order[..top_k].sort_unstable();
        chosen.extend(order[..top_k].iter().map(|(_, expert)| *expert));
        let best = &chosen[chosen.len() - top_k..];
        let total = choice.divisor(row, best);
        routing_weights.extend(best.iter().map(|&expert| row[expert as usize] / total));
    }

    let mut starts = vec![0u32; experts + 1];
    chosen
        .iter()
        .for_each(|&expert| starts[expert as usize + 1] += 1);
    (0..experts).for_each(|expert| starts[expert + 1] += starts[expert]);
    let (mut next, mut rows, mut row_tokens) = (starts.clone(), Vec::new(), vec![0; chosen.len()]);
    for (position, &expert) in chosen.iter().enumerate() {
        let row = &mut next[expert as usize];
        row_tokens[*row as usize] = (position / top_k) as u32;
        rows.push(*row);
        *row += 1;
    }
    let indices = [
        Output::from_vec(chosen, &[tokens, top_k]),
        Output::from_vec(rows, &[tokens, top_k]),
        Output::from_vec(row_tokens, &[tokens * top_k]),
        Output::from_vec(starts, &[experts + 1]),
    ];
    Ok((indices, Output::from_vec(routing_weights, &[tokens, top_k])))
}

impl Choice<'_> {
    fn divisor(self, row: &[f32], chosen: &[u32]) -> f32 {
        if self.normalises {
            chosen.iter().map(|&expert| row[expert as usize]).sum()
        } else {
            1.0
        }
    }
}

pub(super) fn choose_backward(
    choice: Choice,
    chosen: &Tensor,
    drouting_weights: &Tensor,
) -> Result<Output> {
    let (operands, (tokens, experts)) = (Operands::default(), choice.probabilities.dims2()?);
    let (chosen, drouting_weights) = (
        operands.rows::<u32>(chosen, 1)?,
        operands.rows::<f32>(drouting_weights, 1)?,
    );
    let probabilities = operands.rows::<f32>(choice.probabilities, 1)?;
    let mut gradient = vec![0f32; tokens * experts];
    for (token, to) in gradient.chunks_exact_mut(experts).enumerate() {
        let (row, chosen) = (probabilities.get(token), chosen.get(token));
        let (total, pairs) = (
            choice.divisor(row, chosen),
            chosen.iter().zip(drouting_weights.get(token)),
        );
        let weighed = pairs
            .clone()
            .map(|(&expert, drouting_weight)| row[expert as usize] / total * drouting_weight);
        let mean = if choice.normalises {
            weighed.sum()
        } else {
            0.0
        };
        pairs.for_each(|(&expert, drouting_weight)| {
            to[expert as usize] = (drouting_weight - mean) / total
        });
    }
    Ok(Output::from_vec(gradient, &[tokens, experts]))
}

pub(super) fn combine<T: Element>(
    rows: &Tensor,
    Terms {
        values,
        more,
        routing_weights,
        residual,
    }: Terms,
    dims: &[usize],
) -> Result<Output> {
    let operands = Operands::default();
    let kernel = Combine::<T> {
        rows: operands.rows(rows, 1)?,
        values: [
            Some(operands.rows(values, 1)?),
            operands.optional_rows(more, 1)?,
        ],
        routing_weights: operands.optional_rows(routing_weights, 1)?,
        residual: operands.optional_rows(residual, 1)?,
        y: Buffer::new(dims)?,
    };
    elementwise(
        &kernel,
        RowShape {
            rows: rows.dim(0)?,
            width: values.dim(1)?,
        },
    )?;
    // SAFETY: every piece has been written.
    Ok(unsafe { kernel.y.finish() })
}

struct Combine<'a, T> {
    rows: Rows<'a, u32>,
    values: [Option<Rows<'a, T>>; 2],
    routing_weights: Option<Rows<'a, f32>>,
    residual: Option<Rows<'a, T>>,
    y: Buffer<T>,
}

impl<T: Element> ElementwiseKernel for Combine<'_, T> {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, sums: &mut [f32]) {
        sums.fill(0.0);
        if let Some(residual) = self.residual.as_ref().map(|residual| piece.of(residual)) {
            piece.for_each(
                #[inline(always)]
                |span| span.keep(sums, span.load(residual)),
            );
        }
        for (choice, &row) in self.rows.get(piece.index()).iter().enumerate() {
            let routing_weight = self.routing_weights.map_or(1.0, |routing_weights| {
                routing_weights.get(piece.index())[choice]
            });
            for values in self.values.iter().flatten() {
                let values = piece.columns_of(values.get(row as usize));
                piece.for_each(
                    #[inline(always)]
                    |span| span.add_to(sums, span.load(values) * routing_weight),
                );
            }
        }
        let y = piece.target(&self.y);
        piece.for_each(
            #[inline(always)]
            |span| span.store(y, span.load(sums)),
        );
    }
}

pub(super) fn spread<T: Element>(
    rows: &Tensor,
    dy: &Tensor,
    values: &Tensor,
    routing_weights: &Tensor,
) -> Result<[Output; 2]> {
    let operands = Operands::default();
    let mut positions = vec![0; rows.elem_count()];
    for (position, &row) in operands.flat::<u32>(rows)?.iter().enumerate() {
        positions[row as usize] = position;
    }
    let kernel = Spread::<T> {
        positions,
        top_k: rows.dim(1)?,
        dy: operands.rows(dy, 1)?,
        values: operands.rows(values, 1)?,
        routing_weights: operands.flat(routing_weights)?,
        dvalues: Buffer::new(values.dims())?,
        drouting_weights: Buffer::new(routing_weights.dims())?,
    };
    row_reduce(&kernel, RowShape::of(values, 1), 0)?;
    // SAFETY: every row has been written, and has one position of its own.
    Ok(unsafe { [kernel.dvalues.finish(), kernel.drouting_weights.finish()] })
}

struct Spread<'a, T> {
    /// Each row's position in `[tokens, top_k]`.
    positions: Vec<usize>,
    top_k: usize,
    dy: Rows<'a, T>,
    values: Rows<'a, T>,
    routing_weights: &'a [f32],
    dvalues: Buffer<T>,
    drouting_weights: Buffer<f32>,
}

impl<T: Element> RowReduceKernel for Spread<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, _: &mut [f32]) {
        let position = self.positions[row.index()];
        let (dy, routing_weight) = (
            self.dy.get(position / self.top_k),
            self.routing_weights[position],
        );
        let (values, dvalues) = (row.of(&self.values), row.target(&self.dvalues));
        let [drouting_weight] = row.sums(
            #[inline(always)]
            |span, [sum]: &mut [Lanes<S>; 1]| {
                let dy = span.load(dy);
                span.store(dvalues, dy * routing_weight);
                *sum = dy.mul_add(span.load(values), *sum);
            },
        );
        // SAFETY: no other row has this position.
        unsafe {
            self.drouting_weights
                .part(position, 1)
                .write(drouting_weight as f32)
        };
    }
}
