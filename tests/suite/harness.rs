//! Runs one operator on one set of tensors, and holds it to its reference.

use std::cell::LazyCell;
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};
use rayon::prelude::*;
use testkit::bounded::Bounded;
use testkit::records::{Argument, Operator, Saved};
use testkit::reference::{Expected, Given, Row};

use crate::sampling::{is_left_out, is_small, pick};
use crate::support::{devices, random, values, variable};

/// How many roundings of the arithmetic's precision a result may be off, beyond its own one.
pub const ROUNDINGS: f64 = 8.0;

fn failure_of(test: impl FnOnce()) -> Option<String> {
    let panic = catch_unwind(AssertUnwindSafe(test)).err()?;
    Some(
        panic
            .downcast_ref::<String>()
            .map_or("an assertion failed", String::as_str)
            .into(),
    )
}

/// Runs `test` for each item, device and dtype on this thread, and reports all that fail.
pub fn check_all<T: Debug>(
    items: impl IntoIterator<Item = T>,
    dtypes: &[DType],
    test: impl Fn(&T, DType, &Device),
) {
    let mut failures = Vec::new();
    for item in items {
        for (device, &dtype) in devices()
            .iter()
            .flat_map(|d| dtypes.iter().map(move |t| (d, t)))
        {
            let message = failure_of(|| test(&item, dtype, device));
            failures.extend(message.map(|message| format!("{item:?}: {message}")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Runs `test` for each operator, device and dtype.
pub fn for_each(
    operators: impl IntoIterator<Item = &'static Operator>,
    dtypes: &[DType],
    test: impl Fn(&'static Operator, DType, &Device) + Sync,
) {
    let mut combinations = Vec::new();
    for operator in operators {
        for device in devices() {
            combinations.extend(dtypes.iter().map(|&dtype| (operator, dtype, device)));
        }
    }
    if is_small() {
        // One dtype for each operator, and other ones in other tests.
        combinations
            .retain(|(operator, dtype, _)| *dtype == dtypes[pick(operator.name, dtypes.len())]);
    }
    // The test runner does not show what panicked on rayon's threads, so failures are gathered.
    let failure = |&(operator, dtype, device): &(&'static Operator, DType, &Device)| {
        let message = failure_of(|| test(operator, dtype, device))?;
        Some(format!(
            "{}, {dtype:?}, {device:?}: {message}",
            operator.name
        ))
    };
    // A small run takes its first case for certain only on this thread.
    let (here, anywhere) = combinations.split_at(usize::from(is_small()).min(combinations.len()));
    let mut failures: Vec<String> = here.iter().filter_map(failure).collect();
    failures.par_extend(anywhere.par_iter().filter_map(failure));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[derive(Clone)]
pub struct Case {
    pub operator: &'static Operator,
    pub arguments: Vec<Tensor>,
    pub constants: Vec<Tensor>,
    pub dys: Vec<Tensor>,
}

impl Case {
    pub fn new(operator: &'static Operator, dims: &[usize], dtype: DType, device: &Device) -> Self {
        let dims = &(operator.fit)(dims)[..];
        let argument = |(seed, (_, kind)): (u64, &(_, Argument))| {
            let values = random(seed, operator.dims_of(*kind, dims), dtype, device);
            match kind {
                // As in a model, products stay near 1 at any width.
                Argument::Weight | Argument::Reducing if values.elem_count() > 0 => {
                    (values / (4.0 * dims[dims.len() - 1] as f64).sqrt()).unwrap()
                }
                _ => values,
            }
        };
        let dy = |i| {
            random(
                100 + i as u64,
                (operator.output_dims)(dims),
                operator.output_dtype(dtype),
                device,
            )
        };
        let constants = (operator.constants)(dims, device).unwrap();
        let widen = |constant: Tensor| match (constant.dtype(), dtype) {
            (DType::F32, DType::F64) => {
                Tensor::from_vec(values(&constant), constant.shape(), device).unwrap()
            }
            _ => constant,
        };
        Self {
            operator,
            arguments: (0..).zip(operator.arguments).map(argument).collect(),
            constants: constants.into_iter().map(widen).collect(),
            dys: (0..operator.outputs).map(dy).collect(),
        }
    }

    /// The arguments, then the incoming gradients.
    pub fn tensors(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.arguments.iter_mut().chain(&mut self.dys)
    }

    /// `arguments`, then the constants.
    pub fn with_constants(&self, arguments: &[Tensor]) -> Vec<Tensor> {
        [arguments, &self.constants].concat()
    }

    /// The operator in the graph, on other arguments.
    pub fn apply(&self, arguments: &[Tensor]) -> candle_core::Result<Vec<Tensor>> {
        (self.operator.apply)(&self.with_constants(arguments))
    }

    pub fn everything(&self) -> Vec<bool> {
        vec![true; self.arguments.len()]
    }

    /// The outputs, the statistics and the gradients, from `forward::*` and `backward::*`.
    pub fn run(&self, needs_grad: &[bool]) -> (Vec<Tensor>, Option<Tensor>, Vec<Option<Tensor>>) {
        self.poison_freed_memory();
        let arguments = self.with_constants(&self.arguments);
        let (outputs, stats) = self.operator.run_forward(&arguments).unwrap();
        let saved = Saved {
            arguments: &arguments,
            outputs: &outputs,
            stats: stats.as_ref(),
            dys: &self.dys,
        };
        self.poison_freed_memory();
        let gradients = (self.operator.backward)(saved, needs_grad).unwrap();
        (outputs, stats, gradients)
    }

    fn is_left_out(&self, mask: &[bool]) -> bool {
        let tensors = self.arguments.iter().chain(&self.dys);
        let layouts: Vec<_> = tensors.map(|t| (t.dims(), t.stride(), t.dtype())).collect();
        is_left_out((self.operator.name, layouts, mask))
    }

    /// Checks `forward::*` and `backward::*`.
    pub fn check(&self, needs_grad: &[bool]) {
        if self.is_left_out(needs_grad) {
            return;
        }
        let (outputs, stats, gradients) = self.run(needs_grad);
        let expected = self.expected(&self.exact_arguments(), Some(&outputs[0]));
        let x = &self.arguments[0];
        assert!(!outputs.iter().chain(&stats).any(Tensor::track_op));
        assert_eq!(stats.is_none(), expected.stats.is_empty());
        if let Some(stats) = stats {
            assert_eq!(stats.dtype(), arithmetic(x.dtype()));
            if self.operator.by_rows {
                assert_eq!(
                    stats.dims()[..stats.rank() - 1],
                    x.dims()[..x.rank() - self.operator.axes]
                );
            }
            self.compare("stats", &stats, &expected.stats);
        }
        self.compare_outputs(&outputs, &expected);
        self.compare_gradients(&gradients, needs_grad, &expected);
    }

    /// Checks the operator in the graph, with the `tracked` arguments as variables.
    pub fn check_graph(&self, tracked: &[bool]) {
        if self.is_left_out(tracked) {
            return;
        }
        // One output's gradient at a time, so that candle's engine adds no rounding of its own.
        for output in 0..self.dys.len() {
            let mut case = self.clone();
            case.dys.fill(self.dys[0].zeros_like().unwrap());
            case.dys[output] = self.dys[output].clone();
            case.check_backward_call(tracked);
        }
    }

    fn check_backward_call(&self, tracked: &[bool]) {
        let leaf = |(t, &tracked): (&Tensor, _)| if tracked { variable(t) } else { t.clone() };
        let leaves: Vec<_> = self.arguments.iter().zip(tracked).map(leaf).collect();
        let outputs = self.apply(&leaves).unwrap();
        assert_eq!(outputs[0].track_op(), tracked.contains(&true));
        let expected = self.expected(&self.exact_arguments(), Some(&outputs[0]));
        self.compare_outputs(&outputs, &expected);

        let terms = outputs
            .iter()
            .zip(&self.dys)
            .map(|(y, dy)| (y * dy).unwrap());
        let store = terms
            .reduce(|a, b| (a + b).unwrap())
            .unwrap()
            .backward()
            .unwrap();
        // On the composed path, candle's own ops give frozen inputs a gradient too.
        let composed = outputs[0].dtype() == DType::F64;
        let gradient = |leaf: &Tensor| {
            store
                .get(leaf)
                .filter(|_| leaf.is_variable() || !composed)
                .cloned()
        };
        let gradients: Vec<_> = leaves.iter().map(gradient).collect();
        self.compare_gradients(&gradients, tracked, &expected);
    }

    fn compare_outputs(&self, outputs: &[Tensor], expected: &Expected) {
        let x = &self.arguments[0];
        assert_eq!(outputs.len(), expected.outputs.len());
        for (output, expected) in outputs.iter().zip(&expected.outputs) {
            let dtype = self.operator.output_dtype(x.dtype());
            assert_eq!((output.dims(), output.dtype()), (self.dys[0].dims(), dtype));
            self.compare("output", output, expected);
        }
    }

    fn compare_gradients(
        &self,
        gradients: &[Option<Tensor>],
        needs_grad: &[bool],
        expected: &Expected,
    ) {
        assert_eq!(
            gradients.iter().map(Option::is_some).collect::<Vec<_>>(),
            needs_grad
        );
        for (i, gradient) in gradients.iter().enumerate() {
            let Some(gradient) = gradient else { continue };
            let (argument, (name, _)) = (&self.arguments[i], self.operator.arguments[i]);
            assert_eq!(
                (gradient.dims(), gradient.dtype()),
                (argument.dims(), argument.dtype())
            );
            self.compare(&format!("d{name}"), gradient, &expected.gradients[i]);
        }
    }

    fn compare(&self, what: &str, got: &Tensor, expected: &[Bounded]) {
        let (x, dtype) = (&self.arguments[0], got.dtype());
        let on_the_way = ROUNDINGS * unit_roundoff(arithmetic(x.dtype()));
        let has_nan = LazyCell::new(|| values(x).iter().any(|v| v.is_nan()));
        let got = values(got);
        assert_eq!(got.len(), expected.len());
        for (i, (got, Bounded { value, scale })) in got.iter().zip(expected).enumerate() {
            let tolerance =
                unit_roundoff(dtype) * value.abs() + on_the_way * scale + subnormal_step(dtype);
            let overflows = got.is_infinite() && *got == rounding_to(dtype)(*value);
            assert!(
                (got - value).abs() <= tolerance
                    || overflows
                    || (got.is_nan() && value.is_nan() && *has_nan),
                "on {x:?}, strides {:?}: {what}[{i}] is {got}, not {value} within {tolerance:e}",
                x.stride(),
            );
        }
    }

    pub fn exact_arguments(&self) -> Vec<Row> {
        self.with_constants(&self.arguments)
            .iter()
            .map(exact)
            .collect()
    }

    /// The reference, on the whole tensors or on every row with the parameters' gradients summed.
    pub fn expected(&self, arguments: &[Row], y: Option<&Tensor>) -> Expected {
        let (dtype, operator) = (self.arguments[0].dtype(), self.operator);
        let dims = match operator.arguments[0].1 {
            Argument::Packed => self.dys[0].dims(),
            _ => self.arguments[0].dims(),
        };
        let store = |Bounded { value, scale }| {
            let error = unit_roundoff(dtype) * f64::abs(value) + subnormal_step(dtype);
            let scale = scale + error / (ROUNDINGS * unit_roundoff(arithmetic(dtype)));
            Bounded { value, scale }
        };
        let (dys, y): (Vec<Row>, _) = (self.dys.iter().map(exact).collect(), y.map(exact));
        let per_row = |i: usize| {
            let kind = operator.arguments.get(i).map(|argument| argument.1);
            matches!(kind, Some(Argument::Activation | Argument::Packed))
        };
        let leading = if operator.by_rows {
            dims.len() - operator.axes
        } else {
            0
        };
        let rows: usize = dims[..leading].iter().product();

        let mut all = Expected::default();
        for row in 0..rows {
            let of_row = |values: &Row| row * values.len() / rows..(row + 1) * values.len() / rows;
            let part = |i: usize| {
                if per_row(i) {
                    &arguments[i][of_row(&arguments[i])]
                } else {
                    &arguments[i]
                }
            };
            let one = (operator.reference)(&Given {
                dims: &dims[leading..],
                arguments: &(0..arguments.len()).map(part).collect::<Vec<_>>(),
                dys: &dys.iter().map(|dy| &dy[of_row(dy)]).collect::<Vec<_>>(),
                y: y.as_ref().map(|y| &y[of_row(y)]),
                round: rounding_to(dtype),
                store: &store,
                composed: dtype == DType::F64,
            });
            if row == 0 {
                all = one;
                continue;
            }
            all.stats.extend(one.stats);
            all.outputs
                .iter_mut()
                .zip(one.outputs)
                .for_each(|(all, one)| all.extend(one));
            for (i, (all, one)) in all.gradients.iter_mut().zip(one.gradients).enumerate() {
                if per_row(i) {
                    all.extend(one);
                } else {
                    all.iter_mut()
                        .zip(one)
                        .for_each(|(total, share)| *total = *total + share);
                }
            }
        }
        all
    }

    /// Makes an element that a kernel fails to write show up as NaN.
    fn poison_freed_memory(&self) {
        let filled = |t: &Tensor| t.zeros_like().unwrap().affine(1.0, f64::NAN).unwrap();
        drop(
            self.arguments
                .iter()
                .chain(&self.dys)
                .map(filled)
                .collect::<Vec<_>>(),
        );
    }
}

pub fn exact(tensor: &Tensor) -> Row {
    values(tensor).into_iter().map(Bounded::from).collect()
}

pub fn arithmetic(dtype: DType) -> DType {
    if dtype == DType::F64 {
        dtype
    } else {
        DType::F32
    }
}

pub fn unit_roundoff(dtype: DType) -> f64 {
    2f64.powi(match dtype {
        DType::BF16 => -8,
        DType::F16 => -11,
        DType::F32 => -24,
        // The reference is f64 too, and adds in sequence.
        _ => -48,
    })
}

pub fn subnormal_step(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2f64.powi(-24),
        DType::BF16 => 2f64.powi(-133),
        DType::F32 => 2f64.powi(-149),
        _ => 0.0,
    }
}

fn rounding_to(dtype: DType) -> fn(f64) -> f64 {
    match dtype {
        DType::BF16 => |v| bf16::from_f32(v as f32).to_f64(),
        DType::F16 => |v| f16::from_f32(v as f32).to_f64(),
        DType::F32 => |v| f64::from(v as f32),
        _ => |v| v,
    }
}
