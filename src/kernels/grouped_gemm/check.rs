//! Checks a grouped GEMM's arguments, before anything is written.

use std::fmt::Display;

use candle_core::{DType, Result};

use super::MAX_GROUPS;
use super::call::{GroupedGemm, Packing};
use super::options::{GemmLayout, GroupedGemmOptions, Groups, Splits};
use crate::backend::check::{Check, fail};
use crate::backend::dtype::is_kernel_dtype;
use crate::backend::in_place::check_outputs;

/// The kernels count rows and columns in 32 bits.
const MAX_EXTENT: usize = (1 << 31) - (1 << 10);

#[derive(Clone, Copy)]
struct Argument<'a> {
    name: &'static str,
    groups: Groups<'a>,
    packing: Packing,
    /// The rank of one group's tensor.
    rank: usize,
}

impl<'a> Argument<'a> {
    fn matrices(name: &'static str, groups: Groups<'a>, packing: Packing) -> Self {
        Self {
            name,
            groups,
            packing,
            rank: 2,
        }
    }

    fn vectors(name: &'static str, groups: Groups<'a>) -> Self {
        Self {
            name,
            groups,
            packing: Packing::Groups,
            rank: 1,
        }
    }

    fn name_in(self, group: usize) -> String {
        format!("{} of group {group}", self.name)
    }

    /// The name of its `i`-th tensor.
    fn label(self, i: usize) -> String {
        match self.groups {
            Groups::Packed(_) => self.name.to_string(),
            Groups::Listed(_) => self.name_in(i),
        }
    }

    fn check_ranks(self, operator: &str) -> Result<()> {
        let stacked = matches!(self.groups, Groups::Packed(_)) && self.packing == Packing::Groups;
        let rank = self.rank + usize::from(stacked);
        for (i, tensor) in self.groups.tensors().iter().enumerate() {
            let got = || format!("shape {:?}", tensor.dims());
            if tensor.rank() != rank {
                return fail(operator, &self.label(i), format!("have rank {rank}"), got());
            }
            if tensor.dims().iter().any(|&size| size > MAX_EXTENT) {
                return fail(
                    operator,
                    &self.label(i),
                    format!("have no axis above {MAX_EXTENT}"),
                    got(),
                );
            }
        }
        Ok(())
    }

    /// Where only the device knows a group's `size`, it has the shape of all rows.
    fn dims(self, group: usize, size: Option<usize>) -> Vec<usize> {
        match (self.groups, self.packing) {
            (Groups::Listed(tensors), _) => tensors[group].dims().to_vec(),
            (Groups::Packed(tensor), Packing::Groups) => tensor.dims()[1..].to_vec(),
            (Groups::Packed(tensor), Packing::Rows) => {
                vec![size.unwrap_or(tensor.dims()[0]), tensor.dims()[1]]
            }
        }
    }
}

/// Arguments that fit together.
pub(crate) struct Checked<'a> {
    name: &'static str,
    layout: GemmLayout,
    a: Argument<'a>,
    b: Argument<'a>,
    options: GroupedGemmOptions<'a>,
    /// Empty if `ends` has them.
    pub sizes: Vec<usize>,
    groups: usize,
    rows: usize,
}

impl<'a> Checked<'a> {
    pub fn new(
        name: &'static str,
        layout: GemmLayout,
        a: Groups<'a>,
        b: Groups<'a>,
        options: GroupedGemmOptions<'a>,
    ) -> Result<Self> {
        let [a_name, b_name] = match layout {
            GemmLayout::Forward => ["x", "weight"],
            GemmLayout::InputGradient => ["dy", "weight"],
            GemmLayout::WeightGradient => ["dy", "x"],
        };
        let mut checked = Self {
            name,
            layout,
            a: Argument::matrices(a_name, a, Packing::Rows),
            b: Argument::matrices(b_name, b, layout.packings()[0]),
            options,
            sizes: Vec::new(),
            groups: 0,
            rows: 0,
        };
        checked.check_options()?;
        checked
            .arguments()
            .try_for_each(|argument| argument.check_ranks(name))?;
        checked.divide()?;
        checked
            .arguments()
            .try_for_each(|argument| checked.check_count(argument))?;
        checked.check_dtypes()?;
        let any_listed = checked
            .arguments()
            .any(|argument| matches!(argument.groups, Groups::Listed(_)));
        (0..if any_listed { checked.groups } else { 1 })
            .try_for_each(|group| checked.check_shapes(group))?;
        checked.check_outputs()?;
        Ok(checked)
    }

    fn fail<T>(&self, argument: &str, expected: impl Display, got: impl Display) -> Result<T> {
        fail(self.name, argument, expected, got)
    }

