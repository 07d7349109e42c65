//! Matrix products, which mostly stay candle's, on any layout and with gradients.

use std::sync::Arc;

use candle_core::op::Op;
use candle_core::quantized::QTensor;
use candle_core::{DType, Layout, Result, Storage, Tensor, seams};

use super::accumulate::Scaled;
use super::are_alike;
use super::record::{adopt, node_for};
use super::walk::Pending;
use crate::autograd::node::{attach, carries_gradient};
use crate::backend::output::Output;
use crate::backend::rows::merge_axes;
use crate::backend::task_local::waiting;
use crate::kernels::matmul::{Dest, Operand};

/// A tensor's last two axes as matrices, and the rest as their batch.
struct Matrices {
    rows: (usize, usize),
    columns: (usize, usize),
    /// The stride from one to the next, if they are evenly spaced.
    step: Option<usize>,
}

impl Matrices {
    fn of(x: &Tensor) -> Self {
        let (batch, axis) = (x.rank() - 2, |i: usize| (x.dims()[i], x.stride()[i]));
        let (rows, columns) = (axis(batch), axis(batch + 1));
        let step = match merge_axes(&x.dims()[..batch], &x.stride()[..batch])[..] {
            [] => Some(rows.0 * columns.0),
            [(_, step)] => Some(step),
            _ => None,
        };
        Self {
            rows,
            columns,
            step,
        }
    }

    fn is_row_major(&self) -> bool {
        is_dense(self.columns, self.rows)
    }

    fn is_column_major(&self) -> bool {
        is_dense(self.rows, self.columns)
    }
}

fn is_dense((len, stride): (usize, usize), (lines, line_stride): (usize, usize)) -> bool {
    (len == 1 || stride == 1) && (lines == 1 || line_stride == len)
}

/// Whether candle's kernel takes `x` as it is. On the CPU any strides inside a matrix do.
fn suits_candle(x: &Tensor) -> bool {
    let matrices = Matrices::of(x);
    let has_batch_stride = match (x.dims(), x.stride()) {
        (&[outer, inner, _, _], &[far, near, _, _]) => {
            outer == 1 || inner == 1 || far == near * inner
        }
        _ => x.rank() < 4,
    };
    has_batch_stride
        && (x.device().is_cpu() || matrices.is_row_major() || matrices.is_column_major())
}

/// `x` outside the graph, as `[batch, rows, columns]` that candle takes. It is a view where it can be.
fn as_batch(x: &Tensor) -> Result<Tensor> {
    let Matrices {
        rows,
        columns,
        step,
    } = Matrices::of(x);
    let dims = (x.elem_count() / (rows.0 * columns.0), rows.0, columns.0);
    let view = step.map(|step| {
        let layout = Layout::new(
            dims.into(),
            vec![step, rows.1, columns.1],
            x.layout().start_offset(),
        );
        // SAFETY: the layout covers the same elements.
        unsafe { seams::view(x, layout, None) }
    });
    view.filter(suits_candle)
        .map_or_else(|| x.detach().force_contiguous()?.reshape(dims), Ok)
}

/// The product by this crate's kernel, where cuBLAS would be slowed by rows that are not aligned.
#[cfg(feature = "cuda")]
fn unaligned(a: &Tensor, b: &Tensor) -> Result<Option<Tensor>> {
    use crate::kernels::matmul::unaligned::{Lines, multiply, suits};
    let lines = |x: &Tensor| {
        let matrices = Matrices::of(x);
        let is_row_major = matrices.is_row_major() || !matrices.is_column_major();
        let (len, _) = if is_row_major {
            matrices.columns
        } else {
            matrices.rows
        };
        Lines { is_row_major, len }
    };
    let (
        Matrices {
            rows, columns: k, ..
        },
        columns,
    ) = (Matrices::of(a), Matrices::of(b).columns);
    let batch = a.elem_count() / (rows.0 * k.0);
    if !suits(a, batch, [rows.0, columns.0, k.0], [a, b].map(lines))? {
        return Ok(None);
    }
    let (a, b) = (as_batch(a)?, as_batch(b)?);
    Ok(Some(multiply(&a, &b, [&a, &b].map(lines))?.into_tensor()))
}

