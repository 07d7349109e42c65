//! One record per operator. The generic tests and the benchmarks both run on these.

pub mod channel_norms;
pub mod elementwise;
pub mod images;
pub mod indexing;
pub mod norms;
pub mod pointwise;
pub mod softmax;
pub mod training;

use candle_core::{DType, Device, Result, Tensor};

use crate::reference::conv::Conv;
use crate::reference::{Expected, Given};

/// An argument's shape, from that of an activation.
#[derive(Clone, Copy, PartialEq)]
pub enum Argument {
    Activation,
    /// Two activations side by side.
    Packed,
    PerColumn,
    PerChannel,
    /// Size 1 along every axis but this one.
    Along(Axis),
    Scalars(usize),
    /// Those of a linear map: its own two, then its adapter's.
    Weight,
    PerOutput,
    Reducing,
    Expanding,
    /// Those of a convolution.
    Filter(Conv),
    PerFilter(Conv),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    First,
    Second,
    Last,
}

impl Axis {
    pub const fn from_code(code: u8) -> Self {
        [Self::First, Self::Second, Self::Last][code as usize]
    }

    pub fn index(self, rank: usize) -> usize {
        [0, 1, rank - 1][self as usize]
    }
}

/// Axes as const parameters.
pub const FIRST: u8 = Axis::First as u8;
pub const SECOND: u8 = Axis::Second as u8;
pub const LAST: u8 = Axis::Last as u8;

/// Which axis one of those is. A scalar gets 0, for the operator to refuse.
fn dim(axis: u8, rank: usize) -> usize {
    Axis::from_code(axis).index(rank.max(1))
}

/// Everything that a `backward::*` function may need.
#[derive(Clone, Copy)]
pub struct Saved<'a> {
    /// With the constants after them.
    pub arguments: &'a [Tensor],
    pub outputs: &'a [Tensor],
    pub stats: Option<&'a Tensor>,
    pub dys: &'a [Tensor],
}

impl<'a> Saved<'a> {
    fn stats(self) -> &'a Tensor {
        self.stats.expect("the forward saved statistics")
    }
}

pub type Forwarded = (Vec<Tensor>, Option<Tensor>);
type Forward = fn(&[Tensor]) -> Result<Forwarded>;
type Backward = fn(Saved, &[bool]) -> Result<Vec<Option<Tensor>>>;

pub struct Operator {
    /// The name in its errors, then any variant after a space.
    pub name: &'static str,
    pub arguments: &'static [(&'static str, Argument)],
    /// The shape that it takes in place of any other.
    pub fit: fn(&[usize]) -> Vec<usize>,
    pub output_dims: fn(&[usize]) -> Vec<usize>,
    /// Further arguments, which get no gradient, for activations of this shape.
    pub constants: fn(&[usize], &Device) -> Result<Vec<Tensor>>,
    pub outputs: usize,
    /// Whether half-precision input gives f32 output.
    pub widens: bool,
    /// The least rank that it takes.
    pub axes: usize,
    /// Whether the reference takes one row, of `axes` axes, at a time.
    pub by_rows: bool,
    pub apply: fn(&[Tensor]) -> Result<Vec<Tensor>>,
    /// `None` if it saves no statistics.
    pub forward: Option<Forward>,
    /// The mask and the result have an entry per argument.
    pub backward: Backward,
    pub reference: fn(&Given) -> Expected,
}

/// What most records have; each replaces at least the name and the functions.
const USUAL: Operator = Operator {
    name: "",
    arguments: &[("x", Argument::Activation)],
    fit: <[usize]>::to_vec,
    output_dims: <[usize]>::to_vec,
    constants: |_, _| Ok(Vec::new()),
    outputs: 1,
    widens: false,
    axes: 1,
    by_rows: false,
    apply: |_| unreachable!(),
    forward: None,
    backward: |_, _| unreachable!(),
    reference: |_| unreachable!(),
};

