//! Sums the terms of a node's gradient. The first is never copied, and any sum is taken in f32.

use candle_core::{Context, DType, Result, Tensor};

use super::is_fused_gradient;
use crate::backend::dtype::compute_dtype;
use crate::kernels::strided::{Formula, MOST_INPUTS, map};

/// A gradient, times a factor that the next kernel to read it applies. So the scale of attention's
/// scores costs no pass of its own.
#[derive(Clone)]
pub(super) struct Scaled {
    pub tensor: Tensor,
    pub factor: f64,
}

impl From<Tensor> for Scaled {
    fn from(tensor: Tensor) -> Self {
        Self {
            tensor,
            factor: 1.0,
        }
    }
}

impl Scaled {
    /// The factor stays near 1, and out of f16, so that what is computed before it is applied neither
    /// overflows nor underflows.
    pub fn times(&self, factor: f64) -> Result<Self> {
        let (tensor, factor) = (self.tensor.clone(), self.factor * factor);
        let range = if tensor.dtype() == DType::F16 {
            1.0
        } else {
            256.0
        };
        let scaled = Self { tensor, factor };
        match (1.0 / range..=range).contains(&factor.abs()) {
            true => Ok(scaled),
            false => scaled.value().map(Self::from),
        }
    }

    /// The result of a `linear` function of the gradient.
    pub fn through(&self, linear: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            tensor: linear(&self.tensor)?,
            factor: self.factor,
        })
    }

    pub fn value(&self) -> Result<Tensor> {
        match self.factor {
            1.0 => Ok(self.tensor.clone()),
            factor => self.tensor.affine(factor, 0.0),
        }
    }

    pub fn contiguous(&self) -> Result<Tensor> {
        self.value()?.contiguous()
    }

    /// The elementwise product with `other`.
    pub fn mul(&self, other: &Tensor) -> Result<Tensor> {
        let Self { tensor, factor } = self;
        match is_fused_gradient(tensor) {
            true => Ok(map(
                Formula::Mul(*factor as f32),
                &[tensor, other],
                tensor.dtype(),
            )?
            .into_tensor()),
            false => self.value()?.mul(other),
        }
    }
}

pub(super) enum Term {
    Whole(Scaled),
    Slice(Slice),
}

impl<T: Into<Scaled>> From<T> for Term {
    fn from(whole: T) -> Self {
        Self::Whole(whole.into())
    }
}

/// The gradient of a `narrow`, which is zero elsewhere.
pub(super) struct Slice {
    pub axis: usize,
    pub start: usize,
    pub values: Tensor,
}

#[derive(Default)]
pub(super) struct Accumulator {
    /// They wait until one kernel can take several.
    terms: Vec<Scaled>,
    /// The sum of earlier terms, in the compute dtype.
    total: Option<Tensor>,
    /// They wait until they can be joined, so that a loop over time steps pads none of them.
    slices: Vec<Slice>,
    elements_in_slices: usize,
}

impl Accumulator {
    pub fn add(&mut self, term: Term, node: &Tensor) -> Result<()> {
        match term {
            Term::Whole(whole) => self.add_whole(whole),
            Term::Slice(slice) => {
                self.elements_in_slices += slice.values.elem_count();
                self.slices.push(slice);
                match self.elements_in_slices > MOST_INPUTS * node.elem_count() {
                    true => self.join_slices(node),
                    false => Ok(()),
                }
            }
        }
    }

    fn add_whole(&mut self, term: Scaled) -> Result<()> {
        if self.terms.len() == MOST_INPUTS {
            let part = sum(&self.terms, compute_dtype(term.tensor.dtype()))?;
            self.total = Some(
                self.total
                    .as_ref()
                    .map_or(Ok(part.clone()), |total| total + &part)?,
            );
            self.terms.clear();
        }
        self.terms.push(term);
        Ok(())
    }

    /// Makes one term of each run of slices that do not overlap.
    fn join_slices(&mut self, node: &Tensor) -> Result<()> {
        self.elements_in_slices = 0;
        let mut slices = std::mem::take(&mut self.slices);
        slices.sort_by_key(|slice| (slice.axis, slice.start));
        while let Some(&Slice { axis, .. }) = slices.first() {
            let zero = Tensor::zeros((), node.dtype(), node.device())?;
            let gap = |len: usize| {
                let mut dims = node.dims().to_vec();
                dims[axis] = len;
                (len > 0).then(|| zero.broadcast_as(dims)).transpose()
            };
            let (mut parts, mut end) = (Vec::new(), 0);
            for slice in std::mem::take(&mut slices) {
                if slice.axis != axis || slice.start < end {
                    slices.push(slice);
                    continue;
                }
                parts.extend(gap(slice.start - end)?);
                end = slice.start + slice.values.dim(axis)?;
                parts.push(slice.values);
            }
            parts.extend(gap(node.dim(axis)? - end)?);
            self.add_whole(Tensor::cat(&parts, axis)?.into())?;
        }
        Ok(())
    }

    /// The contiguous sum so far, which becomes the only term.
    pub fn settle(&mut self, node: &Tensor) -> Result<Tensor> {
        let sum = std::mem::take(self).finish(node)?.contiguous()?;
        self.terms.push(sum.clone().into());
        Ok(sum)
    }

    pub fn finish(mut self, node: &Tensor) -> Result<Scaled> {
        self.join_slices(node)?;
        let Some(total) = self.total else {
            return match self.terms.len() {
                0 | 1 => self.terms.pop().context("a node has no gradient"),
                _ => sum(&self.terms, node.dtype()).map(Scaled::from),
            };
        };
        let total = (sum(&self.terms, total.dtype())? + total)?;
        total.to_dtype(node.dtype()).map(Scaled::from)
    }
}

/// In the terms' dtype, or their compute dtype.
fn sum(terms: &[Scaled], dtype: DType) -> Result<Tensor> {
    let first = &terms[0].tensor;
    if is_fused_gradient(first) && (dtype == first.dtype() || terms.len() == MOST_INPUTS) {
        let factors = std::array::from_fn(|i| terms.get(i).map_or(0.0, |term| term.factor as f32));
        let tensors = Vec::from_iter(terms.iter().map(|term| &term.tensor));
        return Ok(map(Formula::sum(factors), &tensors, dtype)?.into_tensor());
    }
    if first.elem_count() == 0 {
        return Tensor::zeros(first.shape(), dtype, first.device());
    }
    let wide = |term: &Scaled| term.through(|t| t.to_dtype(compute_dtype(dtype)))?.value();
    let total = terms[1..]
        .iter()
        .try_fold(wide(&terms[0])?, |total, term| total + wide(term)?);
    total?.to_dtype(dtype)
}