pub(super) fn forward(
    a: &Tensor,
    b: &Tensor,
    candles_kernel: &dyn Fn() -> Result<Storage>,
) -> Result<Tensor> {
    let dims = || [&a.dims()[..a.rank() - 1], &b.dims()[b.rank() - 1..]].concat();
    let op = || Op::Matmul(a.clone(), b.clone());
    let as_product = |values: Tensor| adopt(&values, dims(), &[a, b], op);
    #[cfg(feature = "cuda")]
    if are_alike(a, b)
        && let Some(product) = unaligned(a, b)?
    {
        return Ok(as_product(product));
    }
    let on_cpu = a.device().is_cpu();
    // Under a broadcast right side, candle's CPU kernel stacks the left one's matrices as rows.
    let is_misread = on_cpu && Matrices::of(b).step == Some(0) && !a.is_contiguous();
    let lacks_dtype = on_cpu && a.dtype() == DType::BF16;
    if !are_alike(a, b) || (suits_candle(a) && suits_candle(b) && !is_misread && !lacks_dtype) {
        // On the CPU it uses rayon.
        let product = waiting(candles_kernel)?;
        return Ok(seams::node(product, dims().into(), node_for(&[a, b], op)));
    }
    let (left, right) = (as_batch(a)?, as_batch(b)?);
    let product = if lacks_dtype && (right.dim(0)? == 1 || right.stride()[0] == 0) {
        let operand = |matrix: &Tensor| Operand::new(matrix, DType::BF16);
        let product = operand(&left)?.times(&operand(&right.narrow(0, 0, 1)?.squeeze(0)?)?);
        product.run(Dest::New(dims(), DType::BF16))?.into_tensor()
    } else if lacks_dtype {
        let [left, right] = [left, right].map(|operand| operand.to_dtype(DType::F32));
        left?.matmul(&right?)?.to_dtype(DType::BF16)?
    } else if is_misread {
        left.contiguous()?.matmul(&right)?
    } else {
        left.matmul(&right)?
    };
    Ok(as_product(product))
}

pub(super) fn gradients<'g>(
    a: &'g Tensor,
    b: &'g Tensor,
    dy: &Scaled,
    to: &mut Pending<'g>,
) -> Result<()> {
    // One copy serves both products.
    let dy = dy.through(|dy| {
        if suits_candle(dy) {
            Ok(dy.clone())
        } else {
            dy.contiguous()
        }
    })?;
    // The gradient of a transposed operand is computed transposed, so that its base's is contiguous.
    let product = |like: &Tensor, left: &Tensor, right: &Tensor| {
        let matrices = Matrices::of(like);
        let gradient = match matrices.is_column_major() && !matrices.is_row_major() {
            true => right.t()?.matmul(&left.t()?)?.t()?,
            false => left.matmul(right)?,
        };
        // candle also multiplies batches that have other shapes, but one size.
        if gradient.dims() == like.dims() {
            Ok(gradient)
        } else {
            gradient.reshape(like.shape())
        }
    };
    to.give(a, || dy.through(|dy| product(a, dy, &b.t()?)))?;
    to.give(b, || dy.through(|dy| product(b, &a.t()?, dy)))
}

/// The weight is frozen. The backward pass dequantises it for one product, and keeps no copy.
pub(super) fn quantized(x: &Tensor, weight: &Arc<QTensor>) -> Result<Option<Tensor>> {
    if !carries_gradient(x) {
        return Ok(None);
    }
    let y = Output::copy_of(&x.detach().contiguous()?.apply_op1_no_bwd(weight.as_ref())?)?;
    let (weight, dtype) = (Arc::clone(weight), x.dtype());
    let backward = move |dy: &Tensor, _| {
        let weight = weight.dequantize(dy.device())?;
        let dx = dy
            .to_dtype(weight.dtype())?
            .contiguous()?
            .broadcast_matmul(&weight)?;
        Ok([Some(dx.to_dtype(dtype)?)])
    };
    attach("qmatmul", y, [Some(x)], backward).map(Some)
}
