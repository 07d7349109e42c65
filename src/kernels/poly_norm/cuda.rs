//! Launches the kernels of cuda/poly_norm/poly_norm.cu, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use super::op::{PolyNormInputs, PolyNormOp};
use crate::autograd::operator::Operator;
use crate::backend::cuda::{
    Address, Buffer, Gpu, Ids, Parameter, PtxModule, RowGeometry, RowReduceKernel, Rows, config,
    ptx_module,
};
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

static MODULE: PtxModule = ptx_module!("poly_norm", {
    "forward" => (Forward, RowGeometry),
    "backward" => (Backward, RowGeometry),
    "group_sums" => (GroupSums, Coefficients),
    "row_groups" => (Coefficients, usize),
});

/// As in the kernel.
const GROUP_THREADS: usize = 256;

#[repr(C)]
struct Coefficients {
    weight: Parameter,
    bias: Parameter,
    ends: Ids,
    row_groups: Address,
    groups: u32,
}

impl Coefficients {
    /// With groups, it launches the search for each row's.
    fn new(gpu: &Gpu, poly: &PolyNormOp) -> Result<Self> {
        let mut own = Self {
            weight: gpu.scalars(&poly.weight)?,
            bias: gpu.scalars(&poly.bias)?,
            ends: Ids::default(),
            row_groups: 0,
            groups: poly.bias.elem_count() as u32,
        };
        if let Some(ends) = &poly.ends {
            let rows = poly.x.dim(0)?;
            own.ends = gpu.ends(poly.name(), gpu.contiguous(ends)?, rows)?;
            own.row_groups = gpu.scratch(rows * size_of::<i32>())?;
            let config = config(rows.div_ceil(GROUP_THREADS), (GROUP_THREADS, 1))?;
            // SAFETY: there is an end for each group, and a place for each row.
            unsafe { gpu.launch(&MODULE, "poly_norm_row_groups", config, (&own, &rows))? };
        }
        Ok(own)
    }
}

#[repr(C)]
struct Forward {
    x: Rows,
    up: Rows,
    coefficients: Coefficients,
    y: Address,
    inv_rms: Address,
    eps: f32,
}

pub(super) fn forward(poly: &PolyNormOp, keep_stats: bool) -> Result<(Output, Option<Output>)> {
    let x = &poly.x;
    let gpu = Gpu::of(x)?;
    let y = gpu.buffer(x.dims(), x.dtype())?;
    let inv_rms = gpu.buffer_when(keep_stats, &poly.stats_dims(), DType::F32)?;
    let op = Forward {
        x: gpu.rows(Some(x), 1)?,
        up: gpu.rows(poly.up.as_ref(), 1)?,
        coefficients: Coefficients::new(&gpu, poly)?,
        y: y.address,
        inv_rms: Buffer::address_of(&inv_rms),
        eps: poly.eps as f32,
    };
    let name = [poly.name(), "_forward"].concat();
    let kernel = kernel(&name, 1, poly);
    // SAFETY: the operands were checked against `x`, and the buffers sized from it.
    unsafe { gpu.row_reduce(&kernel, &op)? };
    Ok((y.finish()?, Buffer::finish_optional(inv_rms)?))
}

#[repr(C)]
struct Backward {
    x: Rows,
    dy: Rows,
    up: Rows,
    coefficients: Coefficients,
    inv_rms: Address,
    dx: Address,
    dup: Address,
    partials: Address,
    parts: usize,
}

pub(super) fn backward(
    poly: &PolyNormOp,
    dy: &Tensor,
    stats: &Tensor,
    needs_grad: PolyNormInputs<bool>,
) -> Result<PolyNormInputs<Option<Output>>> {
    let x = &poly.x;
    let gpu = Gpu::of(x)?;
    let name = [poly.name(), "_backward"].concat();
    let kernel = kernel(&name, 2, poly);
    let dx = gpu.buffer_when(needs_grad.x, &poly.dx_dims(), x.dtype())?;
    let dup = gpu.buffer_when(needs_grad.up && !poly.is_packed, x.dims(), x.dtype())?;
    let wants_parameters = needs_grad.weight || needs_grad.bias;
    let partials = gpu.buffer_when(wants_parameters, &[kernel.shape.rows, 4], DType::F32)?;
    let op = Backward {
        x: gpu.rows(Some(x), 1)?,
        dy: gpu.rows(Some(dy), 1)?,
        up: gpu.rows(poly.up.as_ref(), 1)?,
        coefficients: Coefficients::new(&gpu, poly)?,
        inv_rms: gpu.contiguous(stats)?,
        dx: Buffer::address_of(&dx),
        dup: match poly.is_packed {
            true => gpu.advance(Buffer::address_of(&dx), kernel.shape.width),
            false => Buffer::address_of(&dup),
        },
        partials: Buffer::address_of(&partials),
        parts: 1 + usize::from(poly.is_packed),
    };
    // SAFETY: the operands were checked against `x`, and the buffers sized from it.
    unsafe { gpu.row_reduce(&kernel, &op)? };

    let parameters = [
        needs_grad.weight.then_some(&poly.weight),
        needs_grad.bias.then_some(&poly.bias),
    ];
    let [dweight, dbias] = match partials {
        Some(partials) if poly.ends.is_some() => {
            group_sums(&gpu, &partials, &op.coefficients, parameters)?
        }
        Some(partials) => gpu.parameter_gradients(partials, 3, parameters)?,
        None => [None, None],
    };
    let (dx, dup) = (Buffer::finish_optional(dx)?, Buffer::finish_optional(dup)?);
    Ok(PolyNormInputs {
        x: dx,
        up: dup,
        weight: dweight,
        bias: dbias,
    })
}

#[repr(C)]
struct GroupSums {
    partials: Address,
    gradients: [Parameter; 2],
}

/// The gradients of the weight and the bias, where those are given.
fn group_sums(
    gpu: &Gpu,
    partials: &Buffer,
    coefficients: &Coefficients,
    [weight, bias]: [Option<&Tensor>; 2],
) -> Result<[Option<Output>; 2]> {
    let (dweight, dbias) = (gpu.buffer_like(weight)?, gpu.buffer_like(bias)?);
    let op = GroupSums {
        partials: partials.address,
        gradients: [&dweight, &dbias].map(|buffer| Parameter::to_buffer(buffer.as_ref())),
    };
    let config = config(coefficients.groups as usize, (GROUP_THREADS, 1))?;
    // SAFETY: the kernel checks the ends against the rows, and each group has a place for its sums.
    unsafe { gpu.launch(&MODULE, "poly_norm_group_sums", config, (&op, coefficients))? };
    Ok([
        Buffer::finish_optional(dweight)?,
        Buffer::finish_optional(dbias)?,
    ])
}

/// It reads so many `inputs`, and `up` if there is one.
fn kernel<'a>(name: &'a str, inputs: usize, poly: &PolyNormOp) -> RowReduceKernel<'a> {
    RowReduceKernel {
        module: &MODULE,
        name,
        inputs: inputs + usize::from(poly.up.is_some()),
        shape: RowShape::of(&poly.x, 1),
    }
}
