//! What an optimizer keeps for one variable.

use candle_core::{DType, Device, Result, Tensor};

use super::StatePrecision;
use super::algorithm::Method;
use super::rounding::{BLOCK, Noise};
use crate::backend::dtype::compute_dtype;

/// It lives on the variable's device.
#[derive(Debug)]
pub(super) struct State {
    pub precision: StatePrecision,
    /// A u32 scalar. Only the device knows whether a step was taken.
    pub steps: Tensor,
    /// Those that [`Method::moments`] names.
    pub moments: Vec<Moment>,
    /// The f32 master weights of a half-precision variable. An element counts only while it rounds
    /// to the variable's, and is otherwise taken from there, so that it never undoes a `Var::set`.
    pub master: Option<Tensor>,
}

#[derive(Debug)]
pub(super) struct Moment {
    /// Of the variable's shape.
    pub values: Tensor,
    /// Beside 8-bit codes, each block's largest size in bf16.
    pub tops: Option<Tensor>,
}

impl StatePrecision {
    /// The dtype of the moments' values.
    pub(super) fn dtype(self, variable: &Tensor) -> DType {
        match self {
            Self::F32 => compute_dtype(variable.dtype()),
            Self::BF16 => DType::BF16,
            Self::Int8 => DType::U8,
        }
    }

    /// The number of a moment's tops, if it has any.
    pub(super) fn tops(self, variable: &Tensor) -> Option<usize> {
        (self == Self::Int8).then(|| variable.elem_count().div_ceil(BLOCK))
    }

    pub(super) fn has_master(self, variable: &Tensor) -> bool {
        !self.is_small() && variable.dtype() != self.dtype(variable)
    }

    /// The dtype of a sum of gradients.
    pub(super) fn sum_dtype(self, variable: &Tensor) -> DType {
        if self.is_small() {
            variable.dtype()
        } else {
            self.dtype(variable)
        }
    }
}

impl Moment {
    pub fn zeros(variable: &Tensor, precision: StatePrecision, device: &Device) -> Result<Self> {
        let tops = precision
            .tops(variable)
            .map(|count| Tensor::zeros(count, DType::BF16, device));
        Ok(Self {
            values: Tensor::zeros(variable.shape(), precision.dtype(variable), device)?,
            tops: tops.transpose()?,
        })
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.values].into_iter().chain(&self.tops)
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(Self {
            values: self.values.to_device(device)?,
            tops: self
                .tops
                .as_ref()
                .map(|tops| tops.to_device(device))
                .transpose()?,
        })
    }
}

impl State {
    pub fn new(
        variable: &Tensor,
        method: &Method,
        precision: StatePrecision,
        device: &Device,
    ) -> Result<Self> {
        let moments = method
            .moments()
            .iter()
            .map(|_| Moment::zeros(variable, precision, device));
        Ok(Self {
            precision,
            steps: Tensor::zeros((), DType::U32, device)?,
            moments: moments.collect::<Result<_>>()?,
            master: blank_master(variable, precision, device)?,
        })
    }

    /// This state of `variable`, which is on the host, on the variable's device and in `precision`.
    pub fn converted(self, variable: &Tensor, precision: StatePrecision) -> Result<Self> {
        let (device, is_kept) = (variable.device(), precision == self.precision);
        let convert = |(number, moment): (usize, &Moment)| match is_kept {
            true => moment.to_device(device),
            false => Moment::rounded(
                &moment.widened(number)?,
                number,
                precision,
                Noise::of_step(0),
            )?
            .to_device(device),
        };
        Ok(Self {
            precision,
            steps: self.steps.to_device(device)?,
            moments: self
                .moments
                .iter()
                .enumerate()
                .map(convert)
                .collect::<Result<_>>()?,
            master: match self.master.filter(|_| is_kept) {
                Some(master) => Some(master.to_device(device)?),
                None => blank_master(variable, precision, device)?,
            },
        })
    }
}

fn blank_master(
    variable: &Tensor,
    precision: StatePrecision,
    device: &Device,
) -> Result<Option<Tensor>> {
    let zeros = || Tensor::zeros(variable.shape(), DType::F32, device);
    precision.has_master(variable).then(zeros).transpose()
}
