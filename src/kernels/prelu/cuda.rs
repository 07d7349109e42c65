//! Launches the kernels of cuda/prelu/prelu.cu, whose structs these mirror.

use candle_core::{DType, Result, Tensor};

use super::op::{PreluInputs, PreluOp, RowView};
use crate::backend::cuda::{
    Address, Buffer, ChannelSums, Chunks, Gpu, Parameter, PtxModule, RowGeometry, RowReduceKernel,
    Rows, config, ptx_module,
};
use crate::backend::output::Output;
use crate::backend::rows::RowShape;

static MODULE: PtxModule = ptx_module!("prelu", {
    "by_sample" => (Op, Samples),
    "backward_by_column" => (Op, RowGeometry),
    "" => (Op, Chunks),
});

#[repr(C)]
struct Op {
    inputs: [Rows; 2],
    weight: Parameter,
    result: Address,
    partials: Address,
    channels: usize,
}

impl Op {
    fn new(gpu: &Gpu, prelu: &PreluOp, dy: Option<&Tensor>, result: Address) -> Result<Self> {
        let RowView { axes, by_column } = prelu.view(dy);
        Ok(Self {
            inputs: [gpu.rows(Some(&prelu.x), axes)?, gpu.rows(dy, axes)?],
            weight: match by_column {
                true => gpu.parameter(Some(&prelu.weight))?,
                false => gpu.scalars(&prelu.weight)?,
            },
            result,
            partials: 0,
            channels: prelu.weight.elem_count(),
        })
    }
}

#[repr(C)]
struct Samples {
    count: usize,
    spans: usize,
    plane: u32,
    slots: u32,
    per_thread: u32,
}

impl Samples {
    /// If the planes, each with its weight, end inside a pack, and the samples do not.
    fn of(gpu: &Gpu, prelu: &PreluOp, dy: Option<&Tensor>, op: &Op) -> Option<Self> {
        let (x, pack) = (&prelu.x, gpu.pack());
        if prelu.view(dy).by_column || op.channels == 1 {
            return None;
        }
        let width = x.elem_count() / x.dims()[0];
        let plane = width / op.channels;
        let is_packed =
            |t: &Tensor| t.is_contiguous() && t.layout().start_offset().is_multiple_of(pack);
        let fits = !plane.is_multiple_of(pack)
            && width.is_multiple_of(pack)
            && u32::try_from(width).is_ok()
            && is_packed(x)
            && dy.is_none_or(is_packed);
        fits.then(|| Self {
            count: x.dims()[0],
            spans: width / pack,
            plane: plane as u32,
            slots: (plane - 1).div_ceil(pack) as u32 + 1,
            // More samples make the partial sums a smaller share of the traffic.
            per_thread: if dy.is_some() { 16 } else { 2 },
        })
    }

    /// With `sums` it returns the partial sums of the weight's gradient.
    ///
    /// # Safety
    /// `op` must be the one that `self` was made from, with a result of its input's size.
    unsafe fn launch(self, gpu: &Gpu, name: &str, op: Op, sums: bool) -> Result<Option<Buffer>> {
        const THREADS: usize = 256;
        let groups = self.count.div_ceil(self.per_thread as usize);
        let dims = [groups * self.slots as usize, op.channels];
        let buffer = gpu.buffer_when(sums, &dims, DType::F32)?;
        let partials = Buffer::address_of(&buffer);
        let config = config((groups * self.spans).div_ceil(THREADS), (THREADS, 1))?;
        // SAFETY: the caller vouches for `op`, and the partials have every group's slots.
        unsafe { gpu.launch(&MODULE, name, config, (&Op { partials, ..op }, &self))? };
        Ok(buffer)
    }
}

fn kernel(prelu: &PreluOp, dy: Option<&Tensor>) -> RowReduceKernel<'static> {
    let view = prelu.view(dy);
    RowReduceKernel {
        module: &MODULE,
        name: match (dy, view.by_column) {
            (None, false) => "forward_by_row",
            (None, true) => "forward_by_column",
            (Some(_), false) => "backward_by_row",
            (Some(_), true) => "backward_by_column",
        },
        inputs: 1 + usize::from(dy.is_some()),
        shape: RowShape::of(&prelu.x, view.axes),
    }
}

pub(super) fn forward(prelu: &PreluOp) -> Result<Output> {
    let gpu = Gpu::of(&prelu.x)?;
    let y = gpu.buffer(prelu.x.dims(), prelu.x.dtype())?;
    let op = Op::new(&gpu, prelu, None, y.address)?;
    // SAFETY: the weight was checked against `x`, and `y` sized from it.
    unsafe {
        match Samples::of(&gpu, prelu, None, &op) {
            Some(samples) => samples.launch(&gpu, "forward_by_sample", op, false)?,
            None => gpu.elementwise_sum(&kernel(prelu, None), None, &op)?,
        }
    };
    y.finish()
}

pub(super) fn backward(
    prelu: &PreluOp,
    dy: &Tensor,
    needs_grad: PreluInputs<bool>,
) -> Result<PreluInputs<Option<Output>>> {
    let (gpu, kernel, weight) = (Gpu::of(dy)?, kernel(prelu, Some(dy)), &prelu.weight);
    let dx = gpu.buffer_when(needs_grad.x, dy.dims(), dy.dtype())?;
    let op = Op::new(&gpu, prelu, Some(dy), Buffer::address_of(&dx))?;
    let sums = needs_grad.weight.then_some(ChannelSums {
        channels: op.channels,
        scale: 1.0,
    });
    // SAFETY: the operands were checked against `x`, and `dx` sized from it.
    let partials = unsafe {
        match prelu.view(Some(dy)).by_column {
            false => match Samples::of(&gpu, prelu, Some(dy), &op) {
                Some(samples) => {
                    samples.launch(&gpu, "backward_by_sample", op, needs_grad.weight)?
                }
                None => gpu.elementwise_sum(&kernel, sums, &op)?,
            },
            true if needs_grad.weight => {
                let op = |partials| Op { partials, ..op };
                Some(gpu.row_and_column_reduce(&kernel, 1, needs_grad.x, op)?)
            }
            true => gpu.row_reduce(&kernel, &op).map(|()| None)?,
        }
    };
    let dweight = partials.map(|partials| gpu.totals(&partials, weight.dims(), weight.dtype()));
    Ok(PreluInputs {
        x: Buffer::finish_optional(dx)?,
        weight: dweight.transpose()?,
    })
}
