//! Activations, gates and dropout.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::{GeluOptions, RandomKey, backward, ops};

use super::Argument::{Activation, Packed};
use super::{Operator, USUAL, only};
use crate::reference::pointwise::{self as reference, DROP_P, KEY, REPLACEMENT, THRESHOLD};

/// `$saved` says whether the backward takes the input or the output.
macro_rules! activation {
    ($name:ident, $saved:ident, $reference:expr) => {
        Operator {
            name: stringify!($name),
            axes: 0,
            apply: |a| Ok(vec![ops::$name(&a[0])?]),
            backward: |s, w| only(w, backward::$name(&s.dys[0], &s.$saved[0])),
            reference: $reference,
            ..USUAL
        }
    };
}

const GATE: Operator = Operator {
    arguments: &[("gate", Activation), ("up", Activation)],
    axes: 0,
    ..USUAL
};

const fn gelu_mul<const ERF: bool>(name: &'static str) -> Operator {
    Operator {
        name,
        apply: |a| match ERF {
            false => Ok(vec![ops::gelu_mul(&a[0], &a[1])?]),
            true => Ok(vec![ops::gelu_mul_with(
                &a[0],
                &a[1],
                GeluOptions::new().with_erf(true),
            )?]),
        },
        backward: |s, w| {
            let (a, options) = (s.arguments, GeluOptions::new().with_erf(ERF));
            backward::gelu_mul(&s.dys[0], &a[0], &a[1], options, [w[0], w[1]]).map(Vec::from)
        },
        reference: |given| {
            reference::gated(
                given,
                if ERF {
                    reference::gelu_erf
                } else {
                    reference::gelu
                },
            )
        },
        ..GATE
    }
}

const RANDOM_KEY: RandomKey = RandomKey::new(KEY[0], KEY[1]);

pub const DROPOUT: Operator = Operator {
    name: "dropout",
    axes: 0,
    apply: |a| Ok(vec![ops::dropout_with_key(&a[0], DROP_P, RANDOM_KEY)?]),
    backward: |s, w| only(w, backward::dropout(&s.dys[0], RANDOM_KEY, DROP_P)),
    reference: reference::dropout,
    ..USUAL
};

/// What the key keeps, as bytes of any non-zero value.
fn mask(dims: &[usize], device: &Device) -> Result<Vec<Tensor>> {
    if dims.contains(&0) {
        return Ok(vec![Tensor::zeros(dims, DType::U8, device)?]);
    }
    let threes = Tensor::full(3f32, dims, device)?;
    Ok(vec![
        ops::dropout_with_key(&threes, DROP_P, RANDOM_KEY)?.to_dtype(DType::U8)?,
    ])
}

pub const DROPOUT_WITH_MASK: Operator = Operator {
    name: "dropout with a mask",
    constants: mask,
    backward: |s, w| {
        only(
            w,
            backward::dropout_with_mask(&s.dys[0], &s.arguments[1], DROP_P),
        )
    },
    ..DROPOUT
};

pub const SWIGLU: Operator = Operator {
    name: "swiglu",
    arguments: &[("x", Packed)],
    by_rows: true,
    apply: |a| Ok(vec![ops::swiglu(&a[0])?]),
    backward: |s, w| only(w, backward::swiglu(&s.dys[0], &s.arguments[0])),
    reference: reference::swiglu,
    ..USUAL
};

pub const KERNELS: &[Operator] = &[
    activation!(gelu, arguments, |given| reference::plain(
        given,
        reference::gelu
    )),
    activation!(gelu_erf, arguments, |given| reference::plain(
        given,
        reference::gelu_erf
    )),
    activation!(silu, arguments, |given| reference::plain(
        given,
        reference::silu
    )),
    activation!(sigmoid, outputs, reference::sigmoid),
    activation!(tanh, outputs, reference::tanh),
    activation!(relu, arguments, |given| reference::threshold(
        given, 0.0, 0.0
    )),
    Operator {
        name: "threshold",
        axes: 0,
        apply: |a| Ok(vec![ops::threshold(&a[0], THRESHOLD, REPLACEMENT)?]),
        backward: |s, w| {
            only(
                w,
                backward::threshold(&s.dys[0], &s.arguments[0], THRESHOLD),
            )
        },
        reference: |given| reference::threshold(given, THRESHOLD, REPLACEMENT),
        ..USUAL
    },
    Operator {
        name: "silu_mul",
        apply: |a| Ok(vec![ops::silu_mul(&a[0], &a[1])?]),
        backward: |s, w| {
            let a = s.arguments;
            backward::silu_mul(&s.dys[0], &a[0], &a[1], [w[0], w[1]]).map(Vec::from)
        },
        reference: |given| reference::gated(given, reference::silu),
        ..GATE
    },
    gelu_mul::<false>("gelu_mul"),
    gelu_mul::<true>("gelu_mul with erf"),
    SWIGLU,
    DROPOUT,
    DROPOUT_WITH_MASK,
];
