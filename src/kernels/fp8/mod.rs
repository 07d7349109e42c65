//! Matrices in FP8 with per-tensor current scaling, and their products.
//!
//! FP8 tensor cores take both operands along K alone. So a matrix that is multiplied both ways has a
//! transposed copy, which the pass that converts it writes too.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod operands;
#[cfg(all(test, feature = "cuda"))]
mod tests;
pub(crate) mod weights;

use candle_core::{Context, Device, Result, Tensor};

use crate::backend::check::fail;
use crate::backend::fp8::Fp8Format;
use crate::backend::output::Output;
use crate::kernels::activation::op::Gate;
use crate::kernels::matmul::Dest;

const NAME: &str = "fp8_autocast";
/// The lines of a copy are whole multiples of this.
pub(crate) const ALIGNMENT: usize = 16;

/// A matrix that is `scale` times its codes.
#[derive(Clone, Debug)]
pub(crate) struct Quantised {
    pub format: Fp8Format,
    /// A power of two, as an f32 scalar.
    pub scale: Tensor,
    /// u8, as `[rows, columns]`.
    plain: Option<Tensor>,
    /// u8, as `[columns, rows]`. On a GPU zeros fill its lines up to the alignment.
    transposed: Option<Tensor>,
    pub groups: Option<RowGroups>,
}

/// The groups of a grouped GEMM's rows. Rows past the last do not count towards a scale, and have no
/// codes on a GPU.
#[derive(Clone, Debug)]
pub(crate) struct RowGroups {
    ends: Tensor,
    #[cfg(feature = "cuda")]
    pub padding: Option<cuda::Padding>,
}

impl RowGroups {
    /// `ends` is u32, with at most 1024 elements.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn new(ends: &Tensor, rows: usize) -> Result<Self> {
        Ok(Self {
            ends: ends.clone(),
            #[cfg(feature = "cuda")]
            padding: ends
                .device()
                .is_cuda()
                .then(|| cuda::Padding::new(ends, rows))
                .transpose()?,
        })
    }
}

/// How to convert a matrix. Without either copy it only gets its scale.
#[derive(Clone)]
pub(crate) struct Request {
    pub format: Fp8Format,
    pub plain: bool,
    pub transposed: bool,
    /// That of an earlier conversion of the same values, or from the kernel that made them. It spares
    /// the pass that finds it.
    pub scale: Option<Tensor>,
    pub groups: Option<RowGroups>,
}

impl Request {
    /// For an input or a weight.
    pub fn e4m3(plain: bool, transposed: bool) -> Self {
        Self {
            format: Fp8Format::E4M3,
            plain,
            transposed,
            scale: None,
            groups: None,
        }
    }

    #[must_use]
    pub fn with_scale(self, scale: Option<Tensor>) -> Self {
        Self { scale, ..self }
    }
}

/// One copy of a matrix, whose lines run along K.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a> {
    pub codes: &'a Tensor,
    pub of: &'a Quantised,
    is_transposed: bool,
}

/// Fails if `device` cannot multiply in FP8.
pub(crate) fn check_device(device: &Device) -> Result<()> {
    match device {
        Device::Cpu => Ok(()),
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => cuda::check_capability(),
        _ => fail(
            NAME,
            "the device",
            "be the CPU or a CUDA GPU",
            format!("{:?}", device.location()),
        ),
    }
}

impl Quantised {
    /// The matrix that has the rows of all `parts`. Their last axis is a multiple of the alignment, and
    /// so are the rows of all but the last.
    pub fn new(parts: &[Tensor], request: Request) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if parts[0].device().is_cuda() {
            return cuda::quantise(parts, request);
        }
        cpu::quantise(parts, request)
    }

    /// The output of `gate` for the halves of `gate_up`.
    pub fn of_gate(gate: Gate, gate_up: &Tensor, request: Request) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if gate_up.device().is_cuda() {
            return cuda::gate(gate, gate_up, request);
        }
        Self::new(&[gate.packed_forward(gate_up)?.into_tensor()], request)
    }

    /// The gradient of `gate_up` from that of the gate's output, and that output again. The second
    /// request must have its scale.
    pub fn of_gate_gradient(
        gate: Gate,
        [dy, gate_up]: [&Tensor; 2],
        requests: [Request; 2],
    ) -> Result<[Self; 2]> {
        #[cfg(feature = "cuda")]
        if gate_up.device().is_cuda() {
            return cuda::gate_gradient(gate, [dy, gate_up], requests);
        }
        let [of_gradient, of_output] = requests;
        let dgate_up = gate.packed_backward(dy, gate_up, false)?.dgate_up;
        Ok([
            Self::new(&[dgate_up], of_gradient)?,
            Self::of_gate(gate, gate_up, of_output)?,
        ])
    }

    /// The request for another conversion of the same values.
    pub fn again(&self, plain: bool, transposed: bool) -> Request {
        Request {
            format: self.format,
            plain,
            transposed,
            scale: Some(self.scale.clone()),
            groups: self.groups.clone(),
        }
    }

    /// Itself if it has the transposed copy, and otherwise that copy, from the `parts` that it was made of.
    pub fn or_transposed_from(&self, parts: &[Tensor]) -> Result<Self> {
        match (&self.transposed, parts) {
            (Some(_), _) => Ok(self.clone()),
            (None, []) => candle_core::bail!("{NAME}: an operand was not kept"),
            (None, _) => Self::new(parts, self.again(false, true)),
        }
    }

    /// Frees the copy that only the forward pass reads.
    #[must_use]
    pub fn without_plain(self) -> Self {
        Self {
            plain: None,
            ..self
        }
    }

    pub fn plain(&self) -> Result<Factor<'_>> {
        self.factor(&self.plain, false)
    }

    pub fn transposed(&self) -> Result<Factor<'_>> {
        self.factor(&self.transposed, true)
    }

    fn factor<'a>(&'a self, codes: &'a Option<Tensor>, is_transposed: bool) -> Result<Factor<'a>> {
        let codes = codes.as_ref().context("an FP8 copy is missing")?;
        Ok(Factor {
            codes,
            of: self,
            is_transposed,
        })
    }
}

impl Factor<'_> {
    /// On the CPU, the values of the matrix itself in f32, whichever copy this is.
    pub fn values(self) -> Result<Tensor> {
        cpu::values(self)
    }

    /// `self other^T + bias`, summed in f32 and rounded once.
    pub fn times_transposed(
        self,
        other: Self,
        bias: Option<&Tensor>,
        dest: Dest,
    ) -> Result<Output> {
        #[cfg(feature = "cuda")]
        if self.codes.device().is_cuda() {
            return cuda::multiply([self, other], bias, dest);
        }
        cpu::multiply([self, other], bias, dest)
    }
}