impl Operator {
    pub fn dims_of(&self, argument: Argument, dims: &[usize]) -> Vec<usize> {
        let (rank, inputs) = (dims.len(), dims.last().copied().unwrap_or(1));
        let [outputs, reduced] = training::outputs_and_rank(inputs);
        match argument {
            Argument::Activation => dims.to_vec(),
            Argument::Packed => [&dims[..rank - 1], &[2 * dims[rank - 1]]].concat(),
            Argument::PerColumn => dims[rank - self.axes..].to_vec(),
            Argument::PerChannel => vec![dims[1]],
            Argument::Along(axis) => {
                let size = |i| if i == axis.index(rank) { dims[i] } else { 1 };
                (0..rank).map(size).collect()
            }
            Argument::Scalars(count) => vec![count],
            Argument::Weight => vec![outputs, inputs],
            Argument::PerOutput => vec![outputs],
            Argument::Reducing => vec![reduced, inputs],
            Argument::Expanding => vec![outputs, reduced],
            Argument::Filter(conv) => images::weight_dims(conv, dims),
            Argument::PerFilter(conv) => vec![images::output_dims(conv, dims)[1]],
        }
    }

    pub fn output_dtype(&self, dtype: DType) -> DType {
        if self.widens && dtype != DType::F64 {
            DType::F32
        } else {
            dtype
        }
    }

    /// The name in its errors.
    pub fn family(&self) -> &'static str {
        self.name.split(' ').next().unwrap_or_default()
    }

    /// The forward pass outside the graph.
    pub fn run_forward(&self, arguments: &[Tensor]) -> Result<Forwarded> {
        match self.forward {
            Some(forward) => forward(arguments),
            None => Ok((
                (self.apply)(&arguments.iter().map(Tensor::detach).collect::<Vec<_>>())?,
                None,
            )),
        }
    }
}

fn single((y, stats): (Tensor, Tensor)) -> Forwarded {
    (vec![y], Some(stats))
}

/// The result of a `backward::*` function that has one gradient, and so no mask.
fn only(needs_grad: &[bool], gradient: Result<Tensor>) -> Result<Vec<Option<Tensor>>> {
    Ok(vec![Some(gradient?).filter(|_| needs_grad[0])])
}

/// The weight and bias among the first `1 + WEIGHT + BIAS` arguments.
fn parameters<const WEIGHT: bool, const BIAS: bool>(
    a: &[Tensor],
) -> (Option<&Tensor>, Option<&Tensor>) {
    (
        WEIGHT.then(|| &a[1]),
        BIAS.then(|| &a[1 + usize::from(WEIGHT)]),
    )
}

/// Calls a `backward::*` function whose weight and bias are optional. An absent parameter is asked
/// for too, and must get nothing.
fn with_optional_parameters<const WEIGHT: bool, const BIAS: bool>(
    needs_grad: &[bool],
    backward: impl FnOnce([bool; 3]) -> Result<[Option<Tensor>; 3]>,
) -> Result<Vec<Option<Tensor>>> {
    let all = backward([
        needs_grad[0],
        !WEIGHT || needs_grad[1],
        !BIAS || needs_grad[needs_grad.len() - 1],
    ])?;
    let kept = all.into_iter().zip([true, WEIGHT, BIAS]);
    Ok(kept
        .filter(|(g, present)| *present || g.is_some())
        .map(|(g, _)| g)
        .collect())
}

/// One record for each kernel whose outputs have the shape of any activation.
pub fn kernels() -> impl Iterator<Item = &'static Operator> {
    [
        norms::KERNELS,
        pointwise::KERNELS,
        softmax::KERNELS,
        channel_norms::KERNELS,
        indexing::KERNELS,
        elementwise::ACTIVATIONS,
        elementwise::PRELUS,
    ]
    .into_iter()
    .flatten()
}

/// With the options, which share those kernels, and the operators of other shapes.
pub fn all() -> impl Iterator<Item = &'static Operator> {
    let variants = [
        norms::VARIANTS,
        softmax::VARIANTS,
        channel_norms::VARIANTS,
        indexing::VARIANTS,
    ];
    kernels()
        .chain(variants.into_iter().flatten())
        .chain(training::all())
        .chain(images::ALL)
}
