//! The CPU kernels. A row is one head, and they write a new tensor.

use std::borrow::Cow;

use candle_core::{DType, Result, Tensor};

use super::{QkNorm, QkNormGradients, Rotated};
use crate::backend::cpu::buffers::{Buffer, Rows, parameter_gradient};
use crate::backend::cpu::{
    Element, Lanes, Row, RowReduceKernel, Simd, Span, inverse_sqrt, row_reduce, widened,
};
use crate::backend::operands::Operands;
use crate::backend::rows::RowShape;

/// What both passes read.
struct Heads<'a, T> {
    /// The packed projection, or its gradient.
    qkv: Rows<'a, T>,
    counts: [usize; 2],
    /// The queries' and the keys' weights with their offsets, or ones.
    weights: [Cow<'a, [f32]>; 2],
    eps: Option<[f64; 2]>,
    /// The cosines and sines, with a row for each token.
    tables: Option<[Rows<'a, f32>; 2]>,
    pairs: usize,
    result: Buffer<T>,
}

/// Adjacent columns of a head that are turned alike: either half of the pairs, or the rest.
#[derive(Clone, Copy)]
struct Segment<'a> {
    first: usize,
    width: usize,
    /// The first of their partners, the sign of those in the forward pass, and the tables' rows.
    turn: Option<(usize, f32, [&'a [f32]; 2])>,
}

impl Segment<'_> {
    /// A span of `x * weight`, turned by the angles times `sign`.
    #[inline(always)]
    fn turned<S: Simd, T: Element>(
        self,
        span: Span<S>,
        x: &[T],
        weight: Option<&[f32]>,
        sign: f32,
    ) -> Lanes<S> {
        let own = weighed(span, x, weight, self.first);
        let Some((other, side, [cos, sin])) = self.turn else {
            return own;
        };
        let partner = weighed(span, x, weight, other) * span.load(sin) * (side * sign);
        own.mul_add(span.load(cos), partner)
    }
}

#[inline(always)]
fn weighed<S: Simd, T: Element>(
    span: Span<S>,
    x: &[T],
    weight: Option<&[f32]>,
    first: usize,
) -> Lanes<S> {
    match weight {
        Some(weight) => span.load(&x[first..]) * span.load(&weight[first..]),
        None => span.load(&x[first..]),
    }
}

impl<'a, T: Element> Heads<'a, T> {
    fn new(call: &QkNorm, operands: &'a Operands, qkv: &Tensor) -> Result<Self> {
        let ((batch, tokens, _, size), pairs) = (qkv.dims4()?, call.pairs());
        let weight = |i: usize| match call.norms.map(|norms| norms[i]) {
            Some((weight, options)) => widened::<T>(operands, weight, options.unit_offset.into()),
            None => Ok(vec![1.0; size].into()),
        };
        let table = |table: &Tensor| {
            operands.rows(
                &table
                    .to_dtype(DType::F32)?
                    .broadcast_as((batch, tokens, pairs))?,
                1,
            )
        };
        Ok(Self {
            qkv: operands.rows(qkv, 1)?,
            counts: call.heads,
            weights: [weight(0)?, weight(1)?],
            eps: call
                .norms
                .map(|norms| norms.map(|(_, options)| options.eps)),
            tables: match &call.tables {
                Some([cos, sin]) => Some([table(cos)?, table(sin)?]),
                None => None,
            },
            pairs,
            result: Buffer::new(qkv.dims())?,
        })
    }

    /// 0 for a query's head and 1 for a key's, with its segments. A value's head is copied.
    #[inline(always)]
    fn open<S: Simd>(&self, row: Row<S>) -> Option<(usize, [Segment<'a>; 3])> {
        let ([queries, keys], pairs) = (self.counts, self.pairs);
        let (token, head) = (
            row.index() / (queries + 2 * keys),
            row.index() % (queries + 2 * keys),
        );
        if head >= queries + keys {
            row.copy_or_zero(Some(self.qkv.get(row.index())), None, &self.result);
            return None;
        }
        let angles = self
            .tables
            .map(|tables| tables.map(|table| table.get(token)));
        let half = |first, other, side| Segment {
            first,
            width: pairs,
            turn: angles.map(|angles| (other, side, angles)),
        };
        let rest = Segment {
            first: 2 * pairs,
            width: row.width() - 2 * pairs,
            turn: None,
        };
        Some((
            usize::from(head >= queries),
            [half(0, pairs, -1.0), half(pairs, 0, 1.0), rest],
        ))
    }

    #[inline(always)]
    fn inv_rms<S: Simd>(&self, row: Row<S>, x: &[T], which: usize) -> f32 {
        let Some(eps) = self.eps else { return 1.0 };
        let [squares] = row.sums(
            #[inline(always)]
            |span, [squares]| *squares = span.load(x).mul_add(span.load(x), *squares),
        );
        inverse_sqrt(squares / row.width() as f64, eps[which])
    }
}

/// The whole input stands for the raw queries and keys.
pub(super) fn forward<T: Element>(call: &QkNorm, qkv: &Tensor, saves: bool) -> Result<Rotated> {
    let operands = Operands::default();
    let kernel = Heads::<T>::new(call, &operands, qkv)?;
    row_reduce(&kernel, RowShape::of(qkv, 1), 0)?;
    Ok(Rotated {
        // SAFETY: every row has been written.
        qkv: unsafe { kernel.result.finish() }.into_tensor(),
        raw: saves.then(|| qkv.clone()),
    })
}

impl<T: Element> RowReduceKernel for Heads<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, _: &mut [f32]) {
        let Some((which, segments)) = self.open(row) else {
            return;
        };
        let (x, weight) = (row.of(&self.qkv), Some(&*self.weights[which]));
        let inv_rms = self.inv_rms(row, x, which);
        for segment in segments {
            let part = row.narrow(segment.first, segment.width);
            let y = part.target(&self.result);
            part.for_each(
                #[inline(always)]
                |span| span.store(y, segment.turned(span, x, weight, 1.0) * inv_rms),
            );
        }
    }
}

