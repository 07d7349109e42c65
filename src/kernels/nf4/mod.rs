//! Frozen weights in NF4, QLoRA's 4-bit format.
//!
//! A GEMM gets their values, which last only for that product. A few rows, as in generation, are
//! multiplied by the codes themselves.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod format;

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Result, Tensor};

use crate::autograd::dispatch::has_kernel;
use crate::backend::check::fail;
use crate::backend::output::Output;
use crate::backend::rows::RowShape;
use crate::kernels::matmul::Dest;
use format::Layout;

const NAME: &str = "nf4";

#[derive(Debug)]
pub(crate) struct Nf4Weight {
    /// u8, as `layout` describes it.
    bytes: Tensor,
    layout: Layout,
    /// It has the weight's shape, dtype and device, for checks. Its one value is NaN, so that no use of
    /// it as the weight goes unseen.
    stand_in: Tensor,
    kept_values: OnceLock<Tensor>,
}

/// Weights with as many inputs each, one above the other. Where there are none, a layer is not quantised.
pub(crate) type Nf4Weights<'a> = &'a [Arc<Nf4Weight>];

impl Nf4Weight {
    /// `bytes` is a whole allocation, from [`format::Parts::into_bytes`].
    pub fn new(
        bytes: Tensor,
        is_double: bool,
        dims: [usize; 2],
        dtype: DType,
    ) -> Result<Arc<Self>> {
        let (layout, device) = (
            Layout {
                count: dims[0] * dims[1],
                is_double,
            },
            bytes.device(),
        );
        if device.is_metal() {
            return fail(NAME, "the device", "be the CPU or a CUDA GPU", "Metal");
        }
        if (bytes.dtype(), bytes.dims()) != (DType::U8, &[layout.bytes()]) || layout.count == 0 {
            let expected = format!("have {} bytes for shape {dims:?}", layout.bytes());
            return fail(NAME, "a weight", expected, format!("{bytes:?}"));
        }
        let nan = Tensor::new(f32::NAN, &Device::Cpu)?.to_dtype(dtype)?;
        Ok(Arc::new(Self {
            stand_in: nan.to_device(device)?.broadcast_as(&dims)?,
            bytes,
            layout,
            kept_values: OnceLock::new(),
        }))
    }

    pub fn stand_in(&self) -> &Tensor {
        &self.stand_in
    }

    pub fn stored_bytes(&self) -> usize {
        self.layout.bytes()
    }

    /// The values, which it keeps from now on.
    pub fn kept_values(self: &Arc<Self>) -> Result<&Tensor> {
        if let Some(values) = self.kept_values.get() {
            return Ok(values);
        }
        let values = dequantise(std::slice::from_ref(self), self.stand_in.dtype())?;
        Ok(self.kept_values.get_or_init(|| values))
    }

    fn dims(&self) -> [usize; 2] {
        [self.stand_in.dims()[0], self.stand_in.dims()[1]]
    }
}

/// The values of all `weights` as one matrix. More than three must be alike.
pub(crate) fn dequantise(weights: Nf4Weights, dtype: DType) -> Result<Tensor> {
    let dims = [
        weights.iter().map(|weight| weight.dims()[0]).sum(),
        weights[0].dims()[1],
    ];
    let made = if dtype == DType::F64 {
        DType::F32
    } else {
        dtype
    };
    #[cfg(feature = "cuda")]
    if weights[0].bytes.device().is_cuda() {
        return cuda::dequantise(weights, dims, made)?
            .into_tensor()
            .to_dtype(dtype);
    }
    cpu::dequantise(weights, dims, made)?
        .into_tensor()
        .to_dtype(dtype)
}

/// Whether [`gemv`] serves `x`. It reads a weight once for each row, so with more than four rows a weight
/// dequantising moves fewer bytes.
pub(crate) fn suits_gemv(x: &Tensor, weights: Nf4Weights) -> bool {
    let RowShape { rows, width } = RowShape::of(x, 1);
    (1..=4 * weights.len()).contains(&rows) && width.is_multiple_of(32) && has_kernel(x)
}

/// `x weight^T + bias`, summed in f32 and rounded once. With several `weights`, which are alike, each
/// takes the rows up to its end in the u32 `ends`.
pub(crate) fn gemv(
    x: &Tensor,
    (weights, ends): (Nf4Weights, Option<&Tensor>),
    bias: Option<&Tensor>,
    dest: Dest,
) -> Result<Output> {
    let (dims, addend) = match dest {
        Dest::New(dims, _) => (dims, None),
        Dest::Accumulate(output) => {
            let addend = output.into_tensor();
            (addend.dims().to_vec(), Some(addend))
        }
        Dest::AddResidual(addend) => (addend.dims().to_vec(), Some(addend)),
    };
    let job = Gemv {
        x,
        weights,
        ends,
        bias,
        addend: addend.as_ref(),
        dims: &dims,
    };
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() {
        return cuda::gemv(&job);
    }
    cpu::gemv(&job)
}

struct Gemv<'a> {
    x: &'a Tensor,
    weights: Nf4Weights<'a>,
    ends: Option<&'a Tensor>,
    bias: Option<&'a Tensor>,
    addend: Option<&'a Tensor>,
    /// Of the result.
    dims: &'a [usize],
}
