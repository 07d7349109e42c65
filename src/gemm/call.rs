//! One grouped product on checked arguments, whose groups differ only in their rows.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{GemmLayout, GroupedGemmOptions, Groups, Splits};
use super::{composed, cpu};
use crate::activation::operator::Function;
use crate::faults::read_ends;
use crate::plumbing::output::Output;
use crate::plumbing::route::has_kernel;

/// What a packed tensor's first axis counts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    Rows,
    Groups,
}

impl<'a> Groups<'a> {
    pub(super) fn tensors(self) -> &'a [Tensor] {
        match self {
            Self::Packed(tensor) => std::slice::from_ref(tensor),
            Self::Listed(tensors) => tensors,
        }
    }

    pub(super) fn dtype(self) -> DType {
        self.tensors()[0].dtype()
    }

    /// The same arrangement of other tensors.
    pub(super) fn with(self, tensors: &[Tensor]) -> Groups<'_> {
        match self {
            Self::Packed(_) => Groups::Packed(&tensors[0]),
            Self::Listed(_) => Groups::Listed(tensors),
        }
    }

    /// The tensor of `group`, which has `rows`.
    pub(super) fn part(
        self,
        packing: Packing,
        group: usize,
        rows: &Range<usize>,
    ) -> Result<Tensor> {
        match (self, packing) {
            (Self::Listed(tensors), _) => Ok(tensors[group].clone()),
            (Self::Packed(tensor), Packing::Groups) => tensor.get(group),
            (Self::Packed(tensor), Packing::Rows) => tensor.narrow(0, rows.start, rows.len()),
        }
    }

    /// Its tensors outside the graph, each changed by `view`.
    pub(super) fn views(self, view: impl Fn(Tensor) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        self.tensors().iter().map(|t| view(t.detach())).collect()
    }
}

impl GemmLayout {
    /// Of the second factor, and of the result.
    pub(super) fn packings(self) -> [Packing; 2] {
        match self {
            Self::WeightGradient => [Packing::Rows, Packing::Groups],
            _ => [Packing::Groups, Packing::Rows],
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) name: &'static str,
    pub(super) layout: GemmLayout,
    pub(super) a: Groups<'a>,
    pub(super) b: Groups<'a>,
    pub(super) splits: Splits<'a>,
    pub(super) options: GroupedGemmOptions<'a>,
    pub(super) groups: usize,
    /// Of all groups, and past the last.
    pub(super) rows: usize,
    pub(super) a_columns: usize,
    /// Of the result.
    pub(super) columns: usize,
    pub(super) dtype: DType,
    pub(super) bias_gradient_dtype: DType,
    pub(super) keeps_before_gelu: bool,
}

/// The packed results that were asked for, and not given a place.
pub(super) struct Results {
    pub product: Option<Output>,
    pub before_gelu: Option<Output>,
    pub bias_gradient: Option<Output>,
}

impl Call<'_> {
    pub(super) fn run(self) -> Result<Results> {
        if !has_kernel(self.first()) {
            return composed::run(self);
        }
        // Weights that are stored transposed only make it the other product.
        let is_transposed = |t: &Tensor| matches!(t.stride(), [.., 1, across] if *across != 1);
        let flips =
            self.layout != GemmLayout::WeightGradient && self.b.tensors().iter().all(is_transposed);
        let flipped = flips.then(|| self.b.views(|b| b.t())).transpose()?;
        let b = flipped.as_ref().map_or(self.b, |b| self.b.with(b));
        let call = Call { b, ..self };
        let b_transposed = (self.layout != GemmLayout::Forward) != flips;
        #[cfg(feature = "cuda")]
        if self.first().device().is_cuda() {
            return cuda::run(call, b_transposed, cuda::Powers::default());
        }
        cpu::run(call, b_transposed)
    }

    /// Has the factors' dtype and device.
    pub(super) fn first(&self) -> &Tensor {
        &self.a.tensors()[0]
    }

    pub(super) fn divides_depth(self) -> bool {
        self.layout == GemmLayout::WeightGradient
    }

    pub(super) fn gelu(self) -> Option<Function> {
        self.options.gelu.map(Function::gelu)
    }

    pub(super) fn dims(self) -> Vec<usize> {
        if self.divides_depth() {
            vec![self.groups, self.a_columns, self.columns]
        } else {
            vec![self.rows, self.columns]
        }
    }

    /// Whether the bias gradient sums the result instead of `dy`.
    pub(super) fn sums_result(self) -> bool {
        self.options.bias_gradient && self.options.before_gelu.is_some()
    }

    pub(super) fn bias_gradient_dims(self) -> [usize; 2] {
        [
            self.groups,
            if self.sums_result() {
                self.columns
            } else {
                self.a_columns
            },
        ]
    }

    /// Each group's rows. Ends on a GPU are fetched, so its kernels do without.
    pub(super) fn ranges(self) -> Result<Vec<Range<usize>>> {
        let ends = match self.splits {
            Splits::Sizes(sizes) => return Ok(ranges_of(sizes)),
            Splits::Ends(ends) => read_ends(self.name, "ends", ends, self.rows)?,
        };
        let starts = std::iter::once(&0).chain(&ends);
        Ok(starts.zip(&ends).map(|(&start, &end)| start..end).collect())
    }
}

pub(super) fn ranges_of(sizes: &[usize]) -> Vec<Range<usize>> {
    let mut end = 0;
    let range = |size: &usize| {
        end += size;
        end - size..end
    };
    sizes.iter().map(range).collect()
}