    /// The bias and what GELU saw, then the two outputs.
    fn optional(&self) -> [Option<Argument<'a>>; 4] {
        let (options, packing) = (self.options, self.layout.packings()[1]);
        [
            options.bias.map(|bias| Argument::vectors("bias", bias)),
            options
                .before_gelu
                .map(|saved| Argument::matrices("before_gelu", saved, packing)),
            options
                .output
                .map(|output| Argument::matrices("output", output, packing)),
            options
                .bias_gradient_output
                .map(|output| Argument::vectors("bias gradient", output)),
        ]
    }

    fn arguments(&self) -> impl Iterator<Item = Argument<'a>> + use<'a> {
        [self.a, self.b]
            .into_iter()
            .chain(self.optional().into_iter().flatten())
    }

    fn check_options(&self) -> Result<()> {
        let (options, layout) = (self.options, format!("{:?}", self.layout));
        if self.layout == GemmLayout::WeightGradient
            && (options.bias.is_some() || options.gelu.is_some())
        {
            return self.fail(
                "layout",
                "be Forward or InputGradient for a bias or GELU",
                layout,
            );
        }
        if self.layout == GemmLayout::Forward
            && options.bias_gradient
            && options.before_gelu.is_none()
        {
            return self.fail("layout", "be a gradient's for a bias gradient", layout);
        }
        if options.accumulate && options.output.is_none() {
            return self.fail("output", "be given to accumulate", "none");
        }
        Ok(())
    }

    /// Finds the groups and their rows.
    fn divide(&mut self) -> Result<()> {
        let listed_rows = self.arguments().find_map(|argument| match argument.groups {
            Groups::Listed(tensors) if argument.packing == Packing::Rows => {
                Some((argument.name, tensors))
            }
            _ => None,
        });
        match (self.options.splits, listed_rows) {
            (Some(Splits::Sizes(sizes)), _) => self.sizes = sizes.to_vec(),
            (None, Some((_, tensors))) => {
                self.sizes = tensors.iter().map(|t| t.dims()[0]).collect()
            }
            (None, None) => {
                return self.fail("packed rows", "be split by sizes or ends", "neither");
            }
            (Some(Splits::Ends(_)), Some((name, _))) => {
                return self.fail(name, "be packed to be split by ends", "a list");
            }
            (Some(Splits::Ends(ends)), None) => {
                let first = &self.a.groups.tensors()[0];
                Check::any(self.name, self.a.name, first).tensor(
                    "ends",
                    Some(ends),
                    &[ends.elem_count()],
                    [DType::U32; 2],
                )?;
                if self.per_group() && self.layout != GemmLayout::WeightGradient {
                    return self.fail("rows", "be split by sizes for one result per group", "ends");
                }
                (self.groups, self.rows) = (ends.elem_count(), first.dims()[0]);
            }
        }
        if !self.sizes.is_empty() {
            self.groups = self.sizes.len();
            self.rows = self
                .sizes
                .iter()
                .fold(0, |sum, size| size.saturating_add(sum));
        }
        if !(1..=MAX_GROUPS).contains(&self.groups) {
            return self.fail(
                "the groups",
                format!("number 1 to {MAX_GROUPS}"),
                self.groups,
            );
        }
        if self.rows > MAX_EXTENT {
            return self.fail(
                "the groups",
                format!("have at most {MAX_EXTENT} rows"),
                self.rows,
            );
        }
        Ok(())
    }

    fn check_count(&self, argument: Argument) -> Result<()> {
        let (expected, what, got) = match (argument.groups, argument.packing) {
            (Groups::Listed(tensors), _) => (self.groups, "groups", tensors.len()),
            (Groups::Packed(tensor), Packing::Groups) => (self.groups, "groups", tensor.dims()[0]),
            (Groups::Packed(tensor), Packing::Rows) => (self.rows, "rows", tensor.dims()[0]),
        };
        if got == expected {
            return Ok(());
        }
        let got = match argument.groups {
            Groups::Packed(tensor) => format!("shape {:?}", tensor.dims()),
            Groups::Listed(_) => format!("a list of {got}"),
        };
        self.fail(argument.name, format!("have {expected} {what}"), got)
    }

    fn check_dtypes(&self) -> Result<()> {
        let first = &self.a.groups.tensors()[0];
        let check = Check::float(self.name, self.a.name, first)?;
        let check_free = |name: &str, dtype: DType| match first.dtype() {
            factors if factors == dtype || (is_kernel_dtype(factors) && is_kernel_dtype(dtype)) => {
                Ok(())
            }
            factors if is_kernel_dtype(factors) => {
                self.fail(name, "have dtype f32, f16 or bf16", dtype.as_str())
            }
            factors => self.fail(
                name,
                format!("have dtype {}", factors.as_str()),
                dtype.as_str(),
            ),
        };
        for (place, argument) in self.arguments().enumerate() {
            let dtype = match (place, argument.name) {
                (0 | 1, _) => first.dtype(),
                (_, "output") => self.dtype(),
                _ => argument.groups.dtype(),
            };
            check_free(argument.name, dtype)?;
            for (i, tensor) in argument.groups.tensors().iter().enumerate() {
                if tensor.dtype() != dtype || !tensor.device().same_device(first.device()) {
                    check.tensor(&argument.label(i), Some(tensor), tensor.dims(), [dtype; 2])?;
                }
            }
        }
        check_free("output", self.dtype())
    }

