//! One record per operator. The generic tests and the benchmarks both run on these.

use candle_core::{Result, Tensor};
use candle_fused::{LayerNormOptions, RmsNormOptions, backward, forward, ops};

use crate::reference::{self, EPS, Expected, Given};
use Argument::{Activation, PerColumn, Scalars};

#[derive(Clone, Copy, PartialEq)]
pub enum Argument {
    Activation,
    PerColumn,
    Scalars(usize),
}

/// Everything that a `backward::*` function may need.
#[derive(Clone, Copy)]
pub struct Saved<'a> {
    pub arguments: &'a [Tensor],
    pub outputs: &'a [Tensor],
    pub stats: &'a Tensor,
    pub dys: &'a [Tensor],
}

type Forward = fn(&[Tensor]) -> Result<(Vec<Tensor>, Tensor)>;
type Backward = fn(Saved, &[bool]) -> Result<Vec<Option<Tensor>>>;

pub struct Operator {
    /// The name in its errors, then any variant after a space.
    pub name: &'static str,
    pub arguments: &'static [(&'static str, Argument)],
    pub outputs: usize,
    /// How many trailing axes make a row.
    pub axes: usize,
    pub apply: fn(&[Tensor]) -> Result<Vec<Tensor>>,
    pub forward: Forward,
    /// The mask and the result have an entry per argument.
    pub backward: Backward,
    pub reference: fn(&Given) -> Expected,
}

impl Operator {
    pub fn dims_of(&self, argument: Argument, dims: &[usize]) -> Vec<usize> {
        match argument {
            Activation => dims.to_vec(),
            PerColumn => dims[dims.len() - self.axes..].to_vec(),
            Scalars(count) => vec![count],
        }
    }
}

fn rms(unit_offset: bool) -> RmsNormOptions {
    RmsNormOptions::new(EPS.into()).with_unit_offset(unit_offset)
}

fn layer(axes: usize) -> LayerNormOptions {
    LayerNormOptions::new(EPS.into()).with_axes(axes)
}

fn single((y, stats): (Tensor, Tensor)) -> (Vec<Tensor>, Tensor) {
    (vec![y], stats)
}

const fn rms_norm<const OFFSET: bool>(name: &'static str) -> Operator {
    Operator {
        name,
        arguments: &[("x", Activation), ("weight", PerColumn)],
        outputs: 1,
        axes: 1,
        apply: |a| match OFFSET {
            false => Ok(vec![ops::rms_norm(&a[0], &a[1], EPS)?]),
            true => Ok(vec![ops::rms_norm_with(&a[0], &a[1], rms(true))?]),
        },
        forward: |a| forward::rms_norm(&a[0], &a[1], rms(OFFSET)).map(single),
        backward: |s, w| {
            let (a, wanted) = (s.arguments, [w[0], w[1]]);
            backward::rms_norm(&s.dys[0], &a[0], &a[1], s.stats, rms(OFFSET), wanted).map(Vec::from)
        },
        reference: |given| reference::rms_norm(given, OFFSET.into()),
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
        axes: 1,
        apply: |a| {
            let (normed, sum) = match OFFSET {
                false => ops::add_rms_norm(&a[0], &a[1], &a[2], EPS)?,
                true => ops::add_rms_norm_with(&a[0], &a[1], &a[2], rms(true))?,
            };
            Ok(vec![normed, sum])
        },
        forward: |a| {
            let (normed, sum, stats) = forward::add_rms_norm(&a[0], &a[1], &a[2], rms(OFFSET))?;
            Ok((vec![normed, sum], stats))
        },
        backward: |s, w| {
            let (dsum, sum, weight) = (Some(&s.dys[1]), &s.outputs[1], &s.arguments[2]);
            let wanted = [w[0] || w[1], w[2]];
            let [dx, dweight] =
                backward::add_rms_norm(&s.dys[0], dsum, sum, weight, s.stats, rms(OFFSET), wanted)?;
            Ok(vec![
                dx.clone().filter(|_| w[0]),
                dx.filter(|_| w[1]),
                dweight,
            ])
        },
        reference: |given| reference::add_rms_norm(given, OFFSET.into()),
    }
}

