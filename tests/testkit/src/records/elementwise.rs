//! The less common activations, PReLU, and the losses over pairs of elements.

use candle_fused::{backward, loss, ops};

use super::Argument::{Activation, PerChannel, Scalars};
use super::{Operator, USUAL, only};
use crate::reference::elementwise::{self as reference, ALPHA, DELTA, GAMMA, SLOPE};
use crate::reference::pointwise::plain;

macro_rules! activation {
    ($name:ident $(, $constant:expr)*) => {
        Operator {
            name: stringify!($name),
            axes: 0,
            apply: |a| Ok(vec![ops::$name(&a[0] $(, $constant)*)?]),
            backward: |s, w| only(w, backward::$name(&s.dys[0], &s.arguments[0] $(, $constant)*)),
            reference: |given| plain(given, reference::$name),
            ..USUAL
        }
    };
}

pub const ACTIVATIONS: &[Operator] = &[
    activation!(squared_relu),
    activation!(relu6),
    activation!(hard_sigmoid),
    activation!(hard_swish),
    activation!(mish),
    activation!(elu, ALPHA),
    activation!(selu, ALPHA as f32, GAMMA as f32),
    activation!(leaky_relu, SLOPE),
    activation!(softplus),
    activation!(log_sigmoid),
];

const PRELU: Operator = Operator {
    name: "prelu",
    arguments: &[("x", Activation), ("weight", PerChannel)],
    fit: |dims| [&[1, 1][dims.len().min(2)..], dims].concat(),
    axes: 0,
    apply: |a| Ok(vec![ops::prelu(&a[0], &a[1])?]),
    backward: |s, w| {
        let a = s.arguments;
        backward::prelu(&s.dys[0], &a[0], &a[1], [w[0], w[1]]).map(Vec::from)
    },
    reference: reference::prelu,
    ..USUAL
};

pub const PRELUS: &[Operator] = &[
    PRELU,
    Operator {
        name: "prelu with one weight",
        arguments: &[("x", Activation), ("weight", Scalars(1))],
        fit: <[usize]>::to_vec,
        ..PRELU
    },
];

macro_rules! criterion {
    ($name:ident, $reference:ident $(, $constant:expr)*) => {
        Operator {
            name: stringify!($name),
            arguments: &[("inp", Activation), ("target", Activation)],
            output_dims: |_| Vec::new(),
            axes: 0,
            apply: |a| Ok(vec![loss::$name(&a[0], &a[1] $(, $constant)*)?]),
            backward: |s, w| {
                let (a, needs_grad) = (s.arguments, [w[0], w[1]]);
                backward::$name(&s.dys[0], &a[0], &a[1] $(, $constant)*, needs_grad).map(Vec::from)
            },
            reference: |given| reference::mean_of(given, reference::$reference),
            ..USUAL
        }
    };
}

pub const LOSSES: &[Operator] = &[
    criterion!(mse, mse),
    criterion!(huber, huber, DELTA),
    criterion!(binary_cross_entropy_with_logit, binary_cross_entropy),
];