pub(super) fn backward<T: Element>(
    call: &QkNorm,
    dqkv: &Tensor,
    raw: Option<&Tensor>,
    needs_dweights: [bool; 2],
) -> Result<QkNormGradients> {
    let (operands, shape) = (Operands::default(), RowShape::of(dqkv, 1));
    let kernel = Backward::<T> {
        heads: Heads::new(call, &operands, dqkv)?,
        raw: operands.optional_rows(raw, 1)?,
    };
    let totals = row_reduce(&kernel, shape, raw.map_or(0, |_| 2 * shape.width))?;
    let weights = call.weights(needs_dweights);
    let dweight = |i: usize| {
        let (weight, own) = (weights[i]?, &totals[i * shape.width..][..shape.width]);
        Some(parameter_gradient::<T>(own, weight).into_tensor())
    };
    Ok(QkNormGradients {
        // SAFETY: every row has been written.
        qkv: unsafe { kernel.heads.result.finish() }.into_tensor(),
        weights: [dweight(0), dweight(1)],
    })
}

/// cuda/qk_norm/qk_norm.cu has the formulas.
struct Backward<'a, T> {
    heads: Heads<'a, T>,
    raw: Option<Rows<'a, T>>,
}

impl<T: Element> RowReduceKernel for Backward<'_, T> {
    /// The partials are the gradients of the queries' weight, then of the keys'.
    #[inline(always)]
    fn row<S: Simd>(&self, row: Row<S>, partials: &mut [f32]) {
        let heads = &self.heads;
        let Some((which, segments)) = heads.open(row) else {
            return;
        };
        let (dy, weight) = (row.of(&heads.qkv), &*heads.weights[which]);
        let x = self.raw.as_ref().map(|raw| row.of(raw));
        let (mut inv_rms, mut dot) = (1.0, 0.0);
        if let Some(x) = x {
            inv_rms = heads.inv_rms(row, x, which);
            for segment in segments {
                let dweight = &mut partials[which * row.width() + segment.first..];
                let (x, weight) = (&x[segment.first..], &weight[segment.first..]);
                dot += row.narrow(segment.first, segment.width).sums(
                    #[inline(always)]
                    |span, [dot]| {
                        let term = segment.turned(span, dy, None, -1.0) * (span.load(x) * inv_rms);
                        span.add_to(dweight, term);
                        *dot = term.mul_add(span.load(weight), *dot);
                    },
                )[0];
            }
        }
        let projection = (dot / row.width() as f64) as f32 * inv_rms;
        for segment in segments {
            let part = row.narrow(segment.first, segment.width);
            let (dx, weight) = (part.target(&heads.result), &weight[segment.first..]);
            part.for_each(
                #[inline(always)]
                |span| {
                    let mut g = segment.turned(span, dy, None, -1.0) * span.load(weight);
                    if let Some(x) = x {
                        g = g - span.load(&x[segment.first..]) * projection;
                    }
                    span.store(dx, g * inv_rms);
                },
            );
        }
    }
}