const fn layer_norm<const WEIGHT: bool, const BIAS: bool, const AXES: usize>(
    name: &'static str,
) -> Operator {
    fn parameters(a: &[Tensor], weight: bool, bias: bool) -> (Option<&Tensor>, Option<&Tensor>) {
        (a.get(1).filter(|_| weight), a.last().filter(|_| bias))
    }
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
        outputs: 1,
        axes: AXES,
        apply: |a| match parameters(a, WEIGHT, BIAS) {
            (Some(w), Some(b)) if AXES == 1 => Ok(vec![ops::layer_norm(&a[0], w, b, EPS)?]),
            (w, b) => Ok(vec![ops::layer_norm_with(&a[0], w, b, layer(AXES))?]),
        },
        forward: |a| {
            let (weight, bias) = parameters(a, WEIGHT, BIAS);
            forward::layer_norm(&a[0], weight, bias, layer(AXES)).map(single)
        },
        backward: |s, w| {
            let (x, (weight, bias)) = (&s.arguments[0], parameters(s.arguments, WEIGHT, BIAS));
            // An absent parameter is asked for too, and must get nothing.
            let wanted = [w[0], !WEIGHT || w[1], !BIAS || w[w.len() - 1]];
            let all =
                backward::layer_norm(&s.dys[0], x, weight, bias, s.stats, layer(AXES), wanted)?;
            let kept = all.into_iter().zip([true, WEIGHT, BIAS]);
            Ok(kept
                .filter(|(g, present)| *present || g.is_some())
                .map(|(g, _)| g)
                .collect())
        },
        reference: |given| reference::layer_norm(given, WEIGHT, BIAS),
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
    outputs: 1,
    axes: 1,
    apply: |a| Ok(vec![ops::poly_norm(&a[0], &a[1], &a[2], EPS)?]),
    forward: |a| forward::poly_norm(&a[0], &a[1], &a[2], EPS).map(single),
    backward: |s, w| {
        let (a, wanted) = (s.arguments, [w[0], w[1], w[2]]);
        backward::poly_norm(&s.dys[0], &a[0], &a[1], &a[2], s.stats, EPS, wanted).map(Vec::from)
    },
    reference: reference::poly_norm,
};

pub const POLY_NORM_MUL: Operator = Operator {
    name: "poly_norm_mul",
    arguments: &[
        ("gate", Activation),
        ("up", Activation),
        ("weight", Scalars(3)),
        ("bias", Scalars(1)),
    ],
    outputs: 1,
    axes: 1,
    apply: |a| Ok(vec![ops::poly_norm_mul(&a[0], &a[1], &a[2], &a[3], EPS)?]),
    forward: |a| forward::poly_norm_mul(&a[0], &a[1], &a[2], &a[3], EPS).map(single),
    backward: |s, w| {
        let (a, wanted) = (s.arguments, [w[0], w[1], w[2], w[3]]);
        backward::poly_norm_mul(&s.dys[0], &a[0], &a[1], &a[2], &a[3], s.stats, EPS, wanted)
            .map(Vec::from)
    },
    reference: reference::poly_norm,
};

/// One for each kernel.
pub const KERNELS: &[Operator] = &[RMS_NORM, ADD_RMS_NORM, LAYER_NORM, POLY_NORM, POLY_NORM_MUL];

/// The options, which share those kernels.
pub const VARIANTS: &[Operator] = &[
    rms_norm::<true>("rms_norm with unit offset"),
    add_rms_norm::<true>("add_rms_norm with unit offset"),
    layer_norm::<true, false, 1>("layer_norm without bias"),
    layer_norm::<false, true, 1>("layer_norm without weight"),
    layer_norm::<false, false, 1>("layer_norm without parameters"),
    layer_norm::<true, true, 2>("layer_norm over two axes"),
];

pub fn all() -> impl Iterator<Item = &'static Operator> {
    KERNELS.iter().chain(VARIANTS)
}
