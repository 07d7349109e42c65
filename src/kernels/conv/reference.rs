//! The convolutions in plain candle ops, as im2col and a matrix product. candle's own convolutions
//! have wrong gradients.

use candle_core::{Result, Tensor};

use super::op::ConvOp;
use super::shape::ConvShape;
use crate::backend::dtype::compute_dtype;

/// For each tap and each pixel of `y`, the pixel of `x`. The padding is one more pixel at the end.
fn im2col_indices(shape: &ConvShape) -> Vec<u32> {
    let [down, across] = shape.axes;
    let mut indices = vec![shape.x_plane() as u32; shape.taps() * shape.y_plane()];
    for (tap, of_tap) in indices.chunks_exact_mut(shape.y_plane()).enumerate() {
        let (i, j) = (tap / across.kernel, tap % across.kernel);
        for y in down.outputs_with(i) {
            for x in across.outputs_with(j) {
                let pixel = down.input_of(y, i) * across.input + across.input_of(x, j);
                of_tap[y * across.output + x] = pixel as u32;
            }
        }
    }
    indices
}

pub(super) fn forward(op: &ConvOp) -> Result<Tensor> {
    let (shape, dtype, device) = (&op.shape, compute_dtype(op.x.dtype()), op.x.device());
    let (batch, groups, depth) = (shape.batch, shape.groups, shape.inputs * shape.taps());
    let indices = Tensor::new(im2col_indices(shape), device)?;
    let x = op.x.to_dtype(dtype)?.contiguous()?;
    let weight = op.weight.to_dtype(dtype)?.contiguous()?;
    let weight = weight.reshape((1, groups, shape.outputs, depth))?;
    let per_sample = |weight: Tensor| {
        let (_, _, rows, columns) = weight.dims4()?;
        weight
            .broadcast_as((batch, groups, rows, columns))?
            .contiguous()
    };
    let planes = batch * groups * shape.inputs;
    let result = if op.is_transposed {
        let x = x.reshape((batch, groups, shape.outputs, shape.y_plane()))?;
        let columns = per_sample(weight.t()?)?.matmul(&x)?.reshape((planes, ()))?;
        let padded = Tensor::zeros((planes, shape.x_plane() + 1), dtype, device)?;
        padded
            .index_add(&indices, &columns, 1)?
            .narrow(1, 0, shape.x_plane())?
    } else {
        let padded = x
            .reshape((planes, ()))?
            .pad_with_zeros(1, 0, 1)?
            .contiguous()?;
        let columns = padded.index_select(&indices, 1)?;
        per_sample(weight)?.matmul(&columns.reshape((batch, groups, depth, ()))?)?
    };
    let dims = op.result_dims();
    let mut result = result.reshape((batch, dims[1], ()))?;
    if let Some(bias) = &op.bias {
        result = result.broadcast_add(&bias.to_dtype(dtype)?.unsqueeze(1)?)?;
    }
    result.reshape(dims)?.to_dtype(op.x.dtype())
}
