//! Argument checks. An error names the operator, the argument, what was expected and what came.

use std::fmt::Display;
use std::ops::RangeInclusive;

use candle_core::{DType, Error, Result, Tensor};

use super::dtype::compute_dtype;

/// Kernels count within a plane in 32 bits, with room for a sum of such counts.
pub(crate) const LARGEST_PLANE: usize = 1 << 29;

pub(crate) fn fail<T>(
    operator: &str,
    argument: &str,
    expected: impl Display,
    got: impl Display,
) -> Result<T> {
    Err(Error::Msg(format!("{operator}: {argument} must {expected}, got {got}")).bt())
}

pub(crate) fn check_eps(operator: &str, eps: f64) -> Result<()> {
    if eps.is_finite() && eps >= 0.0 {
        return Ok(());
    }
    fail(operator, "eps", "be finite and not negative", eps)
}

/// Checks arguments against `x`, the operator's main input.
pub(crate) struct Check<'a> {
    operator: &'static str,
    x_name: &'static str,
    x: &'a Tensor,
}

impl<'a> Check<'a> {
    /// `x` may have any dtype and rank.
    pub fn any(operator: &'static str, x_name: &'static str, x: &'a Tensor) -> Self {
        Self {
            operator,
            x_name,
            x,
        }
    }

    /// `x` must be a float tensor.
    pub fn float(operator: &'static str, x_name: &'static str, x: &'a Tensor) -> Result<Self> {
        let check = Self::any(operator, x_name, x);
        if !x.dtype().is_float() {
            return check.fail(x_name, "have a float dtype", x.dtype().as_str());
        }
        Ok(check)
    }

    /// `x` must be a float tensor of at least `axes` axes.
    pub fn new(
        operator: &'static str,
        x_name: &'static str,
        x: &'a Tensor,
        axes: usize,
    ) -> Result<Self> {
        let check = Self::float(operator, x_name, x)?;
        if axes == 0 {
            return check.fail("axes", "be at least 1", axes);
        }
        if x.rank() < axes {
            let expected = format!("have rank {axes} or more");
            return check.fail(x_name, expected, format!("shape {:?}", x.dims()));
        }
        Ok(check)
    }

    pub fn fail<T>(&self, argument: &str, expected: impl Display, got: impl Display) -> Result<T> {
        fail(self.operator, argument, expected, got)
    }

    pub fn eps(&self, eps: f64) -> Result<()> {
        check_eps(self.operator, eps)
    }

    pub fn within(&self, name: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
        match range.clone().into_inner() {
            _ if range.contains(&value) => Ok(()),
            (least, most) if least == most => self.fail(name, format!("be {least}"), value),
            (least, most) => self.fail(name, format!("be from {least} to {most}"), value),
        }
    }

    /// `x` is `[batch, channels]` planes of so many `axes`, and a plane has elements.
    pub fn planes(&self, axes: usize) -> Result<()> {
        let (dims, sizes) = (self.x.dims(), ["length", "height, width"][axes - 1]);
        if dims.len() != axes + 2 || dims[2..].contains(&0) {
            let expected = format!(
                "have rank {} and no empty plane, as [batch, channels, {sizes}]",
                axes + 2
            );
            return self.fail(self.x_name, expected, format!("shape {dims:?}"));
        }
        self.plane("planes", [dims[2], dims.get(3).copied().unwrap_or(1)])
    }

    pub fn plane(&self, name: &str, [height, width]: [usize; 2]) -> Result<()> {
        if height.saturating_mul(width) <= LARGEST_PLANE {
            return Ok(());
        }
        self.fail(
            name,
            "have at most 2^29 elements",
            format!("{height} x {width}"),
        )
    }

    /// The bytes of a result of this shape can be counted.
    pub fn result(&self, dims: &[usize]) -> Result<()> {
        let mut sizes = dims.iter().map(|&size| size.max(1));
        match sizes.try_fold(2 * size_of::<f64>(), usize::checked_mul) {
            Some(_) => Ok(()),
            None => self.fail("the result", "fit in memory", format!("shape {dims:?}")),
        }
    }

    /// Has one of the dtypes of indices.
    pub fn integers(&self, name: &str, tensor: &Tensor) -> Result<()> {
        match tensor.dtype() {
            DType::U8 | DType::U32 | DType::I64 => Ok(()),
            other => self.fail(name, "have dtype u8, u32 or i64", other.as_str()),
        }
    }

    /// The shape, dtype and device of `x`.
    pub fn like_x(&self, name: &str, tensor: Option<&Tensor>) -> Result<()> {
        self.tensor(name, tensor, self.x.dims(), [self.x.dtype(); 2])
    }

    /// The dtype and device of `x`.
    pub fn like_x_but_shaped(&self, name: &str, tensor: &Tensor, dims: &[usize]) -> Result<()> {
        self.tensor(name, Some(tensor), dims, [self.x.dtype(); 2])
    }

    /// The dtype of `x`, or f32 under half precision.
    pub fn parameter(&self, name: &str, tensor: Option<&Tensor>, dims: &[usize]) -> Result<()> {
        let dtype = self.x.dtype();
        self.tensor(name, tensor, dims, [dtype, compute_dtype(dtype)])
    }

    /// The statistics that `forward::*` returned.
    pub fn stats(&self, stats: &Tensor, dims: &[usize]) -> Result<()> {
        let dtype = compute_dtype(self.x.dtype());
        self.tensor("stats", Some(stats), dims, [dtype; 2])
    }

    pub fn device(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let (expected, got) = (self.x.device(), tensor.device());
        if expected.same_device(got) {
            return Ok(());
        }
        let expected = format!("be on the device of {}, {expected:?}", self.x_name);
        self.fail(name, expected, format!("{got:?}"))
    }

    /// Has shape `dims`, one of `dtypes` and the device of `x`.
    pub fn tensor(
        &self,
        name: &str,
        tensor: Option<&Tensor>,
        dims: &[usize],
        dtypes: [DType; 2],
    ) -> Result<()> {
        let Some(tensor) = tensor else { return Ok(()) };
        if tensor.dims() != dims {
            let got = format!("{:?}", tensor.dims());
            return self.fail(name, format!("have shape {dims:?}"), got);
        }
        if !dtypes.contains(&tensor.dtype()) {
            let expected = match dtypes.map(|dtype| dtype.as_str()) {
                [first, second] if first == second => format!("have dtype {first}"),
                [first, second] => format!("have dtype {first} or {second}"),
            };
            return self.fail(name, expected, tensor.dtype().as_str());
        }
        self.device(name, tensor)
    }
}
