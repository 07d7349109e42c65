//! The CPU kernels, for any formula.

use candle_core::{Result, Tensor, bail};

use super::formulas::{
    Elu, Formula, GeluErf, GeluTanh, HardSigmoid, HardSwish, LeakyRelu, Mish, Relu6, Sigmoid, Silu,
    Softplus, SquaredRelu, Tanh, Threshold,
};
use super::function::Function;
use super::op::Call;
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{Element, LineKernel, MapKernel, Row, Simd, map, on_line};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

/// Maps `kernel`, paired with the function's formula.
macro_rules! map_with_formula {
    ($function:expr, $kernel:expr, $shape:expr) => {{
        let [first, second] = $function.constants();
        match $function {
            Function::Gelu => map(&($kernel, GeluTanh), $shape),
            Function::GeluErf => map(&($kernel, GeluErf), $shape),
            Function::Silu => map(&($kernel, Silu), $shape),
            Function::Sigmoid => map(&($kernel, Sigmoid), $shape),
            Function::Tanh => map(&($kernel, Tanh), $shape),
            Function::Relu | Function::Threshold { .. } => {
                let (threshold, replacement) = (first, second);
                map(
                    &(
                        $kernel,
                        Threshold {
                            threshold,
                            replacement,
                        },
                    ),
                    $shape,
                )
            }
            Function::SquaredRelu => map(&($kernel, SquaredRelu), $shape),
            Function::Relu6 => map(&($kernel, Relu6), $shape),
            Function::HardSigmoid => map(&($kernel, HardSigmoid), $shape),
            Function::HardSwish => map(&($kernel, HardSwish), $shape),
            Function::Mish => map(&($kernel, Mish), $shape),
            Function::Elu { .. } | Function::Selu { .. } => {
                let (below, above) = (first, second);
                map(&($kernel, Elu { below, above }), $shape)
            }
            Function::LeakyRelu { .. } => map(&($kernel, LeakyRelu(first)), $shape),
            Function::Softplus | Function::LogSigmoid => map(&($kernel, Softplus(first)), $shape),
        }
    }};
}

pub(super) fn forward<T: Element>(call: Call) -> Result<Output> {
    let (axes, operands) = (call.axes(None), Operands::default());
    let kernel = Forward::<T> {
        x: operands.rows(call.x, axes)?,
        up: operands.optional_rows(call.up, axes)?,
        y: Buffer::new(call.x.dims())?.written_slowly(call.function.has_exponential()),
    };
    map_with_formula!(call.function, &kernel, RowShape::of(call.x, axes))?;
    // SAFETY: every piece has been written.
    Ok(unsafe { kernel.y.finish() })
}

struct Forward<'a, T> {
    x: Rows<'a, T>,
    up: Option<Rows<'a, T>>,
    y: Buffer<T>,
}

impl<T: Element, F: Formula> MapKernel for (&Forward<'_, T>, F) {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, _: &mut [f32]) {
        let (kernel, formula) = *self;
        let (x, y) = (piece.of(&kernel.x), piece.target(&kernel.y));
        let up = kernel
            .up
            .as_ref()
            .filter(|_| F::GATES)
            .map(|up| piece.of(up));
        piece.for_each(
            #[inline(always)]
            |span| {
                span.prefetch_next(x);
                let value = formula.value(span.load(x));
                match up {
                    None => span.store(y, value),
                    Some(up) => {
                        span.prefetch_next(up);
                        span.store(y, value * span.load(up));
                    }
                }
            },
        );
    }
}

pub(super) fn backward<T: Element>(
    call: Call,
    dy: &Tensor,
    [wants_dx, wants_dup]: [bool; 2],
) -> Result<[Option<Output>; 2]> {
    let (axes, operands) = (call.axes(Some(dy)), Operands::default());
    let has_exponential = call.function.has_exponential() && !call.function.saves_output();
    let kernel = Backward::<T> {
        dy: operands.rows(dy, axes)?,
        saved: operands.rows(call.x, axes)?,
        up: operands.optional_rows(call.up, axes)?,
        dx: Buffer::when(wants_dx, &call.dx_dims())?.map(|dx| dx.written_slowly(has_exponential)),
        dup: Buffer::when(wants_dup && !call.packed, call.x.dims())?,
        packed: call.packed,
    };
    map_with_formula!(call.function, &kernel, RowShape::of(call.x, axes))?;
    // SAFETY: every piece has written its part of both.
    Ok([kernel.dx, kernel.dup].map(|buffer| buffer.map(|buffer| unsafe { buffer.finish() })))
}

struct Backward<'a, T> {
    dy: Rows<'a, T>,
    saved: Rows<'a, T>,
    up: Option<Rows<'a, T>>,
    dx: Option<Buffer<T>>,
    dup: Option<Buffer<T>>,
    packed: bool,
}

impl<T: Element, F: Formula> MapKernel for (&Backward<'_, T>, F) {
    #[inline(always)]
    fn piece<S: Simd>(&self, piece: Row<S>, scratch: &mut [f32]) {
        let (kernel, formula) = *self;
        let (dy, saved) = (piece.of(&kernel.dy), piece.of(&kernel.saved));
        let up = kernel
            .up
            .as_ref()
            .filter(|_| F::GATES)
            .map(|up| piece.of(up));
        let parts = 1 + usize::from(kernel.packed);
        let dx = kernel
            .dx
            .as_ref()
            .map(|dx| piece.target_in_packed(dx, 0, parts));
        piece.for_each(
            #[inline(always)]
            |span| {
                span.prefetch_next(dy);
                span.prefetch_next(saved);
                let (dy, saved) = (span.load(dy), span.load(saved));
                let gradient = match up {
                    None => formula.gradient(dy, saved),
                    Some(up) => {
                        span.prefetch_next(up);
                        let gradient = formula.gradient(dy * span.load(up), saved);
                        span.keep(scratch, dy * formula.value(saved));
                        gradient
                    }
                };
                if let Some(dx) = dx {
                    span.store(dx, gradient);
                }
            },
        );
        // Apart, because two interleaved streams of stores past the cache are slow.
        if let Some(dup) = if kernel.packed {
            &kernel.dx
        } else {
            &kernel.dup
        } {
            let dup = piece.target_in_packed(dup, parts - 1, parts);
            piece.for_each(
                #[inline(always)]
                |span| span.store(dup, span.load(scratch)),
            );
        }
    }
}

pub(super) fn in_slice(
    function: Function,
    values: &mut [f32],
    saved: Option<&[f32]>,
) -> Result<()> {
    let len = values.len();
    match function {
        Function::Gelu => on_line(InSlice(GeluTanh, values, saved), len),
        Function::GeluErf => on_line(InSlice(GeluErf, values, saved), len),
        _ => bail!("{} is not an epilogue", function.name()),
    }
}

struct InSlice<'a, F>(F, &'a mut [f32], Option<&'a [f32]>);

impl<F: Formula> LineKernel for InSlice<'_, F> {
    #[inline(always)]
    fn line<S: Simd>(self, line: Row<S>) {
        let Self(formula, values, saved) = self;
        line.for_each(
            #[inline(always)]
            |span| {
                let result = match saved {
                    None => formula.value(span.load(values)),
                    Some(saved) => formula.gradient(span.load(values), span.load(saved)),
                };
                span.keep(values, result);
            },
        );
    }
}
