//! One grouped GEMM on checked arguments, whose groups differ only in their rows.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::options::{GemmLayout, GroupedGemmOptions, Groups, Splits};
use super::{cpu, reference};
use crate::autograd::dispatch::has_kernel;
use crate::backend::index_error::read_ends;
use crate::backend::output::Output;
use crate::kernels::activation::op::Function;

/// What a packed tensor's first axis counts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Packing {
    Rows,
    Groups,
}

impl<'a> Groups<'a> {
    pub(crate) fn tensors(self) -> &'a [Tensor] {
        match self {
            Self::Packed(tensor) => std::slice::from_ref(tensor),
            Self::Listed(tensors) => tensors,
        }
    }

    pub(crate) fn dtype(self) -> DType {
        self.tensors()[0].dtype()
    }

    /// The same arrangement of other tensors.
    pub(crate) fn with(self, tensors: &[Tensor]) -> Groups<'_> {
        match self {
            Self::Packed(_) => Groups::Packed(&tensors[0]),
            Self::Listed(_) => Groups::Listed(tensors),
        }
    }

    /// The tensor of `group`, which has `rows`.
    pub(crate) fn part(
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
    pub(crate) fn views(self, view: impl Fn(Tensor) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        self.tensors().iter().map(|t| view(t.detach())).collect()
    }
}

impl GemmLayout {
    /// How the second operand and the result are packed.
    pub(crate) fn packings(self) -> [Packing; 2] {
        match self {
            Self::WeightGradient => [Packing::Rows, Packing::Groups],
            _ => [Packing::Groups, Packing::Rows],
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct GroupedGemm<'a> {
    pub(crate) name: &'static str,
    pub(crate) layout: GemmLayout,
    pub(crate) a: Groups<'a>,
    pub(crate) b: Groups<'a>,
    pub(crate) splits: Splits<'a>,
    pub(crate) options: GroupedGemmOptions<'a>,
    pub(crate) groups: usize,
    /// The rows of all groups, and those past the last one.
    pub(crate) rows: usize,
    pub(crate) a_columns: usize,
    /// The columns of the result.
    pub(crate) columns: usize,
    pub(crate) dtype: DType,
    pub(crate) bias_gradient_dtype: DType,
    pub(crate) keeps_before_gelu: bool,
}

/// The packed results that were asked for, and not given a place.
pub(crate) struct Results {
    pub product: Option<Output>,
    pub before_gelu: Option<Output>,
    pub bias_gradient: Option<Output>,
}

impl<'a> GroupedGemm<'a> {
    pub(crate) fn run(self) -> Result<Results> {
        if !has_kernel(self.first()) {
            return reference::run(self);
        }
        // Weights that are stored transposed only make it the other product.
        let is_transposed = |t: &Tensor| matches!(t.stride(), [.., 1, across] if *across != 1);
        let flips =
            self.layout != GemmLayout::WeightGradient && self.b.tensors().iter().all(is_transposed);
        let flipped = flips.then(|| self.b.views(|b| b.t())).transpose()?;
        let b = flipped.as_ref().map_or(self.b, |b| self.b.with(b));
        let call = GroupedGemm { b, ..self };
        let b_transposed = (self.layout != GemmLayout::Forward) != flips;
        #[cfg(feature = "cuda")]
        if self.first().device().is_cuda() {
            return cuda::Launch::new(call, b_transposed)?.run();
        }
        cpu::run(call, b_transposed)
    }

    /// Has the operands' dtype and device.
    pub(crate) fn first(&self) -> &'a Tensor {
        &self.a.tensors()[0]
    }

    pub(crate) fn is_grouped_along_k(self) -> bool {
        self.layout == GemmLayout::WeightGradient
    }

    pub(crate) fn gelu(self) -> Option<Function> {
        self.options.gelu.map(Function::gelu)
    }

    pub(crate) fn dims(self) -> Vec<usize> {
        if self.is_grouped_along_k() {
            vec![self.groups, self.a_columns, self.columns]
        } else {
            vec![self.rows, self.columns]
        }
    }

    /// Whether the bias gradient sums the result instead of `dy`.
    pub(crate) fn sums_result(self) -> bool {
        self.options.bias_gradient && self.options.before_gelu.is_some()
    }

    pub(crate) fn bias_gradient_dims(self) -> [usize; 2] {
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
    pub(crate) fn ranges(self) -> Result<Vec<Range<usize>>> {
        let ends = match self.splits {
            Splits::Sizes(sizes) => return Ok(ranges_of(sizes)),
            Splits::Ends(ends) => read_ends(self.name, "ends", ends, self.rows)?,
        };
        let starts = std::iter::once(&0).chain(&ends);
        Ok(starts.zip(&ends).map(|(&start, &end)| start..end).collect())
    }
}

pub(crate) fn ranges_of(sizes: &[usize]) -> Vec<Range<usize>> {
    let mut end = 0;
    let range = |size: &usize| {
        end += size;
        end - size..end
    };
    sizes.iter().map(range).collect()
}