    fn dtype(&self) -> DType {
        self.options
            .dtype
            .unwrap_or(self.options.output.unwrap_or(self.a.groups).dtype())
    }

    pub fn per_group(&self) -> bool {
        self.options.per_group || matches!(self.options.output, Some(Groups::Listed(_)))
    }

    /// The columns of `a` and of the result.
    fn widths(&self, group: usize) -> [usize; 2] {
        let axis = usize::from(self.layout != GemmLayout::Forward);
        [self.a.dims(group, None)[1], self.b.dims(group, None)[axis]]
    }

    /// Whether one launch can serve all groups.
    pub fn is_uniform(&self) -> bool {
        let packed = |argument: Argument| matches!(argument.groups, Groups::Packed(_));
        (packed(self.a) && packed(self.b))
            || (1..self.groups).all(|group| self.widths(group) == self.widths(0))
    }

    fn check_shapes(&self, group: usize) -> Result<()> {
        let size = self.sizes.get(group).copied();
        let (a, b) = (self.a.dims(group, size), self.b.dims(group, size));
        let expect = |argument: Argument, dims: &[usize], reason: &dyn Fn() -> String| {
            let got = argument.dims(group, size);
            if got == dims {
                return Ok(());
            }
            let expected = format!("have shape {dims:?} to match {}", reason());
            self.fail(&argument.name_in(group), expected, format!("{got:?}"))
        };
        expect(self.a, &[size.unwrap_or(a[0]), a[1]], &|| {
            "its size".to_string()
        })?;
        let (b_dims, result) = match self.layout {
            GemmLayout::Forward => ([b[0], a[1]], [a[0], b[0]]),
            GemmLayout::InputGradient => ([a[1], b[1]], [a[0], b[1]]),
            GemmLayout::WeightGradient => ([a[0], b[1]], [a[1], b[1]]),
        };
        expect(self.b, &b_dims, &|| format!("{} {a:?}", self.a.name))?;
        let summed = if self.options.before_gelu.is_some() {
            result[1]
        } else {
            a[1]
        };
        for (argument, dims) in
            self.optional()
                .into_iter()
                .zip([&result[1..], &result, &result, &[summed]])
        {
            let factors = || format!("{} {a:?} and {} {b:?}", self.a.name, self.b.name);
            argument.map_or(Ok(()), |argument| expect(argument, dims, &factors))?;
        }
        if self.widths(group) != self.widths(0) && (size.is_none() || !self.per_group()) {
            let first = self.b.dims(0, self.sizes.first().copied());
            let expected = format!(
                "have the widths of group 0, {first:?}, unless rows have known sizes and results are one per group"
            );
            return self.fail(&self.b.name_in(group), expected, format!("{b:?}"));
        }
        Ok(())
    }

    fn check_outputs(&self) -> Result<()> {
        let [bias, before_gelu, output, bias_gradient] = self.optional();
        let tensors = |argument: Argument<'a>| argument.groups.tensors();
        let outputs: Vec<_> = [output, bias_gradient].into_iter().flatten().collect();
        for argument in &outputs {
            if let Some(i) = tensors(*argument).iter().position(|t| !t.is_contiguous()) {
                let strides = format!("strides {:?}", tensors(*argument)[i].stride());
                return self.fail(&argument.label(i), "be contiguous", strides);
            }
        }
        let inputs = [Some(self.a), Some(self.b), bias, before_gelu]
            .into_iter()
            .flatten();
        check_outputs(
            self.name,
            outputs.into_iter().flat_map(tensors),
            inputs.flat_map(tensors),
        )
    }

    /// All groups at once, if they are uniform.
    pub fn call(&self) -> GroupedGemm<'_> {
        let ([a_columns, columns], options) = (self.widths(0), self.options);
        GroupedGemm {
            name: self.name,
            layout: self.layout,
            a: self.a.groups,
            b: self.b.groups,
            splits: options.splits.unwrap_or(Splits::Sizes(&self.sizes)),
            options,
            groups: self.groups,
            rows: self.rows,
            a_columns,
            columns,
            dtype: self.dtype(),
            bias_gradient_dtype: options
                .bias_gradient_output
                .map_or(self.dtype(), Groups::dtype),
            keeps_before_gelu: options.gelu.is_some() && options.before_gelu.is_none(),
        }
    }
}
