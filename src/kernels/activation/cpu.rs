//! The CPU kernels, for any formula.

use candle_core::{Result, Tensor, bail};

use super::formulas::{
    Elu, Formula, GeluErf, GeluTanh, HardSigmoid, HardSwish, LeakyRelu, Mish, Relu6, Sigmoid, Silu,
    Softplus, SquaredRelu, Tanh, Threshold,
};
use super::function::Function;
use super::op::{ActivationInputs, ActivationOp};
use crate::backend::cpu::buffers::{Buffer, Rows};
use crate::backend::cpu::{
    Element, ElementwiseKernel, Row, Simd, SliceKernel, elementwise, on_slice,
};
use crate::backend::operands::Operands;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

/// Maps `kernel`, paired with the function's formula.
macro_rules! run_with_formula {
    ($function:expr, $kernel:expr, $shape:expr) => {{
        let [first, second] = $function.constants();
        match $function {
            Function::Gelu => elementwise(&($kernel, GeluTanh), $shape),
            Function::GeluErf => elementwise(&($kernel, GeluErf), $shape),
            Function::Silu => elementwise(&($kernel, Silu), $shape),
            Function::Sigmoid => elementwise(&($kernel, Sigmoid), $shape),
            Function::Tanh => elementwise(&($kernel, Tanh), $shape),
            Function::Relu | Function::Threshold { .. } => {
                let (threshold, replacement) = (first, second);
                elementwise(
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
            Function::SquaredRelu => elementwise(&($kernel, SquaredRelu), $shape),
            Function::Relu6 => elementwise(&($kernel, Relu6), $shape),
            Function::HardSigmoid => elementwise(&($kernel, HardSigmoid), $shape),
            Function::HardSwish => elementwise(&($kernel, HardSwish), $shape),
            Function::Mish => elementwise(&($kernel, Mish), $shape),
            Function::Elu { .. } | Function::Selu { .. } => {
                let (below, above) = (first, second);
                elementwise(&($kernel, Elu { below, above }), $shape)
            }
            Function::LeakyRelu { .. } => elementwise(&($kernel, LeakyRelu(first)), $shape),
            Function::Softplus | Function::LogSigmoid => {
                elementwise(&($kernel, Softplus(first)), $shape)
            }
        }
    }};
}

pub(super) fn forward<T: Element>(op: &ActivationOp) -> Result<Output> {
    let (axes, operands) = (op.axes(None), Operands::default());
    let kernel = Forward::<T> {
        x: operands.rows(&op.x, axes)?,
        up: operands.optional_rows(op.up.as_ref(), axes)?,
        y: Buffer::new(op.x.dims())?.written_slowly(op.function.has_exponential()),
    };
    run_with_formula!(op.function, &kernel, RowShape::of(&op.x, axes))?;
    // SAFETY: every piece has been written.
    Ok(unsafe { kernel.y.finish() })
}

struct Forward<'a, T> {
    x: Rows<'a, T>,
    up: Option<Rows<'a, T>>,
    y: Buffer<T>,
}

impl<T: Element, F: Formula> ElementwiseKernel for (&Forward<'_, T>, F) {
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
    op: &ActivationOp,
    dy: &Tensor,
    needs_grad: ActivationInputs<bool>,
) -> Result<ActivationInputs<Option<Output>>> {
    let (axes, operands) = (op.axes(Some(dy)), Operands::default());
    let has_exponential = op.function.has_exponential() && !op.function.saves_output();
    let kernel = Backward::<T> {
        dy: operands.rows(dy, axes)?,
        saved: operands.rows(&op.x, axes)?,
        up: operands.optional_rows(op.up.as_ref(), axes)?,
        dx: Buffer::when(needs_grad.x, &op.dx_dims())?.map(|dx| dx.written_slowly(has_exponential)),
        dup: Buffer::when(needs_grad.up && !op.packed, op.x.dims())?,
        packed: op.packed,
    };
    run_with_formula!(op.function, &kernel, RowShape::of(&op.x, axes))?;
    // SAFETY: every piece has written its part of both.
    let [x, up] =
        [kernel.dx, kernel.dup].map(|buffer| buffer.map(|buffer| unsafe { buffer.finish() }));
    Ok(ActivationInputs { x, up })
}

struct Backward<'a, T> {
    dy: Rows<'a, T>,
    saved: Rows<'a, T>,
    up: Option<Rows<'a, T>>,
    dx: Option<Buffer<T>>,
    dup: Option<Buffer<T>>,
    packed: bool,
}

impl<T: Element, F: Formula> ElementwiseKernel for (&Backward<'_, T>, F) {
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
        // `dup` gets its own pass, because two interleaved streams of non-temporal stores are slow.
        let dup = if kernel.packed {
            &kernel.dx
        } else {
            &kernel.dup
        };
        if let Some(dup) = dup.as_ref().filter(|_| F::GATES) {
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
        Function::Gelu => on_slice(InSlice(GeluTanh, values, saved), len),
        Function::GeluErf => on_slice(InSlice(GeluErf, values, saved), len),
        _ => bail!("{} is not an epilogue", function.name()),
    }
}

struct InSlice<'a, F>(F, &'a mut [f32], Option<&'a [f32]>);

impl<F: Formula> SliceKernel for InSlice<'_, F> {
    #[inline(always)]
    fn run<S: Simd>(self, row: Row<S>) {
        let Self(formula, values, saved) = self;
        row.for_each(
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
