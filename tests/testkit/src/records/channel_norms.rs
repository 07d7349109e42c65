//! GroupNorm, BatchNorm and weight_norm.

use candle_core::{Device, Result, Tensor};
use candle_fused::{BatchNormOptions, GroupNormOptions, backward, forward, ops};

use super::Argument::{self, Activation, Along, PerChannel};
use super::{
    Axis, FIRST, LAST, Operator, SECOND, USUAL, dim, parameters, single, with_optional_parameters,
};
use crate::reference::EPS;
use crate::reference::channel_norms::{self as reference, Statistics};

const fn arguments(weight: bool, bias: bool) -> &'static [(&'static str, Argument)] {
    match (weight, bias) {
        (true, true) => &[
            ("x", Activation),
            ("weight", PerChannel),
            ("bias", PerChannel),
        ],
        (true, false) => &[("x", Activation), ("weight", PerChannel)],
        (false, true) => &[("x", Activation), ("bias", PerChannel)],
        (false, false) => &[("x", Activation)],
    }
}

/// A group for each channel, or else as many groups of several channels as suit them.
fn groups(dims: &[usize], instance: bool) -> usize {
    let channels = dims.get(1).map_or(1, |&channels| channels.max(1));
    let suits = |groups: &usize| channels > *groups && channels.is_multiple_of(*groups);
    if instance {
        channels
    } else {
        [32, 3, 2].into_iter().find(suits).unwrap_or(1)
    }
}

const fn group_norm<const WEIGHT: bool, const BIAS: bool, const INSTANCE: bool>(
    name: &'static str,
) -> Operator {
    fn options(x: &Tensor, instance: bool) -> GroupNormOptions {
        GroupNormOptions::new(groups(x.dims(), instance), EPS.into())
    }
    Operator {
        name,
        arguments: arguments(WEIGHT, BIAS),
        axes: 2,
        apply: |a| {
            let (weight, bias) = parameters::<WEIGHT, BIAS>(a);
            Ok(vec![ops::group_norm(
                &a[0],
                weight,
                bias,
                options(&a[0], INSTANCE),
            )?])
        },
        forward: Some(|a| {
            let (weight, bias) = parameters::<WEIGHT, BIAS>(a);
            forward::group_norm(&a[0], weight, bias, options(&a[0], INSTANCE)).map(single)
        }),
        backward: |s, w| {
            let (x, (weight, bias)) = (&s.arguments[0], parameters::<WEIGHT, BIAS>(s.arguments));
            with_optional_parameters::<WEIGHT, BIAS>(w, |needs_grad| {
                backward::group_norm(
                    &s.dys[0],
                    x,
                    weight,
                    bias,
                    s.stats(),
                    options(x, INSTANCE),
                    needs_grad,
                )
            })
        },
        reference: |given| reference::group_norm(given, groups(given.dims, INSTANCE), WEIGHT, BIAS),
        ..USUAL
    }
}

fn running_stats(dims: &[usize], device: &Device) -> Result<Vec<Tensor>> {
    let stat = |of: fn(f32) -> f32| Tensor::from_iter((0..dims[1]).map(|c| of(c as f32)), device);
    Ok(vec![stat(f32::sin)?, stat(|c| 1.5 + c.cos())?])
}

const fn batch_norm<const AFFINE: bool, const TRAIN: bool, const CENTERED: bool>(
    name: &'static str,
) -> Operator {
    fn options(train: bool, centered: bool) -> BatchNormOptions {
        BatchNormOptions::new(EPS.into(), train).with_remove_mean(centered)
    }
    /// Only the records with parameters, or in evaluation, have running statistics.
    fn running(a: &[Tensor]) -> Option<(&Tensor, &Tensor)> {
        a.last_chunk().map(|[mean, variance]| (mean, variance))
    }
    Operator {
        name,
        arguments: arguments(AFFINE, AFFINE),
        constants: if AFFINE || !TRAIN {
            running_stats
        } else {
            USUAL.constants
        },
        axes: 2,
        apply: |a| {
            let (weight, bias) = parameters::<AFFINE, AFFINE>(a);
            Ok(vec![ops::batch_norm(
                &a[0],
                running(a),
                weight,
                bias,
                options(TRAIN, CENTERED),
            )?])
        },
        forward: Some(|a| {
            let (weight, bias) = parameters::<AFFINE, AFFINE>(a);
            forward::batch_norm(&a[0], running(a), weight, bias, options(TRAIN, CENTERED))
                .map(single)
        }),
        backward: |s, w| {
            let (x, (weight, bias)) = (&s.arguments[0], parameters::<AFFINE, AFFINE>(s.arguments));
            with_optional_parameters::<AFFINE, AFFINE>(w, |needs_grad| {
                backward::batch_norm(
                    &s.dys[0],
                    x,
                    weight,
                    bias,
                    s.stats(),
                    options(TRAIN, CENTERED),
                    needs_grad,
                )
            })
        },
        reference: |given| {
            let own = if CENTERED {
                Statistics::Centered
            } else {
                Statistics::Uncentered
            };
            reference::batch_norm(given, if TRAIN { own } else { Statistics::Running }, AFFINE)
        },
        ..USUAL
    }
}

const fn weight_norm<const AXIS: u8>(name: &'static str) -> Operator {
    Operator {
        name,
        arguments: const { &[("v", Activation), ("g", Along(Axis::from_code(AXIS)))] },
        axes: if AXIS == SECOND { 2 } else { 1 },
        apply: |a| {
            Ok(vec![ops::weight_norm(
                &a[0],
                &a[1],
                dim(AXIS, a[0].rank()),
            )?])
        },
        forward: Some(|a| forward::weight_norm(&a[0], &a[1], dim(AXIS, a[0].rank())).map(single)),
        backward: |s, w| {
            let (v, g) = (&s.arguments[0], &s.arguments[1]);
            backward::weight_norm(
                &s.dys[0],
                v,
                g,
                s.stats(),
                dim(AXIS, v.rank()),
                [w[0], w[1]],
            )
            .map(Vec::from)
        },
        reference: |given| reference::weight_norm(given, dim(AXIS, given.dims.len())),
        ..USUAL
    }
}

pub const GROUP_NORM: Operator = group_norm::<true, true, false>("group_norm");
pub const BATCH_NORM: Operator = batch_norm::<true, true, true>("batch_norm");

pub const KERNELS: &[Operator] = &[
    GROUP_NORM,
    BATCH_NORM,
    batch_norm::<true, false, true>("batch_norm in evaluation"),
    weight_norm::<FIRST>("weight_norm"),
];

pub const VARIANTS: &[Operator] = &[
    group_norm::<true, false, true>("group_norm by instance without bias"),
    group_norm::<false, true, false>("group_norm without weight"),
    group_norm::<false, false, false>("group_norm without parameters"),
    batch_norm::<false, true, true>("batch_norm without parameters or running statistics"),
    batch_norm::<false, false, true>("batch_norm in evaluation without parameters"),
    batch_norm::<true, true, false>("batch_norm that keeps the mean"),
    weight_norm::<SECOND>("weight_norm along axis 1"),
    weight_norm::<LAST>("weight_norm along the last axis"),
];
