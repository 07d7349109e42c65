//! One grouped product with its f64 reference, which any epilogue and destination can be held to.

use std::ops::Range;

use approx::abs_diff_eq;
use candle_core::{DType, Device, Tensor};
use candle_fused::GeluOptions;
use candle_fused::gemm::{GemmLayout, GroupedGemmOptions, Groups, grouped_gemm};
use rayon::prelude::*;
use testkit::bounded::{Bounded, sum};
use testkit::reference::{Given, Row, pointwise};

use crate::harness::{ROUNDINGS, arithmetic, exact, subnormal_step, unit_roundoff};
use crate::sampling::is_left_out;
use crate::support::{random, values};

pub const LAYOUTS: [GemmLayout; 3] = [
    GemmLayout::Forward,
    GemmLayout::InputGradient,
    GemmLayout::WeightGradient,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Ends,
    Sizes,
    Lists,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Destination {
    #[default]
    New,
    NewPerGroup,
    Given {
        listed: bool,
        accumulate: bool,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    pub bias: bool,
    /// Whether it has the erf form.
    pub gelu: Option<bool>,
    pub differentiates: bool,
    pub bias_gradient: bool,
    pub dtype: Option<DType>,
    pub destination: Destination,
}

pub struct Product {
    pub layout: GemmLayout,
    pub a: Tensor,
    pub b: Tensor,
    ranges: Vec<Range<usize>>,
    dims: Vec<usize>,
    exact: Row,
}

pub fn ends_of(sizes: &[usize], device: &Device) -> Tensor {
    let ends = sizes.iter().scan(0, |end, size| {
        *end += *size as u32;
        Some(*end)
    });
    Tensor::from_iter(ends, device).unwrap()
}

/// GELU's value and derivative.
pub fn gelu(erf: bool, x: Bounded, dtype: DType) -> [Bounded; 2] {
    let given = Given {
        dims: &[],
        arguments: &[],
        dys: &[],
        y: None,
        round: |v| v,
        store: &|value| value,
        composed: dtype == DType::F64,
    };
    if erf {
        pointwise::gelu_erf(&given, x)
    } else {
        pointwise::gelu(&given, x)
    }
}

impl Product {
    /// `past` rows belong to no group.
    pub fn random(
        layout: GemmLayout,
        sizes: &[usize],
        past: usize,
        [k, n]: [usize; 2],
        dtype: DType,
        device: &Device,
    ) -> Self {
        let rows = sizes.iter().sum::<usize>() + past;
        let (a, b) = match layout {
            GemmLayout::Forward => (vec![rows, k], vec![sizes.len(), n, k]),
            GemmLayout::InputGradient => (vec![rows, n], vec![sizes.len(), n, k]),
            _ => (vec![rows, n], vec![rows, k]),
        };
        // Products of about 1, where GELU bends.
        let mut b = random(2, b, dtype, device);
        if b.elem_count() > 0 {
            b = b.affine(0.125, -0.03125).unwrap();
        }
        Self::new(layout, random(1, a, dtype, device), b, sizes)
    }

    pub fn new(layout: GemmLayout, a: Tensor, b: Tensor, sizes: &[usize]) -> Self {
        let ends = ends_of(sizes, &Device::Cpu).to_vec1::<u32>().unwrap();
        let ranges: Vec<_> = ends
            .iter()
            .zip(sizes)
            .map(|(&end, size)| end as usize - size..end as usize)
            .collect();
        let ((rows, width), b_dims, left, right) =
            (a.dims2().unwrap(), b.dims(), values(&a), values(&b));
        let dims = match layout {
            GemmLayout::Forward => vec![rows, b_dims[1]],
            GemmLayout::InputGradient => vec![rows, b_dims[2]],
            _ => vec![sizes.len(), width, b_dims[1]],
        };
        let columns = dims[dims.len() - 1];
        let element = |i: usize| {
            let (line, j) = (i / columns, i % columns);
            if layout == GemmLayout::WeightGradient {
                let (range, n) = (&ranges[line / width], line % width);
                return sum(range.len(), |r| {
                    (left[(range.start + r) * width + n] * right[(range.start + r) * columns + j])
                        .into()
                });
            }
            let group = ranges.partition_point(|range| range.end <= line);
            let (across, along) = if layout == GemmLayout::Forward {
                (width, 1)
            } else {
                (1, columns)
            };
            let (depth, first) = (
                if group < sizes.len() { width } else { 0 },
                group * width * columns + j * across,
            );
            sum(depth, |d| {
                (left[line * width + d] * right[first + d * along]).into()
            })
        };
        let exact = (0..dims.iter().product())
            .into_par_iter()
            .map(element)
            .collect();
        Self {
            layout,
            a,
            b,
            ranges,
            dims,
            exact,
        }
    }

    fn by_rows(&self) -> bool {
        self.layout != GemmLayout::WeightGradient
    }

    /// The group behind element `i` of the result, if that has rows.
    fn group_of(&self, i: usize) -> Option<usize> {
        let line = i / self.dims[1..].iter().product::<usize>();
        let group = if self.by_rows() {
            self.ranges.partition_point(|range| range.end <= line)
        } else {
            line
        };
        self.ranges
            .get(group)
            .filter(|range| !range.is_empty())
            .map(|_| group)
    }

    /// Views of each group's part.
    fn split(&self, packed: &Tensor, by_rows: bool) -> Vec<Tensor> {
        let part = |(group, rows): (usize, &Range<usize>)| {
            if by_rows {
                packed.narrow(0, rows.start, rows.len())
            } else {
                packed.get(group)
            }
        };
        self.ranges
            .iter()
            .enumerate()
            .map(|group| part(group).unwrap())
            .collect()
    }

    /// Holds `got`, joined, to one rounding of its dtype and those that f32 sums of `depth` terms
    /// need. Tensor cores add 16 terms at once, and truncate: two roundings' worth each time.
    #[track_caller]
    pub fn compare(&self, what: &str, got: &[Tensor], expected: &[Bounded]) {
        let longest = self.ranges.iter().map(Range::len).max().unwrap();
        let depth = if self.by_rows() {
            self.a.dims()[1]
        } else {
            longest
        };
        let on_the_way =
            (ROUNDINGS + depth as f64 / 8.0) * unit_roundoff(arithmetic(self.a.dtype()));
        let (dtype, got) = (
            got[0].dtype(),
            got.iter().flat_map(values).collect::<Vec<_>>(),
        );
        assert_eq!(got.len(), expected.len(), "{what}");
        for (i, (got, Bounded { value, scale })) in got.iter().zip(expected).enumerate() {
            let tolerance =
                unit_roundoff(dtype) * value.abs() + on_the_way * scale + subnormal_step(dtype);
            assert!(
                abs_diff_eq!(got, value, epsilon = tolerance),
                "{:?} of {:?} and {:?}: {what}[{i}] is {got}, not {value} within {tolerance:e}",
                self.layout,
                self.a,
                self.b
            );
        }
    }

    pub fn exact(&self) -> &[Bounded] {
        &self.exact
    }

    pub fn column_sums(&self, terms: &[Bounded], width: usize) -> Row {
        let column =
            |rows: &Range<usize>, j| sum(rows.len(), |r| terms[(rows.start + r) * width + j]);
        self.ranges
            .iter()
            .flat_map(|rows| (0..width).map(move |j| column(rows, j)))
            .collect()
    }

    pub fn check(&self, form: Form, epilogue: Epilogue) {
        let case = (self.layout, self.a.layout(), self.a.dtype(), form, epilogue);
        if is_left_out(format!("{case:?}")) {
            return;
        }
        let Epilogue {
            differentiates,
            destination,
            ..
        } = epilogue;
        let (device, groups, columns) = (
            self.a.device(),
            self.ranges.len(),
            self.dims[self.dims.len() - 1],
        );
        let dtype = epilogue.dtype.unwrap_or(self.a.dtype());
        let sums_width = if differentiates {
            columns
        } else {
            self.a.dims()[1]
        };
        let (is_given, listed_output, accumulate) = match destination {
            Destination::Given { listed, accumulate } => (true, listed, accumulate),
            _ => (false, false, false),
        };
        let arranged = |packed: &Tensor, by_rows: bool, listed: bool| {
            if listed {
                self.split(packed, by_rows)
            } else {
                vec![packed.clone()]
            }
        };
        fn groups_of(tensors: &[Tensor], listed: bool) -> Groups<'_> {
            if listed {
                tensors.into()
            } else {
                (&tensors[0]).into()
            }
        }

        let listed = form == Form::Lists;
        let (bias, saved) = (
            random(3, (groups, columns), dtype, device),
            random(4, &self.dims[..], self.a.dtype(), device),
        );
        let (old, old_sums) = (
            random(5, &self.dims[..], dtype, device),
            random(6, (groups, sums_width), dtype, device),
        );
        let (start, start_sums) = (exact(&old), exact(&old_sums));
        let (a, b) = (
            arranged(&self.a, true, listed),
            arranged(&self.b, !self.by_rows(), listed),
        );
        let (biases, saveds) = (
            arranged(&bias, false, listed),
            arranged(&saved, self.by_rows(), listed),
        );
        let (outputs, sums_outputs) = (
            arranged(&old, self.by_rows(), listed_output),
            arranged(&old_sums, false, listed_output),
        );
        let sizes: Vec<usize> = self.ranges.iter().map(Range::len).collect();
        let ends = ends_of(&sizes, device);

        let mut options = GroupedGemmOptions::new()
            .with_bias_gradient(epilogue.bias_gradient)
            .with_one_per_group(destination == Destination::NewPerGroup)
            .with_accumulate(accumulate);
        options = match form {
            Form::Ends => options.with_ends(&ends),
            Form::Sizes => options.with_sizes(&sizes),
            Form::Lists => options,
        };
        if epilogue.bias {
            options = options.with_bias(groups_of(&biases, listed));
        }
        options = match epilogue.gelu.map(|erf| GeluOptions::new().with_erf(erf)) {
            Some(gelu) if differentiates => {
                options.with_gelu_gradient(gelu, groups_of(&saveds, listed))
            }
            Some(gelu) => options.with_gelu(gelu),
            None => options,
        };
        if is_given {
            options = options.with_output(groups_of(&outputs, listed_output));
            if epilogue.bias_gradient {
                options =
                    options.with_bias_gradient_output(groups_of(&sums_outputs, listed_output));
            }
        } else if let Some(dtype) = epilogue.dtype {
            options = options.with_output_dtype(dtype);
        }
        let poison = |t: &Tensor| (t.elem_count() > 0).then(|| t.affine(0.0, f64::NAN).unwrap());
        drop([&old, &old, &old_sums].map(poison));
        let got = grouped_gemm(
            self.layout,
            groups_of(&a, listed),
            groups_of(&b, listed),
            options,
        )
        .unwrap();

        let what = |name: &str| format!("{form:?}, {epilogue:?}: {name}");
        let per_group = listed_output || destination == Destination::NewPerGroup;
        let assert_arranged = |got: &[Tensor], like: &Tensor, by_rows: bool| {
            let kinds = |tensors: &[Tensor]| {
                tensors
                    .iter()
                    .map(|t| (t.dims().to_vec(), t.dtype()))
                    .collect::<Vec<_>>()
            };
            assert_eq!(
                kinds(got),
                kinds(&arranged(like, by_rows, per_group)),
                "{}",
                what("shapes")
            );
        };
        let mut expected = self.exact.clone();
        let mut change = |formula: &dyn Fn(usize, usize, Bounded) -> Bounded| {
            for (i, value) in expected.iter_mut().enumerate() {
                *value = self
                    .group_of(i)
                    .map_or(*value, |group| formula(i, group, *value));
            }
            expected.clone()
        };
        let (bias, saved) = (exact(&bias), exact(&saved));
        let mut expected = change(&|i, group, value| {
            if epilogue.bias {
                value + bias[group * columns + i % columns]
            } else {
                value
            }
        });
        assert_eq!(
            got.before_gelu.is_empty(),
            epilogue.gelu.is_none() || differentiates
        );
        if let Some(erf) = epilogue.gelu {
            let seen: Row = got.before_gelu.iter().flat_map(exact).collect();
            if !differentiates {
                assert_arranged(&got.before_gelu, &old, true);
                self.compare(&what("before_gelu"), &got.before_gelu, &expected);
            }
            expected = change(&|i, _, value| {
                if differentiates {
                    value * gelu(erf, saved[i], dtype)[1]
                } else {
                    gelu(erf, seen[i], dtype)[0]
                }
            });
        }
        let accumulated = |terms: Row, start: Row| -> Row {
            terms
                .into_iter()
                .zip(start)
                .map(|(term, start)| if accumulate { term + start } else { term })
                .collect()
        };
        assert_eq!(got.bias_gradient.is_empty(), !epilogue.bias_gradient);
        if epilogue.bias_gradient {
            let sums = self.column_sums(
                &if differentiates {
                    expected.clone()
                } else {
                    exact(&self.a)
                },
                sums_width,
            );
            assert_arranged(&got.bias_gradient, &old_sums, false);
            self.compare(
                &what("bias gradient"),
                &got.bias_gradient,
                &accumulated(sums, start_sums),
            );
        }
        assert_arranged(&got.product, &old, self.by_rows());
        self.compare(
            &what("product"),
            if is_given { &outputs } else { &got.product },
            &accumulated(expected, start),
        );
    }
}
