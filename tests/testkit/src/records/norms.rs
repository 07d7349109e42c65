//! The norms over trailing axes.

use candle_fused::{LayerNormOptions, RmsNormOptions, backward, forward, ops};

use super::Argument::{Activation, PerColumn, Scalars};
use super::{Operator, USUAL, parameters, single, with_optional_parameters};
use crate::reference::{EPS, norms as reference};

const BY_ROWS: Operator = Operator {
    by_rows: true,
    ..USUAL
};

fn rms(unit_offset: bool) -> RmsNormOptions {
    RmsNormOptions::new(EPS.into()).with_unit_offset(unit_offset)
}

fn layer(axes: usize) -> LayerNormOptions {
    LayerNormOptions::new(EPS.into()).with_axes(axes)
}

const fn rms_norm<const OFFSET: bool>(name: &'static str) -> Operator {
    Operator {
        name,
        arguments: &[("x", Activation), ("weight", PerColumn)],
        apply: |a| match OFFSET {
            false => Ok(vec![ops::rms_norm(&a[0], &a[1], EPS)?]),
            true => Ok(vec![ops::rms_norm_with(&a[0], &a[1], rms(true))?]),
        },
        forward: Some(|a| forward::rms_norm(&a[0], &a[1], rms(OFFSET)).map(single)),
        backward: |s, w| {
            let (a, needs_grad) = (s.arguments, [w[0], w[1]]);
            backward::rms_norm(&s.dys[0], &a[0], &a[1], s.stats(), rms(OFFSET), needs_grad)
                .map(Vec::from)
        },
        reference: |given| reference::rms_norm(given, OFFSET.into()),
        ..BY_ROWS
    }
}

const fn add_rms_norm<const OFFSET: bool>(name: &'static str) -> Operator {
    Operator {
        name,
        arguments: &[
            ("x", Activation),
            ("residual", Activation),
            ("weight", PerColumn),
        ],
        outputs: 2,
        apply: |a| {
            let (normed, sum) = match OFFSET {
                false => ops::add_rms_norm(&a[0], &a[1], &a[2], EPS)?,
                true => ops::add_rms_norm_with(&a[0], &a[1], &a[2], rms(true))?,
            };
            Ok(vec![normed, sum])
        },
        forward: Some(|a| {
            let (normed, sum, stats) = forward::add_rms_norm(&a[0], &a[1], &a[2], rms(OFFSET))?;
            Ok((vec![normed, sum], Some(stats)))
        }),
        backward: |s, w| {
            let (dsum, sum, weight) = (Some(&s.dys[1]), &s.outputs[1], &s.arguments[2]);
            let needs_grad = [w[0] || w[1], w[2]];
            let [dx, dweight] = backward::add_rms_norm(
                &s.dys[0],
                dsum,
                sum,
                weight,
                s.stats(),
                rms(OFFSET),
                needs_grad,
            )?;
            Ok(vec![
                dx.clone().filter(|_| w[0]),
                dx.filter(|_| w[1]),
                dweight,
            ])
        },
        reference: |given| reference::add_rms_norm(given, OFFSET.into()),
        ..BY_ROWS
    }
}

const fn layer_norm<const WEIGHT: bool, const BIAS: bool, const AXES: usize>(
    name: &'static str,
) -> Operator {
    Operator {
        name,
        arguments: match (WEIGHT, BIAS) {
            (true, true) => &[
                ("x", Activation),
                ("weight", PerColumn),
                ("bias", PerColumn),
            ],
            (true, false) => &[("x", Activation), ("weight", PerColumn)],
            (false, true) => &[("x", Activation), ("bias", PerColumn)],
            (false, false) => &[("x", Activation)],
        },
        axes: AXES,
        apply: |a| match parameters::<WEIGHT, BIAS>(a) {
            (Some(w), Some(b)) if AXES == 1 => Ok(vec![ops::layer_norm(&a[0], w, b, EPS)?]),
            (w, b) => Ok(vec![ops::layer_norm_with(&a[0], w, b, layer(AXES))?]),
        },
        forward: Some(|a| {
            let (weight, bias) = parameters::<WEIGHT, BIAS>(a);
            forward::layer_norm(&a[0], weight, bias, layer(AXES)).map(single)
        }),
        backward: |s, w| {
            let (x, (weight, bias)) = (&s.arguments[0], parameters::<WEIGHT, BIAS>(s.arguments));
            with_optional_parameters::<WEIGHT, BIAS>(w, |needs_grad| {
                backward::layer_norm(
                    &s.dys[0],
                    x,
                    weight,
                    bias,
                    s.stats(),
                    layer(AXES),
                    needs_grad,
                )
            })
        },
        reference: |given| reference::layer_norm(given, WEIGHT, BIAS),
        ..BY_ROWS
    }
}

pub const RMS_NORM: Operator = rms_norm::<false>("rms_norm");
pub const ADD_RMS_NORM: Operator = add_rms_norm::<false>("add_rms_norm");
pub const LAYER_NORM: Operator = layer_norm::<true, true, 1>("layer_norm");

pub const POLY_NORM: Operator = Operator {
    name: "poly_norm",
    arguments: &[
        ("x", Activation),
        ("weight", Scalars(3)),
        ("bias", Scalars(1)),
    ],
    apply: |a| Ok(vec![ops::poly_norm(&a[0], &a[1], &a[2], EPS)?]),
    forward: Some(|a| forward::poly_norm(&a[0], &a[1], &a[2], EPS).map(single)),
    backward: |s, w| {
        let (a, needs_grad) = (s.arguments, [w[0], w[1], w[2]]);
        backward::poly_norm(&s.dys[0], &a[0], &a[1], &a[2], s.stats(), EPS, needs_grad)
            .map(Vec::from)
    },
    reference: reference::poly_norm,
    ..BY_ROWS
};

pub const POLY_NORM_MUL: Operator = Operator {
    name: "poly_norm_mul",
    arguments: &[
        ("gate", Activation),
        ("up", Activation),
        ("weight", Scalars(3)),
        ("bias", Scalars(1)),
    ],
    apply: |a| Ok(vec![ops::poly_norm_mul(&a[0], &a[1], &a[2], &a[3], EPS)?]),
    forward: Some(|a| forward::poly_norm_mul(&a[0], &a[1], &a[2], &a[3], EPS).map(single)),
    backward: |s, w| {
        let (a, needs_grad) = (s.arguments, [w[0], w[1], w[2], w[3]]);
        backward::poly_norm_mul(
            &s.dys[0],
            &a[0],
            &a[1],
            &a[2],
            &a[3],
            s.stats(),
            EPS,
            needs_grad,
        )
        .map(Vec::from)
    },
    reference: reference::poly_norm,
    ..BY_ROWS
};

pub const KERNELS: &[Operator] = &[RMS_NORM, ADD_RMS_NORM, LAYER_NORM, POLY_NORM, POLY_NORM_MUL];

pub const VARIANTS: &[Operator] = &[
    rms_norm::<true>("rms_norm with unit offset"),
    add_rms_norm::<true>("add_rms_norm with unit offset"),
    layer_norm::<true, false, 1>("layer_norm without bias"),
    layer_norm::<false, true, 1>("layer_norm without weight"),
    layer_norm::<false, false, 1>("layer_norm without parameters"),
    layer_norm::<true, true, 2>("layer_norm over two axes"),
];
